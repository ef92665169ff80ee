"""This module does arithmetic on lists of tensors.

A GPU gets one `foreach` call for many leaves, which saves kernel launches. A CPU takes the leaves one by one, which
keeps each of them in its cache.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias, TypeVar

import torch
from torch import Tensor

from functrain._runtime.compat import foreach, functorch_active

Leaves: TypeAlias = Sequence[Tensor]
Item = TypeVar("Item")

BUCKET = 1 << 28
"""One call handles at most this many entries, which bounds the size of its temporaries."""

_INTEGER_TYPE_BY_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def buckets(items: Iterable[Item], leaf_of: Callable[[Item], Tensor]) -> Iterator[list[Item]]:
    """Yield the items in order: one at a time if their leaves are on a CPU, and otherwise up to `BUCKET` entries."""
    bucket: list[Item] = []
    entries = 0
    for item in items:
        leaf = leaf_of(item)
        if bucket and (leaf.is_cpu or entries + leaf.numel() > BUCKET):
            yield bucket
            bucket = []
            entries = 0
        bucket.append(item)
        entries += leaf.numel()
    if bucket:
        yield bucket


def apply(on_lists: Callable[..., Leaves], on_leaves: Callable[..., Tensor], *lists: Leaves) -> list[Tensor]:
    """Return `map(on_leaves, *lists)`. On a GPU, `on_lists` computes the same for many leaves in one call."""
    first_list = lists[0]
    on_gpu = bool(first_list) and isinstance(first_list[0], Tensor) and not first_list[0].is_cpu
    if not on_gpu or functorch_active():
        return list(map(on_leaves, *lists))

    results: dict[int, Tensor] = {}
    indices_by_type = defaultdict(list)
    for index, operands in enumerate(zip(*lists, strict=True)):
        if _suit_foreach(operands):
            indices_by_type[operands[0].dtype, operands[0].device].append(index)
        else:
            results[index] = on_leaves(*operands)

    for indices in indices_by_type.values():
        for bucket in buckets(indices, lambda index: first_list[index]):
            sublists = [[leaves[index] for index in bucket] for leaves in lists]
            results.update(zip(bucket, on_lists(*sublists), strict=True))
    return [results[index] for index in range(len(first_list))]


def _suit_foreach(operands: tuple[Any, ...]) -> bool:
    """Return whether these are plain, real tensors of one type and shape, which autograd does not follow."""
    first = operands[0]
    for leaf in operands:
        if type(leaf) is not Tensor or leaf.requires_grad or leaf.dtype != first.dtype or leaf.shape != first.shape:
            return False
    return not first.is_complex()


def scaled(xs: Leaves, factor: float | Tensor) -> Leaves:
    """Return `factor * x` for each x. The factor may be a tensor on the device."""
    if not isinstance(factor, Tensor):
        return foreach("mul", xs, factor)
    factor = factor.to(xs[0].dtype)
    if factor.ndim or factor.requires_grad:
        return [x * factor for x in xs]
    return foreach("mul", xs, factor)


def add_scaled_(targets: Leaves, xs: Leaves, factor: Tensor, alpha: float = 1.0) -> None:
    """Add `alpha * factor * x` to each target, in place."""

    def on_lists(targets: Leaves, xs: Leaves) -> Leaves:
        foreach("add_", targets, scaled(xs, factor), alpha=alpha)
        return targets

    def on_leaves(target: Tensor, x: Tensor) -> Tensor:
        return target.addcmul_(x, factor.to(x.dtype), value=alpha)

    apply(on_lists, on_leaves, targets, xs)


def lerp_(targets: Leaves, xs: Leaves, share: Tensor) -> None:
    """Add `share * (x - target)` to each target, in place."""

    def on_lists(targets: Leaves, xs: Leaves) -> Leaves:
        add_scaled_(targets, foreach("sub", xs, targets), share)
        return targets

    def on_leaves(target: Tensor, x: Tensor) -> Tensor:
        return target.lerp_(x, share.to(x.dtype))

    apply(on_lists, on_leaves, targets, xs)


def selected(condition: Tensor, xs: Leaves, ys: Leaves) -> Leaves:
    """Return `torch.where(condition, x, y)` for each pair of leaves."""
    if condition.ndim:
        return [torch.where(condition, x, y) for x, y in zip(xs, ys, strict=True)]
    # `where` has no `foreach` form. Multiplying the bits by 0 and by 1 selects just as exactly, even beside a NaN.
    integer_type = _INTEGER_TYPE_BY_SIZE[xs[0].itemsize]
    bits = scaled([x.view(integer_type) for x in xs], condition)
    foreach("add_", bits, scaled([y.view(integer_type) for y in ys], ~condition))
    return [leaf.view(xs[0].dtype) for leaf in bits]


def zero_unless_(condition: Tensor, xs: Leaves) -> None:
    """Set each x to zero unless `condition` is true. Multiplying the bits clears infinities and NaNs too."""
    integer_type = _INTEGER_TYPE_BY_SIZE[xs[0].itemsize]
    foreach("mul_", [x.view(integer_type) for x in xs], condition.to(integer_type))


def dots(xs: Leaves, ys: Leaves) -> Leaves:
    """Return the inner product of each pair of fp32 or fp64 leaves."""
    if all(x is y for x, y in zip(xs, ys, strict=True)):
        return torch.stack(list(foreach("norm", xs))).square().unbind()
    # `sum` has no `foreach` form, but the L1 norm has one, and sum(p) = 2 sum(max(p, 0)) - sum(|p|).
    # In fp64 that difference loses nothing.
    products = foreach("mul", xs, ys)
    absolute_sums = torch.stack(list(foreach("norm", products, 1, dtype=torch.float64)))
    foreach("clamp_min_", products, 0)
    positive_sums = torch.stack(list(foreach("norm", products, 1, dtype=torch.float64)))
    return (2 * positive_sums - absolute_sums).to(xs[0].dtype).unbind()
