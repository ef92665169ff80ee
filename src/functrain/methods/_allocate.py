"""This module chooses how many neurons, heads, experts and whole blocks to remove for a goal, from their scores."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from functrain import axes
from functrain.errors import InputError
from functrain.methods._expert_widths import choose_experts, require_possible_for_experts
from functrain.methods._goal import Goal
from functrain.methods._width_search import choose_widths
from functrain.methods._widths import Widths, widths_of_layers
from functrain.models import Config, Decoder
from functrain.tree import Params


class Shape(NamedTuple):
    """This is the shape of a model after a cut."""

    widths: dict[str, int]
    """Each axis of the blocks gets this width. The axes are numbered as they were before any block was removed."""
    removed: list[int]
    """These blocks go."""


def allocate(model: Decoder, params: Params, goal: Goal, scores: Mapping[str, Tensor] | None) -> Shape:
    """Return the shape that meets `goal` and removes the least sum of Fisher scores. Missing `scores` are guessed."""
    config = model.config
    size_of = axes.sizes(model.axes, params)
    present = widths_of_layers(size_of, config.layers)
    widest = Widths.of(model.axes, params)
    _require_possible(model, size_of, widest, goal)

    scores = scores or _guessed_scores(config, size_of)
    scores = {name: values.double().cpu() for name, values in scores.items()}
    block_scores = _block_scores(scores)
    removed = _weakest_blocks(config, block_scores, goal.layers or config.layers)
    staying = [index for index in range(config.layers) if index not in removed]
    experts = goal.experts
    if goal.parameters is None:
        wanted = [goal.widths or widths for widths in present]
    elif model.routers:
        experts, mlp = choose_experts(config, size_of, scores, staying, goal)
        wanted = [widest._replace(mlp=mlp)] * config.layers
    else:
        wanted, removed = choose_widths(model, size_of, widest, scores, block_scores, staying, goal)
    return Shape(_widths_by_axis(model, present, wanted, experts), sorted(removed))


def _require_possible(model: Decoder, size_of: Mapping[str, int], widest: Widths, goal: Goal) -> None:
    depth = model.config.layers
    if goal.layers is not None and not 1 <= goal.layers <= depth:
        raise InputError(f"The target number of layers is {goal.layers:,}. It must be from 1 to the present {depth}.")
    for kind, wanted, present in zip(Widths._fields, goal.widths or widest, widest, strict=True):
        if wanted < present:
            model.axes.require_cuttable(kind)
    require_possible_for_experts(model, size_of, goal)


def _widths_by_axis(
    model: Decoder, present: Sequence[Widths], wanted: Sequence[Widths], experts: int | None
) -> dict[str, int]:
    """Return the new width of each axis. One that is narrower than wanted stays as it is."""
    widths = {}
    for index, (old, new) in enumerate(zip(present, wanted, strict=True)):
        is_moe = model.config.layer(index).routed
        if model.routers and not is_moe:  # in a MoE model the MLP's width is the experts', and dense layers stay
            new = new._replace(mlp=old.mlp)
        for kind, width in new.at_most(old)._asdict().items():
            widths[f"{kind}.{index}"] = width
        if is_moe and experts:
            widths[f"experts.{index}"] = experts
    return widths


def _block_scores(scores: Mapping[str, Tensor]) -> Tensor:
    """Return each block's score, raised to at least the sum of the scores of its heads and neurons.

    The Fisher score of a single gate on the whole block misses the separate effects of its units.
    """
    depth = len(scores["blocks"])
    of_units = [scores[f"mlp.{index}"].sum() + scores[f"heads.{index}"].sum() for index in range(depth)]
    return scores["blocks"].maximum(torch.stack(of_units))


def _weakest_blocks(config: Config, block_scores: Tensor, layers: int) -> list[int]:
    """Return the blocks to remove, so that `layers` stay."""
    depth = len(block_scores)
    if len(set(config.pattern)) <= 1:
        return list(block_scores.argsort(stable=True)[: depth - layers].tolist())

    # The layers differ in kind, such as sliding and full attention, and the shallower model uses the start of the same
    # pattern. So a block can stay only if the pattern has that block's kind at its new index. `best[count]` holds the
    # highest total score of `count` blocks among those seen so far, and the indices of those blocks.
    best: dict[int, tuple[float, list[int]]] = {0: (0.0, [])}
    for index, (kind, score) in enumerate(zip(config.pattern, block_scores.tolist(), strict=True)):
        for count, (total, kept) in list(best.items()):
            if count < layers and config.pattern[count] == kind:
                with_block = (total + score, [*kept, index])
                best[count + 1] = max(best.get(count + 1, (-math.inf, [])), with_block)
    _, kept = best[layers]
    return [index for index in range(depth) if index not in kept]


def _guessed_scores(config: Config, size_of: Mapping[str, int]) -> dict[str, Tensor]:
    """Make up scores like those of measured models, where a weight is worth more in a head than in a neuron."""
    scores = {}
    block_scores = []
    for index, widths in enumerate(widths_of_layers(size_of, config.layers)):
        neurons = torch.linspace(1, 4, widths.mlp)
        scores[f"mlp.{index}"] = neurons
        scores[f"heads.{index}"] = torch.full((widths.kv_heads, widths.group), 3.0 * config.head_dim)
        block_scores.append(4.0 * (widths.mlp + widths.heads * config.head_dim))
        if config.layer(index).routed:
            shares = torch.linspace(0.5, 1.5, size_of[f"experts.{index}"])
            by_expert = shares[:, None] * neurons / len(shares)
            scores[f"neurons.{index}"] = by_expert
            scores[f"experts.{index}"] = by_expert.sum(1)
            scores[f"outputs.{index}"] = by_expert.sum(1)
    return scores | {"blocks": torch.tensor(block_scores)}
