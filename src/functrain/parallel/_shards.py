"""A sharded leaf is a DTensor that is split by rows, as `torch.chunk` splits. Vectors and scalars are never sharded."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import optree
import torch
from torch import Tensor, distributed

from functrain.parallel._ranks import mesh, rank, size


def is_sharded(tree: Any) -> bool:
    """Return whether any leaf is a DTensor."""
    # An attribute identifies it, since importing the DTensor class takes seconds.
    if isinstance(tree, Tensor):
        return type(tree) is not Tensor and hasattr(tree, "placements")
    return size() > 1 and any(hasattr(leaf, "placements") for leaf in optree.tree_leaves(tree))


def shard(tree: Any, device: torch.device | str | None = None) -> Any:
    """Keep only this rank's rows of each matrix, and move all leaves to `device`. All ranks must give the same tree."""

    def shard_leaf(leaf: Tensor) -> Tensor:
        if is_sharded(leaf):
            return leaf if _is_split_by_rows(leaf) else shard_leaf(gather(leaf))
        if leaf.ndim >= 2 and size() > 1:
            return _split_by_rows(leaf, device)
        return leaf.to(device)

    return optree.tree_map(shard_leaf, tree)


def local(tree: Any) -> Any:
    """Return the part of each leaf that this rank holds, without a copy."""
    if size() == 1:
        return tree
    return optree.tree_map(lambda leaf: leaf.to_local() if is_sharded(leaf) else leaf, tree)


def gather(tree: Any) -> Any:
    """All-gather the sharded leaves into plain tensors. Leaves of one type travel in one message."""
    if not is_sharded(tree):
        return tree
    leaves, structure = optree.tree_flatten(tree)

    indices_by_kind = defaultdict(list)
    for index, leaf in enumerate(leaves):
        if not is_sharded(leaf):
            continue
        if _is_split_by_rows(leaf):
            indices_by_kind[leaf.dtype, leaf.requires_grad].append(index)
        else:  # DTensor's own operations also give partial sums and replicas.
            leaves[index] = leaf.full_tensor()

    for indices in indices_by_kind.values():
        gathered = _AllGather.apply(*(leaves[index] for index in indices))  # type: ignore[no-untyped-call]
        for index, leaf in zip(indices, gathered, strict=True):
            leaves[index] = leaf
    return structure.unflatten(leaves)


def spread(flags: Tensor, leaf: Tensor) -> Tensor:
    """Return `flags`, which broadcast against `leaf`. If `leaf` is sharded, they are expanded and sharded like it."""
    return _split_by_rows(flags.expand(leaf.shape), None) if is_sharded(leaf) else flags


def own_span(rows: int) -> slice:
    """Return the rows that this rank holds of a matrix with this many rows."""
    rows_per_rank = _rows_per_rank(rows)
    start = rank() * rows_per_rank
    return slice(min(rows, start), min(rows, start + rows_per_rank))


def from_own(rows: Tensor, shape: Sequence[int]) -> Tensor:
    """Return the sharded leaf of this shape, of which this rank holds `rows`."""
    from torch.distributed.tensor import DTensor, Shard

    stride = tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))
    return DTensor.from_local(rows, mesh(rows.device.type), [Shard(0)], shape=torch.Size(shape), stride=stride)


def _split_by_rows(leaf: Tensor, device: torch.device | str | None) -> Tensor:
    rows = leaf.detach()[own_span(len(leaf))]
    copy = torch.empty(rows.shape, dtype=rows.dtype, device=device or rows.device).copy_(rows)
    return from_own(copy, leaf.shape)


def _is_split_by_rows(leaf: Any) -> bool:
    return leaf.ndim >= 2 and bool(leaf.placements[0].is_shard(0))


def _rows_per_rank(rows: int) -> int:
    return math.ceil(rows / size())


def _entries_per_rank(shape: torch.Size) -> int:
    """Return how many entries a leaf takes in each rank's part of a message. The last ranks pad theirs to this."""
    return _rows_per_rank(shape[0]) * math.prod(shape[1:])


def _flat_and_padded(tensor: Tensor, entries: int) -> Tensor:
    flat = tensor.reshape(-1)
    return flat if len(flat) == entries else torch.cat([flat, flat.new_zeros(entries - len(flat))])


def _concatenated(parts: list[Tensor], dim: int) -> Tensor:
    """Return `torch.cat(parts, dim)`, without copying a single part."""
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim)


class _AllGather(torch.autograd.Function):
    """This does what `DTensor.full_tensor` does with partial gradients, for many leaves in one collective call.

    It and `_ReduceScatter` are each other's backward pass, so both can be differentiated twice.
    """

    @staticmethod
    def forward(ctx: Any, *leaves: Tensor) -> tuple[Tensor, ...]:
        lengths = [_entries_per_rank(leaf.shape) for leaf in leaves]
        message = _concatenated(
            [_flat_and_padded(local(leaf), length) for leaf, length in zip(leaves, lengths, strict=True)], dim=0
        )
        messages = message.new_empty(size(), len(message))
        if message.is_cpu:
            # gloo's all-gather goes through a second copy, and takes three times as long as these broadcasts.
            messages[rank()] = message
            for sender, senders_message in enumerate(messages):
                distributed.broadcast(senders_message, sender)
        else:
            all_gather = _collective("all_gather_single", before_torch_2_13="all_gather_into_tensor")
            all_gather(messages.view(-1), message)

        gathered = []
        for leaf, padded in zip(leaves, messages.split(lengths, 1), strict=True):
            gathered.append(padded.reshape(-1)[: leaf.numel()].view(leaf.shape))
        return tuple(gathered)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        return _ReduceScatter.apply(*grads)  # type: ignore[no-untyped-call]


class _ReduceScatter(torch.autograd.Function):
    """This sums whole tensors over the ranks in one collective call, and returns the sums as sharded leaves."""

    @staticmethod
    def forward(ctx: Any, *leaves: Tensor) -> tuple[Tensor, ...]:
        lengths = [_entries_per_rank(leaf.shape) for leaf in leaves]

        def by_rank(leaf: Tensor, length: int) -> Tensor:
            return _flat_and_padded(leaf, size() * length).view(size(), length)

        messages = _concatenated([by_rank(leaf, length) for leaf, length in zip(leaves, lengths, strict=True)], dim=1)
        sums = messages.new_empty(messages.shape[1])
        reduce_scatter = _collective("reduce_scatter_single", before_torch_2_13="reduce_scatter_tensor")
        reduce_scatter(sums, messages.view(-1))

        sharded = []
        for leaf, padded in zip(leaves, sums.split(lengths), strict=True):
            span = own_span(leaf.shape[0])
            rows = padded.view(-1, *leaf.shape[1:])[: span.stop - span.start]
            sharded.append(from_own(rows.clone(), leaf.shape))
        return tuple(sharded)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        return _AllGather.apply(*grads)  # type: ignore[no-untyped-call]


def _collective(name: str, before_torch_2_13: str) -> Any:
    """Return a function of torch.distributed that torch 2.13 renamed."""
    return getattr(distributed, name, None) or getattr(distributed, before_torch_2_13)
