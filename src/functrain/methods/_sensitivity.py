"""How much KL the rounding of each matrix adds, to second order."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from functrain import parallel, random
from functrain.errors import InputError
from functrain.losses import Batch
from functrain.losses._cross_entropy import at_least_fp32
from functrain.losses._objectives import before_padding, layout
from functrain.models import Decoder
from functrain.passes._calibration import Calibration
from functrain.passes._obs import share_left_by_gptq
from functrain.passes._sampled import backward_on_sampled_labels, summed
from functrain.quant import BlockQuantizer
from functrain.random import Key
from functrain.tree import Params

_SAMPLED_ROWS, _LOOKUP = 32, "lookup"
_LEFT_BY_REFITS = 0.5  # later matrices make up for about half of an error, and nothing comes after the head


def sensitivities(model: Decoder, params: Params, windows: Sequence[Batch], progress: bool) -> dict[str, float]:
    """For each matrix, the KL in nats a token if its rounding error were as large as its weights.

    That is half of the output error's square, weighted by the squared gradient there with labels from the model.
    """

    def of_batch(place: int) -> dict[str, Tensor]:
        return _by_column(model, params, windows[place], random.fold_in(random.key(0), place))

    columns = summed(of_batch, len(windows), "Weighing", progress)
    stream, found = Calibration(model, params, windows), dict[str, Tensor]()
    for index in range(len(model.layout)):
        for name, seen in stream.of_block(params, index, gram=True).items():
            found[name] = _LEFT_BY_REFITS * columns[name] @ share_left_by_gptq(seen)
    seen = stream.of_head(params, gram=True)
    found["embed"], head = _LEFT_BY_REFITS * columns[_LOOKUP], model.config.head_name
    found[head] = found.get(head, 0) + columns["head"] @ share_left_by_gptq(seen)
    if not all(value.isfinite() for value in found.values()):
        raise InputError("The gradients are not finite on the calibration data. Check the data and the weights.")
    return {name: float(value) / (2 * seen.tokens) for name, value in parallel.from_first(found).items()}


def _by_column(model: Decoder, params: Params, batch: Batch, key: Key) -> dict[str, Tensor]:
    """The sums over tokens of input^2 x gradient^2, with each row weighted by its mean square."""
    found, device = dict[str, Tensor](), params["embed.weight"].device
    real, inputs = before_padding(batch).to(device), batch["inputs"].to(device)

    def note(name: str, x: Tensor, sizes: Tensor, grad: Tensor) -> None:
        # Padding has no gradient. A mixture comes here once for each expert.
        x, grad = (at_least_fp32(own.flatten(0, -2)).square() for own in (x, grad))
        found[name] = found[name] + grad @ sizes @ x if name in found else grad @ sizes @ x

    def watching(params: Params, name: str, x: Tensor) -> Tensor:
        if (y := model.linear(params, name, x)).requires_grad:
            y.register_hook(partial(note, name, x.detach(), params[f"{name}.weight"].square().mean(1)))
        return y

    watched, context = replace(model, linear=watching, compile=False), model.context(params, inputs, **layout(batch))  # type: ignore[arg-type]
    with torch.enable_grad():
        x = entered = model.embed(params, inputs, context).detach().requires_grad_()
        for index in range(len(model.layout)):
            x = watched.block(params, index, x, context)
        features, head = model.head_inputs(params, x)
    _, at_logits = backward_on_sampled_labels(features, head.detach(), batch, key)
    assert entered.grad is not None
    found["head"] = at_logits[real] @ at_least_fp32(features.detach()[real]).square() * head.square().mean()
    sizes = parallel.whole(params["embed.weight"])[inputs[real]].square().mean(1) * model.config.embed_factor**2
    return found | {_LOOKUP: entered.grad[real].square().sum(1) @ sizes}


def relative_error(weight: Tensor, type: str) -> float:
    """The squared rounding error over the squared weights, on a few of the rows."""
    rows, quantizer = weight[:: max(1, len(weight) // _SAMPLED_ROWS)], BlockQuantizer(type)
    error = (quantizer.round(rows, quantizer.fit(rows)) - rows).square().sum(1) / rows.square().sum(1)
    return float(error.nanmean().nan_to_num())
