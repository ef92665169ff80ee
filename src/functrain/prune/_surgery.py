"""Edits of a whole state: masking units, and slicing the dead ones out."""

from collections.abc import Sequence

from torch import Tensor

from functrain import masks, tree
from functrain.axes import Axes, expand, kind_of, require_fitting, sizes, taker
from functrain.errors import InputError
from functrain.masks import Units
from functrain.train import TrainState
from functrain.train._rewrite import Owner, rewritten


def cut(axes: Axes, state: TrainState, units: Sequence[tuple[str, int]], *, donate: bool = False) -> TrainState:
    """Remove units, given as `(axis, place among its stored units)`, in that order.

    Their entries become zero in every leaf that has a parameter's name: moments, Delta, averages, previous params.
    So they do in buffers that have axes, and in state that declares its own. State can also declare another fill than
    zero: see `optim.Transform`.
    With `donate`, each old leaf is freed as it is replaced, and `state` must not be used again.
    """
    known, leaves = dict[str, Units](), tree.named(state.params) | state.buffers
    require_fitting(axes, leaves)
    for kind in dict.fromkeys(kind_of(axis) for axis, _ in units):
        axes.require_cuttable(kind)
        of_kind = masks.units_of_kind(axes, state.masks, state.params, kind)
        known |= _marked(of_kind, [unit for unit in units if kind_of(unit[0]) == kind])
    size_of, flags = sizes(axes, leaves), {axis: known[axis].alive for axis, _ in units}
    live = expand(axes, flags, leaves)

    def zero_dead(owner: Owner, leaf: Tensor) -> Tensor:
        own = live.get(owner.name)
        if owner.dims is not None:
            own = expand(_own_axes(axes, owner, size_of), flags, {"leaf": leaf}).get("leaf")
        return leaf if own is None else owner.filled(leaf, own)

    state = rewritten(state, zero_dead, donate)
    return state._replace(masks={**state.masks, **known})


def slice_dead(axes: Axes, state: TrainState, *, donate: bool = False) -> TrainState:
    """Slice the dead units out of every leaf that has a parameter's name. The model's function stays the same."""
    kept, leaves = masks.live_indices(state.masks), tree.named(state.params) | state.buffers
    size_of, take = sizes(axes, leaves), taker(axes, leaves, kept)

    def without_dead(owner: Owner, leaf: Tensor) -> Tensor:
        if owner.dims is None:
            return take(owner.name, leaf)
        return taker(_own_axes(axes, owner, size_of), {"leaf": leaf}, kept)("leaf", leaf)

    state = rewritten(state, without_dead, donate)
    sliced = {
        axis: u._replace(original=u.original[kept[axis]])
        for axis, u in masks.units(state.masks).items()
        if axis in kept
    }
    return state._replace(masks={**state.masks, **sliced})


def _marked(known: dict[str, Units], units: Sequence[tuple[str, int]]) -> dict[str, Units]:
    originals = {axis: mask.original.tolist() for axis, mask in known.items()}
    orders = {axis: mask.removed_at.tolist() for axis, mask in known.items()}
    first = 1 + max(max(order) for order in orders.values())
    for rank, (axis, place) in enumerate(units, first):
        if not 0 <= place < len(originals.get(axis, ())) or orders[axis][originals[axis][place]] >= 0:
            raise InputError(f"{axis} has no live unit at place {place}.")
        orders[axis][originals[axis][place]] = rank
    if emptied := [axis for axis, order in orders.items() if min(order) >= 0]:
        raise InputError(f"That would remove every unit of {emptied[0]}. Keep at least one.")
    return {axis: mask._replace(removed_at=mask.removed_at.new_tensor(orders[axis])) for axis, mask in known.items()}


def _own_axes(axes: Axes, owner: Owner, size_of: dict[str, int]) -> Axes:
    """Of a leaf whose state declares which of its parameter's dimensions it has."""
    dims = axes.dims.get(owner.name)
    names = ["_" if dim is None or dims is None else f"({' '.join(dims[dim])})" for dim in owner.dims or ()]
    return Axes({"leaf": " ".join(names)}, size_of)
