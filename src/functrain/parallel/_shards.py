"""Sharded leaves. Each is a DTensor split by rows, as `torch.chunk` splits; vectors and scalars stay whole."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import optree
import torch
from torch import Tensor, distributed

from functrain._runtime.paged import Paged, deferred, is_paged, page, read
from functrain.parallel._ranks import mesh, rank, size


def is_sharded(tree: Any) -> bool:
    """Whether any leaf is a DTensor. It goes by an attribute, since importing that class takes seconds."""
    if isinstance(tree, Tensor):
        return type(tree) is not Tensor and hasattr(tree, "placements")
    return size() > 1 and any(hasattr(leaf, "placements") for leaf in optree.tree_leaves(tree))


def shard(tree: Any, device: torch.device | str | None = None) -> Any:
    """With only this rank's rows of each matrix, all on `device`. Every rank must give the same tree."""

    def split(leaf: Tensor) -> Tensor:
        if is_sharded(leaf):
            return leaf if _by_rows(leaf) else split(whole(leaf))
        return _own_rows(leaf, device) if leaf.ndim >= 2 and size() > 1 else leaf.to(device)

    return optree.tree_map(split, tree)


def local(tree: Any) -> Any:
    """The part of each leaf that this rank holds, in the same memory."""
    if size() == 1:
        return tree
    return optree.tree_map(lambda leaf: leaf.to_local() if is_sharded(leaf) else leaf, tree)


def whole(tree: Any) -> Any:
    """All-gather: plain tensors, in one message. Gradients flow back summed over the ranks, to their rows' owner.

    Paged leaves are read.
    """
    if not is_sharded(tree):
        return read(tree) if is_paged(tree) else tree
    leaves, structure = optree.tree_flatten(tree)
    # A DTensor's own operations also give partial sums and copies.
    leaves = [leaf.full_tensor() if is_sharded(leaf) and not _by_rows(leaf) else leaf for leaf in leaves]
    kinds = [(leaf.dtype, leaf.requires_grad) if is_sharded(leaf) else None for leaf in leaves]
    for kind in filter(None, dict.fromkeys(kinds)):
        places = [place for place, own in enumerate(kinds) if own == kind]
        for place, leaf in zip(places, _Gather.apply(*(leaves[p] for p in places)), strict=True):  # type: ignore[no-untyped-call]
            leaves[place] = leaf
    return structure.unflatten(leaves)


def like(tree: Any, leaf: Tensor) -> Any:
    """`tree`, sharded or paged if `leaf` is, and otherwise whole."""
    return shard(tree) if is_sharded(leaf) else page(tree, leaf.device) if isinstance(leaf, Paged) else whole(tree)


def on_whole(fn: Callable[..., Any], leaf: Tensor, *others: Any) -> Any:
    """`fn` of whole tensors, for work that needs more than a rank's rows. The result is held as `leaf` was.

    `fn` gets `leaf` and then `others`.
    """
    if isinstance(leaf, Paged):
        return deferred(lambda: fn(*read((leaf, *others))))
    return like(fn(*whole((leaf, *others))), leaf) if size() > 1 else fn(leaf, *others)


def spread(flags: Tensor, leaf: Tensor) -> Tensor:
    """Flags that broadcast against a leaf, in a form that also works if it is sharded."""
    return _own_rows(flags.expand(leaf.shape), None) if is_sharded(leaf) else flags


def own_span(rows: int) -> slice:
    each = -(-rows // size())
    return slice(min(rows, rank() * each), min(rows, (rank() + 1) * each))


def from_own(rows: Tensor, shape: Sequence[int]) -> Tensor:
    """The sharded leaf of this shape, of which this rank holds `rows`."""
    from torch.distributed.tensor import DTensor, Shard

    stride = tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))
    return DTensor.from_local(rows, mesh(rows.device.type), [Shard(0)], shape=torch.Size(shape), stride=stride)


def _own_rows(leaf: Tensor, device: torch.device | str | None) -> Tensor:
    rows = leaf.detach()[own_span(len(leaf))]
    return from_own(torch.empty(rows.shape, dtype=rows.dtype, device=device or rows.device).copy_(rows), leaf.shape)


def _by_rows(leaf: Any) -> bool:
    return leaf.ndim >= 2 and bool(leaf.placements[0].is_shard(0))


def _share(shape: torch.Size) -> int:
    """The entries of a rank's part of a message, which for the last ranks include padding."""
    return -(-shape[0] // size()) * math.prod(shape[1:])


def _padded(tensor: Tensor, entries: int) -> Tensor:
    flat = tensor.reshape(-1)
    return flat if len(flat) == entries else torch.cat([flat, flat.new_zeros(entries - len(flat))])


def _joined(parts: list[Tensor], dim: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim)


class _Gather(torch.autograd.Function):
    """`full_tensor` with partial gradients, for many leaves in one collective, and differentiable twice."""

    @staticmethod
    def forward(ctx: Any, *leaves: Tensor) -> tuple[Tensor, ...]:
        shares = [_share(leaf.shape) for leaf in leaves]
        own = _joined([_padded(local(leaf), n) for leaf, n in zip(leaves, shares, strict=True)], 0)
        everyones = own.new_empty(size(), len(own))
        if own.is_cpu:  # gloo's own gather goes through a second copy, and takes three times as long
            everyones[rank()] = own
            for source, part in enumerate(everyones):
                distributed.broadcast(part, source)
        else:
            _collective("all_gather_single", "all_gather_into_tensor")(everyones.view(-1), own)
        parts = zip(everyones.split(shares, 1), leaves, strict=True)
        return tuple(part.reshape(-1)[: leaf.numel()].view(leaf.shape) for part, leaf in parts)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        return _Scatter.apply(*grads)  # type: ignore[no-untyped-call]


class _Scatter(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *leaves: Tensor) -> tuple[Tensor, ...]:
        shares = [_share(leaf.shape) for leaf in leaves]
        by_rank = _joined([_padded(x, size() * n).view(size(), n) for x, n in zip(leaves, shares, strict=True)], 1)
        own = by_rank.new_empty(by_rank.shape[1])
        _collective("reduce_scatter_single", "reduce_scatter_tensor")(own, by_rank.view(-1))

        def rows(part: Tensor, shape: torch.Size) -> Tensor:
            span = own_span(shape[0])
            return from_own(part.view(-1, *shape[1:])[: span.stop - span.start].clone(), shape)

        return tuple(rows(part, leaf.shape) for part, leaf in zip(own.split(shares), leaves, strict=True))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        return _Gather.apply(*grads)  # type: ignore[no-untyped-call]


def _collective(name: str, before_torch_2_13: str) -> Any:
    return getattr(distributed, name, None) or getattr(distributed, before_torch_2_13)
