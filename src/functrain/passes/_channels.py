"""A branch's channels are the inputs of its writer.

An MLP's channels are its neurons. Attention's are laid out as (KV groups, heads in a group, channels of a head).
"""

import torch
from torch import Tensor

from functrain import parallel
from functrain.axes import Axes, sizes
from functrain.models import Branch, Model
from functrain.models._wrapped.mlps import HALVES
from functrain.tree import Params


def branches_by_block(model: Model) -> list[list[Branch]]:
    """Return each block's branches whose channels have axes, in the order in which they run."""

    def written_by(name: str) -> list[Branch]:
        branch = model.branch_of(name)
        return [branch] if branch and branch.axes and branch.writer == name else []

    names = [[name for group in groups for name in group.matrices] for groups in model.blocks]
    return [[branch for name in of_block for branch in written_by(name)] for of_block in names]


def branches_of(model: Model) -> list[Branch]:
    return [branch for of_block in branches_by_block(model) for branch in of_block]


def number_of(axis: str) -> str:
    """Return what follows the kind in an axis's name. The scores and the other axes of its branch have that too."""
    return axis.partition(".")[2]


def weights_of(branch: Branch) -> list[str]:
    """Return the names of the branch's weight leaves, with the writer's last."""
    return [f"{name}.weight" for name in (*branch.readers, branch.writer)]


def shape_of(axes: Axes, branch: Branch, params: Params) -> list[int]:
    """Return the shape in which the branch's channels are laid out."""
    size_of = sizes(axes, {name: params[name] for name in weights_of(branch)})
    return [size_of[axis] for axis in branch.axes]


def sum_by_channel(axes: Axes, branch: Branch, values: Params) -> Tensor:
    """Sum `values`, which are shaped like the weights, over each channel's reader rows and writer column.

    A row that several heads share is split evenly among them. A MoE branch gives (experts, neurons).
    """
    shape = shape_of(axes, branch, values)
    values = parallel.whole(values)
    *readers, writer = weights_of(branch)
    if branch.router:
        rows = torch.stack([_row_sums(axes, name, values, shape).view(-1, *shape) for name in readers]).sum(0)
        columns = values[writer].view(len(rows), -1, *shape).sum(1)
        return torch.add(rows, columns)

    total: Tensor = values[writer].sum(0).view(shape)
    for name in readers:
        # Keys and values lack the axis of a group's heads.
        row_axes = axes.dims[name][0]
        row_shape = [size if axis in row_axes else 1 for axis, size in zip(branch.axes, shape, strict=True)]
        rows = _row_sums(axes, name, values, shape).view(row_shape)
        total = total + rows * (rows.numel() / total.numel())
    return total


def _row_sums(axes: Axes, name: str, values: Params, shape: list[int]) -> Tensor:
    """Sum each row of a reader. If it has both the gate and the up projection, add a neuron's two rows."""
    sums = values[name].sum(1)
    row_axes = axes.dims[name][0]
    if HALVES not in row_axes:
        return sums
    distance = 1 if row_axes[-1] == HALVES else shape[0]
    return sums.view(-1, 2, distance).sum(1).flatten()


def head_scores(channel_scores: Tensor) -> Tensor:
    """Return each head's score, which is mean + (10 / d) max over its d channels (Shen et al., 2024)."""
    return channel_scores.mean(-1) + 10 / channel_scores.shape[-1] * channel_scores.amax(-1)
