"""Pruning while training, as an edit between steps."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from functrain import masks, passes, random, tree
from functrain.axes import Axes
from functrain.errors import InputError
from functrain.losses import Batch
from functrain.models import Bundle, Model
from functrain.passes import Pass
from functrain.passes._scores import Evidence, Need, Score, require_score, unit_scores
from functrain.prune._plan import Plan
from functrain.prune._select import lowest
from functrain.prune._surgery import cut, slice_dead
from functrain.train import Edit, TrainState
from functrain.train._edit import TimedEdit
from functrain.tree import Params

_GIVE_CALIBRATION = "Give `calibration`: the model, and some windows."


def gradual(
    axes: Axes,
    plans: Sequence[Plan],
    *,
    score: Score = "attribution",
    slice_at: float | None = 0.1,
    donate: bool = False,
    calibration: tuple[Model, Sequence[Batch]] | None = None,
    refit: Pass | None = None,
) -> Edit:
    """Return the edit that carries out the `plans` in order. Each plan's scores are taken after the previous cut.

    `score` is a name, or a function of `(axes, kind, state)` that returns a score for each unit of each axis of that
    kind. `attribution` needs `probes={"ema": probes.grad_ema()}` in the step. `fisher`, `taylor` and `acts` need
    `calibration`, which is the model with some windows. `magnitude` and `random` need nothing.

    The edit slices when the dead units make up `slice_at` of a kind's stored units, and when a plan is complete. With
    None it only masks. All of that depends on the state alone, so a resumed run does the same.

    `refit` is a pass such as `passes.refit()`. If it is given, every step that cuts units also slices them out and runs
    this pass. It needs `calibration` too. The optimizer's state is kept.
    """
    plans = [plan for plan in plans if plan.goal]
    lacking = {} if calibration else {Need.ACTIVATIONS: _GIVE_CALIBRATION, Need.GRADIENTS: _GIVE_CALIBRATION}
    require_score(score, lacking, kinds=[plan.kind for plan in plans])
    if refit and not calibration:
        raise InputError(f"A refit needs calibration windows. {_GIVE_CALIBRATION}")

    def due_at(step: int) -> list[Plan]:
        return [plan for plan in plans if step % plan.interval == 0]

    def evidence_in(state: TrainState) -> Evidence:
        purpose = "fisher" if score == "fisher" else "prune"
        key = random.fold_in(random.fold_in(state.key, purpose), state.step)
        return Evidence(axes, state, key, calibration, progress=True)

    def edit(state: TrainState) -> TrainState:
        step = int(state.step)
        evidence = None
        uncut_params = None
        should_slice = False
        for plan in due_at(step):
            counts = _count_units(axes, state, plan.kind)
            to_remove = plan.gone_by(step) - counts.removed
            if to_remove <= 0:
                continue
            if evidence is None or score != "fisher":  # Fisher's one backward pass serves all plans of this step
                evidence = evidence_in(state)
            scores = unit_scores(score, evidence, plan.kind)
            if refit and uncut_params is None:
                uncut_params = tree.map(torch.clone, state.params)
            units = lowest(scores, to_remove, state.masks, scope=plan.scope, round_to=plan.round_to)
            state = cut(axes, state, units, donate=donate)

            counts = counts._replace(alive=counts.alive - len(units))
            if slice_at is not None and (counts.alive <= (1 - slice_at) * counts.stored or counts.removed >= plan.goal):
                should_slice = True

        if uncut_params is not None:
            assert refit and calibration
            return _sliced_and_refitted(axes, state, uncut_params, calibration, refit, donate)
        return slice_dead(axes, state, donate=donate) if should_slice else state

    return TimedEdit(lambda step: bool(due_at(step)), edit)


def _sliced_and_refitted(
    axes: Axes,
    state: TrainState,
    uncut_params: Params,
    calibration: tuple[Model, Sequence[Batch]],
    refit: Pass,
    donate: bool,
) -> TrainState:
    model, windows = calibration
    # In this bundle the dead units still have their weights, so the refit's target is the model before the cut.
    original = Bundle(model, uncut_params, {}, masks=state.masks)
    params = passes.run(original, windows, [refit]).params
    state = slice_dead(axes, state, donate=donate)
    return state._replace(params={name: params[name] for name in state.params})


class _UnitCounts(NamedTuple):
    original: int
    stored: int
    """These are the live units, and the dead ones that have not been sliced out yet."""
    alive: int

    @property
    def removed(self) -> int:
        return self.original - self.alive


def _count_units(axes: Axes, state: TrainState, kind: str) -> _UnitCounts:
    of_axes = masks.units_of_kind(axes, state.masks, state.params, kind).values()
    return _UnitCounts(
        original=sum(len(units.removed_at) for units in of_axes),
        stored=sum(len(units.original) for units in of_axes),
        alive=sum(int(units.alive.sum()) for units in of_axes),
    )


def progress(axes: Axes, state: TrainState, **kinds: str) -> dict[str, float]:
    """Return the columns that show how far pruning has come, for `kinds` such as `neuron="mlp"`.

    Each `LABEL=kind` gives `LABEL_sparsity`, and the live `width/AXIS` of each axis of that kind.
    """
    sparsities: dict[str, float] = {}
    widths: dict[str, float] = {}
    for label, kind in kinds.items():
        if not axes.has(kind) and kind in axes.uncuttable:
            sparsities[f"{label}_sparsity"] = 0.0
            continue
        counts = _count_units(axes, state, kind)
        sparsities[f"{label}_sparsity"] = counts.removed / counts.original
        for axis, units in masks.units_of_kind(axes, state.masks, state.params, kind).items():
            widths[f"width/{axis}"] = int(units.alive.sum())
    return sparsities | widths
