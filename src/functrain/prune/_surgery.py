"""Edits of a whole state: masking units, and slicing the dead ones out."""

from collections.abc import Mapping, Sequence

from torch import Tensor

from functrain import masks, tree
from functrain.axes import Axes, expand, kind_of, require_fitting, sizes, taker
from functrain.errors import InputError
from functrain.masks import Units
from functrain.train import TrainState
from functrain.train._rewrite import Owner, rewritten


def cut(axes: Axes, state: TrainState, units: Sequence[tuple[str, int]], *, donate: bool = False) -> TrainState:
    """Mask `units` in their order. Each is given as `(axis, place among its stored units)`.

    The units' entries become zero in every leaf that has a parameter's name, such as the optimizer's moments, Delta,
    weight averages and previous params. They also become zero in buffers that have axes, and in state that declares its
    own dimensions. State can declare a fill value other than zero: see `optim.Transform`. No shape changes until
    `slice_dead`.

    With `donate`, each old leaf is freed as it is replaced, and `state` must not be used again.
    """
    leaves = tree.named(state.params) | state.buffers
    require_fitting(axes, leaves)
    new_masks: dict[str, Units] = {}
    for kind in dict.fromkeys(kind_of(axis) for axis, _ in units):
        axes.require_maskable(kind)
        of_kind = [(axis, place) for axis, place in units if kind_of(axis) == kind]
        new_masks |= _with_removed(masks.units_of_kind(axes, state.masks, state.params, kind), of_kind)

    size_of = sizes(axes, leaves)
    alive = {axis: new_masks[axis].alive for axis, _ in units}
    live_entries = expand(axes, alive, leaves)

    def with_dead_filled(owner: Owner, leaf: Tensor) -> Tensor:
        if owner.dims is None:  # the leaf has its parameter's shape
            live = live_entries.get(owner.name)
        else:
            live = expand(_declared_axes(axes, owner, size_of), alive, {"leaf": leaf}).get("leaf")
        return leaf if live is None else owner.filled(leaf, live)

    state = rewritten(state, with_dead_filled, donate)
    return state._replace(masks={**state.masks, **new_masks})


def slice_dead(axes: Axes, state: TrainState, *, donate: bool = False) -> TrainState:
    """Slice the dead units out of every leaf that has a parameter's name. The model's function stays the same."""
    leaves = tree.named(state.params) | state.buffers
    size_of = sizes(axes, leaves)
    kept = masks.live_indices(state.masks)
    take = taker(axes, leaves, kept)

    def without_dead(owner: Owner, leaf: Tensor) -> Tensor:
        if owner.dims is None:  # the leaf has its parameter's shape
            return take(owner.name, leaf)
        take_declared = taker(_declared_axes(axes, owner, size_of), {"leaf": leaf}, kept)
        return take_declared("leaf", leaf)

    state = rewritten(state, without_dead, donate)
    units_of = masks.units(state.masks)
    sliced = {axis: units_of[axis]._replace(original=units_of[axis].original[places]) for axis, places in kept.items()}
    return state._replace(masks={**state.masks, **sliced})


def _with_removed(units_of: Mapping[str, Units], removed: Sequence[tuple[str, int]]) -> dict[str, Units]:
    """Return the masks of one kind of axis, with these units added to its order of removal."""
    originals = {axis: units.original.tolist() for axis, units in units_of.items()}
    removed_at = {axis: units.removed_at.tolist() for axis, units in units_of.items()}
    next_turn = 1 + max(max(turns) for turns in removed_at.values())
    for turn, (axis, place) in enumerate(removed, next_turn):
        is_stored = 0 <= place < len(originals.get(axis, ()))
        if not is_stored or removed_at[axis][originals[axis][place]] >= 0:
            raise InputError(f"{axis} has no live unit at place {place}.")
        removed_at[axis][originals[axis][place]] = turn
    for axis, turns in removed_at.items():
        if min(turns) >= 0:
            raise InputError(f"That would remove every unit of {axis}. Keep at least one.")
    return {
        axis: units._replace(removed_at=units.removed_at.new_tensor(removed_at[axis]))
        for axis, units in units_of.items()
    }


def _declared_axes(axes: Axes, owner: Owner, size_of: dict[str, int]) -> Axes:
    """Return the axes of a state leaf that declares which of its parameter's dimensions it has.

    The result has one pattern, under the name `leaf`.
    """
    parameter_dims = axes.dims.get(owner.name)
    pattern = []
    for dim in owner.dims or ():
        if dim is None or parameter_dims is None:
            pattern.append("_")
        else:
            pattern.append(f"({' '.join(parameter_dims[dim])})")
    return Axes({"leaf": " ".join(pattern)}, size_of)
