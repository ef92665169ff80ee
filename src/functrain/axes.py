"""Each leaf has named axes, and three operations follow from them: `reduce`, `expand` and `take`.

A unit is one index along an axis, such as one neuron or one head.

A pattern names a leaf's dimensions as einops does. An axis that each layer has for itself carries the layer's number
after a dot. The part before the dot is its kind. `_` is a dimension that no other leaf shares. The leaves of nested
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
    """An `Axes` names the axes of a tree's leaves. A decoder's are `model.axes`."""

    patterns: Mapping[str, str]
    """This maps a leaf's name to its pattern, such as `"(kv_heads.3 group.3 head_dim) residual"`."""
    known: Mapping[str, int] = field(default_factory=dict)
    """This gives the sizes that shapes alone cannot tell, such as the head size."""
    uncuttable: Mapping[str, str] = field(default_factory=dict)
    """For each kind of axis whose units cannot be removed, this gives the reason why not."""
    unmaskable: Mapping[str, str] = field(default_factory=dict)
    """For each kind of axis whose units must be sliced out at once, this says why zeroing them would not do."""

    @functools.cached_property
    def dims(self) -> dict[str, list[list[str]]]:
        """This lists, for each dimension of each leaf, the axes that make it up."""
        return {name: _parse(name, pattern) for name, pattern in self.patterns.items()}

    def has(self, kind: str) -> bool:
        """Tell whether any axis is of this `kind`."""
        return kind in self._all_kinds()

    def of_kind(self, kind: str) -> list[str]:
        """Return the axes of one kind, in the order of declaration."""
        matching = [axis for axis in self._all_axes() if kind_of(axis) == kind]
        if not matching:
            kinds = sorted(set(self._all_kinds()) - {"_"})
            raise InputError(f"No axis is called {kind!r}. There are: {', '.join(kinds)}.")
        return matching

    def leaves_on(self, kind: str) -> list[str]:
        """Return the names of the leaves that have an axis of this kind."""
        matching = set(self.of_kind(kind))
        return [name for name in self.dims if matching.intersection(_axes_of_leaf(self, name))]

    def require_cuttable(self, kind: str) -> None:
        """Raise if the units of this kind of axis cannot be removed."""
        if kind in self.uncuttable:
            not_offered = {*self.uncuttable, "_", "vocab", "positions"}
            offered = ", ".join(other for other in self._all_kinds() if other not in not_offered)
            raise InputError(
                f"This model's {kind} axis cannot be pruned: {self.uncuttable[kind]}. These can: {offered or 'none'}."
            )

    def require_maskable(self, kind: str) -> None:
        """Raise unless zeroing the units of this `kind` of axis is the same as removing them."""
        self.require_cuttable(kind)
        if kind in self.unmaskable:
            raise InputError(f"This model's {kind} cannot be masked: {self.unmaskable[kind]}.")

    def _all_axes(self) -> list[str]:
        return list(dict.fromkeys(axis for name in self.dims for axis in _axes_of_leaf(self, name)))

    def _all_kinds(self) -> list[str]:
        return list(dict.fromkeys(kind_of(axis) for axis in self._all_axes()))


def _parse(name: str, pattern: str) -> list[list[str]]:
    """Split a leaf's pattern into dimensions, and each of those into axes. Each `_` becomes an axis of its own."""
    dims = []
    for dim, text in enumerate(re.findall(r"\([^)]*\)|\S+", pattern)):
        dims.append([f"_.{name}.{dim}" if axis == "_" else axis for axis in text.strip("()").split()])
    return dims


def _axes_of_leaf(axes: Axes, name: str) -> list[str]:
    """Return a leaf's axes in order, with compound dimensions taken apart. A leaf without a pattern has none."""
    return [axis for dim_axes in axes.dims.get(name, ()) for axis in dim_axes]


def kind_of(axis: str) -> str:
    """Return an axis's name without its layer number."""
    return axis.partition(".")[0]


def sizes(axes: Axes, tree: Params) -> dict[str, int]:
    """Return the size of each axis that the shapes in `tree` determine."""
    dimensions: list[tuple[list[str], int]] = []
    for name, leaf in named(tree).items():
        if name in axes.dims:
            dimensions += zip(axes.dims[name], leaf.shape, strict=True)
    # Simple dimensions go first, so that each compound one has a single unknown left.
    dimensions.sort(key=lambda dimension: len(dimension[0]))

    size_of = dict(axes.known)
    compound = [dimension for dimension in dimensions if len(dimension[0]) > 1]
    for dim_axes, dim_size in dimensions + compound:  # One compound dimension may have to wait for another.
        unknown = [axis for axis in dim_axes if axis not in size_of]
        if len(unknown) == 1:
            size_of[unknown[0]] = dim_size // math.prod(size_of[axis] for axis in dim_axes if axis in size_of)
    return size_of


def require_fitting(axes: Axes, leaves: Params) -> None:
    """Raise unless the patterns describe these leaves, which are given by name."""
    described = {name: leaf for name, leaf in leaves.items() if name in axes.dims}
    for name, leaf in described.items():
        if leaf.ndim != len(axes.dims[name]):
            raise InputError(f"{name} has shape {tuple(leaf.shape)}, and the axes {axes.patterns[name]!r}.")

    size_of = sizes(axes, described)
    for name, leaf in described.items():
        if unknown := [axis for axis in _axes_of_leaf(axes, name) if axis not in size_of]:
            raise InputError(f"No shape tells the size of the axis {unknown[0]}. Give it in `known`.")
        expected = shape(axes, name, size_of)
        if leaf.shape != expected:
            raise InputError(
                f"{name} has shape {tuple(leaf.shape)}, and by the other leaves its axes {axes.patterns[name]!r} make "
                f"{expected}. Write _ for a dimension that it does not share."
            )


def shape(axes: Axes, name: str, size_of: Mapping[str, int]) -> tuple[int, ...]:
    """Return the shape that a leaf has when its axes have these sizes."""
    return tuple(math.prod(size_of[axis] for axis in dim_axes) for dim_axes in axes.dims[name])


def reduce(axes: Axes, tree: Params, kind: str) -> dict[str, Tensor]:
    """Return a number for each unit of each axis of this kind: the sum of all entries in `tree` that belong to it."""
    by_name = named(tree)
    size_of = sizes(axes, tree)
    totals: dict[str, Tensor] = {}
    for name in axes.leaves_on(kind):
        if name not in by_name:
            continue
        leaf_axes = _axes_of_leaf(axes, name)
        leaf = parallel.whole(by_name[name]).reshape([size_of[axis] for axis in leaf_axes])
        for dim, axis in enumerate(leaf_axes):
            if kind_of(axis) == kind:
                other_dims = [other for other in range(leaf.ndim) if other != dim]
                by_unit = leaf.sum(other_dims) if other_dims else leaf
                totals[axis] = totals.get(axis, 0) + by_unit
    return totals


def flags_by_dim(axes: Axes, flags: Mapping[str, Tensor], name: str, size_of: Mapping[str, int]) -> dict[int, Tensor]:
    """Return a flag for each index of each dimension of a leaf that contains one of the axes in `flags`."""
    by_dim: dict[int, Tensor] = {}
    for dim, dim_axes in enumerate(axes.dims.get(name, ())):
        for position, axis in enumerate(dim_axes):
            if axis in flags:
                axis_sizes = [size_of[other] for other in dim_axes]
                by_index = _along(flags[axis], position, len(dim_axes)).expand(axis_sizes).reshape(-1)
                by_dim[dim] = by_dim[dim] & by_index if dim in by_dim else by_index
    return by_dim


def _along(vector: Tensor, dim: int, ndim: int) -> Tensor:
    """Reshape a vector so that it runs along `dim` of `ndim` dimensions, and broadcasts along the others."""
    return vector.reshape([-1 if other == dim else 1 for other in range(ndim)])


def expand(axes: Axes, flags: Mapping[str, Tensor], tree: Params) -> Params:
    """Turn flags for units into flags for entries. An entry's flag is true if those of all its units are.

    `flags` has a boolean for each unit of some axes. For each leaf on one of those axes, the result has a tensor that
    broadcasts against the leaf.
    """
    size_of = sizes(axes, tree)
    entry_flags: Params = {}
    for name, leaf in named(tree).items():
        if by_dim := flags_by_dim(axes, flags, name, size_of):
            broadcastable = (_along(by_index, dim, leaf.ndim) for dim, by_index in by_dim.items())
            entry_flags[name] = spread(functools.reduce(torch.logical_and, broadcastable), leaf)
    return entry_flags


def take(axes: Axes, tree: Params, indices: Mapping[str, Tensor]) -> Params:
    """Keep only the listed units of each listed axis, in every leaf.

    `indices` maps an axis to the indices of the units that stay.
    """
    taken: Params = map_named(taker(axes, tree, indices), tree)
    return taken


def taker(axes: Axes, params: Params, indices: Mapping[str, Tensor]) -> Callable[[str, Tensor], Tensor]:
    """Return `take` as a function of one leaf's name and value, for any tree that is shaped like `params`."""
    size_of = sizes(axes, params)

    def take_from_whole(name: str, leaf: Tensor) -> Tensor:
        for dim, dim_axes in enumerate(axes.dims[name]):
            axis_sizes = [size_of[axis] for axis in dim_axes]
            for position, axis in enumerate(dim_axes):
                if axis in indices:
                    kept = leaf.unflatten(dim, axis_sizes).index_select(dim + position, indices[axis])
                    leaf = kept.flatten(dim, dim + len(dim_axes) - 1)
                    axis_sizes[position] = len(indices[axis])
        return leaf

    def take_from(name: str, leaf: Tensor) -> Tensor:
        if not any(axis in indices for axis in _axes_of_leaf(axes, name)):
            return leaf
        taken: Tensor = parallel.on_whole(functools.partial(take_from_whole, name), leaf)
        return taken

    return take_from


def resized(axes: Axes, tree: Params, size_of: Mapping[str, int]) -> Params:
    """Return leaves on the meta device, in the shapes that `tree` would have with other sizes of its axes.

    `size_of` maps axes to their new sizes, and any other axis keeps its size.
    """
    new_size_of = sizes(axes, tree) | dict(size_of)
    return {name: torch.empty(shape(axes, name, new_size_of), device="meta") for name in tree if name in axes.dims}


def pad(axes: Axes, tree: Params, size_of: Mapping[str, int]) -> Params:
    """Grow the axes in `size_of` with trailing zeros. This is the reverse of taking their leading units."""
    old_size_of = sizes(axes, tree)
    new_size_of = old_size_of | dict(size_of)

    def pad_leaf(name: str, leaf: Tensor) -> Tensor:
        leaf_axes = _axes_of_leaf(axes, name)
        # torch takes the padding before and after each dimension, starting from the last dimension.
        padding = []
        for axis in reversed(leaf_axes):
            padding += [0, new_size_of[axis] - old_size_of[axis]]
        if not any(padding):
            return leaf

        def pad_whole(whole: Tensor) -> Tensor:
            by_axis = whole.reshape([old_size_of[axis] for axis in leaf_axes])
            return torch.nn.functional.pad(by_axis, padding).reshape(shape(axes, name, new_size_of))

        padded: Tensor = parallel.on_whole(pad_whole, leaf)
        return padded

    return {name: pad_leaf(name, leaf) for name, leaf in tree.items()}
