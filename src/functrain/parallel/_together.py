"""These functions sum over the ranks, and keep them in agreement. Every rank must call them in the same order."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import wraps
from itertools import islice
from typing import Any, ParamSpec, TypeVar, cast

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

_BUCKET_BYTES = 1 << 25


def total(tree: Any, *, donate: bool = False) -> Any:
    """Sum each leaf over the ranks (an all-reduce). Many small leaves travel in one message.

    With `donate`, the sums overwrite the leaves. A sharded leaf has one value already, and is left as it is.
    """
    if size() == 1:
        return tree

    def writable(leaf: Tensor) -> Tensor:
        if is_sharded(leaf):
            return leaf
        return leaf.contiguous() if donate else _contiguous_copy(leaf)

    tree = optree.tree_map(writable, tree)
    unsharded = [leaf for leaf in optree.tree_leaves(tree) if not is_sharded(leaf)]
    for bucket in _buckets(unsharded):
        _all_reduce_(bucket)
    return tree


def _all_reduce_(leaves: list[Tensor]) -> None:
    """Sum contiguous leaves of one type over the ranks, in place and in one message."""
    if len(leaves) == 1:
        distributed.all_reduce(leaves[0])
        return
    flat_leaves = [leaf.view(-1) for leaf in leaves]
    message = torch.cat(flat_leaves)
    distributed.all_reduce(message)
    compat.foreach("copy_", flat_leaves, message.split([len(leaf) for leaf in flat_leaves]))


def _contiguous_copy(leaf: Tensor) -> Tensor:
    return leaf.detach().clone(memory_format=torch.contiguous_format)


def _buckets(leaves: list[Tensor]) -> Iterator[list[Tensor]]:
    """Group the leaves into messages, each of one type and of at most `_BUCKET_BYTES`, unless one leaf is larger."""
    leaves_by_type = defaultdict(list)
    for leaf in leaves:
        leaves_by_type[leaf.dtype].append(leaf)

    for leaves_of_one_type in leaves_by_type.values():
        bucket: list[Tensor] = []
        bucket_bytes = 0
        for leaf in leaves_of_one_type:
            if bucket and bucket_bytes + leaf.nbytes > _BUCKET_BYTES:
                yield bucket
                bucket = []
                bucket_bytes = 0
            bucket.append(leaf)
            bucket_bytes += leaf.nbytes
        yield bucket


def largest(tensor: Tensor) -> Tensor:
    """Return the maximum of each entry over the ranks."""
    if size() == 1:
        return tensor
    maximum = _contiguous_copy(tensor)
    distributed.all_reduce(maximum, distributed.ReduceOp.MAX)
    return maximum


def from_first(tree: Any) -> Any:
    """Give every rank the first rank's leaves (a broadcast).

    A decision between nearly equal values then comes out the same on all ranks, even on nodes that round differently.
    """
    if size() == 1:
        return tree

    def broadcast(leaf: Tensor) -> Tensor:
        copy = _contiguous_copy(leaf)
        distributed.broadcast(copy, 0)
        return copy

    return optree.tree_map(broadcast, tree)


def from_each(value: Item) -> list[Item]:
    """Return every rank's `value`, which is a small Python object, in the order of the ranks."""
    values = [value] * size()
    if size() > 1:
        distributed.all_gather_object(values, value)
    return values


def once(fn: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Make the first rank alone run `fn`, as a write to a file needs. The others wait, and get its result or error.

    Inside `fn` there is only one rank, so it cannot read the values of a sharded leaf.
    """

    @wraps(fn)
    def on_first_rank(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if size() == 1:
            return fn(*args, **kwargs)

        outcome: list[Any] = [None, None]  # This holds the result and the error.
        if rank() == 0:
            try:
                with alone():
                    outcome = [fn(*args, **kwargs), None]
            except (InputError, OSError) as caught:
                outcome = [None, caught]
        distributed.broadcast_object_list(outcome, 0)

        result, error = outcome
        if error is not None:
            raise error
        return cast(Result, result)

    return on_first_rank


def require_same(values: Mapping[str, Any], what: str) -> None:
    """Raise on every rank unless all ranks have the same `values`. The message calls them `what`, such as "options"."""
    first, *others = from_each(dict(values))
    for other_rank, other in enumerate(others, 1):
        for name in first | other:
            if first.get(name) != other.get(name):
                raise InputError(
                    f"The ranks were started with different {what}: {name} is {first.get(name)} on rank 0 and "
                    f"{other.get(name)} on rank {other_rank}. Give every rank the same."
                )


def in_turns(items: Iterable[Item], *, in_step: bool) -> Iterator[tuple[Item, bool]]:
    """Deal the items out to the ranks in turn, and yield `(item, counts)` for each of this rank's items.

    `counts` says whether the item's result should be counted. Set `in_step` if the work makes collective calls, such as
    gathering shards, so that all ranks must process equally many items. A rank that has no item in the last round then
    repeats another rank's item, with `counts` False.
    """
    remaining = iter(items)
    while True:
        this_round = list(islice(remaining, size()))
        if not this_round:
            return
        if rank() < len(this_round):
            yield this_round[rank()], True
        elif in_step:
            yield this_round[rank() % len(this_round)], False


def require_divisible(rows: int, count: int) -> None:
    """Raise unless a batch of `rows` splits evenly over `count` ranks."""
    if rows % count == 0:
        return
    below = rows - rows % count
    above = below + count
    suggestion = f"{below} or {above}" if below else str(above)
    raise InputError(
        f"A batch of {rows} rows cannot be split evenly over {count} ranks. Use a batch size that is a multiple "
        f"of {count}, such as {suggestion}."
    )
