"""Named axes of each leaf, and the three operations that follow from them: `reduce`, `expand` and `take`.

A pattern names a leaf's dimensions as einops does. An axis that each layer has for itself carries the layer's number
after a dot; the part before the dot is its kind. `_` is a dimension that no other leaf shares. The leaves of nested
parameters go by the names of `tree.named`, and buffers can have axes too.

>>> axes = Axes({"up": "mlp.0 residual", "down": "residual mlp.0"})
>>> params = {"up": torch.ones(3, 2), "down": torch.ones(2, 3)}
>>> reduce(axes, params, "mlp")
{'mlp.0': tensor([4., 4., 4.])}
>>> take(axes, params, {"mlp.0": torch.tensor([0, 2])})["down"].shape
torch.Size([2, 2])
"""

import functools
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from functrain import parallel
from functrain.errors import InputError
from functrain.parallel._shards import spread
from functrain.tree import Params, map_named, named

__all__ = ["Axes", "expand", "reduce", "resized", "sizes", "take"]


@dataclass(frozen=True)
class Axes:
    """The axes of a tree's leaves. A decoder's are `model.axes`."""

    patterns: Mapping[str, str]
    """Leaf name to pattern, such as `"(kv_heads.3 group.3 head_dim) residual"`."""
    known: Mapping[str, int] = field(default_factory=dict)
    """Sizes that shapes alone cannot tell, such as the head size."""
    uncuttable: Mapping[str, str] = field(default_factory=dict)
    """Kinds of axis whose units cannot be removed, each with the reason."""

    @functools.cached_property
    def dims(self) -> dict[str, list[list[str]]]:
        """For each leaf, the axes that make up each of its dimensions."""
        return {
            name: [
                [f"_.{name}.{place}" if axis == "_" else axis for axis in dim.strip("()").split()]
                for place, dim in enumerate(re.findall(r"\([^)]*\)|\S+", pattern))
            ]
            for name, pattern in self.patterns.items()
        }

    def of_kind(self, kind: str) -> list[str]:
        """The axes of one kind, in the order of declaration."""
        every = dict.fromkeys(axis for dims in self.dims.values() for dim in dims for axis in dim)
        found = [axis for axis in every if kind_of(axis) == kind]
        if not found:
            raise InputError(
                f"No axis is called {kind!r}. There are: {', '.join(sorted(set(map(kind_of, every)) - {'_'}))}."
            )
        return found

    def leaves_on(self, kind: str) -> list[str]:
        """The names of the leaves that have an axis of this kind."""
        wanted = set(self.of_kind(kind))
        return [name for name, dims in self.dims.items() if any(wanted.intersection(dim) for dim in dims)]

    def require_cuttable(self, kind: str) -> None:
        if kind in self.uncuttable:
            kinds = dict.fromkeys(kind_of(axis) for dims in self.dims.values() for dim in dims for axis in dim)
            others = ", ".join(own for own in kinds if own not in {*self.uncuttable, "_", "vocab", "positions"})
            raise InputError(
                f"This model's {kind} axis cannot be pruned: {self.uncuttable[kind]}. These can: {others}."
            )


def kind_of(axis: str) -> str:
    return axis.partition(".")[0]


def sizes(axes: Axes, tree: Params) -> dict[str, int]:
    """The size of each axis that the shapes in `tree` determine."""
    found = dict(axes.known)
    dims = [
        (dim, size)
        for name, leaf in named(tree).items()
        if name in axes.dims
        for dim, size in zip(axes.dims[name], leaf.shape, strict=True)
    ]
    # Simple dimensions go first, so that each compound one has a single unknown left.
    for dim, size in sorted(dims, key=lambda pair: len(pair[0])):
        unknown = [axis for axis in dim if axis not in found]
        if len(unknown) == 1:
            found[unknown[0]] = size // math.prod(found[axis] for axis in dim if axis in found)
    return found


def require_fitting(axes: Axes, leaves: Params) -> None:
    """Raise unless the patterns describe these leaves, which are by name."""
    own = {name: leaf for name, leaf in leaves.items() if name in axes.dims}
    if wrong := [name for name, leaf in own.items() if leaf.ndim != len(axes.dims[name])]:
        raise InputError(
            f"{wrong[0]} has shape {tuple(own[wrong[0]].shape)}, and the axes {axes.patterns[wrong[0]]!r}."
        )
    size_of = sizes(axes, own)
    for name, leaf in own.items():
        if unknown := [axis for dim in axes.dims[name] for axis in dim if axis not in size_of]:
            raise InputError(f"No shape tells the size of the axis {unknown[0]}. Give it in `known`.")
        if (expected := shape(axes, name, size_of)) != leaf.shape:
            raise InputError(
                f"{name} has shape {tuple(leaf.shape)}, and by the other leaves its axes {axes.patterns[name]!r} make "
                f"{expected}. Write _ for a dimension that it does not share."
            )


def shape(axes: Axes, name: str, size_of: Mapping[str, int]) -> tuple[int, ...]:
    return tuple(math.prod(size_of[axis] for axis in dim) for dim in axes.dims[name])


def reduce(axes: Axes, tree: Params, kind: str) -> dict[str, Tensor]:
    """For each axis of this kind, one number a unit: the sum of all the entries in `tree` that belong to it."""
    tree, size_of, totals = named(tree), sizes(axes, tree), dict[str, Tensor]()
    for name in axes.leaves_on(kind):
        if name not in tree:
            continue
        flat = [axis for dim in axes.dims[name] for axis in dim]
        leaf = parallel.whole(tree[name]).reshape([size_of[axis] for axis in flat])
        for place, axis in enumerate(flat):
            if kind_of(axis) == kind:
                others = [other for other in range(leaf.ndim) if other != place]
                totals[axis] = totals.get(axis, 0) + (leaf.sum(others) if others else leaf)
    return totals


def flags_by_dim(axes: Axes, flags: Mapping[str, Tensor], name: str, size_of: Mapping[str, int]) -> dict[int, Tensor]:
    """For each dimension of a leaf that `flags` touches, one flag for each of its entries."""
    found: dict[int, Tensor] = {}
    for place, dim in enumerate(axes.dims.get(name, ())):
        for inner, axis in enumerate(dim):
            if axis in flags:
                each = _along(flags[axis], inner, len(dim)).expand([size_of[other] for other in dim]).reshape(-1)
                found[place] = found[place] & each if place in found else each
    return found


def _along(vector: Tensor, dim: int, ndim: int) -> Tensor:
    return vector.reshape([-1 if place == dim else 1 for place in range(ndim)])


def expand(axes: Axes, flags: Mapping[str, Tensor], tree: Params) -> Params:
    """For each leaf on a flagged axis, flags that broadcast against it: true where all of an entry's units are.

    `flags` has a boolean for each unit of some axes.
    """
    size_of, found = sizes(axes, tree), dict[str, Tensor]()
    for name, leaf in named(tree).items():
        if by_dim := flags_by_dim(axes, flags, name, size_of):
            along = (_along(each, dim, leaf.ndim) for dim, each in by_dim.items())
            found[name] = spread(functools.reduce(torch.logical_and, along), leaf)
    return found


def take(axes: Axes, tree: Params, indices: Mapping[str, Tensor]) -> Params:
    """Keep only the listed units of each listed axis, in every leaf.

    `indices` maps an axis to the places of the units that stay.
    """
    take_from = taker(axes, tree, indices)
    taken: Params = map_named(take_from, tree)
    return taken


def resized(axes: Axes, tree: Params, size_of: Mapping[str, int]) -> Params:
    """The shapes that `tree` would have with these sizes of its axes, as leaves on the meta device.

    `size_of` maps axes to their new sizes, and any other axis keeps its own.
    """
    wanted = sizes(axes, tree) | dict(size_of)
    return {name: torch.empty(shape(axes, name, wanted), device="meta") for name in tree if name in axes.dims}


def taker(axes: Axes, params: Params, indices: Mapping[str, Tensor]) -> Callable[[str, Tensor], Tensor]:
    """`take` for one leaf at a time, of any tree that is shaped like `params`."""
    size_of = sizes(axes, params)

    def take_from(name: str, leaf: Tensor) -> Tensor:
        touched = any(axis in indices for dim in axes.dims.get(name, ()) for axis in dim)
        kept: Tensor = parallel.on_whole(functools.partial(taken, name), leaf) if touched else leaf
        return kept

    def taken(name: str, leaf: Tensor) -> Tensor:
        for place, dim in enumerate(axes.dims.get(name, ())):
            for inner, axis in enumerate(dim):
                if axis in indices:
                    parts = [len(indices[a]) if a in indices and i < inner else size_of[a] for i, a in enumerate(dim)]
                    kept = leaf.unflatten(place, parts).index_select(place + inner, indices[axis])
                    leaf = kept.flatten(place, place + len(dim) - 1)
        return leaf

    return take_from


def pad(axes: Axes, tree: Params, size_of: Mapping[str, int]) -> Params:
    """Grow the listed axes with trailing zeros: the reverse of taking their leading units."""
    now = sizes(axes, tree)
    wanted = {**now, **size_of}

    def grow(name: str, leaf: Tensor) -> Tensor:
        flat = [axis for dim in axes.dims.get(name, ()) for axis in dim]
        margins = [margin for axis in reversed(flat) for margin in (0, wanted[axis] - now[axis])]
        if not any(margins):
            return leaf
        inner, outer = [now[axis] for axis in flat], shape(axes, name, wanted)
        grown: Tensor = parallel.on_whole(
            lambda x: torch.nn.functional.pad(x.reshape(inner), margins).reshape(outer), leaf
        )
        return grown

    return {name: grow(name, leaf) for name, leaf in tree.items()}
