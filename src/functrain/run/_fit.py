"""`fit`: the one loop, with a run folder around it."""

import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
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
from functrain.run._identity import allowing_stock_names, identified, require_storable
from functrain.run._loggers import Guarded, Logger
from functrain.run._meter import Meter
from functrain.run._metrics import METRICS, drop_rows_after
from functrain.run._record import Columns, Recorder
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
    """Once the run has finished, this is the `averaged` state."""
    cursor: Cursor
    summary: dict[str, Any]
    finished: bool
    """This is False if `stop_at` came first."""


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

    A `stage` may have no steps. `stop_at` counts steps across all stages, while `steps` and the intervals count this
    stage's steps alone. Under `parallel.joined` every rank calls it alike, with a folder that all of them see; the
    first one writes.

    `edit(state)` runs after each step. Every `log_every` steps a row of metrics is written, also to the `loggers`, with
    the rates of a `meter`. A checkpoint is saved every `save_every` steps, and at the end. `export_dtype` is the type
    of the exported weights, and `report` writes `report.html`. `step` comes from `make_step`, and `cursor` is where a
    new run starts in the data. `allow_dequantized` is as in `save`. It returns a `Result`.
    """
    counts = (
        steps + 1 if stage else steps,
        log_every,
        eval_every,
        save_every,
        None if keep == "auto" else keep,
        stop_at,
    )
    if any(count is not None and count < 1 for count in counts):
        raise InputError("steps, log_every, eval_every, save_every, keep and stop_at must each be at least 1.")
    out = Path(out)
    stage = stage or Stage(0, last=True, own_folder=False)
    source = as_source(source, state)
    module = None
    if isinstance(bundle, Wrapped):
        module = bundle.model
        bundle = None

    with ExitStack() as stack:
        stack.enter_context(folder.exclusive(out))
        saved = newest_whole(out / "checkpoints")
        # A stream can be rewound only by replaying it, so a later stage takes its sample batch at the saved cursor.
        sample = source(saved.manifest["cursor"] if saved and stage.number > 1 else cursor)[0]
        config = _identified(config, stage, steps, state, sample, bundle)
        parallel.require_same(strict(config.fingerprints), "data or weights")
        if bundle:
            config = allowing_stock_names(config, out, state.params, bundle)
        check_folder(out, config)
        if bundle:
            require_storable(bundle.at(state), allow_dequantized)
        record = Recorder(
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
            keep=2 if keep == "auto" else keep,
            loggers=[Guarded(logger) for logger in loggers] if parallel.rank() == 0 else [],
            totals=_totals(out, saved, stage),
        )
        call = _Call(
            record=record,
            stack=stack,
            step=step,
            source=source,
            edit=edit,
            steps=steps,
            end=steps if stop_at is None else min(steps, stop_at - record.offset),
            state=state,
            cursor=saved.manifest["cursor"] if saved else cursor,
        )

        del state  # the call replaces it, and no second reference should keep it in memory

        if saved and saved.place.stage == stage.number:
            call.resume(saved, donate)
        elif call.end < 1 <= steps:  # `stop_at` falls in an earlier stage
            return call.unfinished(parallel.once(read_json)(out / SUMMARY))
        else:
            try:
                call.begin(donate)
            except Stopped:
                return call.unfinished({"steps": record.offset})
        if not call.train(log_every, eval_every, save_every):
            return call.unfinished({})
        return call.finish(module, facts or {}, keep_one_checkpoint=keep == "auto", report=report)


@dataclass(kw_only=True)
class _Call:
    """One call of `fit`: it begins or resumes, trains, and finishes. Each of these replaces `state`."""

    record: Recorder
    stack: ExitStack
    """What is entered here lasts until `fit` returns."""
    step: Step
    source: Source
    edit: Edit | None
    steps: int
    """The steps of the whole stage."""
    end: int
    """The step that this call stops at."""
    state: TrainState
    cursor: Cursor
    is_resumed: bool = False

    def begin(self, donate: bool) -> None:
        """Apply the stage's first edit, and note the figures before and after it."""
        record = self.record
        stage = record.stage
        if stage.begin or record.keep_best:  # these write before the first step
            self.stack.enter_context(folder.claimed(record.out, record.exporter.config))
        state = self.state if donate else tree.map(torch.clone, self.state)
        if stage.number <= 1:
            record.note_figures("before", state)
        if stage.begin:
            replaced = (state.opt, state.probes)
            state = apply_edit(stage.begin, state)
            folder.release(replaced, but=state)
        if stage.begin or stage.number > 1:
            record.note_figures("start", state)
        elif stage.number:
            record.totals["start"] = record.totals["before"]

        start = int(state.step)
        if start >= max(1, self.end):
            raise InputError(
                f"The state has taken {start} steps already, so there is none to take before step {self.end}."
            )
        if self.steps:
            record.offer(state)
        self.state = state

    def resume(self, saved: Whole, donate: bool) -> None:
        """Take the checkpoint's state, and make the record and the source ready to go on from it."""
        record = self.record
        step = saved.place.step
        new_split = was_split_otherwise(record.out, record.exporter.config)
        start = record.evaluated(self.state) if new_split and record.stage.number <= 1 else {}
        # The stage's first edit may have added leaves, such as quantizers' scales.
        self.state = folder.restored(saved, self.state, own_params=record.stage.begin is not None, donate=donate)
        self.is_resumed = True
        log.info(f"Resuming {record.out} from step {record.offset + step}.")
        if new_split:
            log.info(
                "An earlier release began this run. It goes on with today's split into training and held-out data."
            )
            record.adopt_new_split(self.state, start)
            record.save(self.state, self.cursor)
        if step >= self.end:
            return
        if record.totals.get("evaluated_at") == step:
            # A finished run keeps no second copy of weights that are both its last and its best.
            record.offer(self.state)
        if self.cursor is None:  # such a source keeps its own place, so it is moved past what was trained on
            for _ in range(step):
                self.source(None)

    def train(self, log_every: int, eval_every: int | None, save_every: int | None) -> bool:
        """Take the steps up to `end`. Return False if a signal stopped them."""
        record = self.record
        start = int(self.state.step)
        interrupted = self.stack.enter_context(deferred_signals())
        visible = record.exporter.progress and start < self.end
        advance = self.stack.enter_context(bar("step", self.end, start=start, visible=visible))
        if record.meter:
            record.meter.start()
        if not self.steps and not self.is_resumed:
            self._open_logs(start)
            record.save(self.state, self.cursor)

        probe_intervals = [probe.interval for probe in self.step.probes.values() if probe.interval > 1]
        metrics: dict[str, Any] = {}
        for taken in unread_steps(
            self.step, self.state, self.source, self.end, cursor=self.cursor, edit=self.edit, donate=True
        ):
            self.state = taken.state
            self.cursor = taken.cursor
            number = taken.step
            is_first = number == start + 1
            evaluating = _falls_on(number, eval_every) or number == self.steps
            logging_now = evaluating or any(_falls_on(number, every) for every in (log_every, *probe_intervals))
            # Reading metrics waits for the device, so on a GPU they are read only when needed.
            if logging_now or is_first or self.state.step.is_cpu:
                metrics = record.count(taken.read()) or metrics
            # The logs open only now, so that a mistake that the first step reveals leaves no files behind.
            if is_first:
                self._open_logs(start)
            now = Progress(number, self.state, self.cursor, metrics)
            if evaluating:
                record.evaluate_and_keep_best(now)
            if logging_now:
                record.log(now, evaluating)
            stopping = interrupted()
            if stopping or number == self.end or _falls_on(number, save_every):
                metrics = record.count(taken.read()) or metrics
                record.save(self.state, self.cursor)
            advance(note=f"loss {metrics['loss']:.4f}")
            if stopping:
                log.info(f"Interrupted, and saved at step {record.offset + number}. The same command resumes.")
                return False
        return True

    def finish(self, module: Any, facts: Mapping[str, Any], *, keep_one_checkpoint: bool, report: bool) -> Result:
        """Write the summary and the report, and the stage's result if it has taken all of its steps."""
        record = self.record
        stage = record.stage
        finished = int(self.state.step) >= self.steps
        if finished and self.steps:
            self.state = record.best_of_stage(self.state.averaged())
        diverged = record.divergence(self.steps, edited=self.edit is not None) if finished else None
        if diverged:
            finished = False
            facts = {**facts, **diverged.as_figures()}
        if finished and stage.end:
            self.state = stage.end(self.state)
        if finished and stage.last and module:
            weights = parallel.whole(self.state.params) | self.state.buffers
            save_module(record.out / "model", module.to_module(weights))
        summary = record.conclude(self.state, finished, facts)
        if finished and stage.last and keep_one_checkpoint:
            record.keep_one_checkpoint(int(self.state.step))
        if report:
            with phase("Writing the report", visible=record.exporter.progress, routine=not stage.last):
                parallel.once(write_report)(record.out)
        if diverged:
            raise InputError(f"{diverged.message} Lower the learning rate, and name another `out`.")
        return Result(self.state, self.cursor, summary, finished)

    def unfinished(self, summary: dict[str, Any]) -> Result:
        return Result(self.state, self.cursor, summary, finished=False)

    def _open_logs(self, start: int) -> None:
        """Bring the folder back to step `start`, so that no step is logged twice, and open the loggers."""
        record = self.record
        config = record.exporter.config
        step_of_run = record.offset + start
        write_config(record.out, config, step_of_run)
        folder.discard_checkpoints(record.out, after=Place(record.stage.number, start))
        parallel.once(drop_rows_after)(record.out / METRICS, step_of_run)
        for logger in record.loggers:
            logger.open(record.out, strict(config.options), step_of_run)
            self.stack.callback(logger.close)


def _identified(
    config: RunConfig | Mapping[str, Any] | None,
    stage: Stage,
    steps: int,
    state: TrainState,
    batch: Any,
    bundle: Bundle | None,
) -> RunConfig:
    """Add to the caller's config what `fit` itself knows of the run: its steps, seed, weights and first batch."""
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
    """Return the totals of this stage's checkpoint, or what carries over from the stage before."""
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


def _falls_on(step: int, interval: int | None) -> bool:
    return interval is not None and step % interval == 0
