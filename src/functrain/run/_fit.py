"""`fit`: the one loop, with a run folder around it."""

import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
from torch.utils.data import DataLoader

from functrain import parallel, tree
from functrain._files import read_json, strict
from functrain.errors import InputError
from functrain.io._checkpoint import Place, Whole, newest_whole
from functrain.io._save import save_module
from functrain.models import Bundle
from functrain.models._module import Wrapped
from functrain.progress import bar, phase
from functrain.run import _folder as folder
from functrain.run._config import RunConfig, check_folder, was_split_otherwise, write_config
from functrain.run._export import Exporter
from functrain.run._identity import identified, require_storable
from functrain.run._loggers import Guarded, Logger
from functrain.run._meter import Meter
from functrain.run._metrics import METRICS, drop_rows_after
from functrain.run._record import Columns, Record
from functrain.run._report import report as write_report
from functrain.run._signals import deferred_signals
from functrain.run._stages import SUMMARY, Stage, Stopped
from functrain.train import Cursor, Edit, Progress, Source, Step, TrainState, apply_edit
from functrain.train._loop import as_source, unread_steps
from functrain.tree import fingerprint

log = logging.getLogger("functrain")


class Result(NamedTuple):
    """What `fit` returns."""

    state: TrainState
    """Once the run has finished, the `averaged` one."""
    cursor: Cursor
    summary: dict[str, Any]
    finished: bool
    """False if `stop_at` came first."""


def fit(
    step: Step,
    state: TrainState,
    source: Source | DataLoader[Any],
    *,
    steps: int,
    out: str | Path,
    bundle: Bundle | Wrapped | None = None,
    config: RunConfig | Mapping[str, Any] | None = None,
    cursor: Cursor = None,
    edit: Edit | None = None,
    stage: Stage | None = None,
    columns: Columns | None = None,
    evaluate: Columns | None = None,
    facts: Mapping[str, Any] | None = None,
    best: str | None = None,
    keep_best: bool = False,
    assess: Callable[[Bundle], Mapping[str, Any]] | None = None,
    untrained: Callable[[Bundle], Bundle] | None = None,
    meter: Meter | None = None,
    log_every: int = 1,
    eval_every: int | None = None,
    save_every: int | None = None,
    keep: int | Literal["auto"] | None = "auto",
    stop_at: int | None = None,
    export_dtype: str | None = None,
    allow_dequantized: bool = False,
    loggers: Sequence[Logger] = (),
    progress: bool = True,
    report: bool = True,
    donate: bool = False,
) -> Result:
    """Train to step `steps` in the run folder `out`, from its newest whole checkpoint if it has one.

    `config` holds the options that tell this run from another. With a `bundle`, the result is exported to `model/`;
    what `from_module` gives goes there as a state dict. `source` may be a `DataLoader`.
    `columns(state)` adds to each row. `evaluate(state)` runs before, after and every `eval_every` steps; its keys with
    no slash get the prefix `eval/`, and the model with the lowest value of the key `best` is kept in `best/`.
    With `keep_best`, the result has the weights with the lowest `eval/loss`. If those are the ones at the start,
    `untrained(bundle)` gives the model to export, and can undo settings that only training would have made true.
    `assess(bundle)` adds figures of the final model, as it is stored, to the summary and the model card.
    `facts` go into the summary, which also has the `verdict` on the model. A run that diverged raises `InputError`.
    By default a run has two checkpoints until it finishes, and then one. `keep` is another number, or None for all.
    `state` is copied unless `donate` gives it away.

    A `stage` may have no steps. `stop_at` counts the steps of all stages, and everything else this stage's own.
    Under `parallel.joined` every rank calls it alike, with a folder that all of them see; the first one writes.

    `edit(state)` runs after each step. Every `log_every` steps a row of metrics is written, also to the `loggers`, with
    the rates of a `meter`. A checkpoint is saved every `save_every` steps, and at the end. `export_dtype` is the type
    of the exported weights, and `report` writes `report.html`. `step` comes from `make_step`, and `cursor` is where a
    new run starts in the data. `allow_dequantized` is as in `save`. It returns a `Result`.
    """
    out, whole_run, first = Path(out), stage is None, parallel.rank() == 0
    stage = stage or Stage(0, last=True, own_folder=False)
    kept = 2 if keep == "auto" else keep
    counts = (steps if whole_run else steps + 1, log_every, eval_every, save_every, kept, stop_at)
    if any(value is not None and value < 1 for value in counts):
        raise InputError("steps, log_every, eval_every, save_every, keep and stop_at must each be at least 1.")
    source = as_source(source, state)
    module, bundle = (bundle.model, None) if isinstance(bundle, Wrapped) else (None, bundle)

    with ExitStack() as stack:
        stack.enter_context(folder.exclusive(out))
        saved = newest_whole(out / "checkpoints")
        # A stream can only go back by replaying, so a later stage takes its sample from where the data stands.
        sample = source(saved.manifest["cursor"] if saved and stage.number > 1 else cursor)[0]
        config = _identified(config, stage, steps, state, sample, bundle)
        parallel.require_same(strict(config.fingerprints), "data or weights")
        check_folder(out, config)
        if bundle:
            require_storable(bundle.at(state), allow_dequantized)
        record = Record(
            out=out,
            exporter=Exporter(out, config, export_dtype, allow_dequantized, progress),
            stage=stage,
            bundle=bundle,
            sample=sample,
            columns=columns,
            evaluate=evaluate,
            meter=meter,
            best=best,
            keep_best=keep_best,
            assess=assess,
            untrained=untrained,
            keep=kept,
            loggers=[Guarded(logger) for logger in loggers if first],
            totals=_totals(out, saved, stage),
        )
        cursor = saved.manifest["cursor"] if saved else cursor
        end = steps if stop_at is None else min(steps, stop_at - record.offset)
        resuming = saved is not None and saved.place.stage == stage.number
        if saved and resuming:
            state = _resumed(record, saved, state, source, end, donate)
        elif end < 1 <= steps:
            return Result(state, cursor, parallel.once(read_json)(out / SUMMARY), False)
        else:
            if stage.begin or keep_best:
                stack.enter_context(folder.claimed(out, config))
            try:
                state = _begun(record, state if donate else tree.map(torch.clone, state))
            except Stopped:
                return Result(state, cursor, {"steps": record.offset}, False)
        start = int(state.step)
        if not resuming and start >= max(1, end):
            raise InputError(f"The state has taken {start} steps already, so there is none to take before step {end}.")
        if steps and not resuming:
            record.offer(state)

        interrupted = stack.enter_context(deferred_signals())
        advance = stack.enter_context(bar("step", end, start=start, visible=progress and start < end))
        if meter:
            meter.start()
        if not steps and not resuming:
            _open(record, start, stack)
            record.save(state, cursor)
        latest: dict[str, Any] = {}
        for taken in unread_steps(step, state, source, end, cursor=cursor, edit=edit, donate=True):
            number, state, cursor = taken.step, taken.state, taken.cursor
            evaluating = _falls_on(number, eval_every) or number == steps
            probing = any(probe.interval > 1 and _falls_on(number, probe.interval) for probe in step.probes.values())
            logging_now = evaluating or probing or _falls_on(number, log_every)
            if logging_now or number == start + 1 or state.step.is_cpu:  # a GPU is left to run ahead in between
                latest = record.count(taken.read()) or latest
            if number == start + 1:  # not before, so that a mistake that the first step shows leaves no trace
                _open(record, start, stack)
            now = Progress(number, state, cursor, latest)
            if evaluating:
                record.evaluate_and_keep_best(now)
            if logging_now:
                record.log(now, evaluating)
            stopping = interrupted()
            if stopping or number == end or _falls_on(number, save_every):
                latest = record.count(taken.read()) or latest
                record.save(state, cursor)
            advance(note=f"loss {latest['loss']:.4f}")
            if stopping:
                log.info(f"Interrupted, and saved at step {record.offset + number}. The same command resumes.")
                return Result(state, cursor, {}, False)

        finished = int(state.step) >= steps
        state = record.best_of_stage(state.averaged()) if finished and steps else state
        diverged = record.divergence(steps, edited=edit is not None) if finished else None
        finished = finished and not diverged
        if finished and stage.end:
            state = stage.end(state)
        if finished and stage.last and module:
            save_module(out / "model", module.to_module(parallel.whole(state.params) | state.buffers))
        summary = record.conclude(state, finished, {**(facts or {}), **(diverged.as_figures() if diverged else {})})
        if finished and stage.last and keep == "auto":
            record.keep_one_checkpoint(int(state.step))
        if report:
            with phase("Writing the report", visible=progress, routine=not stage.last):
                parallel.once(write_report)(out)
        if diverged:
            raise InputError(f"{diverged.message} Lower the learning rate, and name another `out`.")
    return Result(state, cursor, summary, finished)


def _identified(
    config: RunConfig | Mapping[str, Any] | None,
    stage: Stage,
    steps: int,
    state: TrainState,
    batch: Any,
    bundle: Bundle | None,
) -> RunConfig:
    config = config if isinstance(config, RunConfig) else RunConfig(config or {})
    if not stage.number:
        config = replace(config, options={"steps": steps, **config.options}, extensible={"steps", *config.extensible})
    if stage.number > 1:
        fingerprints = identified(None, bundle)
    else:
        fingerprints = {
            "seed": state.key.tolist(),
            **identified(state.params, bundle),
            "first batch": fingerprint(batch),
        }
    return replace(config, fingerprints={**config.fingerprints, **fingerprints})


@parallel.once
def _totals(out: Path, saved: Whole | None, stage: Stage) -> dict[str, Any]:
    """Those of this stage's checkpoint, or what carries over from the stage before."""
    reached = saved.place.stage if saved else 0
    if saved and reached == stage.number:
        return dict(saved.manifest["totals"])
    if not saved and (out / SUMMARY).exists():
        raise InputError(f"{out} holds this run's results, but no whole checkpoint to resume. Name another `out`.")
    if not saved and folder.places(out):
        raise InputError(f"No checkpoint of {out} is whole. Restore one, or delete checkpoints/ to start again.")
    if reached != max(0, stage.number - 1) or (saved and not reached):
        raise InputError(f"{out} is at stage {reached}, so stage {stage.number} cannot run. Start at current_stage.")
    if not saved:
        return {"tokens": 0, "seconds": 0.0}
    summary = read_json(out / SUMMARY) if (out / SUMMARY).exists() else {}
    if len(summary.get("stages", ())) < reached:
        raise InputError(f"Stage {reached} of {out} is not recorded as finished. Run it again, and it resumes.")
    of_one_stage = ("first_loss", "last_losses", "evaluated_at")
    carried = {name: value for name, value in saved.manifest["totals"].items() if name not in of_one_stage}
    return carried | {"offset": summary["steps"], "skipped": summary["skipped"]}


def _resumed(record: Record, saved: Whole, template: TrainState, source: Source, end: int, donate: bool) -> TrainState:
    """The checkpoint's state, with the record and the source made ready to go on from it."""
    stage, step = record.stage, saved.place.step
    new_split = was_split_otherwise(record.out, record.exporter.config)
    start = record.evaluated(template) if new_split and stage.number <= 1 else {}
    # The stage's first edit may have added leaves, such as quantizers' scales.
    state = folder.restored(saved, template, own_params=stage.begin is not None, donate=donate)
    log.info(f"Resuming {record.out} from step {record.offset + step}.")
    if new_split:
        log.info("An earlier release began this run. It goes on with today's split into training and held-out data.")
        record.adopt_new_split(state, start)
        record.save(state, saved.manifest["cursor"])
    if step < end and record.totals.get("evaluated_at") == step:
        record.offer(state)  # a finished run keeps no second copy of weights that are both its last and its best
    if step < end and saved.manifest["cursor"] is None:
        for _ in range(step):  # a source with no cursor keeps its own place, so it is moved past what was trained on
            source(None)
    return state


def _begun(record: Record, state: TrainState) -> TrainState:
    """The state after the stage's first edit, with the figures before and after it noted."""
    totals, stage = record.totals, record.stage
    if stage.number <= 1:
        totals["latest"] = record.evaluated(state)
        totals["before"] = totals["latest"] | record.figures(state)
    if stage.begin:
        before, state = state, apply_edit(stage.begin, state)
        folder.release((before.opt, before.probes), but=state)
    if stage.begin or stage.number > 1:
        totals["latest"] = record.evaluated(state)
        totals["start"] = totals["latest"] | record.figures(state)
    elif stage.number:
        totals["start"] = totals["before"]
    return state


def _open(record: Record, start: int, stack: ExitStack) -> None:
    """Bring the folder back to step `start`, so that no step is logged twice."""
    write_config(record.out, record.exporter.config, record.offset + start)
    folder.discard_checkpoints(record.out, after=Place(record.stage.number, start))
    parallel.once(drop_rows_after)(record.out / METRICS, record.offset + start)
    for logger in record.loggers:
        logger.open(record.out, strict(record.exporter.config.options), record.offset + start)
        stack.callback(logger.close)


def _falls_on(step: int, interval: int | None) -> bool:
    return interval is not None and step % interval == 0
