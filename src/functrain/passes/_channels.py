"""A branch's channels are the inputs of its writer.

An MLP's channels are its neurons. Attention's are laid out as (KV groups, heads in a group, channels of a head).
"""

import torch
from torch import Tensor

from functrain import parallel
from functrain.axes import Axes, sizes
from functrain.models import Branch
from functrain.tree import Params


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
        rows = torch.stack([values[name].sum(1).view(-1, *shape) for name in readers]).sum(0)
        columns = values[writer].view(len(rows), -1, *shape).sum(1)
        return torch.add(rows, columns)

    total: Tensor = values[writer].sum(0).view(shape)
    for name in readers:
        # Keys and values lack the axis of a group's heads.
        row_axes = axes.dims[name][0]
        row_shape = [size if axis in row_axes else 1 for axis, size in zip(branch.axes, shape, strict=True)]
        rows = values[name].sum(1).view(row_shape)
        total = total + rows * (rows.numel() / total.numel())
    return total


def head_scores(channel_scores: Tensor) -> Tensor:
    """Return each head's score, which is mean + (10 / d) max over its d channels (Shen et al., 2024)."""
    return channel_scores.mean(-1) + 10 / channel_scores.shape[-1] * channel_scores.amax(-1)
