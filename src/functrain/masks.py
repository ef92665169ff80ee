"""Masks say which units and which single weights are alive, and which have been pruned.

Masks are one flat dict. It maps an axis's name to its `Units`, and for weight-level sparsity it maps a parameter's name
to a boolean tensor of the same shape. Whatever is not named is alive, so a dense model's masks are `{}`.

>>> base = ft.load("tiny-llama")
>>> state = ft.make_step(ft.losses.next_token(base.model), ft.optim.chain()).init(base.params)
>>> masks = ft.prune.cut(base.axes, state, [("mlp.1", 7), ("mlp.0", 2)]).masks
>>> removal_order(masks, "mlp"), weights(masks)
([('mlp.1', 7), ('mlp.0', 2)], {})
>>> alive = at_original_shapes(base.axes, masks, base.params)["blocks.1.up.weight"]
>>> torch.equal(apply(base.axes, masks, base.params)["blocks.1.up.weight"] != 0, alive)
True
"""

from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from functrain import axes as named_axes
from functrain import parallel
from functrain.axes import Axes
from functrain.errors import InputError
from functrain.parallel._shards import own_span
from functrain.tree import Params, Tree, leaves, map_named, named

__all__ = ["Units", "apply", "at_original_shapes", "removal_order", "weights"]

_CHUNK = 1 << 18
"""A CPU masks this many entries at a time, which is few enough to stay in cache."""


class Units(NamedTuple):
    """`Units` records which units of one axis have been removed, and in what order."""

    original: Tensor
    """This gives, for each unit that is still stored, its index before any slicing."""
    removed_at: Tensor
    """This gives each original unit's place in the order of removal among all units of its kind, or -1 if it lives."""

    @property
    def alive(self) -> Tensor:
        """This has a flag for each stored unit, which is true unless the unit has been removed."""
        return self.removed_at[self.original] < 0


Masks: TypeAlias = Mapping[str, Units | Tensor]


def units(masks: Masks) -> dict[str, Units]:
    """Return the masks of whole units, by their axes' names."""
    return {axis: mask for axis, mask in masks.items() if isinstance(mask, Units)}


def weights(masks: Masks) -> Params:
    """Return the masks of single weights, by their leaves' names."""
    return {name: mask for name, mask in masks.items() if isinstance(mask, Tensor)}


def units_of_kind(axes: Axes, masks: Masks, params: Params, kind: str) -> dict[str, Units]:
    """Return the `Units` of every axis of a kind. An axis that has no mask yet gets one in which all units live."""
    size_of = named_axes.sizes(axes, params)
    device = leaves(params)[0].device
    existing = units(masks)

    def all_alive(size: int) -> Units:
        return Units(torch.arange(size, device=device), torch.full((size,), -1, device=device))

    return {axis: existing[axis] if axis in existing else all_alive(size_of[axis]) for axis in axes.of_kind(kind)}


def live_entries(axes: Axes | None, masks: Masks, params: Params) -> Params:
    """Return, for each leaf that a mask touches, flags that broadcast against it and are true where it is alive."""
    unit_flags = _unit_flags(axes, masks)
    live = named_axes.expand(axes, unit_flags, params) if axes and unit_flags else {}
    for name, mask in weights(masks).items():
        live[name] = live[name] & mask if name in live else mask
    return live


def _unit_flags(axes: Axes | None, masks: Masks) -> dict[str, Tensor]:
    flags = {axis: mask.alive for axis, mask in units(masks).items()}
    if flags and axes is None:
        raise InputError("This state has pruned units, so the step needs to know its axes: pass axes=model.axes.")
    return flags


def apply(axes: Axes | None, masks: Masks, tree: Tree, params: Params | None = None) -> Tree:
    """Return `tree` with exact zeros wherever a mask says so. Give `params` if `tree` has only some of their leaves."""
    if not masks:
        return tree
    live = live_entries(axes, masks, params or tree)
    return map_named(lambda name, leaf: torch.where(live[name], leaf, 0) if name in live else leaf, tree)


def apply_in_place(axes: Axes | None, masks: Masks, tree: Tree, params: Params) -> Tree:
    """Do what `apply` does in place, for the donated step.

    On a CPU it touches only the dead units, and costs nothing once they have been sliced out.
    """
    if not masks:
        return tree
    by_name = named(tree)

    # Asking a GPU whether all units live would make the host wait, so there every masked axis is treated.
    flags = {axis: alive for axis, alive in _unit_flags(axes, masks).items() if not (alive.is_cpu and alive.all())}
    if axes and flags:
        size_of = named_axes.sizes(axes, params)
        for name, leaf in by_name.items():
            for dim, alive in named_axes.flags_by_dim(axes, flags, name, size_of).items():
                if dim == 0 and parallel.is_sharded(leaf):
                    alive = alive[own_span(len(leaf))]
                _zero_dead_units_(parallel.local(leaf), dim, alive)

    for name, mask in weights(masks).items():
        if name in by_name:
            _zero_dead_weights_(parallel.local(by_name[name]), parallel.local(mask))
    return tree


def _zero_dead_units_(leaf: Tensor, dim: int, alive: Tensor) -> None:
    if leaf.is_cpu:
        dead_indices = (~alive).nonzero()[:, 0]
        leaf.index_fill_(dim, dead_indices, 0)
    else:  # Listing the dead units would make the host wait for the device.
        leaf.movedim(dim, -1).masked_fill_(~alive, 0)


def _zero_dead_weights_(leaf: Tensor, alive: Tensor) -> None:
    if not (leaf.is_cpu and leaf.dtype == torch.float32 and leaf.is_contiguous()):
        leaf.masked_fill_(~alive, 0)
        return
    # The CPU's `masked_fill_` branches on each entry. Multiplying the bits by 0 or 1 is exact, and ten times as fast.
    buffer = torch.empty(min(_CHUNK, leaf.numel()), dtype=torch.int32)
    bits = leaf.view(-1).view(torch.int32)
    flags = alive.reshape(-1).view(torch.uint8)
    for bits_chunk, flags_chunk in zip(bits.split(_CHUNK), flags.split(_CHUNK), strict=True):
        factors = buffer[: len(flags_chunk)].copy_(flags_chunk)
        bits_chunk.mul_(factors)


def live_indices(masks: Masks) -> dict[str, Tensor]:
    """Return the indices of the live units, for each axis that still stores dead ones."""
    return {axis: mask.alive.nonzero()[:, 0] for axis, mask in units(masks).items() if not mask.alive.all()}


def removal_order(masks: Masks, kind: str) -> list[tuple[str, int]]:
    """Return `(axis, original index)` for each removed unit of a kind, in the order in which they were removed."""
    removed = []
    for axis, mask in units(masks).items():
        if named_axes.kind_of(axis) != kind:
            continue
        for index, removed_at in enumerate(mask.removed_at.tolist()):
            if removed_at >= 0:
                removed.append((removed_at, axis, index))
    return [(axis, index) for _, axis, index in sorted(removed)]


def at_original_shapes(axes: Axes, masks: Masks, params: Params) -> Params:
    """Return which entries of each leaf survive the pruning of units, in the shape that it had before any slicing."""
    flags = {axis: mask.removed_at.cpu() < 0 for axis, mask in units(masks).items()}
    original_size_of = named_axes.sizes(axes, params) | {axis: len(alive) for axis, alive in flags.items()}
    all_true = {name: torch.ones(named_axes.shape(axes, name, original_size_of), dtype=torch.bool) for name in params}
    live = named_axes.expand(axes, flags, all_true)
    return {name: leaf & live[name] if name in live else leaf for name, leaf in all_true.items()}
