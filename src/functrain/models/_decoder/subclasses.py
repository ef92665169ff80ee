"""A subclass of the decoder may add leaves, rewire a branch, or replace a part of the forward pass."""

from collections.abc import Mapping
from dataclasses import replace

from functrain.axes import Axes, kind_of
from functrain.errors import InputError
from functrain.models._decoder.config import Config
from functrain.models._decoder.layout import Branch
from functrain.models._protocol import Group

BLOCK_METHODS = (
    "block",
    "attention",
    "mlp",
    "added",
    "normed",
    "channels",
    "mix",
    "write",
    "experts",
    "gates",
    "gated_sum",
    "mixture",
    "features",
)
"""If a subclass replaces one of these, the layout no longer says what each matrix reads, or where its output goes."""

CHAIN_METHODS = ("apply", "hidden", "through_blocks")
"""If a subclass replaces one of these, its blocks may no longer run one after the other."""

# A cut removes a branch's channels, so a dimension that has one of a branch's axes must be laid out like them.
_CHANNEL_KINDS = {"mlp", "kv_heads", "group"}
_CHANNEL_LAYOUTS = (
    ("mlp",),
    ("experts", "mlp"),
    ("kv_heads",),
    ("kv_heads", "group"),
    ("kv_heads", "head_dim"),
    ("kv_heads", "group", "head_dim"),
)


def with_new_leaves(plain: Axes, config: Config, new_leaves: Mapping[str, str]) -> Axes:
    """Return the axes with those of the `new_leaves`. A name that has `{i}` stands for one leaf in each block."""
    patterns = {}
    for name, pattern in new_leaves.items():
        for i in range(config.layers if "{i}" in name else 1):
            patterns[name.format(i=i)] = pattern.format(i=i) if "{i}" in name else pattern
    if taken := patterns.keys() & plain.patterns.keys():
        raise InputError(f"The decoder has a leaf called {min(taken)} already. Give the new one another name.")
    for name, dims in Axes(patterns).dims.items():
        for dim_axes in dims:
            kinds = tuple(map(kind_of, dim_axes))
            if _CHANNEL_KINDS.intersection(kinds) and kinds not in _CHANNEL_LAYOUTS:
                layouts = ", ".join(f"({' '.join(layout)})" for layout in _CHANNEL_LAYOUTS)
                raise InputError(f"No cut could follow the axes {patterns[name]!r} of {name}. Use one of {layouts}.")
    return replace(plain, patterns={**plain.patterns, **patterns})


def with_new_sizes(sizes: Mapping[str, int], axes: Axes, new_sizes: Mapping[str, int]) -> dict[str, int]:
    """Return the `sizes` of the decoder's axes, and those of the other `axes` from their kinds' `new_sizes`."""
    sizes = dict(sizes)
    for name, dims in axes.dims.items():
        for axis in (axis for dim_axes in dims for axis in dim_axes if axis not in sizes):
            if kind_of(axis) not in new_sizes:
                raise InputError(
                    f"The new leaf {name} has the axis {axis}, which the decoder lacks. Give its size in `new_sizes`. "
                    "An axis of one block is written as in mlp.{i}."
                )
            sizes[axis] = new_sizes[kind_of(axis)]
    return sizes


def checked_rewiring(usual: Branch, rewired: Branch, axes: Axes) -> Branch:
    """Return the rewired branch. A new `mix` may not be linear in the same reader, so no scale is folded into that."""
    if not isinstance(rewired, Branch):
        raise InputError(f"`rewired` must return a branch, also one that it leaves alone. It gave {rewired!r}.")
    if undeclared := [name for name in rewired.matrices if f"{name}.weight" not in axes.patterns]:
        raise InputError(f"A rewired branch has a matrix with no leaf. Declare {undeclared[0]}.weight in `new_leaves`.")
    return rewired if rewired.mix is usual.mix else rewired._replace(linear_in=None)


def cautious_groups(branch: Branch) -> tuple[Group, ...]:
    """Return a branch's groups without any claim that a replaced method could have made false.

    The readers may no longer share an input, no scale may fold into what comes before a matrix, and the writer's output
    may change on its way to the residual stream.
    """
    readers, writer = branch.groups
    writer = writer._replace(folds_into=None, residual_scale=None)
    if branch.router:  # The experts of a MoE layer all read the input of `mixture`.
        return readers._replace(folds_into=None), writer
    return *(Group((name,)) for name in branch.readers), writer
