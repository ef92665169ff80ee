"""Where to cut for a number of parameters: over neurons, heads and whole blocks, by what each is worth."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from functrain import axes
from functrain.errors import InputError
from functrain.methods._expert_widths import MULTIPLE, expert_options, narrower, require_sound_for_experts
from functrain.methods._widths import Widths
from functrain.models import Config, Decoder
from functrain.models._decoder.config import fresh_sizes
from functrain.models._decoder.export import hf_sized_config
from functrain.tree import Params


class Goal(NamedTuple):
    """What to shrink a model to. `parameters` lets the scores choose the widths, and the depth unless it is given.

    `widths` are those of every layer, and `layers` is the number of blocks to keep.
    """

    widths: Widths | None = None
    layers: int | None = None
    parameters: int | None = None
    by_layer: bool = False
    """Whether widths may differ by layer. `parameters` then leaves out the padding of a Hugging Face folder."""
    nearest: bool = False
    """Whether to take the nearest size that is possible, where `parameters` would be refused."""
    experts: int | None = None
    """How many each mixture keeps. Without it, `parameters` chooses between fewer experts and narrower ones."""


class Shape(NamedTuple):
    widths: dict[str, int]
    """Of each axis of the blocks."""
    removed: list[int]
    """Blocks."""


def count_parameters(model: Decoder, params: Params, *, padded: bool) -> int:
    """The model's own, or with `padded` those of its Hugging Face folder, in which all layers have one width."""
    size_of = axes.sizes(model.axes, params)
    config = hf_sized_config(model.config, size_of) if padded else model.config
    return sum(_counts(config, fresh_sizes(config) if padded else size_of))


def _counts(config: Config, size_of: Mapping[str, int]) -> list[int]:
    """The parameters outside of the blocks, and those of each block."""
    plain = Decoder(config)
    entries = {name: math.prod(axes.shape(plain.axes, name, size_of)) for name in plain.axes.patterns}
    blocks = [sum(block.leaves(entries).values()) for block in plain.layout]
    return [sum(entries.values()) - sum(blocks), *blocks]


def allocate(model: Decoder, params: Params, goal: Goal, scores: Mapping[str, Tensor] | None) -> Shape:
    """The shape that meets `goal` at the least sum of the `fisher` scores that it removes; without them, a guess."""
    size_of, depth = axes.sizes(model.axes, params), model.config.layers
    if goal.layers is not None and not 1 <= goal.layers <= depth:
        raise InputError(f"The target number of layers is {goal.layers:,}. It must be from 1 to the present {depth}.")
    now = [Widths(*(size_of[f"{kind}.{index}"] for kind in Widths._fields)) for index in range(depth)]
    widest, config = Widths.of(model.axes, params), model.config
    for kind in (kind for kind, a, b in zip(Widths._fields, goal.widths or widest, widest, strict=True) if a < b):
        model.axes.require_cuttable(kind)
    require_sound_for_experts(model, size_of, goal.experts, goal.by_layer)
    scores = {name: own.double().cpu() for name, own in (scores or _guessed(model, now, size_of)).items()}
    # One gate on a whole block misses what its units do apart.
    units = torch.stack([scores[f"mlp.{i}"].sum() + scores[f"heads.{i}"].sum() for i in range(depth)])
    worth, experts = scores["blocks"].maximum(units), goal.experts
    removed = _least_worth(config, worth, goal.layers or depth)
    staying = [index for index in range(depth) if index not in removed]
    if goal.parameters is None:
        chosen = [goal.widths or own for own in now]
    elif model.routers:
        sizes = _counts(padded := hf_sized_config(config, size_of), fresh_sizes(padded))
        options, sizes_of, costs_of = expert_options(padded, scores, staying, experts)
        sizes_of += sizes[0] + sum(sizes[1 + index] for index in staying)
        limit = _require_possible(goal, int(sizes_of.min()), sum(sizes), "blocks with the fewest and narrowest experts")
        experts, mlp = options[int(costs_of.masked_fill(sizes_of > limit, torch.inf).argmin())]
        chosen = [widest._replace(mlp=mlp)] * depth
    else:
        chosen, removed = _searched(model, size_of, now, widest, scores, worth, goal, staying)
    widths: dict[str, int] = {}
    for index, (own, new) in enumerate(zip(now, chosen, strict=True)):
        routed = config.layer(index).routed
        new = new._replace(mlp=own.mlp) if model.routers and not routed else new  # dense layers among experts stay
        widths |= {f"{kind}.{index}": min(a, b) for kind, a, b in zip(Widths._fields, own, new, strict=True)}
        widths |= {f"experts.{index}": experts} if routed and experts else {}
    return Shape(widths, sorted(removed))


def _least_worth(config: Config, worth: Tensor, layers: int) -> list[int]:
    """The blocks to remove. Where layers differ in kind, those that stay must have the order of the first ones."""
    if len(set(config.pattern)) <= 1:
        return list(worth.argsort(stable=True)[: len(worth) - layers].tolist())
    best: dict[int, tuple[float, list[int]]] = {0: (0.0, [])}  # for each number of blocks, the worthiest so far
    for index, (kind, own) in enumerate(zip(config.pattern, worth.tolist(), strict=True)):
        for count, (total, kept) in list(best.items()):
            if count < layers and config.pattern[count] == kind:
                best[count + 1] = max(best.get(count + 1, (-math.inf, [])), (total + own, [*kept, index]))
    return [index for index in range(len(worth)) if index not in best[layers][1]]


def _searched(
    model: Decoder,
    size_of: dict[str, int],
    now: list[Widths],
    widest: Widths,
    scores: Mapping[str, Tensor],
    worth: Tensor,
    goal: Goal,
    staying: list[int],
) -> tuple[list[Widths], list[int]]:
    """Each layer's widths, and the blocks to remove. Where layers differ in kind, all of `staying` do."""
    config, search = model.config, _by_layer if goal.by_layer else _alike
    options = _options(widest, config.head_dim, heads="kv_heads" not in model.axes.uncuttable)
    costs = torch.stack([_costs(scores, index, options) for index in range(len(now))])
    if len(set(config.pattern)) > 1:
        worth = torch.zeros_like(worth).index_fill(0, torch.tensor(staying), 1 + 2 * float(costs.max()))
        goal = goal._replace(layers=len(staying))
    places, removed = search(config, size_of, now, options, costs, worth, goal)
    return [options[place] for place in places], removed


def _guessed(model: Decoder, now: list[Widths], size_of: Mapping[str, int]) -> dict[str, Tensor]:
    """As in the models that were measured, a weight in a head is worth more than one in a neuron."""
    scores = {f"mlp.{index}": torch.linspace(1, 4, own.mlp) for index, own in enumerate(now)}
    scores |= {f"heads.{i}": torch.full(own[:2], 3.0 * model.config.head_dim) for i, own in enumerate(now)}
    for index in (index for index in range(len(now)) if model.config.layer(index).routed):
        shares = torch.linspace(0.5, 1.5, size_of[f"experts.{index}"])
        scores[f"neurons.{index}"] = shares[:, None] * scores[f"mlp.{index}"] / len(shares)
        scores[f"experts.{index}"] = scores[f"outputs.{index}"] = scores[f"neurons.{index}"].sum(1)
    return scores | {"blocks": torch.tensor([4.0 * (own.mlp + own.heads * model.config.head_dim) for own in now])}


def _options(widest: Widths, head_dim: int, heads: bool) -> list[Widths]:
    """The widest first. A width is a multiple of 32, or stays as it is."""
    layouts = [(kv, group) for kv in range(widest.kv_heads, 0, -1) for group in range(widest.group, 0, -1)]
    layouts = [own for own in layouts if own == widest[:2] or (heads and not math.prod(own) * head_dim % MULTIPLE)]
    return [Widths(*layout, mlp) for layout in layouts for mlp in narrower(widest.mlp)]


def _costs(scores: Mapping[str, Tensor], index: int, options: list[Widths]) -> Tensor:
    """What each option removes from one layer."""
    heads, neurons = scores[f"heads.{index}"], scores[f"mlp.{index}"].sort().values
    ranked = heads[heads.sum(1).argsort(descending=True)].sort(descending=True).values
    kept, lost = ranked.cumsum(0).cumsum(1).tolist(), [0.0, *neurons.cumsum(0).tolist()]
    rows = (kept[min(own.kv_heads, len(kept)) - 1] for own in options)
    by_heads = (kept[-1][-1] - row[min(own.group, len(row)) - 1] for own, row in zip(options, rows, strict=True))
    return heads.new_tensor(
        [cost + lost[max(0, len(neurons) - own.mlp)] for own, cost in zip(options, by_heads, strict=True)]
    )


def _sizes(config: Config, size_of: Mapping[str, int], options: list[Widths], padded: bool) -> Tensor:
    """For each option, the parameters outside of the blocks and those of one block, which are linear in `mlp`."""

    def counted(widths: Widths) -> Tensor:
        one = {axis: n for axis, n in size_of.items() if "." not in axis} | {
            f"{k}.0": n for k, n in widths._asdict().items()
        }
        own = hf_sized_config(replace(config, layers=1), one) if padded else replace(config, layers=1)
        return torch.tensor(_counts(own, fresh_sizes(own) if padded else one))

    lines = {layout: [counted(Widths(*layout, mlp)) for mlp in (0, 1)] for layout in {own[:2] for own in options}}
    return torch.stack([lines[own[:2]][0] + own.mlp * (lines[own[:2]][1] - lines[own[:2]][0]) for own in options])


def _require_possible(goal: Goal, least: int, most: int, smallest: str = "") -> int:
    assert goal.parameters is not None
    if not (least <= goal.parameters <= most or goal.nearest):
        smallest = smallest or (
            f"{goal.layers} of the narrowest blocks" if goal.layers else "one block at its narrowest"
        )
        raise InputError(
            f"`max_parameters` is {goal.parameters:,}. It can be from {least:,}, which the embedding and {smallest} "
            f"need, to the {most:,} that the model has."
        )
    return min(max(least, goal.parameters), most)


def _alike(
    config: Config,
    size_of: dict[str, int],
    now: list[Widths],
    options: list[Widths],
    costs: Tensor,
    worth: Tensor,
    goal: Goal,
) -> tuple[list[int], list[int]]:
    """All layers get one option, and as many stay as then fit."""
    (outside, block), depth = _sizes(config, size_of, options, padded=True).T, len(now)
    limit = _require_possible(
        goal, int((outside + (goal.layers or 1) * block).min()), int(outside[0] + depth * block[0])
    )
    layers = ((limit - outside) // block).clamp(max=goal.layers or depth)
    extra, order = (worth[:, None] - costs).sort(dim=0, stable=True)
    totals = costs.sum(0) + (extra * (torch.arange(depth)[:, None] < depth - layers)).sum(0)
    best = int(totals.masked_fill(layers < (goal.layers or 1), torch.inf).argmin())
    return [best] * depth, order[: depth - int(layers[best]), best].tolist()


def _by_layer(
    config: Config,
    size_of: dict[str, int],
    now: list[Widths],
    options: list[Widths],
    costs: Tensor,
    worth: Tensor,
    goal: Goal,
) -> tuple[list[int], list[int]]:
    """Always the move that costs least for each parameter that it saves. The last option removes the block."""
    depth, gone = len(now), len(options)
    tables = {
        own: _sizes(config, size_of, [Widths(*map(min, own, x)) for x in options], padded=False) for own in set(now)
    }
    outside, sizes = int(tables[now[0]][0, 0]), torch.stack([tables[own][:, 1] for own in now])
    narrowest = sizes.amin(1).sort(descending=True).values[: goal.layers or 1]
    limit = _require_possible(goal, outside + int(narrowest.sum()), outside + int(sizes[:, 0].sum()))
    sizes, costs = torch.nn.functional.pad(sizes, (0, 1)), torch.cat([costs, worth[:, None]], 1)
    places = torch.zeros(depth, 1, dtype=torch.int64)
    places[worth.argsort(stable=True)[: depth - (goal.layers or depth)]] = gone
    while (excess := outside + int(sizes.gather(1, places).sum()) - limit) > 0:
        saved = (sizes.gather(1, places) - sizes).clamp(max=excess)
        saved[:, gone] *= int((places != gone).sum()) > (goal.layers or 1)
        prices = ((costs - costs.gather(1, places)) / saved).masked_fill(saved <= 0, torch.inf)
        layer, option = divmod(int(prices.argmin()), gone + 1)
        places[layer] = option
    found = places[:, 0].tolist()
    return [place % gone for place in found], [index for index, place in enumerate(found) if place == gone]
