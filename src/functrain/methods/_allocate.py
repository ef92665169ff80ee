"""This module chooses how many neurons, heads, experts and whole blocks to remove for a goal, from their scores."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from functrain import axes
from functrain.errors import InputError
from functrain.methods._blocks import can_any_block_go, weakest_blocks
from functrain.methods._expert_widths import choose_experts, require_possible_for_experts
from functrain.methods._goal import Cuttable, Goal, as_stored, mlp_shares, parameter_counts, share_of
from functrain.methods._width_search import choose_widths
from functrain.methods._widths import Widths
from functrain.models import ModuleLM
from functrain.models._wrapped import depth
from functrain.passes._channels import branches_by_block, number_of
from functrain.tree import Params


class Shape(NamedTuple):
    """This is the shape of a model after a cut."""

    widths: dict[str, int]
    """Each axis of the blocks gets this width. The axes are numbered as they were before any block was removed."""
    removed: list[int]
    """These blocks go."""


def allocate(model: Cuttable, params: Params, goal: Goal, scores: Mapping[str, Tensor] | None) -> Shape:
    """Return the shape that meets `goal` and removes the least sum of Fisher scores. Missing `scores` are guessed."""
    count = len(model.blocks)
    size_of = axes.sizes(model.axes, params)
    widest = Widths.of(model.axes, params)
    _require_possible(model, size_of, widest, goal)

    scores = scores or _guessed_scores(model, size_of)
    scores = {name: values.double().cpu() for name, values in scores.items()}
    block_scores = _block_scores(model, scores)
    removed = weakest_blocks(model, block_scores, goal.layers or count)
    staying = [index for index in range(count) if index not in removed]
    experts = goal.experts
    if goal.parameters is None:
        return Shape(_widths_by_axis(model, size_of, [goal.widths] * count, experts), sorted(removed))

    if removed and isinstance(model, ModuleLM):
        size_of, goal = _without_parts_of_blocks(model, params, removed, goal)
    if model.axes.has("experts"):
        experts, mlp = choose_experts(model, size_of, scores, staying, goal)
        wanted = [widest._replace(mlp=mlp)] * count
    else:
        settled = None if can_any_block_go(model) else staying
        wanted, removed = choose_widths(model, size_of, widest, scores, block_scores, settled, goal)
    return Shape(_widths_by_axis(model, size_of, wanted, experts), sorted(removed))


def _require_possible(model: Cuttable, size_of: Mapping[str, int], widest: Widths, goal: Goal) -> None:
    count = len(model.blocks)
    if goal.layers is not None and not 1 <= goal.layers <= count:
        raise InputError(f"The target number of layers is {goal.layers:,}. It must be from 1 to the present {count}.")
    for kind, wanted, present in zip(Widths._fields, goal.widths or widest, widest, strict=True):
        if wanted < present or (wanted and not present):
            model.axes.require_cuttable(kind)
    require_possible_for_experts(model, size_of, goal)


def _without_parts_of_blocks(
    model: ModuleLM, params: Params, removed: Sequence[int], goal: Goal
) -> tuple[dict[str, int], Goal]:
    """Return the sizes once the leaves that serve all blocks have lost the `removed` ones' parts, and a goal for those.

    That alone may meet the goal.
    """
    assert goal.parameters is not None
    shapes = {name: torch.empty(leaf.shape, device="meta") for name, leaf in params.items()}
    size_of = axes.sizes(model.axes, depth.without_parts_of_blocks(model, removed, shapes, shapes))
    before, after = (
        int(parameter_counts(*((model, sizes) if goal.by_layer else as_stored(model, sizes))).total)
        for sizes in (axes.sizes(model.axes, params), size_of)
    )
    return size_of, goal._replace(parameters=after) if after < goal.parameters <= before else goal


def _widths_by_axis(
    model: Cuttable, size_of: Mapping[str, int], wanted: Sequence[Widths | None], experts: int | None
) -> dict[str, int]:
    """Return the new width of each axis. One that is narrower than wanted stays as it is."""
    shares = mlp_shares(model) if any(wanted) else {}
    widths = {}
    for branches, new in zip(branches_by_block(model), wanted, strict=True):
        for branch in branches:
            axis = branch.axes[0]
            if branch.kind == "attention":
                for name, width in zip(branch.axes[:2], new or (size_of[axis], size_of[branch.axes[1]]), strict=False):
                    widths[name] = min(width, size_of[name])
            elif new and axis in shares:
                widths[axis] = min(share_of(new.mlp, shares[axis]), size_of[axis])
            else:
                widths[axis] = size_of[axis]
            if branch.router and experts:
                widths[f"experts.{number_of(axis)}"] = experts
    return widths


def _block_scores(model: Cuttable, scores: Mapping[str, Tensor]) -> Tensor:
    """Return each block's score, raised to at least the sum of the scores of its heads and neurons.

    The Fisher score of a single gate on the whole block misses the separate effects of its units.
    """
    of_units = torch.zeros_like(scores["blocks"])
    for index, branches in enumerate(branches_by_block(model)):
        for branch in branches:
            axis = branch.axes[0]
            of_units[index] += scores[f"heads.{number_of(axis)}" if branch.kind == "attention" else axis].sum()
    return scores["blocks"].maximum(of_units)


def _guessed_scores(model: Cuttable, size_of: Mapping[str, int]) -> dict[str, Tensor]:
    """Make up scores like those of measured models, where a weight is worth more in a head than in a neuron."""
    scores = {}
    block_scores = torch.zeros(len(model.blocks))
    for index, branches in enumerate(branches_by_block(model)):
        for branch in branches:
            number = number_of(branch.axes[0])
            shape = [size_of[axis] for axis in branch.axes]
            block_scores[index] += 4.0 * torch.Size(shape).numel()
            if branch.kind == "attention":
                scores[f"heads.{number}"] = torch.full(shape[:2], 3.0 * shape[2])
                continue
            neurons = scores[f"mlp.{number}"] = torch.linspace(1, 4, shape[0])
            if branch.router:
                shares = torch.linspace(0.5, 1.5, size_of[f"experts.{number}"])
                by_expert = shares[:, None] * neurons / len(shares)
                scores[f"neurons.{number}"] = by_expert
                scores[f"experts.{number}"] = by_expert.sum(1)
                scores[f"outputs.{number}"] = by_expert.sum(1)
    return scores | {"blocks": block_scores}
