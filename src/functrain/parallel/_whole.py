"""A leaf is whole, sharded over the ranks, or paged to disk. These functions let a caller ignore which it is."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from functrain._runtime import paged
from functrain.parallel._ranks import size
from functrain.parallel._shards import gather, is_sharded, shard


def whole(tree: Any) -> Any:
    """Return `tree` with every leaf as a plain tensor that is entirely in this process's memory.

    This does two things in turn. It all-gathers the leaves that are sharded over the ranks, and then it reads the
    leaves that are paged to disk. Any other leaf is returned as it is.

    If any leaf is sharded, every rank must make the call. The gradient of a gathered leaf is summed over the ranks,
    and each rank gets its own rows of that sum.
    """
    return paged.read(gather(tree))


def like(tree: Any, leaf: Tensor) -> Any:
    """Return `tree` held in the way that `leaf` is: sharded, paged or whole."""
    if is_sharded(leaf):
        return shard(tree)
    if isinstance(leaf, paged.Paged):
        return paged.page(tree, leaf.device)
    return whole(tree)


def on_whole(fn: Callable[..., Any], leaf: Tensor, *others: Any) -> Any:
    """Call `fn(leaf, *others)` on whole tensors, for work that needs more than one rank's rows.

    The result is sharded or paged if `leaf` is.
    """
    if isinstance(leaf, paged.Paged):
        return paged.deferred(lambda: fn(*paged.read((leaf, *others))))
    if size() == 1:
        return fn(leaf, *others)
    return like(fn(*whole((leaf, *others))), leaf)
