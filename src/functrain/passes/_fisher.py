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
from functrain._runtime.kernels import at_least_fp32, matmul
from functrain.errors import InputError
from functrain.losses import Batch
from functrain.losses._objectives import before_padding, layout
from functrain.models import Branch, Decoder, Model, ModuleLM
from functrain.models._decoder.experts import probabilities, tokens_of
from functrain.models._head import Head
from functrain.passes._channels import branches_by_block, branches_of, number_of, shape_of
from functrain.passes._sampled import backward_on_sampled_labels, sum_over_batches
from functrain.random import Key
from functrain.tree import Params


def fisher(
    model: Model, params: Params, windows: Sequence[Batch], *, key: Key | int = 0, progress: bool = False
) -> dict[str, Tensor]:
    """Return the sum over the tokens of `windows` of (activation x gradient)^2, with labels drawn from the model.

    `key` draws the labels. The result has a score for each unit of every `mlp`, `kv_heads` and `group` axis, and for
    each of the `blocks`. `heads.N` has the scores of single heads, as (groups, heads). A `residual` dimension scores
    its squared output times its squared gradient, summed over all norms.

    In a MoE layer, `neurons.N` has the scores of (experts, neurons), and `mlp.N` their sums over the experts.
    `experts.N` scores what changes when an expert's tokens go to their next best. `outputs.N` is the sum of the squared
    norm of each expert's gated output.

    A wrapped module has scores for its MLPs, experts and blocks. Its router does not say which expert is the next best,
    so `experts.N` scores the loss of an expert's output.
    """
    if isinstance(model, ModuleLM) and model.example.is_floating_point():
        raise InputError(f"Fisher scores need a model of tokens, and {model} is none. Rank by acts or magnitude.")
    model, params = quant.unquantized(model, params)
    # A row's labels depend on its place among all rows, and so not on how the rows are batched.
    first_rows = list(accumulate((len(batch["inputs"]) for batch in windows), initial=0))

    def measure(index: int) -> dict[str, Tensor]:
        return _sums_of_batch(model, params, windows[index], random.skip_rows(random.key(key), first_rows[index]))

    sums: dict[str, Tensor] = parallel.from_first(sum_over_batches(measure, len(windows), "Scoring", progress))
    if not sums or not all(value.isfinite().all() for value in sums.values()):
        raise InputError("The Fisher scores are not finite on the calibration data. Check the data and the weights.")
    return _scores_by_axis(model, sums)


def _scores_by_axis(model: Model, sums: dict[str, Tensor]) -> dict[str, Tensor]:
    scores = {}
    if isinstance(model, Decoder):
        at_norms = [value for name, value in sums.items() if name.endswith("norm")]
        scores["residual"] = sum((outputs * grads for outputs, grads in at_norms), torch.tensor(0))
    scores["blocks"] = torch.stack([sums[model.prefix(index)] for index in range(len(model.blocks))])
    for branch in branches_of(model):
        number = number_of(branch.axes[0])
        units = sums[branch.writer]
        if branch.kind == "attention":
            scores[f"heads.{number}"] = units
            scores[f"kv_heads.{number}"] = units.sum(1)
            scores[f"group.{number}"] = units.sum(0)
        elif branch.router:
            scores[f"neurons.{number}"] = units
            scores[f"mlp.{number}"] = units.sum(0)
            scores[f"experts.{number}"], scores[f"outputs.{number}"] = sums[branch.router]
        else:
            scores[f"mlp.{number}"] = units
    return scores


def _sums_of_batch(model: Model, params: Params, batch: Batch, key: Key) -> dict[str, Tensor]:
    """Run one backward pass. Hooks reduce each activation's gradient at once, and no weight gets a gradient."""
    device = model.placed_like(params).device
    inputs = batch["inputs"].to(device)
    recorder = _Recorder(model, params, real_tokens=before_padding(batch).to(device))
    with torch.enable_grad():
        if isinstance(model, Decoder):
            hidden = recorder.watched_model().hidden(params, inputs, **layout(batch))
        else:
            hidden = recorder.through_blocks({"inputs": inputs} | layout(batch))
        if isinstance(model, Decoder):
            features, head = model.head_inputs(params, hidden)
            factor: Head = head
        else:
            factor = model.head_factor(params)
            features = model.head(params, hidden) if factor is None else model.features(params, hidden)
    grad, _ = backward_on_sampled_labels(features, factor, batch, key)
    if isinstance(model, Decoder):
        recorder.at_norm("final_norm", features.detach(), grad)
    return recorder.sums | {prefix: slopes.square().sum() for prefix, slopes in recorder.block_slopes.items()}


class _Recorder:
    """This accumulates the sums behind the scores, from hooks in one backward pass.

    A slope is the derivative of the loss with respect to a gate, which is a factor of 1 on some output.
    """

    def __init__(self, model: Model, params: Params, real_tokens: Tensor) -> None:
        self._model = model
        self._params = params
        self._real_tokens = real_tokens
        by_block = enumerate(branches_by_block(model))
        self._prefix_of = {branch.writer: model.prefix(index) for index, branches in by_block for branch in branches}
        self.sums: dict[str, Tensor] = {}
        """It has the sums over the tokens, under the name of the norm, the writer or the router that they belong to."""
        self.block_slopes: dict[str, Tensor] = {}
        """It has each token's slope of a gate on a whole block, under the block's prefix."""

    def watched_model(self) -> Any:
        """Return the same model, whose forward pass leaves hooks that call this recorder."""
        model = self._model
        is_decoder = isinstance(model, Decoder)
        recorder = self
        hooks = {}
        for branch in branches_of(model):
            if not branch.router:
                hooks[branch.writer] = partial(self._at_channels, branch)
                if is_decoder:
                    hooks[branch.readers[0]] = partial(self.at_norm, _norm_name(branch))

        def linear(params: Params, name: str, x: Tensor) -> Tensor:
            if name in hooks:
                x.requires_grad_().register_hook(partial(hooks[name], x.detach()))
            return model.linear(params, name, x)

        class WatchedExperts(type(model)):  # type: ignore[misc]
            def mixture(self, params: Params, branch: Branch, x: Tensor) -> Tensor:
                x.register_hook(partial(recorder.at_norm, _norm_name(branch), x.detach()))
                y: Tensor = super().mixture(params, branch, x)
                y.register_hook(partial(recorder._at_experts, params, branch, x.detach(), None))
                return y

            def gated_sum(self, params: Params, branch: Branch, x: Tensor, gates: Tensor) -> Tensor:
                y: Tensor = super().gated_sum(params, branch, x, gates)
                if not is_decoder:  # Only here does a wrapped module show its experts.
                    y.register_hook(partial(recorder._at_experts, params, branch, x.detach(), gates.detach()))
                return y

        model_class: Any = WatchedExperts if model.axes.has("experts") else type(model)
        settings = {field.name: getattr(model, field.name) for field in fields(model)}  # type: ignore[arg-type]
        return model_class(**settings | {"linear": linear} | ({"compile": False} if is_decoder else {}))

    def through_blocks(self, batch: Batch) -> Tensor:
        """Return the last hidden states of a model whose blocks may have more than their known branches.

        A block's gate is then a factor on all that it changes in the hidden states.
        """
        watched = self.watched_model()
        entered, context = self._model.enter(self._params, batch)
        x: Tensor = entered.detach().requires_grad_()
        for index in range(len(self._model.blocks)):
            y = watched.block(self._params, index, x, context)
            y.register_hook(partial(self._at_block, self._model.prefix(index), y.detach() - x.detach()))
            x = y
        return x

    def _at_block(self, prefix: str, change: Tensor, grad: Tensor) -> None:
        self.block_slopes[prefix] = (change * at_least_fp32(grad)).flatten(2).sum(2)

    def at_norm(self, name: str, x: Tensor, grad: Tensor) -> None:
        """Record the sums of squares of a norm's output and of its gradient."""
        self.sums[name] = torch.stack([self._rows(x).square().sum(0), self._rows(grad).square().sum(0)])

    def _at_channels(self, branch: Branch, x: Tensor, grad: Tensor) -> None:
        shape = shape_of(self._model.axes, branch, self._params)
        channel_slopes = (self._rows(x) * self._rows(grad)).unflatten(1, shape)
        unit_slopes = channel_slopes.sum(-1) if branch.kind == "attention" else channel_slopes
        self.sums[branch.writer] = unit_slopes.square().sum(0)
        self._add_to_block(branch, channel_slopes.flatten(1).sum(1))

    def _at_experts(self, params: Params, branch: Branch, x: Tensor, gates: Tensor | None, grad: Tensor) -> None:
        """Record a MoE layer. `gates` are given if the model's router cannot be run apart."""
        model = self._model
        x = self._rows(x)
        if gates is None:
            assert isinstance(model, Decoder)
            neurons, experts, slopes = _sums_with_rerouting(model, params, branch, x, self._rows(grad))
            self._add_to_block(branch, slopes)
        else:
            gates = self._rows(gates)
            neurons, energies, slopes = _expert_sums(model, params, branch, x, self._rows(grad), gates, gates)
            experts = torch.stack([(gates * slopes).square().sum(0), energies])
        self.sums[branch.writer] = neurons
        self.sums[branch.router] = experts

    def _add_to_block(self, branch: Branch, slopes: Tensor) -> None:
        if isinstance(self._model, Decoder):
            prefix = self._prefix_of[branch.writer]
            self.block_slopes[prefix] = self.block_slopes.get(prefix, 0) + slopes

    def _rows(self, x: Tensor) -> Tensor:
        """Return a row of `x` for each real token. `x` is (batch, time, channels), or flattened."""
        return at_least_fp32(x.reshape(*self._real_tokens.shape, -1)[self._real_tokens])


def _norm_name(branch: Branch) -> str:
    """Return the name under which a branch's input is recorded, also if no norm comes before the branch."""
    return branch.norm or f"{branch.readers[0]}.norm"


def _expert_sums(
    model: Model, params: Params, branch: Branch, x: Tensor, grad: Tensor, gates: Tensor, measured: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Run each expert on the tokens for which its column of `measured` is not zero.

    It returns the scores of (experts, neurons); the squared norms of the experts' gated outputs; and each expert's
    ungated output x the gradient `grad`, as (tokens, experts).
    """
    slopes = torch.zeros_like(gates)
    neuron_scores, output_energies = [], []
    routed = zip(model.experts(params, branch), tokens_of(measured), strict=True)
    for expert, (expert_params, tokens) in enumerate(routed):
        writer = expert_params[f"{branch.writer}.weight"].to(x.dtype)
        gate = gates[tokens, expert, None]
        channels = model.mix(expert_params, branch, x[tokens])
        neuron_slopes = channels * matmul(grad[tokens], writer)
        outputs = matmul(gate * channels, writer.T)
        slopes[tokens, expert] = neuron_slopes.sum(1)
        if (bias := expert_params.get(f"{branch.writer}.bias")) is not None:
            slopes[tokens, expert] += grad[tokens] @ bias.to(x.dtype)
            outputs += gate * bias
        neuron_scores.append((gate * neuron_slopes).square().sum(0))
        output_energies.append(outputs.square().sum())
    return torch.stack(neuron_scores), torch.stack(output_energies), slopes


def _sums_with_rerouting(
    model: Decoder, params: Params, branch: Branch, x: Tensor, grad: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Measure a MoE branch of the decoder, from its input `x` and the gradient at its output.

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

    neuron_scores, energies, slopes = _expert_sums(model, params, branch, x, grad, gates, gates + runner_up_probs)
    branch_slopes = (gates * slopes).sum(1, keepdim=True)

    # Column e has the branch's slopes as they would be without expert e, with the gates normalized again.
    chosen_probs = router_probs * is_chosen
    with_runner_up = chosen_probs + runner_up_probs
    total_prob = (with_runner_up if model.config.mixture.renormalize else router_probs).sum(1, keepdim=True)
    unnormalized = (with_runner_up * slopes).sum(1, keepdim=True) - chosen_probs * slopes
    slopes_without = unnormalized / (total_prob - chosen_probs).clamp(min=1e-6)
    expert_scores = ((slopes_without - branch_slopes) * is_chosen).square().sum(0)
    return neuron_scores, torch.stack([expert_scores, energies]), branch_slopes[:, 0]
