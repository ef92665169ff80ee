"""Scores for channels: the inputs of the matrix that ends a branch. An attention branch's are (groups, heads, size)."""

from collections.abc import Iterable
from functools import partial

import torch
from torch import Tensor

from functrain import autodiff, parallel
from functrain.axes import Axes, sizes
from functrain.errors import InputError
from functrain.losses import Batch, next_token
from functrain.models import Decoder
from functrain.tree import Params


class Branch:
    """The leaves of the attention or the MLP of one layer, found from the axis that all of them share."""

    def __init__(self, axes: Axes, axis: str) -> None:
        self.axis, self._axes = axis, axes
        self.leaves = [name for name, dims in axes.dims.items() if any(axis in dim for dim in dims)]
        self.matrices = [name for name in self.leaves if len(axes.dims[name]) == 2]
        (self.last,) = (name for name in self.matrices if axis in axes.dims[name][1])
        self.channel_axes = axes.dims[self.last][1]

    def shape(self, params: Params) -> list[int]:
        size_of = sizes(self._axes, {name: params[name] for name in self.matrices})
        return [size_of[axis] for axis in self.channel_axes]

    def by_channel(self, like_params: Params) -> Tensor:
        """Each channel's sum over its rows and its column. A row that heads share is split evenly among them."""
        shape, like_params = self.shape(like_params), parallel.whole(like_params)
        total: Tensor = like_params[self.last].sum(0).view(shape)
        for name in (name for name in self.matrices if name != self.last):
            own = [n if a in self._axes.dims[name][0] else 1 for a, n in zip(self.channel_axes, shape, strict=True)]
            rows = like_params[name].sum(1).view(own)
            total = total + rows * (rows.numel() / total.numel())
        return total


def branches(axes: Axes) -> list[Branch]:
    """In the order of the model."""
    layers = zip(axes.of_kind("kv_heads"), axes.of_kind("mlp"), strict=True)
    return [Branch(axes, axis) for layer in layers for axis in layer]


def taylor(model: Decoder, params: Params, batches: Iterable[Batch]) -> dict[str, Tensor]:
    """For each `kv_heads` and `mlp` axis, its channels' sums of G |W|: G adds up each sequence's absolute gradient.

    Each gradient is reduced to channels at once, so G is never held.
    """
    every, objective = branches(model.axes), next_token(model)
    scored = {name: params[name] for branch in every for name in branch.matrices}
    totals = {
        b.axis: torch.zeros(b.shape(params), dtype=params[b.last].dtype, device=params[b.last].device) for b in every
    }
    rows = [(batch, row) for batch in batches for row in range(len(batch["inputs"]))]
    # A sharded gradient is summed over the ranks before its sign can go, so then all ranks take the same sequence.
    dealt = not parallel.is_sharded(params)

    def loss(own: Params, batch: Batch, row: int) -> tuple[Tensor, Tensor]:
        return objective(params | own, {name: leaf[row : row + 1] for name, leaf in batch.items()}, None)

    for batch, row in rows[parallel.rank() :: parallel.size()] if dealt else rows:
        _, weight, grads = autodiff.value_and_grad(partial(loss, batch=batch, row=row), scored, first_order=True)
        for branch in every:
            products = {name: (grads[name] * params[name]).abs() for name in branch.matrices}
            totals[branch.axis] += branch.by_channel(products) / weight.clamp(min=1e-30)
    totals = parallel.total(totals) if dealt else {axis: total / parallel.size() for axis, total in totals.items()}
    if bad := [axis for axis, total in totals.items() if not total.isfinite().all()]:
        raise InputError(f"The taylor scores of {bad[0]} are not finite on the calibration data. Check the weights.")
    return totals


def head_scores(channels: Tensor) -> Tensor:
    """mean + (10 / d) max over each head's d channels."""
    return channels.mean(-1) + 10 / channels.shape[-1] * channels.amax(-1)
