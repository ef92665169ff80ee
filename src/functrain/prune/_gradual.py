"""Pruning while training, as an edit between steps."""

from collections.abc import Callable, Sequence
from typing import Literal, TypeAlias

import torch
from torch import Tensor

from functrain import masks, parallel, passes, random, tree
from functrain.axes import Axes
from functrain.errors import InputError, require_among
from functrain.losses import Batch
from functrain.models import Bundle, Decoder
from functrain.passes import Pass
from functrain.passes._fisher import fisher
from functrain.prune._plan import Plan
from functrain.prune._scores import attribution, magnitude, random_scores
from functrain.prune._select import lowest
from functrain.prune._surgery import cut, slice_dead
from functrain.train import Edit, TrainState
from functrain.train._edit import TimedEdit

Score: TypeAlias = Callable[[Axes, str, TrainState], dict[str, Tensor]]


def _by_attribution(axes: Axes, kind: str, state: TrainState) -> dict[str, Tensor]:
    if "ema" not in state.probes:
        raise InputError('Attribution needs a gradient average: make_step(probes={"ema": probes.grad_ema()}).')
    return attribution(axes, kind, state.params, state.probes["ema"])


def _at_random(axes: Axes, kind: str, state: TrainState) -> dict[str, Tensor]:
    key = random.fold_in(random.fold_in(state.key, "prune"), state.step)
    return random_scores(axes, kind, state.params, key, state.masks)


_SCORES: dict[str, Score] = {
    "attribution": _by_attribution,
    "magnitude": lambda axes, kind, state: magnitude(axes, kind, state.params),
    "random": _at_random,
}


def gradual(
    axes: Axes,
    plans: Sequence[Plan],
    *,
    score: Literal["attribution", "magnitude", "random", "fisher"] | Score = "attribution",
    slice_at: float | None = 0.1,
    donate: bool = False,
    calibration: tuple[Decoder, Sequence[Batch]] | None = None,
    refit: Pass | None = None,
) -> Edit:
    """The edit that carries out the plans in order, each scored after the one before it has cut.

    It slices when the dead make up `slice_at` of a kind's stored units, and when a plan is complete; None only masks.
    All of that depends on the state alone, so a resumed run does the same.

    `calibration` is the model with some windows, which the `fisher` score needs, and so does `refit`. That is a pass
    such as `passes.refit()`, which then follows each step's cuts and a slice. The optimizer's state is carried through.
    The score `attribution` needs `probes={"ema": probes.grad_ema()}` in the step. The others are `magnitude`, `random`,
    and a function of `(axes, kind, state)` that gives each axis's scores.
    """
    if not callable(score):
        require_among("score", score, (*_SCORES, "fisher"))
    if (score == "fisher" or refit) and not calibration:
        raise InputError("The fisher score and a refit need `calibration`: the model, and some windows.")

    def edit(state: TrainState) -> TrainState:
        step, time_to_slice, before, worth = int(state.step), False, None, dict[str, Tensor]()
        for plan in plans:
            if not plan.goal or step % plan.interval:
                continue
            total, stored, alive = _counts(axes, state, plan.kind)
            if (count := plan.gone_by(step) - (total - alive)) > 0:
                if score == "fisher" and calibration:  # one backward pass scores every kind
                    key = random.fold_in(random.fold_in(state.key, "fisher"), state.step)
                    worth = worth or fisher(calibration[0], state.params, calibration[1], key=key, progress=True)
                    scores = {axis: worth[axis] for axis in axes.of_kind(plan.kind)}
                else:
                    score_of = score if callable(score) else _SCORES[score]
                    scores = parallel.from_first(parallel.whole(score_of(axes, plan.kind, state)))
                before = before or (tree.map(torch.clone, state.params) if refit else None)
                chosen = lowest(scores, count, state.masks, scope=plan.scope, round_to=plan.round_to)
                state, alive = cut(axes, state, chosen, donate=donate), alive - len(chosen)
                time_to_slice |= slice_at is not None and (
                    alive <= (1 - slice_at) * stored or total - alive >= plan.goal
                )
        if before and refit and calibration:
            source = Bundle(calibration[0], before, {}, masks=state.masks)  # the dead units, with their weights
            params = passes.run(source, calibration[1], [refit]).params
            state = slice_dead(axes, state, donate=donate)
            return state._replace(params={name: params[name] for name in state.params})
        return slice_dead(axes, state, donate=donate) if time_to_slice else state

    return TimedEdit(lambda step: any(plan.goal and step % plan.interval == 0 for plan in plans), edit)


def _counts(axes: Axes, state: TrainState, kind: str) -> tuple[int, int, int]:
    """How many units of a kind there were, are stored, and are alive."""
    every = masks.units_of_kind(axes, state.masks, state.params, kind).values()
    return (
        sum(len(u.removed_at) for u in every),
        sum(len(u.original) for u in every),
        sum(int(u.alive.sum()) for u in every),
    )


def progress(axes: Axes, state: TrainState, **kinds: str) -> dict[str, float]:
    """`LABEL_sparsity` for each `LABEL=kind`, and the live `width/AXIS` of each axis of those kinds."""
    sparsities, widths = dict[str, float](), dict[str, float]()
    for label, kind in kinds.items():
        total, _, alive = _counts(axes, state, kind)
        sparsities[f"{label}_sparsity"] = (total - alive) / total
        units = masks.units_of_kind(axes, state.masks, state.params, kind)
        widths |= {f"width/{axis}": int(mask.alive.sum()) for axis, mask in units.items()}
    return sparsities | widths
