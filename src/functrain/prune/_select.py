"""From scores to the units that go."""

from collections.abc import Mapping
from typing import Literal, TypeAlias

import torch
from torch import Tensor

from functrain import masks as masking
from functrain.errors import InputError
from functrain.masks import Masks

Scope: TypeAlias = Literal["global", "layer"]


def lowest(
    scores: Mapping[str, Tensor], count: int, masks: Masks | None = None, *, scope: Scope = "global", round_to: int = 1
) -> list[tuple[str, int]]:
    """Up to `count` live units as `(axis, place)`, lowest score first; ties go to the earlier axis and place.

    Units go in groups that leave their axis a multiple of `round_to` wide, and each axis keeps its last group. With
    `scope="global"` the groups compete on their mean score; with `"layer"` the widest axis always gives the next one.
    `scores` maps each axis to the scores of its units.

    >>> lowest({"mlp.0": torch.tensor([3.0, 1.0, 9.0]), "mlp.1": torch.tensor([1.0, 0.0])}, 3)
    [('mlp.1', 1), ('mlp.0', 1), ('mlp.0', 0)]
    """
    units = masking.units(masks or {})
    groups: list[tuple[tuple[float, float], str, list[int]]] = []
    for axis, score in scores.items():
        live = units[axis].alive.nonzero()[:, 0] if axis in units else torch.arange(len(score), device=score.device)
        if not score[live].isfinite().all():
            raise InputError(f"A pruning score of {axis} is not finite. The run has diverged; lower the learning rate.")
        values, order = (found.tolist() for found in score[live].sort(stable=True))
        places, start = live[order].tolist(), 0
        while start < min(count, len(places) - round_to):
            width = len(places) - start
            end = start + (width % round_to or round_to)
            urgency = -torch.inf if width % round_to else -width if scope == "layer" else 0
            groups.append(((urgency, sum(values[start:end]) / (end - start)), axis, places[start:end]))
            start = end

    chosen: list[tuple[str, int]] = []
    for _, axis, places in sorted(groups, key=lambda group: group[0]):
        if len(chosen) + len(places) > count:
            break
        chosen += [(axis, place) for place in places]
    return chosen
