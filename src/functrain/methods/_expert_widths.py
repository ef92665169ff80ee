"""The two ways to shrink a mixture of experts (MoE): fewer experts, and narrower ones."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from functrain.axes import kind_of
from functrain.errors import InputError
from functrain.methods._goal import Goal, parameter_counts, parameter_limit
from functrain.methods._widths import narrower_widths
from functrain.models import Config, Decoder
from functrain.models._decoder.export import hf_sized_config

_LEAST_SHARE_OF_MEDIAN = 0.1


def require_possible_for_experts(model: Decoder, size_of: Mapping[str, int], goal: Goal) -> None:
    """Raise if the goal does not suit the model's experts, or asks for experts of a dense model."""
    moe = model.config.mixture
    if not (moe and model.routers):
        if goal.experts is not None:
            raise InputError(f"This {model.config.family} model has no experts to remove.")
        return
    present = min(size for axis, size in size_of.items() if kind_of(axis) == "experts")
    if goal.experts is not None and not moe.chosen <= goal.experts <= present:
        raise InputError(
            f"The target number of experts is {goal.experts:,}. It must be from {moe.chosen}, which is how many a "
            f"token is sent to, to the present {present}."
        )
    if goal.by_layer:
        raise InputError("No file holds experts that differ by layer. Leave out the widths by layer.")


def expert_merits(scores: Mapping[str, Tensor], layer: int) -> Tensor:
    """Return the values that rank a layer's experts: the energy of each one's output times its Fisher score.

    The Fisher score is first raised to at least a tenth of the layer's median.

    That floor protects the expert that creates an attention sink. Its output is so large that the next norm saturates,
    so its gradient is tiny despite its importance. Without the floor it would be removed first.
    """
    fisher = scores[f"experts.{layer}"].double()
    median = fisher.where(fisher > 0, torch.nan).nanmedian().nan_to_num(1)
    return scores[f"outputs.{layer}"] * fisher.maximum(_LEAST_SHARE_OF_MEDIAN * median)


def choose_experts(
    config: Config, size_of: Mapping[str, int], scores: Mapping[str, Tensor], staying: Sequence[int], goal: Goal
) -> tuple[int, int]:
    """Return the number and the width of the experts that lose least within the goal's parameters.

    Only the blocks in `staying` count.
    """
    counts = parameter_counts(config, size_of, padded=True)
    config = hf_sized_config(config, size_of)
    moe = config.mixture
    assert moe
    numbers = [goal.experts] if goal.experts else range(moe.experts, moe.chosen - 1, -1)
    options = [(number, width) for number in numbers for width in narrower_widths(moe.mlp)]
    experts, widths = torch.tensor(options).T
    moe_layers = [layer for layer in staying if config.layer(layer).routed]

    # An expert has three vectors for each neuron, and its row of the router. Each is as long as the stream is wide.
    saved_vectors = moe.experts * (3 * moe.mlp + 1) - experts * (3 * widths + 1)
    uncut_size = counts.outside_blocks + sum(counts.of_blocks[layer] for layer in staying)
    sizes = uncut_size - saved_vectors * config.width * len(moe_layers)
    limit = parameter_limit(goal, int(sizes.min()), counts.total, "blocks with the fewest and narrowest experts")

    costs = torch.zeros(len(options), dtype=torch.float64)
    for layer in moe_layers:
        costs += _costs(scores, layer, experts, widths)
    return options[int(costs.masked_fill(sizes > limit, torch.inf).argmin())]


def _costs(scores: Mapping[str, Tensor], layer: int, experts: Tensor, widths: Tensor) -> Tensor:
    """Return the Fisher scores that one layer loses under each pair of a number of experts and their width."""
    order = expert_merits(scores, layer).argsort(descending=True, stable=True)
    ranked_experts = scores[f"experts.{layer}"][order]
    lost_experts = ranked_experts.sum() - ranked_experts.cumsum(0)[experts - 1]
    # `kept_neurons[e - 1, n - 1]` is the score of the best n neurons in each of the best e experts.
    kept_neurons = scores[f"neurons.{layer}"][order].sort(descending=True).values.cumsum(1).cumsum(0)
    widths = widths.clamp(max=kept_neurons.shape[1])
    lost_neurons = kept_neurons[experts - 1, -1] - kept_neurons[experts - 1, widths - 1]
    return lost_experts + lost_neurons
