"""Fisher scores of units. A score is the Fisher information of a gate on the unit.

That is about twice the KL divergence that removing the unit would cause.

A gate is a factor of 1 on the unit's output. The loss's gradient by that factor is activation x gradient.
"""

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
from functrain.passes._channels import shape_of
from functrain.passes._sampled import backward_on_sampled_labels, sum_over_batches
from functrain.random import Key
from functrain.tree import Params


def fisher(
    model: Decoder, params: Params, windows: Sequence[Batch], *, key: Key | int = 0, progress: bool = False
) -> dict[str, Tensor]:
    """Return the sum over the tokens of `windows` of (activation x gradient)^2, with labels drawn from the model.

    `key` draws the labels. The result has a score for each unit of every `mlp`, `kv_heads` and `group` axis, and for
    each of the `blocks`. `heads.N` has the scores of single heads, as (groups, heads). A `residual` dimension scores
    its squared output times its squared gradient, summed over all norms.

    In a MoE layer, `neurons.N` has the scores of (experts, neurons), and `mlp.N` their sums over the experts.
    `experts.N` scores what changes when an expert's tokens go to their next best. `outputs.N` is the sum of the squared
    norm of each expert's gated output.
    """
    model, params = quant.unquantized(model, params)
    # A row's labels depend on its place among all rows, and so not on how the rows are batched.
    first_rows = list(accumulate((len(batch["inputs"]) for batch in windows), initial=0))

    def measure(index: int) -> dict[str, Tensor]:
        return _sums_of_batch(model, params, windows[index], random.skip_rows(random.key(key), first_rows[index]))

    sums: dict[str, Tensor] = parallel.from_first(sum_over_batches(measure, len(windows), "Scoring", progress))
    if not sums or not all(value.isfinite().all() for value in sums.values()):
        raise InputError("The Fisher scores are not finite on the calibration data. Check the data and the weights.")
    return _scores_by_axis(model, sums)


def _scores_by_axis(model: Decoder, sums: dict[str, Tensor]) -> dict[str, Tensor]:
    at_norms = [value for name, value in sums.items() if name.endswith("norm")]
    scores = {
        "residual": sum((outputs * grads for outputs, grads in at_norms), torch.tensor(0)),
        "blocks": torch.stack([sums[block.prefix] for block in model.layout]),
    }
    for index, block in enumerate(model.layout):
        for branch in block.branches:
            units = sums[branch.writer]
            if branch.kind == "attention":
                scores[f"heads.{index}"] = units
                scores[f"kv_heads.{index}"] = units.sum(1)
                scores[f"group.{index}"] = units.sum(0)
            elif branch.router:
                scores[f"neurons.{index}"] = units
                scores[f"mlp.{index}"] = units.sum(0)
                scores[f"experts.{index}"], scores[f"outputs.{index}"] = sums[branch.router]
            else:
                scores[f"mlp.{index}"] = units
    return scores


def _sums_of_batch(model: Decoder, params: Params, batch: Batch, key: Key) -> dict[str, Tensor]:
    """Run one backward pass. Hooks reduce each activation's gradient at once, and no weight gets a gradient."""
    device = params["embed.weight"].device
    recorder = _Recorder(model, params, real_tokens=before_padding(batch).to(device))
    with torch.enable_grad():
        hidden = recorder.watched_model().hidden(params, batch["inputs"].to(device), **layout(batch))
        features, head = model.head_inputs(params, hidden)
    grad, _ = backward_on_sampled_labels(features, head.detach(), batch, key)
    recorder.at_norm("final_norm", features.detach(), grad)
    return recorder.sums | {prefix: slopes.square().sum() for prefix, slopes in recorder.block_slopes.items()}


class _Recorder:
    """This accumulates the sums behind the scores, from hooks in one backward pass.

    A slope is the derivative of the loss with respect to a gate, which is a factor of 1 on some output.
    """

    def __init__(self, model: Decoder, params: Params, real_tokens: Tensor) -> None:
        self._model = model
        self._params = params
        self._real_tokens = real_tokens
        self._prefix_of = {branch.writer: block.prefix for block in model.layout for branch in block.branches}
        self.sums: dict[str, Tensor] = {}
        """It has the sums over the tokens, under the name of the norm, the writer or the router that they belong to."""
        self.block_slopes: dict[str, Tensor] = {}
        """It has each token's slope of a gate on a whole block, under the block's prefix."""

    def watched_model(self) -> Decoder:
        """Return the same model, whose forward pass leaves hooks that call this recorder."""
        model = self._model
        recorder = self
        hooks = {}
        for block in model.layout:
            for branch in block.branches:
                if not branch.router:
                    hooks[branch.readers[0]] = partial(self.at_norm, _norm_name(branch))
                    hooks[branch.writer] = partial(self._at_channels, branch)

        def linear(params: Params, name: str, x: Tensor) -> Tensor:
            if name in hooks:
                x.requires_grad_().register_hook(partial(hooks[name], x.detach()))
            return model.linear(params, name, x)

        class WatchedExperts(type(model)):  # type: ignore[misc]
            def mixture(self, params: Params, branch: Branch, x: Tensor) -> Tensor:
                x.register_hook(partial(recorder.at_norm, _norm_name(branch), x.detach()))
                y: Tensor = super().mixture(params, branch, x)
                y.register_hook(partial(recorder._at_experts, params, branch, x.detach()))
                return y

        model_class: Any = WatchedExperts if model.routers else type(model)
        settings = {field.name: getattr(model, field.name) for field in fields(model)}
        watched: Decoder = model_class(**settings | {"linear": linear, "compile": False})
        return watched

    def at_norm(self, name: str, x: Tensor, grad: Tensor) -> None:
        """Record the sums of squares of a norm's output and of its gradient."""
        self.sums[name] = torch.stack([self._rows(x).square().sum(0), self._rows(grad).square().sum(0)])

    def _at_channels(self, branch: Branch, x: Tensor, grad: Tensor) -> None:
        shape = shape_of(self._model.axes, branch, self._params)
        channel_slopes = (self._rows(x) * self._rows(grad)).unflatten(1, shape)
        unit_slopes = channel_slopes.sum(-1) if branch.kind == "attention" else channel_slopes
        self.sums[branch.writer] = unit_slopes.square().sum(0)
        self._add_to_block(branch, channel_slopes.flatten(1).sum(1))

    def _at_experts(self, params: Params, branch: Branch, x: Tensor, grad: Tensor) -> None:
        neurons, experts, slopes = _expert_sums(self._model, params, branch, self._rows(x), self._rows(grad))
        self.sums[branch.writer] = neurons
        self.sums[branch.router] = experts
        self._add_to_block(branch, slopes)

    def _add_to_block(self, branch: Branch, slopes: Tensor) -> None:
        prefix = self._prefix_of[branch.writer]
        self.block_slopes[prefix] = self.block_slopes.get(prefix, 0) + slopes

    def _rows(self, x: Tensor) -> Tensor:
        return at_least_fp32(x[self._real_tokens])


def _norm_name(branch: Branch) -> str:
    """Return the name under which a branch's input is recorded, also if no norm comes before the branch."""
    return branch.norm or f"{branch.readers[0]}.norm"


def _expert_sums(
    model: Decoder, params: Params, branch: Branch, x: Tensor, grad: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Measure a MoE branch, from its input `x` and the gradient at its output.

    It returns the scores of (experts, neurons); the experts' scores stacked on the squared norms of their outputs; and
    each token's slope of a gate on the whole branch.
    """
    assert model.config.mixture
    router_probs = probabilities(params[f"{branch.router}.weight"], x)
    gates = model.gates(params, branch, x)
    is_chosen = gates != 0
    # If one of a token's experts were removed, the best of its others would take that place.
    runner_up_prob, runner_up = router_probs.masked_fill(is_chosen, 0).max(1, keepdim=True)
    runner_up_probs = torch.zeros_like(router_probs).scatter_(1, runner_up, runner_up_prob)

    slopes = torch.zeros_like(gates)  # each expert's ungated output x the gradient, as (tokens, experts)
    neuron_scores, output_energies = [], []
    routed = zip(model.experts(params, branch), tokens_of(gates + runner_up_probs), strict=True)
    for expert, (expert_params, tokens) in enumerate(routed):
        writer = expert_params[f"{branch.writer}.weight"].to(x.dtype)
        gate = gates[tokens, expert, None]
        channels = model.mix(expert_params, branch, x[tokens])
        neuron_slopes = channels * matmul(grad[tokens], writer)
        slopes[tokens, expert] = neuron_slopes.sum(1)
        neuron_scores.append((gate * neuron_slopes).square().sum(0))
        output_energies.append(matmul(gate * channels, writer.T).square().sum())
    branch_slopes = (gates * slopes).sum(1, keepdim=True)

    # Column e has the branch's slopes as they would be without expert e, with the gates normalized again.
    chosen_probs = router_probs * is_chosen
    with_runner_up = chosen_probs + runner_up_probs
    total_prob = (with_runner_up if model.config.mixture.renormalize else router_probs).sum(1, keepdim=True)
    unnormalized = (with_runner_up * slopes).sum(1, keepdim=True) - chosen_probs * slopes
    slopes_without = unnormalized / (total_prob - chosen_probs).clamp(min=1e-6)
    expert_scores = ((slopes_without - branch_slopes) * is_chosen).square().sum(0)
    return torch.stack(neuron_scores), torch.stack([expert_scores, torch.stack(output_energies)]), branch_slopes[:, 0]
