"""Scores of heads and neurons from the gradient of the next-token loss."""

from collections.abc import Iterable
from functools import partial

import torch
from torch import Tensor

from functrain import autodiff, parallel
from functrain._runtime.paged import is_paged
from functrain.errors import InputError
from functrain.losses import Batch, next_token
from functrain.models import Model
from functrain.passes._channels import branches_of, sum_by_channel, weights_of
from functrain.tree import Params


def taylor(model: Model, params: Params, batches: Iterable[Batch]) -> dict[str, Tensor]:
    """Return a score for each channel: the sum of G x |W| over the channel's weights W.

    G is the absolute value of the gradient of one sequence's mean loss, added up over all sequences.

    The scores of a branch stand under its `kv_heads` or `mlp` axis, and those of a MoE layer are (experts, neurons).
    Each gradient is reduced to channels at once, so G is never held.
    """
    if is_paged(params):
        params = parallel.whole(params)
    objective = next_token(model)
    branches = branches_of(model)
    weights = {name: params[name] for branch in branches for name in weights_of(branch)}

    def loss(weights: Params, sequence: Batch) -> tuple[Tensor, Tensor]:
        return objective(params | weights, sequence, None)

    sequences = [_row_of(batch, row) for batch in batches for row in range(len(batch["inputs"]))]
    # With sharded params, the gradient is summed over the ranks before its absolute value can be taken. So in that case
    # every rank runs every sequence.
    is_sharded = parallel.is_sharded(params)
    if not is_sharded:
        sequences = sequences[parallel.rank() :: parallel.size()]

    scores = {branch.axes[0]: torch.zeros_like(sum_by_channel(model.axes, branch, weights)) for branch in branches}
    for sequence in sequences:
        _, targets, grads = autodiff.value_and_grad(partial(loss, sequence=sequence), weights, first_order=True)
        for branch in branches:
            products = {name: (grads[name] * params[name]).abs() for name in weights_of(branch)}
            scores[branch.axes[0]] += sum_by_channel(model.axes, branch, products) / targets.clamp(min=1e-30)
    scores = {axis: total / parallel.size() for axis, total in scores.items()} if is_sharded else parallel.total(scores)

    for axis, total in scores.items():
        if not total.isfinite().all():
            raise InputError(f"The taylor scores of {axis} are not finite on the calibration data. Check the weights.")
    return scores


def _row_of(batch: Batch, row: int) -> Batch:
    return {name: leaf[row : row + 1] for name, leaf in batch.items()}
