"""This module chooses the units to prune, from their scores."""

from collections.abc import Mapping
from typing import Literal, NamedTuple, TypeAlias

import torch
from torch import Tensor

from functrain import masks as masking
from functrain.errors import InputError
from functrain.masks import Masks

Scope: TypeAlias = Literal["global", "layer"]


class _Group(NamedTuple):
    """These units of one axis are pruned at once."""

    turn: float
    """A group with a lower turn goes first, whatever its score."""
    mean_score: float
    axis: str
    places: list[int]


def lowest(
    scores: Mapping[str, Tensor], count: int, masks: Masks | None = None, *, scope: Scope = "global", round_to: int = 1
) -> list[tuple[str, int]]:
    """Return up to `count` live units as `(axis name, unit index)`, in the order in which to prune them.

    `scores` maps each axis to the scores of its units. Ties go to the earlier axis and place.

    Units are pruned in groups that leave their axis a multiple of `round_to` wide. At least `round_to` units of each
    axis survive, or all if it has fewer. With `scope="global"` the groups compete on their mean score. With `"layer"`
    the next group always comes from the widest axis.

    >>> lowest({"mlp.0": torch.tensor([3.0, 1.0, 9.0]), "mlp.1": torch.tensor([1.0, 0.0])}, 3)
    [('mlp.1', 1), ('mlp.0', 1), ('mlp.0', 0)]
    """
    units = masking.units(masks or {})
    groups = []
    for axis, axis_scores in scores.items():
        alive = units[axis].alive if axis in units else torch.ones_like(axis_scores, dtype=torch.bool)
        groups += _groups_of(axis, axis_scores, alive, count, scope, round_to)

    chosen: list[tuple[str, int]] = []
    for group in sorted(groups, key=lambda group: (group.turn, group.mean_score)):
        if len(chosen) + len(group.places) > count:
            break
        chosen += [(group.axis, place) for place in group.places]
    return chosen


def _groups_of(axis: str, scores: Tensor, alive: Tensor, count: int, scope: Scope, round_to: int) -> list[_Group]:
    """Split up to `count` of one axis's live units into groups that are pruned together, the lowest scores first."""
    live_places = alive.nonzero()[:, 0]
    if not scores[live_places].isfinite().all():
        raise InputError(f"A pruning score of {axis} is not finite. The run has diverged; lower the learning rate.")
    ranked = scores[live_places].sort(stable=True)
    values = ranked.values.tolist()
    places = live_places[ranked.indices].tolist()

    groups = []
    start = 0
    while start < min(count, len(places) - round_to):
        width = len(places) - start
        surplus = width % round_to
        if surplus:  # each axis is first trimmed to a multiple of `round_to`
            turn = -torch.inf
        elif scope == "layer":
            turn = -width
        else:
            turn = 0
        size = surplus or round_to
        end = start + size
        groups.append(_Group(turn, sum(values[start:end]) / size, axis, places[start:end]))
        start = end
    return groups
