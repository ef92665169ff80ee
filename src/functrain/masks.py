"""What is alive.

Masks are one flat dict. An axis's name leads to its `Units`; a parameter's name leads to a boolean tensor of its shape,
for weight-level sparsity. Whatever is not named is alive, so a dense model's masks are `{}`.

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

_PIECE = 1 << 18  # entries: small enough to stay in cache


class Units(NamedTuple):
    """The units of one axis."""

    original: Tensor
    """For each unit that is still stored, its index before any slicing."""
    removed_at: Tensor
    """For each original unit, its place in the order of removal among all units of its kind; -1 while it lives."""

    @property
    def alive(self) -> Tensor:
        """A flag for each stored unit."""
        return self.removed_at[self.original] < 0


Masks: TypeAlias = Mapping[str, Units | Tensor]


def units(masks: Masks) -> dict[str, Units]:
    return {axis: mask for axis, mask in masks.items() if isinstance(mask, Units)}


def weights(masks: Masks) -> Params:
    """The weight-level masks, by their leaves' names."""
    return {name: mask for name, mask in masks.items() if isinstance(mask, Tensor)}


def units_of_kind(axes: Axes, masks: Masks, params: Params, kind: str) -> dict[str, Units]:
    """The `Units` of every axis of a kind, made afresh for the axes that have lost none."""
    size_of, device = named_axes.sizes(axes, params), leaves(params)[0].device
    known = units(masks)

    def whole(size: int) -> Units:
        return Units(torch.arange(size, device=device), torch.full((size,), -1, device=device))

    return {axis: known[axis] if axis in known else whole(size_of[axis]) for axis in axes.of_kind(kind)}


def live_entries(axes: Axes | None, masks: Masks, params: Params) -> Params:
    """For each leaf that a mask touches, flags that broadcast against it."""
    flags = _unit_flags(axes, masks)
    live = named_axes.expand(axes, flags, params) if axes and flags else {}
    for name, mask in weights(masks).items():
        live[name] = live[name] & mask if name in live else mask
    return live


def _unit_flags(axes: Axes | None, masks: Masks) -> dict[str, Tensor]:
    flags = {axis: mask.alive for axis, mask in units(masks).items()}
    if flags and axes is None:
        raise InputError("This state has pruned units, so the step needs to know its axes: pass axes=model.axes.")
    return flags


def apply(axes: Axes | None, masks: Masks, tree: Tree, params: Params | None = None) -> Tree:
    """`tree` with exact zeros wherever a mask says so. Give `params` if `tree` holds only some of their leaves."""
    if not masks:
        return tree
    live = live_entries(axes, masks, params or tree)
    return map_named(lambda name, leaf: torch.where(live[name], leaf, 0) if name in live else leaf, tree)


def apply_in_place(axes: Axes | None, masks: Masks, tree: Tree, params: Params) -> Tree:
    """`apply` for the donated step. On a CPU it touches the dead units alone, and costs nothing once they are gone."""
    flags = {axis: alive for axis, alive in _unit_flags(axes, masks).items() if not (alive.is_cpu and alive.all())}
    by_name = named(tree) if masks else {}
    if axes and flags:
        size_of = named_axes.sizes(axes, params)
        for name, leaf in by_name.items():
            for dim, alive in named_axes.flags_by_dim(axes, flags, name, size_of).items():
                own = alive[own_span(len(leaf))] if dim == 0 and parallel.is_sharded(leaf) else alive
                _zero_units(own, dim, parallel.local(leaf))
    for name, mask in weights(masks).items():
        if name in by_name:
            _zero_outside(*parallel.local((mask, by_name[name])))
    return tree


def _zero_units(alive: Tensor, dim: int, leaf: Tensor) -> None:
    if leaf.is_cpu:
        leaf.index_fill_(dim, (~alive).nonzero()[:, 0], 0)
    else:  # listing the dead would make the host wait for the device
        leaf.movedim(dim, -1).masked_fill_(~alive, 0)


def _zero_outside(mask: Tensor, leaf: Tensor) -> None:
    if not (leaf.is_cpu and leaf.dtype == torch.float32 and leaf.is_contiguous()):
        leaf.masked_fill_(~mask, 0)
        return
    # The CPU's `masked_fill_` branches on each entry. Multiplying the bits by 0 or 1 is exact, and ten times as fast.
    factor = torch.empty(min(_PIECE, leaf.numel()), dtype=torch.int32)
    bits, flags = leaf.view(-1).view(torch.int32), mask.reshape(-1).view(torch.uint8)
    for piece, alive in zip(bits.split(_PIECE), flags.split(_PIECE), strict=True):
        piece.mul_(factor[: len(alive)].copy_(alive))


def live_indices(masks: Masks) -> dict[str, Tensor]:
    """For each axis that stores dead units, the places of its live ones."""
    return {axis: mask.alive.nonzero()[:, 0] for axis, mask in units(masks).items() if not mask.alive.all()}


def removal_order(masks: Masks, kind: str) -> list[tuple[str, int]]:
    """`(axis, original index)` of each removed unit of a kind, the first removed first."""
    removed = [
        (place, axis, index)
        for axis, mask in units(masks).items()
        if named_axes.kind_of(axis) == kind
        for index, place in enumerate(mask.removed_at.tolist())
        if place >= 0
    ]
    return [(axis, index) for _, axis, index in sorted(removed)]


def at_original_shapes(axes: Axes, masks: Masks, params: Params) -> Params:
    """For every leaf, which entries survive unit pruning, at the shape that it had before any slicing."""
    flags = {axis: mask.removed_at.cpu() < 0 for axis, mask in units(masks).items()}
    size_of = named_axes.sizes(axes, params) | {axis: len(alive) for axis, alive in flags.items()}
    whole = {name: torch.ones(named_axes.shape(axes, name, size_of), dtype=torch.bool) for name in params}
    live = named_axes.expand(axes, flags, whole)
    return {name: leaf & live[name] if name in live else leaf for name, leaf in whole.items()}
