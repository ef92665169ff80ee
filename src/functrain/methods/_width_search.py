"""This module chooses the widths and depth of a dense model that cost least within a parameter budget.

An option is one `Widths` that a layer might get. Its cost is the sum of the Fisher scores of the units that it removes,
and the cost of removing a block is the block's score.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from functrain.methods._goal import Goal, parameter_counts, parameter_limit
from functrain.methods._widths import WIDTH_MULTIPLE, Widths, narrower_widths, widths_of_layers
from functrain.models import Config, Decoder


def choose_widths(
    model: Decoder,
    size_of: Mapping[str, int],
    widest: Widths,
    scores: Mapping[str, Tensor],
    block_scores: Tensor,
    staying: Sequence[int],
    goal: Goal,
) -> tuple[list[Widths], list[int]]:
    """Return each layer's widths, and the blocks to remove.

    `size_of` has each axis's present size, and `widest` is the upper bound for any layer. `scores["mlp.N"]` has a score
    for each neuron, and `scores["heads.N"]` is (KV heads, query heads of each).

    If the config mixes kinds of layer, such as sliding and full attention, exactly the blocks in `staying` are kept.
    Otherwise `staying` is not read.
    """
    config = model.config
    options = _options(widest, config.head_dim, can_cut_heads="kv_heads" not in model.axes.uncuttable)
    costs = torch.stack([_costs(scores, index, options) for index in range(config.layers)])
    if len(set(config.pattern)) > 1:
        # The blocks in `staying` are made too costly to remove, and the others free.
        prohibitive = 1 + 2 * float(costs.max())
        block_scores = torch.zeros_like(block_scores).index_fill(0, torch.tensor(staying), prohibitive)
        goal = goal._replace(layers=len(staying))
    search = _search_by_layer if goal.by_layer else _search_alike_layers
    choices, removed = search(config, size_of, options, costs, block_scores, goal)
    return [options[choice] for choice in choices], removed


def _options(widest: Widths, head_dim: int, can_cut_heads: bool) -> list[Widths]:
    """List the options, with the widest first. Each width either stays as it is or becomes a multiple of 32."""
    options = []
    for kv_heads in range(widest.kv_heads, 0, -1):
        for group in range(widest.group, 0, -1):
            keeps_heads = (kv_heads, group) == (widest.kv_heads, widest.group)
            is_aligned = kv_heads * group * head_dim % WIDTH_MULTIPLE == 0
            if keeps_heads or (can_cut_heads and is_aligned):
                options += [Widths(kv_heads, group, mlp) for mlp in narrower_widths(widest.mlp)]
    return options


def _costs(scores: Mapping[str, Tensor], layer: int, options: Sequence[Widths]) -> Tensor:
    """Return the cost of each option in one layer."""
    heads = scores[f"heads.{layer}"]
    neurons = scores[f"mlp.{layer}"]
    present = Widths(len(heads), heads.shape[1], len(neurons))
    ranked_heads = heads[heads.sum(1).argsort(descending=True)].sort(descending=True).values
    # `kept_heads[k - 1][q - 1]` is the score that the best k KV heads keep, each with its best q query heads.
    kept_heads = ranked_heads.cumsum(0).cumsum(1).tolist()
    # `lost_neurons[n]` is the score of the n weakest neurons.
    lost_neurons = [0.0, *neurons.sort().values.cumsum(0).tolist()]

    costs = []
    for option in options:
        kv_heads, group, mlp = option.at_most(present)
        lost_heads = kept_heads[-1][-1] - kept_heads[kv_heads - 1][group - 1]
        costs.append(lost_heads + lost_neurons[present.mlp - mlp])
    return heads.new_tensor(costs)


def _sizes(
    config: Config, size_of: Mapping[str, int], options: Sequence[Widths], padded: bool
) -> tuple[Tensor, Tensor]:
    """Return, for each option, the number of parameters outside of the blocks and that in one block.

    `padded` also counts the zeros that a Hugging Face folder needs, since its config cannot express every shape.
    """
    one_layer = replace(config, layers=1)
    shared_sizes = {axis: size for axis, size in size_of.items() if "." not in axis}

    def count(widths: Widths) -> Tensor:
        layer_sizes = {f"{kind}.0": width for kind, width in widths._asdict().items()}
        counts = parameter_counts(one_layer, shared_sizes | layer_sizes, padded=padded)
        return torch.tensor([counts.outside_blocks, counts.of_blocks[0]])

    # Counting is slow. The count is linear in the MLP's width, so each layout of heads is counted only twice: with no
    # neuron, and with one.
    without_neurons = {layout: count(layout) for layout in {option._replace(mlp=0) for option in options}}
    of_a_neuron = {layout: count(layout._replace(mlp=1)) - counts for layout, counts in without_neurons.items()}
    sizes = []
    for option in options:
        layout = option._replace(mlp=0)
        sizes.append(without_neurons[layout] + option.mlp * of_a_neuron[layout])
    outside_blocks, of_block = torch.stack(sizes).T
    return outside_blocks, of_block


def _search_alike_layers(
    config: Config, size_of: Mapping[str, int], options: list[Widths], costs: Tensor, block_scores: Tensor, goal: Goal
) -> tuple[list[int], list[int]]:
    """Try each option on all layers, with as many blocks as then fit. `costs` is (layers, options).

    It returns the place of each layer's option, and the blocks to remove.
    """
    depth = config.layers
    fewest_layers = goal.layers or 1
    outside_blocks, of_block = _sizes(config, size_of, options, padded=True)
    least = int((outside_blocks + fewest_layers * of_block).min())
    most = int(outside_blocks[0] + depth * of_block[0])
    limit = parameter_limit(goal, least, most)
    layers = ((limit - outside_blocks) // of_block).clamp(max=goal.layers or depth)

    # For each option, remove the blocks for which removal costs the least extra, compared with narrowing them.
    extra_costs, blocks = (block_scores[:, None] - costs).sort(dim=0, stable=True)
    is_removed = torch.arange(depth)[:, None] < depth - layers
    totals = costs.sum(0) + (extra_costs * is_removed).sum(0)
    best = int(totals.masked_fill(layers < fewest_layers, torch.inf).argmin())
    return [best] * depth, blocks[is_removed[:, best], best].tolist()


def _search_by_layer(
    config: Config, size_of: Mapping[str, int], options: list[Widths], costs: Tensor, block_scores: Tensor, goal: Goal
) -> tuple[list[int], list[int]]:
    """Keep making the change to one layer that costs least for each parameter it saves. `costs` is (layers, options).

    It returns the place of each layer's option, and the blocks to remove.
    """
    depth = config.layers
    fewest_layers = goal.layers or 1
    outside_blocks, sizes = _sizes_by_layer(config, size_of, options)
    # It is not yet known which blocks stay, so this assumes those that are largest at their narrowest.
    least = outside_blocks + int(sizes.amin(1).topk(fewest_layers).values.sum())
    most = outside_blocks + int(sizes[:, 0].sum())
    limit = parameter_limit(goal, least, most)

    # One more option, of size zero, removes the block.
    removal = len(options)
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


def _sizes_by_layer(config: Config, size_of: Mapping[str, int], options: Sequence[Widths]) -> tuple[int, Tensor]:
    """Return the number of parameters outside of the blocks, and those of the blocks as (layers, options)."""
    present = widths_of_layers(size_of, config.layers)
    sizes_from = {
        widths: _sizes(config, size_of, [option.at_most(widths) for option in options], padded=False)
        for widths in set(present)
    }
    outside_blocks, _ = sizes_from[present[0]]
    return int(outside_blocks[0]), torch.stack([sizes_from[widths][1] for widths in present])
