"""This module does arithmetic on pytrees of tensors.

>>> x = {"a": torch.tensor([3.0]), "b": torch.tensor([4.0])}
>>> norm(x).item(), inner(x, scale(2.0, x)).item()
(5.0, 50.0)

Dicts flatten in sorted order, so never zip `leaves(tree)` with `tree.values()`.
"""

import hashlib
from collections.abc import Callable, Sequence
from functools import cache, partial, reduce
from typing import Any, TypeAlias

import optree
import torch
from torch import Tensor

from functrain import parallel, random
from functrain._runtime import compat, foreach
from functrain._runtime.paged import as_bytes
from functrain.random import Key

__all__ = [
    "Params",
    "Tree",
    "add",
    "axpy",
    "cosine",
    "cosine_by_leaf",
    "describe",
    "find",
    "inner",
    "inner_by_leaf",
    "leaves",
    "lerp",
    "map",
    "map_named",
    "mul",
    "named",
    "nonzeros",
    "norm",
    "norm_by_leaf",
    "normal_like",
    "ravel",
    "scale",
    "size",
    "stack",
    "sub",
    "where",
    "zeros_like",
]

Tree: TypeAlias = Any
Scalar: TypeAlias = float | Tensor
Params: TypeAlias = dict[str, Tensor]

_DOT_CHUNK = 1 << 20
"""A dot product takes this many entries at a time.

BLAS accumulates in fp32. Over 38M entries at once, `torch.dot` was off by 6e-4, and `Tensor.norm` by 3e-3.
"""
_SMALL_LEAF = 1 << 16
"""Up to this many entries, a temporary product costs less than a call to BLAS, above all under `vmap`."""
_FINGERPRINT_ENTRIES = 4096
_REQUIRED = object()


def map(fn: Callable[..., Any], tree: Tree, *rest: Tree) -> Tree:
    """Apply `fn` to the matching leaves of the trees. `rest` are further trees of the same structure."""
    return optree.tree_map(fn, tree, *rest)


def leaves(tree: Tree) -> list[Tensor]:
    """Return the leaves as a list. Those of a dict come in the order of its sorted keys."""
    return list(optree.tree_leaves(tree))


def map_named(fn: Callable[..., Any], tree: Tree, *rest: Tree) -> Tree:
    """Call `fn(name, leaf, ...)` for each leaf, as `map` does. `fn` also gets the matching leaves of `rest`."""
    return optree.tree_map_with_accessor(lambda path, *matching: fn(_name(path), *matching), tree, *rest)


def named(tree: Tree) -> dict[str, Tensor]:
    """Return the leaves by name. A name is the keys, fields and indices that lead to the leaf, joined by `/`."""
    if type(tree) is dict and all(type(key) is str and isinstance(leaf, Tensor) for key, leaf in tree.items()):
        return dict(sorted(tree.items()))  # This usual case avoids the cost of accessors.
    paths, flat, _ = optree.tree_flatten_with_accessor(tree)
    return {_name(path): leaf for path, leaf in zip(paths, flat, strict=True)}


def path_parts(path: optree.PyTreeAccessor) -> list[str]:
    """Return the keys, fields and indices that lead to a leaf."""
    return [str(entry.field if isinstance(entry, optree.NamedTupleEntry) else entry.entry) for entry in path]


def _name(path: optree.PyTreeAccessor) -> str:
    return "/".join(path_parts(path))


def find(tree: Tree, field: str, default: Any = _REQUIRED) -> Any:
    """Return the `field` of the first NamedTuple that has one of that name, at any depth.

    If the field covers only some of the parameters, as under `optim.partition`, the same field of later NamedTuples
    fills in the others. If no NamedTuple has the field, this returns `default`, or raises a `KeyError` if no default is
    given.
    """

    def has_field(node: Any) -> bool:
        return field in getattr(node, "_fields", ())

    nodes = optree.tree_leaves(tree, is_leaf=has_field)
    if values := [getattr(node, field) for node in nodes if has_field(node)]:
        return reduce(_filled_in, values)
    if default is _REQUIRED:
        raise KeyError(f"no NamedTuple in this tree has a field {field!r}")
    return default


def _filled_in(first: Tree, later: Tree) -> Tree:
    """Add to `first` the leaves that it lacks and `later` has, if the two are parts of one tree."""
    if isinstance(first, dict) and isinstance(later, dict) and first.keys().isdisjoint(later):
        return first | later
    if optree.tree_structure(first, none_is_leaf=True) != optree.tree_structure(later, none_is_leaf=True):
        return first
    return optree.tree_map(lambda leaf, other: other if leaf is None else leaf, first, later, none_is_leaf=True)


def describe(tree: Tree, most: int = 12) -> str:
    """Return a line for each leaf, with its name, type and shape. Beyond `most` lines, the middle ones are left out.

    >>> print(describe({"w": torch.zeros(2, 3), "n": torch.tensor(7)}))
    n: int64 = 7
    w: float32[2, 3]
    """
    lines = []
    for name, leaf in named(tree).items():
        description = _describe_leaf(leaf)
        lines.append(f"{name}: {description}" if name else description)

    left_out = len(lines) - most
    if left_out > 1:  # To leave out a single line would save nothing.
        shown_first = most - most // 2
        lines[shown_first : shown_first + left_out] = [f"... {left_out} more"]
    return "\n".join(lines)


def _describe_leaf(leaf: Any) -> str:
    if not isinstance(leaf, Tensor) or type(leaf).__name__.startswith("Donated"):
        return repr(leaf)
    dtype = str(leaf.dtype).removeprefix("torch.")
    if not leaf.is_cpu:
        return f"{dtype} on {leaf.device}{list(leaf.shape)}"
    if leaf.ndim == 0 and not compat.functorch_active():
        return f"{dtype} = {leaf.item():.6g}"
    return f"{dtype}{list(leaf.shape)}"


def short_repr(fields: Any) -> str:
    """Return a short `repr` for a NamedTuple of trees, with a few leaves of each field that has any."""
    lines = [f"{type(fields).__name__}("]
    for name, subtree in fields._asdict().items():
        if leaves(subtree):
            description = describe(subtree, most=4).replace("\n", "\n    ")
            lines.append(f"  {name}={description},")
    lines.append(")")
    return "\n".join(lines)


def normal_like(key: Key, tree: Tree) -> Tree:
    """Draw standard normal values of each leaf's shape and type. A leaf's draws depend on `key` and its name alone."""

    def draw(name: str, leaf: Tensor) -> Tree:
        leaf_key = random.fold_in(random.for_whole_batch(key).to(leaf.device), name)
        return parallel.like(random.normal(leaf_key, leaf.shape).to(leaf.dtype), leaf)

    return map_named(draw, tree)


def ravel(tree: Tree) -> tuple[Tensor, Callable[[Tensor], Tree]]:
    """Return all entries as one vector, and the function that turns such a vector back into a tree.

    >>> flat, unravel = ravel({"a": torch.zeros(2), "b": torch.ones(1, 1)})
    >>> unravel(flat + 1)
    {'a': tensor([1., 1.]), 'b': tensor([[2.]])}
    """
    whole_leaves, structure = optree.tree_flatten(parallel.whole(tree))
    shapes = [leaf.shape for leaf in whole_leaves]
    dtypes = [leaf.dtype for leaf in whole_leaves]

    def unravel(flat: Tensor) -> Tree:
        parts = flat.split([shape.numel() for shape in shapes])
        restored = [part.reshape(shape).to(dtype) for part, shape, dtype in zip(parts, shapes, dtypes, strict=True)]
        return structure.unflatten(restored)

    return torch.cat([leaf.flatten() for leaf in whole_leaves]), unravel


def size(tree: Tree) -> int:
    """Return the number of entries in all leaves."""
    return sum(leaf.numel() for leaf in leaves(tree))


def zeros_like(tree: Tree) -> Tree:
    """Return zeros of each leaf's shape and type."""
    return map(torch.zeros_like, tree)


def stack(trees: list[Tree]) -> Tree:
    """Stack `trees` of one structure into one tree whose leaves have a new first axis, ready for `vmap`."""
    return map(lambda *matching: torch.stack(matching), *trees)


def map_at_once(on_lists: Callable[..., Sequence[Tensor]], on_leaves: Callable[..., Any], x: Tree, *rest: Tree) -> Tree:
    """Return `map(on_leaves, x, *rest)`. On a GPU, `on_lists` computes the same for many leaves in one call."""
    x_leaves, structure = optree.tree_flatten(x)
    other_lists = [structure.flatten_up_to(other) for other in rest]
    return structure.unflatten(foreach.apply(on_lists, on_leaves, x_leaves, *other_lists))


def entrywise(name: str, x: Tree, *rest: Tree) -> Tree:
    """Map the torch function of this name over the trees. The function must have a `foreach` form."""
    return map_at_once(partial(compat.foreach, name), getattr(torch, name), x, *rest)


def add(x: Tree, y: Tree) -> Tree:
    """Return x + y."""
    return entrywise("add", x, y)


def sub(x: Tree, y: Tree) -> Tree:
    """Return x - y."""
    return entrywise("sub", x, y)


def mul(x: Tree, y: Tree) -> Tree:
    """Return the product of x and y, entry by entry."""
    return entrywise("mul", x, y)


def in_type_of(scalar: Scalar) -> Callable[[Tensor], Scalar]:
    """Return a function that gives `scalar` in a leaf's type, and casts it only once for each type.

    Without the cast, an fp64 learning rate would promote a leaf that has no axes to fp64.
    """
    if not isinstance(scalar, Tensor):
        return lambda leaf: scalar
    cast = cache(scalar.to)
    return lambda leaf: cast(leaf.dtype)


def scale(a: Scalar, x: Tree) -> Tree:
    """Return x times the scalar `a`."""
    factor_for = in_type_of(a)
    return map_at_once(lambda xs: foreach.scaled(xs, a), lambda leaf: leaf * factor_for(leaf), x)


def axpy(a: Scalar, x: Tree, y: Tree) -> Tree:
    """Return a x + y, for a scalar `a`."""
    factor_for = in_type_of(a)

    def on_lists(xs: list[Tensor], ys: list[Tensor]) -> Sequence[Tensor]:
        return compat.foreach("add", foreach.scaled(xs, a), ys)

    def on_leaves(x_leaf: Tensor, y_leaf: Tensor) -> Tensor:
        return x_leaf * factor_for(x_leaf) + y_leaf

    return map_at_once(on_lists, on_leaves, x, y)


def lerp(x: Tree, y: Tree, share: Scalar) -> Tree:
    """Return x + share (y - x)."""
    share_for = in_type_of(share)

    def on_lists(xs: list[Tensor], ys: list[Tensor]) -> Any:
        if isinstance(share, Tensor):
            return axpy(share, sub(ys, xs), xs)
        return compat.foreach("lerp", xs, ys, share)

    def on_leaves(x_leaf: Tensor, y_leaf: Tensor) -> Tensor:
        return torch.lerp(x_leaf, y_leaf, share_for(x_leaf))

    return map_at_once(on_lists, on_leaves, x, y)


def where(condition: Tensor, x: Tree, y: Tree) -> Tree:
    """Return x if `condition` is true and y otherwise, without branching on its value."""
    return map_at_once(partial(foreach.selected, condition), partial(torch.where, condition), x, y)


def _safe_sqrt(x: Tensor) -> Tensor:
    """Return the square root, with a derivative at zero that is zero instead of infinite."""
    is_zero = x == 0
    return torch.where(is_zero, 0.0, torch.where(is_zero, 1.0, x).sqrt())


def _dot(x: Tensor, y: Tensor) -> Tensor:
    if x.shape != y.shape:
        raise ValueError(f"an inner product needs leaves of one shape, not {tuple(x.shape)} and {tuple(y.shape)}")
    if x.dtype != torch.float32 or y.dtype != torch.float32:
        dtype = torch.promote_types(torch.promote_types(x.dtype, y.dtype), torch.float32)
        x = x.to(dtype)
        y = y.to(dtype)
    if x.numel() <= _SMALL_LEAF:
        return (x * y).sum()
    chunks = zip(x.flatten().split(_DOT_CHUNK), y.flatten().split(_DOT_CHUNK), strict=True)
    return torch.stack([torch.dot(x_chunk, y_chunk) for x_chunk, y_chunk in chunks]).sum()


def _dots(xs: list[Tensor], ys: list[Tensor]) -> Sequence[Tensor]:
    if xs[0].dtype in (torch.float32, torch.float64):
        return foreach.dots(xs, ys)
    return [_dot(x, y) for x, y in zip(xs, ys, strict=True)]


def _over_all_rows(measure: Callable[..., Tree], x: Tree, *rest: Tree) -> Tree:
    """Return `measure(x, *rest)`, for a measure that gives each leaf a number which is a sum over the leaf's rows.

    Sharded leaves need no gathering then: each rank measures its own rows, and the results are added up.
    """
    if not parallel.is_sharded(x):
        return measure(x, *rest)

    def counted_once(value: Tensor, leaf: Tensor) -> Tensor:
        # Every rank holds all of a leaf that is not sharded, so only the first rank's value counts.
        return value if parallel.is_sharded(leaf) or parallel.rank() == 0 else torch.zeros_like(value)

    local_rows = (parallel.local(map(parallel.like, operand, x)) for operand in (x, *rest))
    return parallel.total(map(counted_once, measure(*local_rows), x))


def nonzeros(tree: Tree) -> int:
    """Return the number of entries in all leaves that are not zero."""
    counts = _over_all_rows(partial(map, torch.count_nonzero), tree)
    return int(sum(leaves(counts)))


def inner_by_leaf(x: Tree, y: Tree) -> Tree:
    """Return the inner product of each pair of leaves."""
    return _over_all_rows(partial(map_at_once, _dots, _dot), x, y)


def inner(x: Tree, y: Tree) -> Tensor:
    """Return the inner product over all leaves, in at least fp32."""
    return torch.stack(leaves(inner_by_leaf(x, y))).sum()


def norm_by_leaf(x: Tree) -> Tree:
    """Return the L2 norm of each leaf."""
    return map_at_once(partial(compat.foreach, "sqrt"), _safe_sqrt, inner_by_leaf(x, x))


def norm(x: Tree) -> Tensor:
    """Return the L2 norm over all leaves."""
    return _safe_sqrt(inner(x, x))


def cosine(x: Tree, y: Tree) -> Tensor:
    """Return the cosine of the angle between two trees, or 0 if either is zero."""
    lengths = norm(x) * norm(y)
    return inner(x, y) / torch.where(lengths == 0, 1.0, lengths)


def cosine_by_leaf(x: Tree, y: Tree) -> Tree:
    """Return the `cosine` of each pair of leaves."""
    return map(cosine, x, y)


def fingerprint(tensors: Tree) -> str:
    """Hash the names and leading entries of `tensors`. Floats are hashed by sign only, which rounding preserves."""
    digest = hashlib.sha256()
    for name, leaf in named(tensors).items():
        leading = parallel.whole(torch.as_tensor(leaf)).flatten()[:_FINGERPRINT_ENTRIES]
        entries = (leading > 0).tolist() if leading.is_floating_point() else leading.tolist()
        digest.update(repr((name, len(entries), entries)).encode())
    return digest.hexdigest()[:16]


def checksum(tensors: Tree) -> str:
    """Hash every bit of `tensors`, with their names, shapes and types."""
    digest = hashlib.sha256()
    for name, leaf in named(tensors).items():
        digest.update(repr((name, tuple(leaf.shape), leaf.dtype)).encode())
        digest.update(as_bytes(parallel.whole(leaf)))
    return digest.hexdigest()[:16]
