"""Arithmetic on lists of tensors. A GPU gets one `foreach` call for many leaves; a CPU, which keeps a leaf in cache,
takes them one by one."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias, TypeVar

import torch
from torch import Tensor

from functrain._runtime.compat import foreach, functorch_active

Leaves: TypeAlias = Sequence[Tensor]
Item = TypeVar("Item")

BUCKET = 1 << 28  # entries in one call, which bounds its temporaries
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def buckets(items: Iterable[Item], leaf_of: Callable[[Item], Tensor]) -> Iterator[list[Item]]:
    """The items in order, as many at a time as their leaves' device should get."""
    bucket, size = list[Item](), 0
    for item in items:
        leaf = leaf_of(item)
        if bucket and (leaf.is_cpu or size + leaf.numel() > BUCKET):
            yield bucket
            bucket, size = [], 0
        bucket.append(item)
        size += leaf.numel()
    if bucket:
        yield bucket


def apply(together: Callable[..., Leaves], apart: Callable[..., Tensor], *lists: Leaves) -> list[Tensor]:
    """`map(apart, *lists)`, by way of `together` on whole lists wherever that can serve."""
    first = lists[0]
    if not (first and isinstance(first[0], Tensor)) or first[0].is_cpu or functorch_active():
        return list(map(apart, *lists))
    found, groups = dict[int, Tensor](), defaultdict(list)
    for place, own in enumerate(zip(*lists, strict=True)):
        if _alike(own):
            groups[own[0].dtype, own[0].device].append(place)
        else:
            found[place] = apart(*own)
    for places in groups.values():
        for bucket in buckets(places, first.__getitem__):
            found.update(zip(bucket, together(*([each[place] for place in bucket] for each in lists)), strict=True))
    return [found[place] for place in range(len(first))]


def _alike(leaves: tuple[Any, ...]) -> bool:
    first = leaves[0]
    for leaf in leaves:
        if type(leaf) is not Tensor or leaf.requires_grad or leaf.dtype != first.dtype or leaf.shape != first.shape:
            return False
    return not first.is_complex()


def scaled(xs: Leaves, a: float | Tensor) -> Leaves:
    """a x, with a scalar `a` that may be on the device."""
    if not isinstance(a, Tensor):
        return foreach("mul", xs, a)
    a = a.to(xs[0].dtype)
    return [x * a for x in xs] if a.ndim or a.requires_grad else foreach("mul", xs, a)


def add_scaled_(targets: Leaves, xs: Leaves, a: Tensor, times: float = 1.0) -> None:
    """target += times a x"""

    def together(targets: Leaves, xs: Leaves) -> Leaves:
        foreach("add_", targets, scaled(xs, a), alpha=times)
        return targets

    apply(together, lambda target, x: target.addcmul_(x, a.to(x.dtype), value=times), targets, xs)


def lerp_(targets: Leaves, xs: Leaves, share: Tensor) -> None:
    """target += share (x - target)"""

    def together(targets: Leaves, xs: Leaves) -> Leaves:
        add_scaled_(targets, foreach("sub", xs, targets), share)
        return targets

    apply(together, lambda target, x: target.lerp_(x, share.to(x.dtype)), targets, xs)


def selected(condition: Tensor, xs: Leaves, ys: Leaves) -> Leaves:
    """x if `condition`, else y. No `foreach` does that, but multiplying the bits by 0 and 1 does, for a NaN too."""
    if condition.ndim:
        return [torch.where(condition, x, y) for x, y in zip(xs, ys, strict=True)]
    dtype, bits = xs[0].dtype, _BITS[xs[0].itemsize]
    found = scaled([x.view(bits) for x in xs], condition)
    foreach("add_", found, scaled([y.view(bits) for y in ys], ~condition))
    return [leaf.view(dtype) for leaf in found]


def zero_unless_(condition: Tensor, xs: Leaves) -> None:
    """Even where x is not finite."""
    bits = _BITS[xs[0].itemsize]
    foreach("mul_", [x.view(bits) for x in xs], condition.to(bits))


def dots(xs: Leaves, ys: Leaves) -> Leaves:
    """The inner product of each pair of fp32 or fp64 leaves."""
    if all(x is y for x, y in zip(xs, ys, strict=True)):
        return torch.stack(list(foreach("norm", xs))).square().unbind()
    # No `foreach` sums. But sum p = 2 sum max(p, 0) - sum |p|, and in fp64 that difference loses nothing.
    products = foreach("mul", xs, ys)
    whole = torch.stack(list(foreach("norm", products, 1, dtype=torch.float64)))
    foreach("clamp_min_", products, 0)
    positive = torch.stack(list(foreach("norm", products, 1, dtype=torch.float64)))
    return (2 * positive - whole).to(xs[0].dtype).unbind()
