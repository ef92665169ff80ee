"""The two ways to shrink a mixture of experts (MoE): fewer experts, and narrower ones."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from functrain.axes import kind_of
from functrain.errors import InputError
from functrain.methods._goal import Cuttable, Goal, as_stored, mlp_shares, parameter_counts, parameter_limit, share_of
from functrain.methods._width_search import lost_neurons
from functrain.methods._widths import narrower_widths
from functrain.models import Decoder
from functrain.passes._channels import branches_by_block, number_of

_LEAST_SHARE_OF_MEDIAN = 0.1


def require_possible_for_experts(model: Cuttable, size_of: Mapping[str, int], goal: Goal) -> None:
    """Raise if the goal does not suit the model's experts, or asks for experts of a dense model."""
    if not model.axes.has("experts"):
        if goal.experts is not None and isinstance(model, Decoder):
            raise InputError(f"This {model.config.family} model has no experts to remove.")
        if goal.experts is not None:
            model.axes.require_cuttable("experts")
        return
    present = min(size for axis, size in size_of.items() if kind_of(axis) == "experts")
    if goal.experts is not None and goal.experts < present:
        model.axes.require_cuttable("experts")
    chosen = model.experts_chosen
    if goal.experts is not None and not chosen <= goal.experts <= present:
        raise InputError(
            f"The target number of experts is {goal.experts:,}. It must be from {chosen}, which is how many a "
            f"token is sent to, to the present {present}."
        )
    if goal.by_layer:
        raise InputError("No file holds experts that differ by layer. Leave out the widths by layer.")


def expert_merits(scores: Mapping[str, Tensor], layer: str) -> Tensor:
    """Return the values that rank a layer's experts: the energy of each one's output times its Fisher score.

    The Fisher score is first raised to at least a tenth of the layer's median.

    That floor protects the expert that creates an attention sink. Its output is so large that the next norm saturates,
    so its gradient is tiny despite its importance. Without the floor it would be removed first.
    """
    fisher = scores[f"experts.{layer}"].double()
    median = fisher.where(fisher > 0, torch.nan).nanmedian().nan_to_num(1)
    return scores[f"outputs.{layer}"] * fisher.maximum(_LEAST_SHARE_OF_MEDIAN * median)


def choose_experts(
    model: Cuttable, size_of: Mapping[str, int], scores: Mapping[str, Tensor], staying: Sequence[int], goal: Goal
) -> tuple[int, int]:
    """Return the number and the width of the experts that lose least within the goal's parameters.

    Only the blocks in `staying` count.
    """
    shares = mlp_shares(model)
    stored, stored_sizes = as_stored(model, size_of)
    of_experts = model.axes.of_kind("experts")
    present = stored_sizes[of_experts[0]]
    widest = max(stored_sizes[f"mlp.{number_of(axis)}"] for axis in of_experts)
    fewest = present if "experts" in model.axes.uncuttable else model.experts_chosen
    numbers = [goal.experts] if goal.experts else range(present, fewest - 1, -1)
    possible_widths = narrower_widths(widest, shares.values()) if shares else [widest]
    options = [(number, width) for number in numbers for width in possible_widths]
    experts, widths = torch.tensor(options).T

    counts = parameter_counts(stored, stored_sizes, widths, experts)
    sizes = counts.outside_blocks + counts.of_blocks[list(staying)].sum(0)
    most = int(parameter_counts(stored, stored_sizes).total)
    limit = parameter_limit(goal, counts.least(len(staying)), most, "blocks with the fewest and narrowest experts")

    costs = torch.zeros(len(options), dtype=torch.float64)
    by_block = branches_by_block(model)
    for branch in (branch for index in staying for branch in by_block[index]):
        axis = branch.axes[0]
        kept = [share_of(width, shares[axis]) if axis in shares else size_of[axis] for _, width in options]
        if branch.router:
            costs += _costs(scores, number_of(axis), experts, torch.tensor(kept))
        elif axis in shares:
            costs += lost_neurons(scores[axis], kept)
    return options[int(costs.masked_fill(sizes > limit, torch.inf).argmin())]


def _costs(scores: Mapping[str, Tensor], layer: str, experts: Tensor, widths: Tensor) -> Tensor:
    """Return the Fisher scores that one layer loses under each pair of a number of experts and their width."""
    order = expert_merits(scores, layer).argsort(descending=True, stable=True)
    ranked_experts = scores[f"experts.{layer}"][order]
    lost_experts = ranked_experts.sum() - ranked_experts.cumsum(0)[experts - 1]
    # `kept_neurons[e - 1, n - 1]` is the score of the best n neurons in each of the best e experts.
    kept_neurons = scores[f"neurons.{layer}"][order].sort(descending=True).values.cumsum(1).cumsum(0)
    widths = widths.clamp(max=kept_neurons.shape[1])
    lost_in_experts = kept_neurons[experts - 1, -1] - kept_neurons[experts - 1, widths - 1]
    return lost_experts + lost_in_experts
