"""What one call of `fit` writes as it goes: metrics, checkpoints, models and the summary."""

import math
import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

from functrain import io, parallel
from functrain._files import flush, read_json, strict, write_json
from functrain.io._checkpoint import Place
from functrain.models import Bundle
from functrain.progress import phase
from functrain.run import _best
from functrain.run import _folder as folder
from functrain.run._export import Exporter, Measure
from functrain.run._figures import file_bytes, model_figures, prefixed, state_figures
from functrain.run._loggers import Logger
from functrain.run._memory import peak_memory
from functrain.run._meter import Meter
from functrain.run._metrics import METRICS, append_row
from functrain.run._stages import SUMMARY, Stage, blocks_folder
from functrain.run._verdict import LAST_STEPS, Training, Verdict, divergence
from functrain.train import Cursor, Progress, TrainState
from functrain.tree import Tree

Columns: TypeAlias = Callable[[TrainState], Mapping[str, Any]]

_SELECTION_NOTE = "The weights were chosen by their loss on these rows."
_OLD_SPLIT_NOTE = "The run began under an earlier release, which may have trained on some of these rows."


def _is_sound(metrics: Mapping[str, Any]) -> bool:
    """Tell whether a step had a finite loss and a gradient, or else no targets at all."""
    # If a normalization's sum of squares overflows, its output is zero: the loss is finite, and has no gradient.
    # With a small loss, a zero gradient may only be a perfect fit.
    overflowed = metrics.get("grad_norm") == 0 and metrics["loss"] > 1
    return not metrics["weight"] or (math.isfinite(metrics["loss"]) and not overflowed)


@dataclass(frozen=True, kw_only=True)
class Recorder:
    """The run folder as one stage writes to it. Most fields are the arguments of `fit` with the same names."""

    out: Path
    exporter: Exporter
    stage: Stage
    """In a run without stages, this stage has the number 0."""
    bundle: Bundle | None
    sample: Tree
    """The model is timed on this batch."""
    columns: Columns | None
    evaluate: Columns | None
    meter: Meter | None
    best: str | None
    keep_best: bool
    assess: Measure | None
    untrained: Callable[[Bundle], Bundle] | None
    keep: int | None
    loggers: Sequence[Logger]
    totals: dict[str, Any]
    """Each checkpoint saves these counters and figures. `before` is the run's start, and `start` is this stage's."""

    @property
    def offset(self) -> int:
        """The number of steps that the earlier stages took."""
        return int(self.totals.get("offset", 0))

    def evaluated(self, state: TrainState) -> dict[str, Any]:
        if not self.evaluate:
            return {}
        with phase("Evaluating", visible=self.exporter.progress, routine=True):
            return prefixed(self.evaluate(state.averaged()))

    def figures(self, state: TrainState) -> dict[str, Any]:
        if not self.bundle:
            return {**state_figures(state), **self._callers_columns(state)}
        with phase("Timing the model", visible=self.exporter.progress, routine=True):
            return {
                **model_figures(self.bundle.at(state), self.sample, self.exporter.dtype),
                **self._callers_columns(state),
            }

    def count(self, steps: Sequence[dict[str, Any]]) -> dict[str, Any] | None:
        """Add these steps' metrics to the totals, and return the last."""
        if not steps:
            return None
        totals = self.totals
        totals["tokens"] += sum(round(metrics["weight"]) for metrics in steps)
        totals["seconds"] += sum(metrics["step_seconds"] for metrics in steps)
        for metrics in steps:
            # This counts the unsound steps in a row, including those with no gradient.
            totals["not_finite"] = 0 if _is_sound(metrics) else totals.get("not_finite", 0) + 1
            if math.isfinite(metrics["loss"]):
                totals.setdefault("first_loss", metrics["loss"])
                totals["last_losses"] = [*totals.get("last_losses", ()), metrics["loss"]][-LAST_STEPS:]
        if self.meter and self.meter.energy_name:
            name = self.meter.energy_name
            totals["energy"] = {name: totals.get("energy", {}).get(name, 0.0) + self.meter.energy()}
        return steps[-1]

    def note_figures(self, name: str, state: TrainState) -> None:
        """Evaluate and measure the state, and keep the figures in the totals under `name`."""
        self.totals["latest"] = self.evaluated(state)
        self.totals[name] = self.totals["latest"] | self.figures(state)

    def evaluate_and_keep_best(self, now: Progress) -> None:
        """Evaluate. `keep_best` checkpoints the lowest loss, and `best` exports the lowest of the metric it names."""
        latest = self.totals["latest"] = self.evaluated(now.state)
        self.totals["evaluated_at"] = now.step
        self.offer(now.state)
        if self.best and self.bundle and latest[self.best] < self.totals.get("best", {}).get(self.best, math.inf):
            summary = self._so_far(now.state) | latest | {"not_held_out": _SELECTION_NOTE}
            self.exporter.write("best", self.bundle.at(now.state), summary)
            self.totals["best"] = {"step": self.offset + now.step, self.best: latest[self.best]}

    def offer(self, state: TrainState) -> None:
        """Keep the state if it is the best so far. Call it just after the state's evaluation."""
        if self.keep_best:
            self.totals.setdefault("not_held_out", _SELECTION_NOTE)
            with phase("Saving the best weights", visible=self.exporter.progress, routine=True):
                _best.offer(
                    self.out, self.stage.number, state.averaged(), self.totals["latest"], self._with_card(state)
                )

    def adopt_new_split(self, state: TrainState, start: Mapping[str, Any]) -> None:
        """Take the figures again on today's held-out rows. `start` is the starting model's evaluation, if known."""
        totals = self.totals
        totals["not_held_out"] = _OLD_SPLIT_NOTE
        totals["before"] = totals["before"] | start
        totals["latest"] = self.evaluated(state)
        totals.pop("best", None)
        _best.evaluate_again(self.out, self.stage.number, state, self.evaluated, self._with_card(state))

    def best_of_stage(self, state: TrainState) -> TrainState:
        if self.keep_best:
            state, latest, step = _best.restored(self.out, self.stage.number, state, self.totals["latest"])
            self.totals["latest"] = latest | {"best_step": self.offset + step}
        return state

    def divergence(self, steps: int, edited: bool) -> Verdict | None:
        """Return the verdict on a stage that has finished its `steps`, if it diverged."""
        totals = self.totals
        training = None
        # The training losses count only if the result has the last step's weights.
        if steps and totals["latest"].get("best_step", self.offset + steps) == self.offset + steps:
            training = Training(
                steps=steps,
                unsound_steps=totals.get("not_finite", 0),
                first_loss=totals.get("first_loss"),
                last_losses=totals.get("last_losses", []),
                edited=edited,
            )
        start = totals.get("start") or totals["before"]
        if totals.get("start") and totals.get("not_held_out") == _OLD_SPLIT_NOTE:
            start = {}  # The stage's start may have been evaluated on other rows than its end.
        return divergence(start, totals["latest"], training, self.bundle.model.vocab if self.bundle else None)

    def log(self, now: Progress, evaluating: bool) -> None:
        row = {"step": self.offset + now.step, **self._stage_column, **now.metrics, "tokens": self.totals["tokens"]}
        if isinstance(now.cursor, dict) and "batches" in now.cursor:
            row["batches"] = now.cursor["batches"]
        if self.meter:
            row |= self.meter.rates(now.metrics["weight"], now.metrics["step_seconds"]) | self.totals.get("energy", {})
        row |= self._callers_columns(now.state)
        if evaluating:
            row |= self.totals["latest"]
        row = strict(row)
        if parallel.rank() == 0:
            append_row(self.out / METRICS, row)
        for logger in self.loggers:
            logger.write(row)

    def save(self, state: TrainState, cursor: Cursor) -> None:
        place = Place(self.stage.number, int(state.step))
        parallel.once(flush)(self.out / METRICS)
        with phase("Saving a checkpoint", visible=self.exporter.progress, routine=True):
            target = self.out / "checkpoints" / place.name
            io.save_checkpoint(target, state, cursor, bundle=self._with_card(state), totals=self.totals)
        folder.discard_checkpoints(self.out, after=place, keep=self.keep)
        parallel.once(shutil.rmtree)(blocks_folder(self.out), ignore_errors=True)
        # The previous stage's best state stays, since a damaged checkpoint sends the run back one stage.
        _best.discard(self.out, range(1, self.stage.number - 1))

    def keep_one_checkpoint(self, steps: int) -> None:
        """Keep only the last checkpoint of a finished run, and its best weights if those differ from the last ones."""
        number = self.stage.number
        folder.discard_checkpoints(self.out, after=Place(number, steps), keep=1)
        last_is_best = self.totals["latest"].get("best_step") == self.offset + steps
        _best.discard(self.out, range(number + 1 if last_is_best else number))

    def conclude(self, state: TrainState, finished: bool, facts: Mapping[str, Any]) -> dict[str, Any]:
        """Export a finished stage's result, and write the summary."""
        totals = self.totals
        stage = self.stage
        # In a stage with no steps, the figures taken after `stage.begin` are final. That also holds after a resume,
        # which does not run `stage.begin` again.
        figures = {} if state.step else dict(totals["start"])
        if finished:
            figures |= totals["latest"]
        if state.step or stage.end:
            figures |= self.figures(state)
        so_far = self._so_far(state)
        if finished and self.bundle and stage.own_folder:
            path = self.exporter.write(f"stages/{stage.number}", self.bundle.at(state), so_far | figures)
            figures["bytes"] = file_bytes(path)
        if finished and self.bundle and stage.last:
            handed_back = self._export_result(self.bundle, state, so_far | figures)
            so_far["before"] = handed_back["before"]
            figures = {name: value for name, value in handed_back.items() if name not in so_far}

        summary = {
            "finished": finished and stage.last,
            **{name: value for name, value in so_far.items() if name != "stage"},
            "skipped": totals.get("skipped", 0) + int(state.skipped),
            "train_seconds": totals["seconds"],
            **facts,
        }
        if self.meter and totals["seconds"]:
            summary |= self.meter.rates(totals["tokens"], totals["seconds"]) | totals.get("energy", {})
        summary |= figures | peak_memory()
        if "best" in totals:
            summary["best"] = totals["best"]
        this_stage = {**self._stage_column, "steps": int(state.step), **figures, "start": totals.get("start")}
        return self._write_summary(summary, this_stage if finished else None)

    def _export_result(self, bundle: Bundle, state: TrainState, summary: Mapping[str, Any]) -> dict[str, Any]:
        start = self.totals.get("start") or self.totals["before"]
        is_unmoved = "eval/loss" in start and summary.get("eval/loss") == start["eval/loss"]
        has_first_weights = summary.get("best_step") == self.offset or is_unmoved
        learnt_nothing = bool(state.step) and has_first_weights and not (self.stage.begin or self.stage.end)
        return self.exporter.hand_back(
            bundle.at(state),
            summary,
            evaluate=lambda stored: self.evaluated(state._replace(params=stored.params)),
            assess=self.assess,
            evaluated=not self.stage.end,  # `stage.end` changes the weights after the last evaluation.
            untrained=(self.untrained or (lambda result: result)) if learnt_nothing else None,
        )

    @parallel.once
    def _write_summary(self, summary: dict[str, Any], finished_stage: dict[str, Any] | None) -> dict[str, Any]:
        if self.stage.number:
            recorded = read_json(self.out / SUMMARY).get("stages", []) if (self.out / SUMMARY).exists() else []
            summary["stages"] = [earlier for earlier in recorded if earlier["stage"] < self.stage.number]
            if finished_stage:
                summary["stages"].append(finished_stage)
        write_json(self.out / SUMMARY, summary)
        return read_json(self.out / SUMMARY)

    @property
    def _stage_column(self) -> dict[str, int]:
        return {"stage": self.stage.number} if self.stage.number else {}

    def _callers_columns(self, state: TrainState) -> Mapping[str, Any]:
        return self.columns(state) if self.columns else {}

    def _so_far(self, state: TrainState) -> dict[str, Any]:
        """Return the part of the summary that every model card needs."""
        carried = {name: value for name, value in self.totals.items() if name in ("tokens", "before", "not_held_out")}
        return {**self._stage_column, "steps": self.offset + int(state.step), **carried}

    def _with_card(self, state: TrainState) -> Bundle | None:
        return self.bundle and self.exporter.with_card(self.bundle.at(state), self._so_far(state))
