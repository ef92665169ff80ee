"""Maths on pytrees of tensors.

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

# BLAS adds up an fp32 dot product in fp32: over 38M entries it was off by 6e-4, and `Tensor.norm` by 3e-3.
_DOT_CHUNK = 1 << 20
_SMALL_LEAF = 1 << 16  # up to here a temporary product costs less than a call to BLAS, above all under `vmap`


def map(fn: Callable[..., Any], tree: Tree, *rest: Tree) -> Tree:
    """`fn` of the matching leaves of the trees. `rest` are further trees of the same structure."""
    return optree.tree_map(fn, tree, *rest)


def leaves(tree: Tree) -> list[Tensor]:
    """In the order of the sorted keys."""
    return list(optree.tree_leaves(tree))


def map_named(fn: Callable[..., Any], tree: Tree, *rest: Tree) -> Tree:
    """Like `map`, with each leaf's name as the first argument. `fn` also gets the matching leaves of `rest`."""
    return optree.tree_map_with_accessor(lambda path, *found: fn(_name(path), *found), tree, *rest)


def named(tree: Tree) -> dict[str, Tensor]:
    """Leaves by name: the keys, fields and indices that lead to each, joined by `/`."""
    if type(tree) is dict and all(type(key) is str and isinstance(leaf, Tensor) for key, leaf in tree.items()):
        return dict(sorted(tree.items()))  # the usual case, without the cost of accessors
    paths, found, _ = optree.tree_flatten_with_accessor(tree)
    return {_name(path): leaf for path, leaf in zip(paths, found, strict=True)}


def _name(path: optree.PyTreeAccessor) -> str:
    return "/".join(str(entry.field if isinstance(entry, optree.NamedTupleEntry) else entry.entry) for entry in path)


_REQUIRED = object()


def find(tree: Tree, field: str, default: Any = _REQUIRED) -> Any:
    """The field of that name in the first NamedTuple that has one, at any depth.

    Where that has only some of the leaves, as under `optim.partition`, later ones fill in the others. If there is none,
    it returns `default` or else raises.
    """

    def holds(node: Any) -> bool:
        return field in getattr(node, "_fields", ())

    if found := [getattr(node, field) for node in optree.tree_leaves(tree, is_leaf=holds) if holds(node)]:
        return reduce(_filled_in, found)
    if default is _REQUIRED:
        raise KeyError(f"no NamedTuple in this tree has a field {field!r}")
    return default


def _filled_in(first: Tree, later: Tree) -> Tree:
    if isinstance(first, dict) and isinstance(later, dict) and not first.keys() & later.keys():
        return first | later
    shapes = [optree.tree_structure(own, none_is_leaf=True) for own in (first, later)]
    if shapes[0] != shapes[1]:
        return first
    return optree.tree_map(lambda a, b: b if a is None else a, first, later, none_is_leaf=True)


def describe(tree: Tree, most: int = 12) -> str:
    """A line for each leaf, with its name, shape and type. Of more than `most`, the middle ones are left out.

    >>> print(describe({"w": torch.zeros(2, 3), "n": torch.tensor(7)}))
    n: int64 = 7
    w: float32[2, 3]
    """

    def line(name: str, leaf: Any) -> str:
        label = f"{name}: " * bool(name)
        if not isinstance(leaf, Tensor) or type(leaf).__name__.startswith("Donated"):
            return f"{label}{leaf!r}"
        type_and_place = str(leaf.dtype).removeprefix("torch.") + f" on {leaf.device}" * (not leaf.is_cpu)
        readable = not leaf.ndim and leaf.is_cpu and not compat.functorch_active()
        return f"{label}{type_and_place}" + (f" = {leaf.item():.6g}" if readable else str(list(leaf.shape)))

    lines = [line(name, leaf) for name, leaf in named(tree).items()]
    gap = [f"... {len(lines) - most} more"]
    return "\n".join(
        lines if len(lines) <= most + 1 else lines[: most - most // 2] + gap + lines[len(lines) - most // 2 :]
    )


def short_repr(fields: Any) -> str:
    """For a NamedTuple of trees."""
    parts = [
        f"{name}=" + describe(part, 4).replace("\n", "\n    ")
        for name, part in fields._asdict().items()
        if leaves(part)
    ]
    return type(fields).__name__ + "(" + "".join(f"\n  {part}," for part in parts) + "\n)"


def normal_like(key: Key, tree: Tree) -> Tree:
    """Standard normal draws of each leaf's shape and type. Each leaf's depend on `key` and its name alone."""

    def draw(name: str, leaf: Tensor) -> Tree:
        own = random.fold_in(random.for_whole_batch(key).to(leaf.device), name)
        return parallel.like(random.normal(own, leaf.shape).to(leaf.dtype), leaf)

    return map_named(draw, tree)


def ravel(tree: Tree) -> tuple[Tensor, Callable[[Tensor], Tree]]:
    """All entries as one vector, and the function that turns such a vector back into a tree.

    >>> flat, unravel = ravel({"a": torch.zeros(2), "b": torch.ones(1, 1)})
    >>> unravel(flat + 1)
    {'a': tensor([1., 1.]), 'b': tensor([[2.]])}
    """
    found, structure = optree.tree_flatten(parallel.whole(tree))
    forms = [(leaf.shape, leaf.dtype) for leaf in found]

    def unravel(flat: Tensor) -> Tree:
        parts = flat.split([shape.numel() for shape, _ in forms])
        return structure.unflatten([x.reshape(shape).to(dtype) for x, (shape, dtype) in zip(parts, forms, strict=True)])

    return torch.cat([leaf.flatten() for leaf in found]), unravel


def size(tree: Tree) -> int:
    """The number of entries in all leaves."""
    return sum(leaf.numel() for leaf in leaves(tree))


def zeros_like(tree: Tree) -> Tree:
    """Zeros of each leaf's shape and type."""
    return map(torch.zeros_like, tree)


def stack(trees: list[Tree]) -> Tree:
    """One tree whose leaves have a new first axis, ready for `vmap`. The `trees` must have one structure."""
    return map(lambda *found: torch.stack(found), *trees)


def map_at_once(together: Callable[..., Sequence[Tensor]], apart: Callable[..., Any], x: Tree, *rest: Tree) -> Tree:
    """`map(apart, ...)`. On a GPU, lists of like leaves go to `together` instead."""
    found, structure = optree.tree_flatten(x)
    return structure.unflatten(foreach.apply(together, apart, found, *(structure.flatten_up_to(y) for y in rest)))


def entrywise(name: str, x: Tree, *rest: Tree) -> Tree:
    """`map` of the torch function of this name, which must have a `foreach` form."""
    return map_at_once(partial(compat.foreach, name), getattr(torch, name), x, *rest)


def add(x: Tree, y: Tree) -> Tree:
    """x + y"""
    return entrywise("add", x, y)


def sub(x: Tree, y: Tree) -> Tree:
    """x - y"""
    return entrywise("sub", x, y)


def mul(x: Tree, y: Tree) -> Tree:
    """x y, entry by entry"""
    return entrywise("mul", x, y)


def in_type_of(scalar: Scalar) -> Callable[[Tensor], Scalar]:
    """Gives `scalar` in a leaf's type, cast once. An fp64 learning rate would promote a leaf that has no axes."""
    cast = cache(scalar.to) if isinstance(scalar, Tensor) else lambda dtype: scalar
    return lambda leaf: cast(leaf.dtype)


def scale(a: Scalar, x: Tree) -> Tree:
    """a x"""
    factor = in_type_of(a)
    return map_at_once(lambda us: foreach.scaled(us, a), lambda leaf: leaf * factor(leaf), x)


def axpy(a: Scalar, x: Tree, y: Tree) -> Tree:
    """a x + y"""
    factor = in_type_of(a)
    return map_at_once(
        lambda us, vs: compat.foreach("add", foreach.scaled(us, a), vs), lambda u, v: u * factor(u) + v, x, y
    )


def lerp(x: Tree, y: Tree, share: Scalar) -> Tree:
    """x + share (y - x)"""
    weight = in_type_of(share)

    def together(us: list[Tensor], vs: list[Tensor]) -> Sequence[Tensor]:
        return axpy(share, sub(vs, us), us) if isinstance(share, Tensor) else compat.foreach("lerp", us, vs, share)

    return map_at_once(together, lambda u, v: torch.lerp(u, v, weight(u)), x, y)


def where(condition: Tensor, x: Tree, y: Tree) -> Tree:
    """x if `condition`, else y, with no branch."""
    return map_at_once(partial(foreach.selected, condition), partial(torch.where, condition), x, y)


def _safe_sqrt(x: Tensor) -> Tensor:
    """A square root whose derivative at zero is zero, not infinite."""
    zero = x == 0
    return torch.where(zero, 0.0, torch.where(zero, 1.0, x).sqrt())


def _dot(x: Tensor, y: Tensor) -> Tensor:
    if x.shape != y.shape:
        raise ValueError(f"an inner product needs leaves of one shape, not {tuple(x.shape)} and {tuple(y.shape)}")
    if not x.dtype == y.dtype == torch.float32:
        dtype = torch.promote_types(torch.promote_types(x.dtype, y.dtype), torch.float32)
        x, y = x.to(dtype), y.to(dtype)
    if x.numel() <= _SMALL_LEAF:
        return (x * y).sum()
    chunks = zip(x.flatten().split(_DOT_CHUNK), y.flatten().split(_DOT_CHUNK), strict=True)
    return torch.stack([torch.dot(u, v) for u, v in chunks]).sum()


def _dots(xs: list[Tensor], ys: list[Tensor]) -> Sequence[Tensor]:
    wide = xs[0].dtype in (torch.float32, torch.float64)
    return foreach.dots(xs, ys) if wide else [_dot(x, y) for x, y in zip(xs, ys, strict=True)]


def _over_all_rows(measure: Callable[..., Tree], x: Tree, *rest: Tree) -> Tree:
    """A measure of each leaf that adds up over rows. Of a sharded leaf, each rank measures its own."""
    if not parallel.is_sharded(x):
        return measure(x, *rest)

    def counted(found: Tensor, leaf: Tensor) -> Tensor:
        return found if parallel.is_sharded(leaf) or parallel.rank() == 0 else torch.zeros_like(found)

    own = (parallel.local(map(parallel.like, y, x)) for y in (x, *rest))
    return parallel.total(map(counted, measure(*own), x))


def nonzeros(tree: Tree) -> int:
    """The number of entries in all leaves that are not zero."""
    return int(sum(leaves(_over_all_rows(partial(map, torch.count_nonzero), tree))))


def inner_by_leaf(x: Tree, y: Tree) -> Tree:
    """The inner product of each pair of leaves."""
    return _over_all_rows(partial(map_at_once, _dots, _dot), x, y)


def inner(x: Tree, y: Tree) -> Tensor:
    """The inner product over all leaves, in at least fp32."""
    return torch.stack(leaves(inner_by_leaf(x, y))).sum()


def norm_by_leaf(x: Tree) -> Tree:
    """The L2 norm of each leaf."""
    return map_at_once(partial(compat.foreach, "sqrt"), _safe_sqrt, inner_by_leaf(x, x))


def norm(x: Tree) -> Tensor:
    """The L2 norm over all leaves."""
    return _safe_sqrt(inner(x, x))


def cosine(x: Tree, y: Tree) -> Tensor:
    """The cosine of the angle between two trees; 0 if either is zero."""
    lengths = norm(x) * norm(y)
    return inner(x, y) / torch.where(lengths == 0, 1.0, lengths)


def cosine_by_leaf(x: Tree, y: Tree) -> Tree:
    """`cosine` of each pair of leaves."""
    return map(cosine, x, y)


def fingerprint(tensors: Tree) -> str:
    """A hash of the shapes and leading entries of `tensors`. Of a float it takes the sign, which rounding keeps."""
    digest = hashlib.sha256()
    for name, leaf in named(tensors).items():
        lead = parallel.whole(torch.as_tensor(leaf)).flatten()[:4096]
        digest.update(repr((name, lead.numel(), (lead > 0 if lead.is_floating_point() else lead).tolist())).encode())
    return digest.hexdigest()[:16]


def checksum(tensors: Tree) -> str:
    """A hash of every bit of `tensors`, with their names, shapes and types."""
    digest = hashlib.sha256()
    for name, leaf in named(tensors).items():
        digest.update(repr((name, tuple(leaf.shape), leaf.dtype)).encode())
        digest.update(as_bytes(parallel.whole(leaf)))
    return digest.hexdigest()[:16]
