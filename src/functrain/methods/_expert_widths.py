"""The two ways to shrink a mixture: fewer experts, and narrower ones."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from functrain.axes import kind_of
from functrain.errors import InputError
from functrain.models import Config, Decoder

MULTIPLE = 32  # GGUF's smallest group of weights
_FLOOR = 0.1  # of a block's median


def narrower(width: int) -> list[int]:
    """The width itself, and the multiples of 32 below it."""
    return list(dict.fromkeys([width, *range(width // MULTIPLE * MULTIPLE, 0, -MULTIPLE)]))


def require_sound_for_experts(model: Decoder, size_of: Mapping[str, int], experts: int | None, by_layer: bool) -> None:
    if not (model.routers and (mixture := model.config.mixture)):
        if experts is not None:
            raise InputError(f"This {model.config.family} model has no experts to remove.")
        return
    most = min(size for axis, size in size_of.items() if kind_of(axis) == "experts")
    if experts is not None and not mixture.chosen <= experts <= most:
        raise InputError(
            f"The target number of experts is {experts:,}. It must be from {mixture.chosen}, which is how many a token "
            f"is sent to, to the present {most}."
        )
    if by_layer:
        raise InputError("No file holds experts that differ by layer. Leave out the widths by layer.")


def merits(scores: Mapping[str, Tensor], index: int) -> Tensor:
    """What ranks a block's experts: their output's energy times their Fisher score, which has a floor.

    The expert that makes an attention sink has an output so large that the next norm saturates. No gradient then shows
    what it is worth.
    """
    fisher = scores[f"experts.{index}"].double()
    floor = _FLOOR * fisher.where(fisher > 0, torch.nan).nanmedian().nan_to_num(1)
    return scores[f"outputs.{index}"] * fisher.maximum(floor)


def expert_options(
    config: Config, scores: Mapping[str, Tensor], layers: Sequence[int], experts: int | None
) -> tuple[list[tuple[int, int]], Tensor, Tensor]:
    """Each pair of a number of experts and their width, with how it changes the parameters, and what it removes."""
    mixture = config.mixture
    assert mixture
    counts = [experts] if experts else list(range(mixture.experts, mixture.chosen - 1, -1))
    options = [(count, mlp) for count in counts for mlp in narrower(mixture.mlp)]
    kept, widths = torch.tensor(options).T
    routed, costs = [index for index in layers if config.layer(index).routed], torch.zeros(len(options)).double()
    for index in routed:
        order = merits(scores, index).argsort(descending=True, stable=True)
        ranked = scores[f"experts.{index}"][order]
        neurons = scores[f"neurons.{index}"][order].sort(descending=True).values.cumsum(1).cumsum(0)
        costs += ranked.sum() - ranked.cumsum(0)[kept - 1]
        costs += neurons[kept - 1, -1] - neurons[kept - 1, widths.clamp(max=neurons.shape[1]) - 1]
    each = kept * (3 * widths + 1) - mixture.experts * (3 * mixture.mlp + 1)
    return options, each * config.width * len(routed), costs
