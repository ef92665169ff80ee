"""One cut to a goal: score every unit, choose where to cut, and refit what remains."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal, TypeVar, get_args

import torch
from torch import Tensor

from functrain import axes, passes, random
from functrain.errors import require_among
from functrain.losses import Batch, token_batch
from functrain.losses._objectives import before_padding
from functrain.masks import Units, weights
from functrain.methods._allocate import Goal, allocate
from functrain.methods._expert_widths import merits
from functrain.models import Bundle
from functrain.passes import Pass, Site
from functrain.passes._cut import Score, require_sliceable
from functrain.passes._fisher import fisher
from functrain.passes._taylor import taylor
from functrain.quant._format import with_overlays
from functrain.random import Key

Leaf = TypeVar("Leaf")


def shrink(
    bundle: Bundle,
    windows: Sequence[Batch],
    goal: Goal,
    *,
    score: Literal["fisher", "taylor"] | Score = "fisher",
    repair: bool = True,
    drift: bool = True,
    ridge: float | None = None,
    key: Key | int = 0,
    folder: str | Path | None = None,
    donate: bool = False,
    progress: bool = False,
) -> Bundle:
    """The model cut down to `goal`, calibrated on the batches `windows`.

    `score` ranks the units within a layer. Where the goal leaves a choice between layers, `fisher` makes it. `repair`
    adds `passes.refit`, with its `ridge`, and its `drift` unless experts are removed. `passes.run` explains the last
    three arguments. `score` may also be `taylor`, `acts`, `magnitude` or `random`.

    >>> base, windows = ft.load("tiny-llama"), [ft.losses.token_batch(torch.arange(66).view(2, 33))]
    >>> ft.tree.size(shrink(base, windows, Goal(parameters=22_000)).params)
    20640
    """
    require_among("score", score, ("fisher", "taylor", *get_args(Score)))
    require_sliceable(bundle.decoder, bundle.masks)
    bundle = passes.run(bundle, [], [], progress=False)  # slices out what is dead
    model, params, shape = bundle.decoder, bundle.params, allocate(bundle.decoder, bundle.params, goal, None)
    if not shape.removed and shape.widths.items() <= axes.sizes(model.axes, params).items():
        return bundle
    size_of = axes.sizes(model.axes, params)
    if score == "fisher" or goal.parameters or shape.removed or (goal.experts and score == "acts"):
        shape = allocate(model, params, goal, worth := fisher(model, params, windows, key=key, progress=progress))
    # Tokens that go to another expert drift in a way that no matrix can undo, and aiming at that raises the KL.
    drift = drift and all(n >= size_of[axis] for axis, n in shape.widths.items() if axes.kind_of(axis) == "experts")
    chosen: Score | dict[str, Tensor]
    if score == "fisher":
        heads = {f"kv_heads.{index}": worth[f"heads.{index}"] for index in range(model.config.layers)}
        chosen = worth | {axis: own[..., None].repeat(1, 1, model.config.head_dim) for axis, own in heads.items()}
        dense = [branch.axes[0] for block in model.layout for branch in block.branches[1:] if not branch.router]
        if repair and drift:  # known in advance, neurons can go before any statistics are taken of them
            dead = {axis: _lowest_dead(worth[axis], shape.widths[axis]) for axis in dense}
            bundle = replace(bundle, masks={**bundle.masks, **dead})
    else:
        chosen = taylor(model, params, windows) if score == "taylor" else score
    for index in (index for index in range(model.config.layers) if model.config.layer(index).routed):
        axis, neurons = f"experts.{index}", f"mlp.{index}"
        if not isinstance(chosen, str):
            chosen[neurons] = chosen.get(f"neurons.{index}", chosen[neurons])
        if (count := shape.widths.get(axis, size_of[axis])) < size_of[axis]:
            units = _lowest_dead(_of_experts(bundle, index, score, worth if score == "acts" else chosen, key), count)
            bundle = replace(bundle, masks={**bundle.masks, axis: units})
            if not isinstance(chosen, str):
                chosen[neurons] = chosen[neurons][units.alive]
    inner = {axis: width for axis, width in shape.widths.items() if axes.kind_of(axis) != "experts"}
    # Named by the kind of score, so that a near tie which falls the other way on another machine still resumes.
    cut = passes.cut(inner, chosen, key=key)._replace(name=f"cut({inner}, {score}, {random.key(key).tolist()})")
    method = [cut, *[passes.refit(ridge=ridge, drift=drift)] * repair]
    if repair and drift and any(n < size_of[a] for a, n in inner.items() if axes.kind_of(a) != "mlp"):
        windows = [*windows, *_first_tokens(windows)]
    silent = {branch.writer for index in shape.removed for branch in model.layout[index].branches}

    def apply(site: Site) -> Site:
        if site.branch.writer not in silent:
            for each in method:
                site = each.apply(site)
            return site
        own = [name for name in site.params if name.startswith(f"{site.branch.writer}.")]
        return site.with_leaves({name: torch.zeros_like(site.params[name]) for name in own})

    name, needs = (
        f"{[each.name for each in method]} without {shape.removed}",
        [n for each in method for n in each.needs],
    )
    found = passes.run(bundle, windows, [Pass(apply, needs, name)], folder=folder, donate=donate, progress=progress)
    return _without_blocks(found, shape.removed)


def preview(bundle: Bundle, goal: Goal) -> Bundle:
    """The shapes that `shrink` gives for `goal`, on the meta device. Where it would choose by scores, it guesses."""
    shape = allocate(bundle.decoder, bundle.params, goal, None)
    params = axes.resized(bundle.decoder.axes, bundle.params, shape.widths)
    return _without_blocks(replace(bundle, params=params, masks={}), shape.removed)


def _first_tokens(windows: Sequence[Batch]) -> list[Batch]:
    """Every eighth token as a window of its own.

    Many models turn their first token into an attention sink, whichever token it is. Cutting heads disturbs that, and
    a refit that has seen only a few first tokens restores it for those alone. The others then spoil their whole text.
    """
    tokens = torch.cat([batch["inputs"][before_padding(batch)] for batch in windows])[::8, None]
    return [token_batch(rows.expand(-1, 2)) for rows in tokens.split(1024)]


def _of_experts(bundle: Bundle, index: int, score: str, found: Score | dict[str, Tensor], key: Key | int) -> Tensor:
    """A score for each expert of a block."""
    if not isinstance(found, str):
        if score == "fisher":
            return merits(found, index)
        own = found[f"outputs.{index}" if score == "acts" else f"mlp.{index}"]
        return own.reshape(len(bundle.params[f"blocks.{index}.router.weight"]), -1).sum(1)
    squares = {name: leaf.square() for name, leaf in bundle.decoder.layout[index].leaves(bundle.params).items()}
    sizes = axes.reduce(bundle.decoder.axes, squares, "experts")[axis := f"experts.{index}"]
    return (
        sizes
        if score == "magnitude"
        else random.uniform(random.fold_in(random.key(key, sizes.device), axis), sizes.shape)
    )


def _lowest_dead(scores: Tensor, kept: int) -> Units:
    alive = scores.argsort(stable=True).argsort() >= len(scores) - kept
    return Units(torch.arange(len(scores), device=scores.device), ((~alive).cumsum(0) - 1).masked_fill(alive, -1))


def _without_blocks(bundle: Bundle, removed: Sequence[int]) -> Bundle:
    """The later blocks move up."""
    model = bundle.decoder
    staying = [block for index, block in enumerate(model.layout) if index not in removed]

    def renamed(tree: dict[str, Leaf]) -> dict[str, Leaf]:
        names: dict[str, str | None] = {name: None for block in model.layout for name in block.leaves(tree)}
        for block, place in zip(staying, model.layout, strict=False):
            names |= {name: place.prefix + name.removeprefix(block.prefix) for name in block.leaves(tree)}
        return {new: leaf for name, leaf in tree.items() if (new := names.get(name, name))}

    if removed and (stacks := model.overlaid(bundle.params)):
        bundle = replace(bundle, model=with_overlays(model, renamed(stacks)))
    frozen = tuple(renamed(dict.fromkeys(bundle.frozen)))
    return replace(bundle, params=renamed(bundle.params), masks=renamed(weights(bundle.masks)), frozen=frozen)
