"""This module chooses the widths and depth of a dense model that cost least within a parameter budget.

An option is one `Widths` that a layer might get. Its cost is the sum of the Fisher scores of the units that it removes,
and the cost of removing a block is the block's score.
"""

from collections.abc import Mapping, Sequence
from itertools import product

import torch
from torch import Tensor
from torch.nn.functional import pad

from functrain.axes import kind_of
from functrain.methods._goal import (
    Cuttable,
    Goal,
    ParameterCounts,
    as_stored,
    mlp_shares,
    parameter_counts,
    parameter_limit,
    share_of,
)
from functrain.methods._widths import WIDTH_MULTIPLE, Widths, narrower_widths
from functrain.passes._channels import branches_by_block, number_of


def choose_widths(
    model: Cuttable,
    size_of: Mapping[str, int],
    widest: Widths,
    scores: Mapping[str, Tensor],
    block_scores: Tensor,
    staying: Sequence[int] | None,
    goal: Goal,
) -> tuple[list[Widths], list[int]]:
    """Return each layer's widths, and the blocks to remove.

    `size_of` has each axis's present size, and `widest` is the upper bound for any layer. `scores["mlp.N"]` has a score
    for each neuron, and `scores["heads.N"]` is (KV heads, query heads of each).

    If `staying` is given, exactly those blocks are kept. Otherwise all blocks must be of one kind.
    """
    options = _options(model, widest)
    costs = _costs(model, scores, options)
    if staying is not None:
        # The blocks in `staying` are made too costly to remove, and the others free.
        prohibitive = 1 + 2 * float(costs.max())
        block_scores = torch.zeros_like(block_scores).index_fill(0, torch.tensor(staying), prohibitive)
        goal = goal._replace(layers=len(staying))
    search = _search_by_layer if goal.by_layer else _search_alike_layers
    choices, removed = search(_sizes(model, size_of, options, padded=not goal.by_layer), costs, block_scores, goal)
    return [options[choice] for choice in choices], removed


def _options(model: Cuttable, widest: Widths) -> list[Widths]:
    """List the options, with the widest first. Each width either stays as it is or becomes a multiple of 32."""
    shares = mlp_shares(model)
    mlps = narrower_widths(widest.mlp, shares.values()) if shares else [widest.mlp]
    layouts = [(widest.kv_heads, widest.group)]
    if "kv_heads" not in model.axes.uncuttable:
        head_dim = model.axes.known["head_dim"]
        _, *fewer = product(range(widest.kv_heads, 0, -1), range(widest.group, 0, -1))
        layouts += [(kv_heads, group) for kv_heads, group in fewer if kv_heads * group * head_dim % WIDTH_MULTIPLE == 0]
    return [Widths(kv_heads, group, mlp) for kv_heads, group in layouts for mlp in mlps]


def _costs(model: Cuttable, scores: Mapping[str, Tensor], options: Sequence[Widths]) -> Tensor:
    """Return the cost of each option in each layer, as (layers, options)."""
    shares = mlp_shares(model)
    kept = {share: [share_of(option.mlp, share) for option in options] for share in set(shares.values())}
    costs = torch.zeros(len(model.blocks), len(options), dtype=torch.float64)
    for index, branches in enumerate(branches_by_block(model)):
        for branch in branches:
            axis = branch.axes[0]
            if branch.kind == "attention":
                costs[index] += _lost_heads(scores[f"heads.{number_of(axis)}"], options)
            elif axis in shares:
                costs[index] += lost_neurons(scores[axis], kept[shares[axis]])
    return costs


def _lost_heads(scores: Tensor, options: Sequence[Widths]) -> Tensor:
    ranked = scores[scores.sum(1).argsort(descending=True)].sort(descending=True).values
    # `kept[k - 1, q - 1]` is the score that the best k KV heads keep, each with its best q query heads.
    kept = ranked.cumsum(0).cumsum(1)
    kv_heads, group, _ = torch.tensor(options).T
    return kept[-1, -1] - kept[kv_heads.clamp(max=kept.shape[0]) - 1, group.clamp(max=kept.shape[1]) - 1]


def lost_neurons(scores: Tensor, widths: Sequence[int]) -> Tensor:
    """Return the sum of the scores of the neurons that an MLP loses, at each of these widths."""
    of_weakest = pad(scores.sort().values.cumsum(0), (1, 0))
    return of_weakest[(len(scores) - torch.tensor(widths)).clamp(min=0)]


def _sizes(model: Cuttable, size_of: Mapping[str, int], options: Sequence[Widths], padded: bool) -> ParameterCounts:
    """Count the parameters under each option.

    `padded` also counts the zeros that a Hugging Face folder needs, since its config cannot express every shape.
    """
    by_layout: dict[Widths, list[int]] = {}
    for option in options:
        by_layout.setdefault(option._replace(mlp=0), []).append(option.mlp)
    counts = []
    for layout, mlps in by_layout.items():
        sizes = dict(size_of)
        for axis in sizes:
            if kind_of(axis) in ("kv_heads", "group"):
                wanted = getattr(layout, kind_of(axis))
                sizes[axis] = wanted if padded else min(wanted, sizes[axis])
        counted, sizes = as_stored(model, sizes) if padded else (model, sizes)
        counts.append(parameter_counts(counted, sizes, torch.tensor(mlps)))
    return ParameterCounts(*(torch.cat(parts, -1) for parts in zip(*counts, strict=True)))


def _search_alike_layers(
    counts: ParameterCounts, costs: Tensor, block_scores: Tensor, goal: Goal
) -> tuple[list[int], list[int]]:
    """Try each option on all layers, with as many blocks as then fit. `costs` is (layers, options).

    It returns the place of each layer's option, and the blocks to remove.
    """
    depth = len(costs)
    fewest_layers = goal.layers or 1
    # `totals[n - 1]` has the sizes with n blocks. Blocks differ in size only if their scores have settled which stay.
    totals = counts.outside_blocks + counts.of_blocks[block_scores.argsort(descending=True)].cumsum(0)
    limit = parameter_limit(goal, counts.least(fewest_layers), int(totals[-1, 0]))
    layers = (totals <= limit).sum(0).clamp(max=goal.layers or depth)

    # For each option, remove the blocks for which removal costs the least extra, compared with narrowing them.
    extra_costs, blocks = (block_scores[:, None] - costs).sort(dim=0, stable=True)
    is_removed = torch.arange(depth)[:, None] < depth - layers
    total_costs = costs.sum(0) + (extra_costs * is_removed).sum(0)
    best = int(total_costs.masked_fill(layers < fewest_layers, torch.inf).argmin())
    return [best] * depth, blocks[is_removed[:, best], best].tolist()


def _search_by_layer(
    counts: ParameterCounts, costs: Tensor, block_scores: Tensor, goal: Goal
) -> tuple[list[int], list[int]]:
    """Keep making the change to one layer that costs least for each parameter it saves. `costs` is (layers, options).

    It returns the place of each layer's option, and the blocks to remove.
    """
    depth = len(costs)
    fewest_layers = goal.layers or 1
    outside_blocks = int(counts.outside_blocks[0])
    sizes = counts.of_blocks
    most = outside_blocks + int(sizes[:, 0].sum())
    limit = parameter_limit(goal, counts.least(fewest_layers), most)

    # One more option, of size zero, removes the block.
    removal = costs.shape[1]
    sizes = pad(sizes, (0, 1))
    costs = torch.cat([costs, block_scores[:, None]], 1)
    choices = torch.zeros(depth, 1, dtype=torch.int64)
    if goal.layers:
        choices[block_scores.argsort(stable=True)[: depth - goal.layers]] = removal

    while True:
        chosen_sizes = sizes.gather(1, choices)
        excess = outside_blocks + int(chosen_sizes.sum()) - limit
        if excess <= 0:
            break
        savings = (chosen_sizes - sizes).clamp(max=excess)  # saving more than the excess is worth nothing
        if int((choices != removal).sum()) <= fewest_layers:
            savings[:, removal] = 0
        prices = ((costs - costs.gather(1, choices)) / savings).masked_fill(savings <= 0, torch.inf)
        layer, option = divmod(int(prices.argmin()), removal + 1)
        choices[layer] = option

    removed = (choices[:, 0] == removal).nonzero()[:, 0]
    choices[removed] = 0  # a block that goes is not narrowed first
    return choices[:, 0].tolist(), removed.tolist()
