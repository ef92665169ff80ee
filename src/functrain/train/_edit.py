"""Edits between steps, and how the points that a state remembers move along with them."""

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


@dataclass(frozen=True)
class TimedEdit:
    """An edit that tells the loop its steps. One that had to read the state's would wait for a GPU at each."""

    is_due: Callable[[int], bool]
    edit: Edit

    def __call__(self, state: TrainState) -> TrainState:
        return apply_edit(self.edit, state) if self.is_due(int(state.step)) else state


def apply_edit(edit: Edit, state: TrainState) -> TrainState:
    """Returns `edit(state)`, in which a jump of the parameters does not count as the optimizer's move.

    A NamedTuple in a probe's or optimizer's state may have a static method `points()`, which names its fields that hold
    earlier values of the parameters. Whatever the edit adds to the parameters is added to those too. The loop applies
    each edit in this way, so this is for edits between steps that you take yourself.
    """
    remembered = _names_in_points(state)
    if not remembered or _UNEDITED in state.probes:  # in the second case an enclosing call moves them
        return _checked(edit(state))

    # As part of the state, this copy is cut and sliced like the parameters. What then differs is the jump.
    unedited = {name: leaf.clone() for name, leaf in tree.named(state.params).items() if name in remembered}
    state = _checked(edit(state._replace(probes={**state.probes, _UNEDITED: unedited})))
    probes = dict(state.probes)
    unedited = probes.pop(_UNEDITED, {})  # an edit that starts a fresh state has dropped it, and the old points too
    opt, probes = _with_points_moved((state.opt, probes), unedited, tree.named(state.params))
    return state._replace(opt=opt, probes=probes)


def _checked(result: Any) -> TrainState:
    if not isinstance(result, TrainState):
        raise InputError(f"An edit must return the new TrainState, and this one returned {type(result).__name__}.")
    return result


def _declares_points(node: Any) -> bool:
    return isinstance(node, tuple) and callable(getattr(node, "points", None))


def _names_in_points(state: TrainState) -> set[str]:
    """Returns the names of the parameters of which the state remembers an earlier value."""
    nodes = optree.tree_leaves((state.opt, state.probes), is_leaf=_declares_points)
    points = [getattr(node, field) for node in nodes if _declares_points(node) for field in node.points()]
    return {name for point in points for name in tree.named(point)}


def _with_points_moved(states: Tree, before: Params, after: Params) -> Tree:
    def moved_leaf(name: str, leaf: Tensor) -> Tensor:
        if name not in before or name not in after or before[name].shape != after[name].shape:
            return leaf
        return leaf + (after[name] - before[name])

    def moved_node(node: Any) -> Any:
        if not _declares_points(node):
            return node
        return node._replace(**{field: tree.map_named(moved_leaf, getattr(node, field)) for field in node.points()})

    return optree.tree_map(moved_node, states, is_leaf=_declares_points)
