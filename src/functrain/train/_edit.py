"""An edit changes the state between steps. Earlier parameters that the state stores are shifted by the same change."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import optree
from torch import Tensor

from functrain import tree
from functrain.errors import InputError
from functrain.train._state import TrainState
from functrain.tree import Params, Tree

Edit: TypeAlias = Callable[[TrainState], TrainState]

_UNEDITED = "(parameters before the edit)"
"""During an edit, a copy of the old parameters stands under this name in `state.probes`."""


@dataclass(frozen=True)
class TimedEdit:
    """A `TimedEdit` is an edit that runs only at the steps for which `is_due` is true.

    The loop calls `is_due` with its own count of the steps, since reading `state.step` would wait for a GPU each time.
    """

    is_due: Callable[[int], bool]
    edit: Edit

    def __call__(self, state: TrainState) -> TrainState:
        return apply_edit(self.edit, state) if self.is_due(int(state.step)) else state


def apply_edit(edit: Edit, state: TrainState) -> TrainState:
    """Return `edit(state)`, adjusted so that the edit's change to the parameters is not mistaken for an update.

    A NamedTuple in a probe's or optimizer's state may have a static method `points()`, which names its fields that hold
    earlier values of the parameters. Whatever the edit adds to the parameters is added to those fields too. The loop
    already applies each edit in this way, so call this function only if you take the steps yourself.
    """
    remembered = _names_in_points(state)
    inside_another_edit = _UNEDITED in state.probes  # The outer call then moves the points.
    if not remembered or inside_another_edit:
        return _checked(edit(state))

    # The copy is put into the state, so that the edit cuts and slices it like the parameters. Any difference that
    # remains afterwards is the edit's change to their values.
    unedited = {name: leaf.clone() for name, leaf in tree.named(state.params).items() if name in remembered}
    state = state._replace(probes={**state.probes, _UNEDITED: unedited})
    state = _checked(edit(state))

    probes = dict(state.probes)
    # An edit that starts a fresh state has dropped the copy, and the old points too.
    unedited = probes.pop(_UNEDITED, {})
    opt, probes = _with_points_moved((state.opt, probes), unedited, tree.named(state.params))
    return state._replace(opt=opt, probes=probes)


def _checked(result: Any) -> TrainState:
    if not isinstance(result, TrainState):
        raise InputError(f"An edit must return the new TrainState, and this one returned {type(result).__name__}.")
    return result


def _declares_points(node: Any) -> bool:
    return isinstance(node, tuple) and callable(getattr(node, "points", None))


def _names_in_points(state: TrainState) -> set[str]:
    """Return the names of the parameters of which the state remembers an earlier value."""
    names: set[str] = set()
    for node in optree.tree_leaves((state.opt, state.probes), is_leaf=_declares_points):
        if _declares_points(node):
            for field in node.points():
                names.update(tree.named(getattr(node, field)))
    return names


def _with_points_moved(states: Tree, before: Params, after: Params) -> Tree:
    """Add `after - before` to every field in `states` that a `points()` method names."""

    def moved_leaf(name: str, leaf: Tensor) -> Tensor:
        if name not in before or name not in after or before[name].shape != after[name].shape:
            return leaf
        return leaf + (after[name] - before[name])

    def moved_node(node: Any) -> Any:
        if not _declares_points(node):
            return node
        moved_points = {field: tree.map_named(moved_leaf, getattr(node, field)) for field in node.points()}
        return node._replace(**moved_points)

    return optree.tree_map(moved_node, states, is_leaf=_declares_points)
