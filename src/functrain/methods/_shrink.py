"""One cut to a goal: score every unit, choose where to cut, and refit what remains."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from functrain import axes, passes, random
from functrain.axes import kind_of
from functrain.losses import Batch, token_batch
from functrain.losses._objectives import before_padding
from functrain.masks import Units
from functrain.methods._allocate import Shape, allocate
from functrain.methods._blocks import without_blocks
from functrain.methods._expert_widths import expert_merits
from functrain.methods._goal import Cuttable, Goal, cuttable
from functrain.models import Bundle, Decoder, ModuleLM
from functrain.models._wrapped.rebuilt import with_widths
from functrain.passes import Pass, Site
from functrain.passes._channels import branches_of, number_of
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
from functrain.random import Key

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

    The decoder can lose heads, neurons, experts and blocks. A wrapped module keeps its heads.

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
    require_sliceable(cuttable(bundle.model), bundle.masks)
    bundle = passes.run(bundle, [], [], progress=False)  # this slices out the units that are dead already
    model = cuttable(bundle.model)
    size_of = axes.sizes(model.axes, bundle.params)
    key = random.key(key, model.placed_like(bundle.params).device)
    evidence = Evidence(model.axes, untrained_state(bundle.params, bundle.masks, key), key, (model, windows), progress)

    shape = allocate(model, bundle.params, goal, scores=None)
    if not shape.removed and shape.widths.items() <= size_of.items():
        return bundle
    if goal.parameters or shape.removed:  # the goal leaves a choice, so that shape was only a guess
        shape = allocate(model, bundle.params, goal, evidence.fisher)
    _shapes_of(bundle, shape)  # This raises if no config describes the result.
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
    if shape.removed and isinstance(model, ModuleLM):
        is_staying = torch.ones(len(model.blocks), device=key.device)
        is_staying[shape.removed] = 0
        dead["blocks"] = _keeping_highest(is_staying, len(model.blocks) - len(shape.removed))
    bundle = replace(bundle, masks={**bundle.masks, **dead})

    steps = [_narrowing(score, evidence, shape.widths, narrowed_kinds, dead)]
    if repair:
        steps.append(passes.refit(ridge=ridge, drift=drift))
    if repair and drift and {"kv_heads", "group"}.intersection(narrowed_kinds):
        windows = [*windows, *_first_tokens(windows)]
    method = [_with_blocks_silenced(steps, model, shape.removed)]
    bundle = passes.run(bundle, windows, method, on_block=on_block, folder=folder, donate=donate, progress=progress)
    return without_blocks(bundle, shape.removed)


def preview(bundle: Bundle, goal: Goal) -> Bundle:
    """Return the shapes that `shrink` gives for `goal`, on the meta device. Where scores would choose, it guesses."""
    return _shapes_of(bundle, allocate(cuttable(bundle.model), bundle.params, goal, scores=None))


def _shapes_of(bundle: Bundle, shape: Shape) -> Bundle:
    """Return the model in this shape, on the meta device. A stock module is built in that shape, and tried out."""
    params = axes.resized(bundle.model.axes, bundle.params, shape.widths)
    smaller = without_blocks(replace(bundle, params=params, masks={}), shape.removed)
    if isinstance(smaller.model, ModuleLM) and smaller.model.is_stock:
        with_widths(smaller.model, axes.sizes(smaller.axes, smaller.params))
    return smaller


def _weakest_experts(
    score: Score, evidence: Evidence, widths: Mapping[str, int], size_of: Mapping[str, int]
) -> dict[str, Units]:
    """Return masks in which the experts beyond each layer's new number are dead."""
    if score == "fisher":
        scores = {axis: expert_merits(evidence.fisher, number_of(axis)) for axis in evidence.axes.of_kind("experts")}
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
    mlps = [branch for branch in branches_of(evidence.model) if branch.kind == "mlp"]
    dense_mlps = [branch.axes[0] for branch in mlps if not branch.router]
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


def _with_blocks_silenced(steps: Sequence[Pass], model: Cuttable, removed: Sequence[int]) -> Pass:
    """Return one pass that applies `steps`, except in the `removed` blocks.

    Those add nothing to the stream, so the later ones are refitted to do without them. The decoder's get writers of
    zeros. A wrapped module's writers may be unknown, so the driver skips its blocks.
    """
    silenced = tuple(model.prefix(index) for index in removed)

    def apply(site: Site) -> Site:
        if site.matrices[0].startswith(silenced):
            if not isinstance(model, Decoder):
                return site
            names = [name for name in site.params if name.startswith(f"{branch_at(site).writer}.")]
            return site.with_leaves({name: torch.zeros_like(site.params[name]) for name in names})
        for step in steps:
            site = step.apply(site)
        return site

    needs = [need for step in steps for need in step.needs]
    return Pass(apply, needs, f"{[step.name for step in steps]} without {removed}")
