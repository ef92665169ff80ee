"""How much KL the rounding of each matrix adds, to second order."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from functrain import parallel, random
from functrain._runtime.kernels import at_least_fp32
from functrain.errors import InputError
from functrain.losses import Batch
from functrain.losses._objectives import before_padding, layout
from functrain.models import Decoder, Model
from functrain.passes._calibration import Calibration
from functrain.passes._rounding import share_left_by_gptq
from functrain.passes._sampled import backward_on_sampled_labels, sum_over_batches
from functrain.quant import BlockQuantizer, Quantizer
from functrain.quant._block_types import SUPER_BLOCK
from functrain.quant._blocks import codebook_of
from functrain.random import Key
from functrain.tree import Params

_SAMPLED_ROWS = 32
_LEFT_BY_REFITS = 0.5
"""This share of a matrix's error remains after later matrices are refitted. No matrix follows the LM head."""


def sensitivities(model: Model, params: Params, windows: Sequence[Batch], progress: bool) -> dict[str, float]:
    """Return each matrix's sensitivity: the KL, in nats per token, that a relative squared rounding error of 1 adds.

    Multiplying the sensitivity by `relative_error` predicts the KL of a quantization type. The estimate is half the
    squared error of the matrix's outputs, weighted by the squared gradient of the loss at those outputs. The labels for
    that gradient are sampled from the model.
    """

    def measure(index: int) -> dict[str, Tensor]:
        return _column_costs(model, params, windows[index], random.fold_in(random.key(0), index))

    column_costs = sum_over_batches(measure, len(windows), "Weighing", progress)
    calibration = Calibration(model, params, windows)
    costs: dict[str, Tensor] = {}
    for index in range(len(model.blocks)):
        for name, statistics in calibration.of_block(params, index, gram=True).items():
            costs[name] = _LEFT_BY_REFITS * column_costs[name] @ share_left_by_gptq(statistics)

    # A further table of tokens is taken to cost what the embedding does. A tied embedding has the head's cost too.
    looked_up = ["embed", *(name for name in model.tables if name != "head")]
    costs |= dict.fromkeys(looked_up, _LEFT_BY_REFITS * column_costs["lookup"])
    head_statistics = calibration.of_head(params, gram=True)
    head = model.head_name
    costs[head] = costs.get(head, 0) + column_costs["head"] @ share_left_by_gptq(head_statistics)

    if not all(cost.isfinite() for cost in costs.values()):
        raise InputError("The gradients are not finite on the calibration data. Check the data and the weights.")
    return {name: float(cost) / (2 * head_statistics.tokens) for name, cost in parallel.from_first(costs).items()}


def _column_costs(model: Model, params: Params, batch: Batch, key: Key) -> dict[str, Tensor]:
    """Return, for each column of each matrix, the sum over tokens and rows of input^2 x gradient^2.

    Each row is weighted by its mean squared weight, since its rounding error grows in proportion. The embedding lookup
    has no input columns, so it gets a single cost under the key `lookup`.
    """
    device = model.placed_like(params).device
    real_tokens = before_padding(batch).to(device)
    inputs = batch["inputs"].to(device)
    costs: dict[str, Tensor] = {}

    def record(name: str, x: Tensor, row_mean_squares: Tensor, grad: Tensor) -> None:
        # Padding has no gradient, and so adds nothing. A MoE layer comes here once for each expert.
        squared_inputs = at_least_fp32(x.flatten(0, -2)).square()
        squared_grads = at_least_fp32(grad.flatten(0, -2)).square()
        costs[name] = costs.get(name, 0) + squared_grads @ row_mean_squares @ squared_inputs

    def watched_linear(params: Params, name: str, x: Tensor) -> Tensor:
        y = model.linear(params, name, x)
        if y.requires_grad:
            y.register_hook(partial(record, name, x.detach(), params[f"{name}.weight"].square().mean(1)))
        return y

    watched = model.with_linear(watched_linear)
    if isinstance(watched, Decoder):
        watched = replace(watched, compile=False)
    with torch.enable_grad():
        entered, context = model.enter(params, {"inputs": inputs} | layout(batch))
        hidden = embedded = entered.detach().requires_grad_()
        for index in range(len(model.blocks)):
            hidden = watched.block(params, index, hidden, context)
        features, head = model.head_inputs(params, hidden)
        factor = model.head_factor(params)
        last = model.head(params, hidden) if factor is None else features
    _, squared_logit_grads = backward_on_sampled_labels(last, factor, batch, key)

    squared_features = at_least_fp32(features.detach()[real_tokens]).square()
    # These gradients are summed over the vocabulary already, so one mean square stands for all rows.
    costs["head"] = squared_logit_grads[real_tokens] @ squared_features * head.square().mean()
    # The embedding may be scaled before the first block, so the size of a row is taken from what enters that.
    assert embedded.grad is not None
    by_token = embedded.grad.square().sum(-1) * entered.detach().square().mean(-1)
    costs["lookup"] = by_token[real_tokens].sum() if by_token.shape == real_tokens.shape else by_token.sum()
    return costs


def relative_error(weight: Tensor, type: str | Quantizer) -> float:
    """Return the squared rounding error as a share of the squared weights, measured on a few of the rows."""
    rows = weight[:: max(1, len(weight) // _SAMPLED_ROWS)]
    quantizer = BlockQuantizer(type) if isinstance(type, str) else type
    if codebook_of(quantizer):  # Its search is slow, so each row gives one super-block, and they take turns.
        super_blocks = rows.unflatten(1, (-1, SUPER_BLOCK))
        places = torch.arange(len(rows), device=rows.device)
        rows = super_blocks[places, places % super_blocks.shape[1]]
    rounded = quantizer.round(rows, quantizer.fit(rows))
    errors = (rounded - rows).square().sum(1) / rows.square().sum(1)
    return float(errors.nanmean().nan_to_num())  # a row of zeros does not count
