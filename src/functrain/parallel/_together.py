"""Sums over the ranks, and what they must agree on. Every rank makes the same calls here, in the same order."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import wraps
from itertools import islice
from typing import Any, ParamSpec, TypeVar

import optree
import torch
from torch import Tensor, distributed

from functrain._runtime import compat
from functrain.errors import InputError
from functrain.parallel._ranks import alone, rank, size
from functrain.parallel._shards import is_sharded

Item = TypeVar("Item")
Result = TypeVar("Result")
Arguments = ParamSpec("Arguments")

_BUCKET = 1 << 25  # bytes


def total(tree: Any, *, donate: bool = False) -> Any:
    """All-reduce: each leaf summed over the ranks, many small ones in one message; with `donate`, in its own memory.

    A sharded leaf has one value already, and is left as it is.
    """
    if size() == 1:
        return tree
    tree = optree.tree_map(lambda x: x if is_sharded(x) else x.contiguous() if donate else _copy(x), tree)
    for bucket in _buckets([leaf for leaf in optree.tree_leaves(tree) if not is_sharded(leaf)]):
        if len(bucket) == 1:
            distributed.all_reduce(bucket[0])
            continue
        flat = [leaf.view(-1) for leaf in bucket]
        distributed.all_reduce(joined := torch.cat(flat))
        compat.foreach("copy_", flat, joined.split([len(leaf) for leaf in flat]))
    return tree


def _copy(leaf: Tensor) -> Tensor:
    return leaf.detach().clone(memory_format=torch.contiguous_format)


def _buckets(leaves: list[Tensor]) -> Iterator[list[Tensor]]:
    for dtype in dict.fromkeys(leaf.dtype for leaf in leaves):
        bucket, held = list[Tensor](), 0
        for leaf in (leaf for leaf in leaves if leaf.dtype == dtype):
            if bucket and held + leaf.nbytes > _BUCKET:
                yield bucket
                bucket, held = [], 0
            bucket.append(leaf)
            held += leaf.nbytes
        yield bucket


def largest(tensor: Tensor) -> Tensor:
    """The maximum over the ranks of each entry."""
    if size() > 1:
        distributed.all_reduce(tensor := _copy(tensor), distributed.ReduceOp.MAX)
    return tensor


def from_first(tree: Any) -> Any:
    """Broadcast: the first rank's leaves, so that a near tie falls the same way on nodes that round differently."""

    def received(leaf: Tensor) -> Tensor:
        distributed.broadcast(leaf := _copy(leaf), 0)
        return leaf

    return tree if size() == 1 else optree.tree_map(received, tree)


def from_each(value: Item) -> list[Item]:
    """Every rank's small Python value, in the order of the ranks."""
    values = [value] * size()
    if size() > 1:
        distributed.all_gather_object(values, value)
    return values


def once(fn: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """`fn`, run by the first rank alone, as a write to a file must be. The others wait, and get its result or error.

    Inside, there is one rank. So give `fn` no sharded leaf whose values it reads.
    """

    @wraps(fn)
    def on_first(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if size() == 1:
            return fn(*args, **kwargs)
        outcome: list[Any] = [None, None]
        try:
            if rank() == 0:
                with alone():
                    outcome[0] = fn(*args, **kwargs)
        except (InputError, OSError) as error:
            outcome[1] = error
        distributed.broadcast_object_list(outcome, 0)
        result: Result = outcome[0]
        if outcome[1]:
            raise outcome[1]
        return result

    return on_first


def require_same(values: Mapping[str, Any], what: str) -> None:
    """Raise on every rank unless all have these same values, which are `what`, such as "options"."""
    first, *others = from_each(dict(values))
    for number, other in enumerate(others, 1):
        for name in (name for name in first | other if first.get(name) != other.get(name)):
            raise InputError(
                f"The ranks were started with different {what}: {name} is {first.get(name)} on rank 0 and "
                f"{other.get(name)} on rank {number}. Give every rank the same."
            )


def in_turns(items: Iterable[Item], *, in_step: bool) -> Iterator[tuple[Item, bool]]:
    """This rank's share of the items, each with True.

    With `in_step`, as gathers need, a rank that the last round leaves out repeats another's item, with False.
    """
    items = iter(items)
    while turn := list(islice(items, size())):
        if rank() < len(turn) or in_step:
            yield turn[rank() % len(turn)], rank() < len(turn)


def require_divisible(rows: int, count: int) -> None:
    """Raise unless a batch of `rows` splits evenly over `count` ranks."""
    if rows % count:
        below = rows - rows % count
        raise InputError(
            f"A batch of {rows} rows cannot be split evenly over {count} ranks. Use a batch size that is a multiple "
            f"of {count}, such as {' or '.join(str(n) for n in (below, below + count) if n)}."
        )
