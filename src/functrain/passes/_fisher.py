"""What each unit is worth: the Fisher information of a gate on it, which is twice the KL that its loss would cost."""

from collections.abc import Sequence
from dataclasses import fields
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from functrain import parallel, quant, random
from functrain._runtime.kernels import matmul
from functrain.errors import InputError
from functrain.losses import Batch
from functrain.losses._cross_entropy import at_least_fp32
from functrain.losses._objectives import before_padding, layout
from functrain.models import Branch, Decoder
from functrain.models._decoder.experts import probabilities, tokens_of
from functrain.passes._cut import shape_of
from functrain.passes._sampled import backward_on_sampled_labels, summed
from functrain.random import Key
from functrain.tree import Params


def fisher(
    model: Decoder, params: Params, windows: Sequence[Batch], *, key: Key | int = 0, progress: bool = False
) -> dict[str, Tensor]:
    """The sum over the tokens of `windows` of (activation x gradient)^2, with labels drawn from the model by `key`.

    The result has a score for each unit of every `mlp`, `kv_heads` and `group` axis; for each head, as (groups, heads)
    under `heads.N`; and for each of the `blocks`. A `residual` dimension scores, summed over all norms, its squared
    output times the squared gradient there.

    In a mixture, `neurons.N` has the scores of (experts, neurons), and `mlp.N` their sums over the experts. An expert
    scores what changes when its tokens go to the next best. `outputs.N` is the sum of its gated output's squared norm.
    """
    model, params = quant.unquantized(model, params)
    branches = [(index, branch) for index, block in enumerate(model.layout) for branch in block.branches]
    starts = list(accumulate((len(batch["inputs"]) for batch in windows), initial=0))

    def of_batch(place: int) -> dict[str, Tensor]:
        return _of_batch(model, params, windows[place], random.skip_rows(random.key(key), starts[place]))

    found: dict[str, Tensor] = parallel.from_first(summed(of_batch, len(windows), "Scoring", progress))
    if not found or not all(value.isfinite().all() for value in found.values()):
        raise InputError("The Fisher scores are not finite on the calibration data. Check the data and the weights.")
    scores = {"residual": sum((x[0] * x[1] for name, x in found.items() if name.endswith("norm")), torch.tensor(0))}
    scores["blocks"] = torch.stack([found[block.prefix] for block in model.layout])
    for index, branch in branches:
        own = found[branch.writer]
        if branch.kind == "attention":
            scores |= {f"heads.{index}": own, branch.axes[1]: own.sum(0)}
        scores[branch.axes[0]] = own.sum(1) if branch.kind == "attention" else own.sum(0) if branch.router else own
        if branch.router:
            scores |= {f"neurons.{index}": own, f"experts.{index}": found[branch.router][0]}
            scores[f"outputs.{index}"] = found[branch.router][1]
    return scores


def _of_batch(model: Decoder, params: Params, batch: Batch, key: Key) -> dict[str, Tensor]:
    """One backward pass, which reduces each gradient as it comes by and forms none for the weights."""
    found, by_token, device = dict[str, Tensor](), dict[str, Tensor](), params["embed.weight"].device
    by_matrix = {
        name: (block, b) for block in model.layout for b in block.branches for name in (b.readers[0], b.writer)
    }
    stacked = {name for name, (_, branch) in by_matrix.items() if branch.router}
    real = before_padding(batch).to(device)

    def note(name: str, x: Tensor, grad: Tensor) -> None:
        (block, branch), x, grad = by_matrix[name], at_least_fp32(x[real]), at_least_fp32(grad[real])
        if name != branch.writer:
            found[branch.norm or f"{name}.norm"] = torch.stack([x.square().sum(0), grad.square().sum(0)])
            return
        gates = (x * grad).unflatten(1, shape_of(model.axes, branch, params))
        found[name] = (gates.sum(-1) if branch.kind == "attention" else gates).square().sum(0)
        by_token[block.prefix] = by_token.get(block.prefix, 0) + gates.flatten(1).sum(1)

    def watching(params: Params, name: str, x: Tensor) -> Tensor:
        if name in by_matrix and name not in stacked:
            x.requires_grad_().register_hook(partial(note, name, x.detach()))
        return model.linear(params, name, x)

    def note_experts(own: Params, branch: Branch, x: Tensor, grad: Tensor) -> None:
        prefix, x, grad = by_matrix[branch.writer][0].prefix, at_least_fp32(x[real]), at_least_fp32(grad[real])
        found[branch.writer], found[branch.router], gates = _of_experts(model, own, branch, x, grad)
        by_token[prefix] = by_token.get(prefix, 0) + gates

    class Watched(type(model)):  # type: ignore[misc]
        def mixture(self, params: Params, branch: Branch, x: Tensor) -> Tensor:
            x.register_hook(partial(note, branch.readers[0], x.detach()))
            y: Tensor = super().mixture(params, branch, x)
            y.register_hook(partial(note_experts, params, branch, x.detach()))
            return y

    settings = {field.name: getattr(model, field.name) for field in fields(model)}
    kind: Any = Watched if stacked else type(model)
    watched = kind(**settings | {"linear": watching, "compile": False})
    with torch.enable_grad():
        hidden = watched.hidden(params, batch["inputs"].to(device), **layout(batch))
        features, head = model.head_inputs(params, hidden)
    slope, _ = backward_on_sampled_labels(features, head.detach(), batch, key)
    found["final_norm"] = torch.stack([at_least_fp32(x[real]).square().sum(0) for x in (features.detach(), slope)])
    return found | {prefix: gates.square().sum() for prefix, gates in by_token.items()}


def _of_experts(model: Decoder, params: Params, branch: Branch, x: Tensor, grad: Tensor) -> tuple[Tensor, ...]:
    """The scores of the neurons, the two of the experts, and each token's output x gradient."""
    assert model.config.mixture
    chances, gates = probabilities(params[f"{branch.router}.weight"], x), model.gates(params, branch, x)
    spare = chances.masked_fill(gates != 0, 0)  # of the expert that would take a removed one's place
    spare = torch.zeros_like(spare).scatter_(1, *reversed(spare.max(1, keepdim=True)))
    slopes, neurons, outputs = torch.zeros_like(gates), [], []
    for expert, (own, places) in enumerate(zip(model.experts(params, branch), tokens_of(gates + spare), strict=True)):
        writer, gate = own[f"{branch.writer}.weight"].to(x.dtype), gates[places, expert, None]
        channels = model.mix(own, branch, x[places])
        products = channels * matmul(grad[places], writer)
        slopes[places, expert] = products.sum(1)
        neurons.append((gate * products).square().sum(0))
        outputs.append(matmul(gate * channels, writer.T).square().sum())
    chosen, now = chances * (gates != 0), (gates * slopes).sum(1, keepdim=True)
    whole = (chosen + spare if model.config.mixture.renormalize else chances).sum(1, keepdim=True)
    without = (((chosen + spare) * slopes).sum(1, keepdim=True) - chosen * slopes) / (whole - chosen).clamp(min=1e-6)
    experts = ((without - now) * (gates != 0)).square().sum(0)
    return torch.stack(neurons), torch.stack([experts, torch.stack(outputs)]), now[:, 0]
