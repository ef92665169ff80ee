"""One cut to a goal: score every unit, choose where to cut, and refit what remains."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor

from functrain import axes, passes, random
from functrain.axes import kind_of
from functrain.losses import Batch, token_batch
from functrain.losses._objectives import before_padding
from functrain.masks import Units, weights
from functrain.methods._allocate import allocate
from functrain.methods._expert_widths import expert_merits
from functrain.methods._goal import Goal
from functrain.models import Bundle, Decoder
from functrain.passes import Pass, Site
from functrain.passes._driver import OnBlock
from functrain.passes._narrow import require_sliceable
from functrain.passes._scores import (
    SCORES,
    Evidence,
    Need,
    Score,
    Scores,
    require_score,
    require_unit_scores,
    unit_scores,
    untrained_state,
)
from functrain.passes._site import branch_at
from functrain.quant._format import with_overlays
from functrain.random import Key

Value = TypeVar("Value")

_FIRST_TOKENS_IN_A_BATCH = 1024


def shrink(
    bundle: Bundle,
    windows: Sequence[Batch],
    goal: Goal,
    *,
    score: Score = "fisher",
    repair: bool = True,
    drift: bool = True,
    ridge: float | None = None,
    key: Key | int = 0,
    on_block: OnBlock | None = None,
    folder: str | Path | None = None,
    donate: bool = False,
    progress: bool = False,
) -> Bundle:
    """Return the model cut down to `goal`, calibrated on `windows`.

    `score` ranks the units within a layer. It is `fisher`, `taylor`, `acts`, `magnitude` or `random`, or a function of
    `(axes, kind, state)` that returns a score for each unit of each axis of that kind. The state has the model's params
    and masks, and no optimizer's state. Where the goal leaves a choice between layers, `fisher` makes it.

    `repair` adds `passes.refit` with its `ridge`, and with its `drift` unless experts are removed. `passes.run`
    explains `on_block` and the arguments after it.

    >>> base, windows = ft.load("tiny-llama"), [ft.losses.token_batch(torch.arange(66).view(2, 33))]
    >>> ft.tree.size(shrink(base, windows, Goal(parameters=22_000)).params)
    20640
    """
    require_score(score, {Need.GRADIENT_AVERAGE: "Use `prune.gradual`, or a score such as fisher."})
    require_sliceable(bundle.decoder, bundle.masks)
    bundle = passes.run(bundle, [], [], progress=False)  # this slices out the units that are dead already
    model = bundle.decoder
    size_of = axes.sizes(model.axes, bundle.params)
    key = random.key(key, bundle.params["embed.weight"].device)
    evidence = Evidence(model.axes, untrained_state(bundle.params, bundle.masks, key), key, (model, windows), progress)

    shape = allocate(model, bundle.params, goal, scores=None)
    if not shape.removed and shape.widths.items() <= size_of.items():
        return bundle
    if goal.parameters or shape.removed:  # the goal leaves a choice, so that shape was only a guess
        shape = allocate(model, bundle.params, goal, evidence.fisher)
    narrowed_kinds = sorted({kind_of(axis) for axis, width in shape.widths.items() if width < size_of[axis]})
    # Removing experts sends some tokens to other experts. No refit can undo the error that this causes, and trying to
    # undo it raises the KL.
    drift = drift and "experts" not in narrowed_kinds

    # The driver slices out the units that the masks call dead, before it takes any statistics.
    dead: dict[str, Units] = {}
    if "experts" in narrowed_kinds:
        dead = _weakest_experts(score, evidence, shape.widths, size_of)
    elif score == "fisher" and repair and drift:
        dead = _weakest_neurons(evidence, shape.widths)
    bundle = replace(bundle, masks={**bundle.masks, **dead})

    steps = [_narrowing(score, evidence, shape.widths, narrowed_kinds, dead)]
    if repair:
        steps.append(passes.refit(ridge=ridge, drift=drift))
    if repair and drift and {"kv_heads", "group"}.intersection(narrowed_kinds):
        windows = [*windows, *_first_tokens(windows)]
    method = [_with_blocks_silenced(steps, model, shape.removed)]
    bundle = passes.run(bundle, windows, method, on_block=on_block, folder=folder, donate=donate, progress=progress)
    return _without_blocks(bundle, shape.removed)


def preview(bundle: Bundle, goal: Goal) -> Bundle:
    """Return the shapes that `shrink` gives for `goal`, on the meta device. Where scores would choose, it guesses."""
    shape = allocate(bundle.decoder, bundle.params, goal, scores=None)
    params = axes.resized(bundle.decoder.axes, bundle.params, shape.widths)
    return _without_blocks(replace(bundle, params=params, masks={}), shape.removed)


def _weakest_experts(
    score: Score, evidence: Evidence, widths: Mapping[str, int], size_of: Mapping[str, int]
) -> dict[str, Units]:
    """Return masks in which the experts beyond each layer's new number are dead."""
    if score == "fisher":
        config = evidence.model.config
        moe_layers = [layer for layer in range(config.layers) if config.layer(layer).routed]
        scores = {f"experts.{layer}": expert_merits(evidence.fisher, layer) for layer in moe_layers}
    else:
        scores = unit_scores(score, evidence, "experts")
    dead = {}
    for axis in evidence.axes.of_kind("experts"):
        if widths[axis] < size_of[axis]:
            require_unit_scores(scores, axis, size_of[axis])
            dead[axis] = _keeping_highest(scores[axis], widths[axis])
    return dead


def _weakest_neurons(evidence: Evidence, widths: Mapping[str, int]) -> dict[str, Units]:
    """Return masks in which the neurons beyond each dense MLP's new width are dead.

    A refit with drift needs no statistics of those neurons, so it is faster to remove them in advance.
    """
    config = evidence.model.config
    dense_mlps = [f"mlp.{layer}" for layer in range(config.layers) if not config.layer(layer).routed]
    return {axis: _keeping_highest(evidence.fisher[axis], widths[axis]) for axis in dense_mlps}


def _keeping_highest(scores: Tensor, count: int) -> Units:
    ranks = scores.argsort(stable=True).argsort()
    alive = ranks >= len(scores) - count
    removed_at = ((~alive).cumsum(0) - 1).masked_fill(alive, -1)
    return Units(original=torch.arange(len(scores), device=scores.device), removed_at=removed_at)


def _narrowing(
    score: Score, evidence: Evidence, widths: Mapping[str, int], kinds: Collection[str], dead: Mapping[str, Units]
) -> Pass:
    """Return the pass that cuts heads and neurons to their `widths`. `kinds` has the kinds of axis that lose units."""
    widths = {axis: width for axis, width in widths.items() if kind_of(axis) != "experts"}
    key = evidence.key
    if callable(score):
        scores: Scores = {}
        for kind in kinds:
            if kind != "experts":
                scores |= unit_scores(score, evidence, kind)
        return passes.narrow(widths, _without_dead_experts(scores, dead), key=key)

    in_advance = SCORES[score].channels_in_advance
    if in_advance is None:
        return passes.narrow(widths, score, key=key)
    narrow = passes.narrow(widths, _without_dead_experts(in_advance(evidence), dead), key=key)
    # The pass is named after the score's name and not its values. A run can then resume even if rounding changes the
    # order of two nearly equal scores.
    return narrow._replace(name=f"cut({widths}, {score}, {key.tolist()})")


def _without_dead_experts(scores: Scores, dead: Mapping[str, Units]) -> Scores:
    """Drop the rows of the experts that go, from scores that are (experts, neurons)."""
    scores = dict(scores)
    for axis, units in dead.items():
        mlp = axis.replace("experts", "mlp")
        if kind_of(axis) == "experts" and mlp in scores and scores[mlp].ndim == 2:
            scores[mlp] = scores[mlp][units.alive]
    return scores


def _first_tokens(windows: Sequence[Batch]) -> list[Batch]:
    """Return every eighth token as a window of its own.

    Many models use the first token of a sequence as an attention sink, whichever token it is. Removing heads disturbs
    the sink. A refit that has seen only a few different first tokens restores the sink for those tokens alone, and any
    sequence that starts with another token is then predicted badly throughout.
    """
    tokens = torch.cat([batch["inputs"][before_padding(batch)] for batch in windows])[::8, None]
    # A window also needs a target, and the token itself serves.
    return [token_batch(rows.expand(-1, 2)) for rows in tokens.split(_FIRST_TOKENS_IN_A_BATCH)]


def _with_blocks_silenced(steps: Sequence[Pass], model: Decoder, removed: Sequence[int]) -> Pass:
    """Return one pass that applies `steps`, except in the `removed` blocks, whose writers it sets to zero.

    Those blocks then add nothing to the stream, so the later ones are refitted to do without them.
    """
    silenced = {branch.writer for index in removed for branch in model.layout[index].branches}

    def apply(site: Site) -> Site:
        writer = branch_at(site).writer
        if writer in silenced:
            names = [name for name in site.params if name.startswith(f"{writer}.")]
            return site.with_leaves({name: torch.zeros_like(site.params[name]) for name in names})
        for step in steps:
            site = step.apply(site)
        return site

    needs = [need for step in steps for need in step.needs]
    return Pass(apply, needs, f"{[step.name for step in steps]} without {removed}")


def _without_blocks(bundle: Bundle, removed: Sequence[int]) -> Bundle:
    """Return the model without the `removed` blocks. The later ones move up."""
    model = bundle.decoder
    staying = [block for index, block in enumerate(model.layout) if index not in removed]
    new_prefix_of = {block.prefix: model.layout[index].prefix for index, block in enumerate(staying)}

    def renumbered(by_name: Mapping[str, Value]) -> dict[str, Value]:
        result = {}
        for name, value in by_name.items():
            prefix = next((block.prefix for block in model.layout if name.startswith(block.prefix)), None)
            if prefix is None:
                result[name] = value
            elif prefix in new_prefix_of:
                result[new_prefix_of[prefix] + name.removeprefix(prefix)] = value
        return result

    stacks = model.overlaid(bundle.params)
    return replace(
        bundle,
        model=with_overlays(model, renumbered(stacks)) if removed and stacks else model,
        params=renumbered(bundle.params),
        masks=renumbered(weights(bundle.masks)),
        frozen=tuple(renumbered(dict.fromkeys(bundle.frozen))),
    )
