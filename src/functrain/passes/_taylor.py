"""Scores of heads and neurons from the gradient."""

from collections.abc import Iterable
from functools import partial

from torch import Tensor

from functrain import autodiff, parallel
from functrain._runtime.paged import is_paged
from functrain.errors import InputError
from functrain.losses import Batch, next_token
from functrain.models import Decoder
from functrain.passes._cut import by_channel, weights_of
from functrain.tree import Params


def taylor(model: Decoder, params: Params, batches: Iterable[Batch]) -> dict[str, Tensor]:
    """For each `kv_heads` and `mlp` axis, its channels' sums of G |W|: G adds up each sequence's absolute gradient.

    Each gradient is reduced to channels at once, so G is never held. A mixture's are (experts, neurons).
    """
    branches, objective = [branch for block in model.layout for branch in block.branches], next_token(model)
    params = parallel.whole(params) if is_paged(params) else params
    scored = {name: params[name] for branch in branches for name in weights_of(branch)}
    totals = {branch.axes[0]: 0 * by_channel(model.axes, branch, scored) for branch in branches}
    rows = [(batch, row) for batch in batches for row in range(len(batch["inputs"]))]
    # A sharded gradient is summed over the ranks before its sign can go, so then all ranks take the same sequence.
    dealt = not parallel.is_sharded(params)

    def loss(own: Params, batch: Batch, row: int) -> tuple[Tensor, Tensor]:
        return objective(params | own, {name: leaf[row : row + 1] for name, leaf in batch.items()}, None)

    for batch, row in rows[parallel.rank() :: parallel.size()] if dealt else rows:
        _, weight, grads = autodiff.value_and_grad(partial(loss, batch=batch, row=row), scored, first_order=True)
        for branch in branches:
            products = {name: (grads[name] * params[name]).abs() for name in weights_of(branch)}
            totals[branch.axes[0]] += by_channel(model.axes, branch, products) / weight.clamp(min=1e-30)
    totals = parallel.total(totals) if dealt else {axis: total / parallel.size() for axis, total in totals.items()}
    if bad := [axis for axis, total in totals.items() if not total.isfinite().all()]:
        raise InputError(f"The taylor scores of {bad[0]} are not finite on the calibration data. Check the weights.")
    return totals
