"""What one call of `fit` writes as it goes: metrics, checkpoints, models and the summary."""

import logging
import math
import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from typing import Any, TypeAlias

from functrain import io, parallel, quant
from functrain.errors import InputError
from functrain.io import Bundle
from functrain.io.internal import (
    LICENCES,
    RUN_GGUF,
    STORED_TYPES,
    Place,
    flush,
    quantizers_of,
    read_json,
    rewrite_card,
    strict,
    with_run,
    write_files,
    write_json,
)
from functrain.models import Decoder
from functrain.quant.internal import folded, weight_quantizers
from functrain.run import _best
from functrain.run import _folder as folder
from functrain.run._config import RunConfig
from functrain.run._figures import count_parameters, file_bytes, size_and_speed
from functrain.run._loggers import Logger
from functrain.run._meter import Meter
from functrain.run._metrics import METRICS, append_row
from functrain.run._stages import Stage, blocks_folder
from functrain.train import Cursor, Progress, TrainState
from functrain.tree import Tree

log = logging.getLogger("functrain")

Columns: TypeAlias = Callable[[TrainState], Mapping[str, Any]]

SUMMARY = "summary.json"
_OF_THE_FILE = {
    "loss_as_stored": "held-out loss as stored", "bytes": "bytes as stored",
    "stored_parameters": "parameters as stored",
    "kl": "KL from the base model, held out", "top1_agreement": "same top token, held out",
    "general_kl": "KL from the base model, general text", "general_top1_agreement": "same top token, general text",
}  # fmt: skip

_DIVERGED = 5  # steps in a row at the end. Fewer may be bad batches


@dataclass(frozen=True, kw_only=True)
class Record:
    out: Path
    config: RunConfig
    stage: Stage
    """Number 0 for a run without stages."""
    bundle: Bundle | None
    sample: Tree
    """A batch to time the model on."""
    columns: Columns | None
    evaluate: Columns | None
    meter: Meter | None
    best: str | None
    keep_best: bool
    assess: Callable[[Bundle], Mapping[str, Any]] | None
    export_dtype: str | None
    keep: int | None
    loggers: Sequence[Logger]
    totals: dict[str, Any]
    """All that must outlive a stop, and so goes into each checkpoint."""

    @property
    def offset(self) -> int:
        """The steps of the earlier stages."""
        return int(self.totals.get("offset", 0))

    def evaluated(self, state: TrainState) -> dict[str, Any]:
        found = self.evaluate(state.averaged()) if self.evaluate else {}
        return {name if "/" in name else f"eval/{name}": value for name, value in found.items()}

    def figures(self, state: TrainState) -> dict[str, Any]:
        return {**size_and_speed(state, self.bundle, self.sample, self.export_dtype), **self._described(state)}

    def count(self, steps: Sequence[dict[str, Any]]) -> dict[str, Any] | None:
        """Add these steps' metrics to the totals, and return the last."""
        if not steps:
            return None
        self.totals["tokens"] += sum(round(metrics["weight"]) for metrics in steps)
        self.totals["seconds"] += sum(metrics["step_seconds"] for metrics in steps)
        for metrics in steps:
            # Once a norm's sum of squares overflows, its output is zero: the loss is finite, and has no gradient.
            overflowed = metrics.get("grad_norm") == 0 and metrics["loss"] > 1
            sound = not metrics["weight"] or (math.isfinite(metrics["loss"]) and not overflowed)
            self.totals["not_finite"] = 0 if sound else self.totals.get("not_finite", 0) + 1
        if self.meter and (name := self.meter.energy_name):
            self.totals["energy"] = {name: self.totals.get("energy", {}).get(name, 0.0) + self.meter.energy()}
        return steps[-1]

    def evaluate_and_keep_best(self, now: Progress) -> None:
        latest = self.totals["latest"] = self.evaluated(now.state)
        self.offer(now.state)
        if self.best and self.bundle and latest[self.best] < self.totals.get("best", {}).get(self.best, float("inf")):
            self._export("best", now.state)
            self.totals["best"] = {"step": self.offset + now.step, self.best: latest[self.best]}

    def offer(self, state: TrainState) -> None:
        """Just after its evaluation."""
        if self.keep_best:
            bundle = self.bundle and self._with_card(state, {})
            _best.offer(self.out, self.stage.number, state.averaged(), self.totals["latest"], bundle)

    def best_of_stage(self, state: TrainState) -> TrainState:
        if self.keep_best:
            state, latest, step = _best.restored(self.out, self.stage.number, state, self.totals["latest"])
            self.totals["latest"] = latest | {"best_step": self.offset + step}
        return state

    def require_sound(self, steps: int) -> None:
        """A model that no longer computes numbers is no result."""
        losses = {name: x for name, x in self.totals["latest"].items() if name.endswith("/loss")}
        faults = [f"its {name} is not finite" for name, x in losses.items() if x is None or not math.isfinite(x)]
        streak = self.totals.get("not_finite", 0)
        if steps and not self.keep_best and streak >= min(_DIVERGED, steps // 2 + 1):
            faults.append(f"its last {streak} steps were not finite, or had no gradient")
        if faults:
            raise InputError(
                f"The run has diverged: {faults[0]}, so no model is written. Lower the learning rate, and name "
                "another `out`."
            )

    def log(self, now: Progress, evaluating: bool) -> None:
        row = {"step": self.offset + now.step, **self._staged, **now.metrics, "tokens": self.totals["tokens"]}
        if isinstance(now.cursor, dict) and "batches" in now.cursor:
            row["batches"] = now.cursor["batches"]
        if self.meter:
            row |= self.meter.rates(now.metrics["weight"], now.metrics["step_seconds"]) | self.totals.get("energy", {})
        row = strict({**row, **self._described(now.state), **(self.totals["latest"] if evaluating else {})})
        if parallel.rank() == 0:
            append_row(self.out / METRICS, row)
        for logger in self.loggers:
            logger.write(row)

    def save(self, state: TrainState, cursor: Cursor) -> None:
        place = Place(self.stage.number, int(state.step))
        parallel.once(flush)(self.out / METRICS)
        bundle = self.bundle and self._with_card(state, {})
        io.save_checkpoint(self.out / "checkpoints" / place.name, state, cursor, bundle=bundle, totals=self.totals)
        folder.discard_checkpoints(self.out, after=place, keep=self.keep)
        parallel.once(shutil.rmtree)(blocks_folder(self.out), ignore_errors=True)
        _best.discard_before(self.out, self.stage.number)

    def conclude(self, state: TrainState, finished: bool, facts: Mapping[str, Any]) -> dict[str, Any]:
        """Export a finished stage's result, and write the summary."""
        totals, stage = self.totals, self.stage
        # With no steps, what the first edit found still stands, also after a resume that did not repeat it.
        figures = ({} if state.step else totals["start"]) | (totals["latest"] if finished else {})
        figures |= self.figures(state) if state.step or stage.end else {}
        for name, wanted in ((f"stages/{stage.number}", stage.own_folder), ("model", stage.last)):
            if finished and wanted and self.bundle:
                figures["bytes"] = file_bytes(self._export(name, state))
        if finished and stage.last and self.bundle:  # after the export, so that a failure here loses no model
            figures |= self._as_stored(self.bundle, state)
            carded = self._with_card(state, figures, exported=True)
            parallel.once(rewrite_card)(self.out if self._is_gguf(state) else self.out / "model", carded)
        summary = {
            "finished": finished and stage.last,
            "steps": self.offset + int(state.step),
            "skipped": totals.get("skipped", 0) + int(state.skipped),
            "tokens": totals["tokens"],
            "train_seconds": totals["seconds"],
            **facts,
        }
        if self.meter and totals["seconds"]:
            summary |= self.meter.rates(totals["tokens"], totals["seconds"]) | totals.get("energy", {})
        summary |= figures | {name: totals[name] for name in ("best", "before") if name in totals}
        own = {**self._staged, "steps": int(state.step), **figures, "start": totals.get("start")}
        return self._write_summary(summary, [own] * finished)

    @parallel.once
    def _write_summary(self, summary: dict[str, Any], own_stage: list[dict[str, Any]]) -> dict[str, Any]:
        if self.stage.number:
            earlier = read_json(self.out / SUMMARY).get("stages", []) if (self.out / SUMMARY).exists() else []
            summary["stages"] = [found for found in earlier if found["stage"] < self.stage.number] + own_stage
        write_json(self.out / SUMMARY, summary)
        return read_json(self.out / SUMMARY)

    def _as_stored(self, bundle: Bundle, state: TrainState) -> dict[str, Any]:
        """Figures with the weights rounded as the export has them, since that can undo small updates."""
        dtype, latest = self.export_dtype or bundle.stored_dtype, self.totals["latest"]
        name = next((name for name in ("eval/loss", "validation/loss") if latest.get(name) is not None), None)
        differs = bool(self.stage.end)  # which comes after the last evaluation
        if dtype != "float32" and (name or self.assess):
            if isinstance(bundle.model, Decoder):  # it is the sum of a weight and its adapter that is rounded
                state = state._replace(params=folded(bundle.model, state.params)[1])
            # A matrix on a quantizer's grid is stored as it is, and GGUF has all but the matrices in F32.
            exact = {
                *quant.step_names(state.params),
                *(f"{x}.weight" for x in weight_quantizers(bundle.model, state.params)),
            }
            if self._is_gguf(state):
                exact |= state.params.keys() - {f"{matrix}.weight" for matrix in bundle.decoder.overlayable}
            kind = STORED_TYPES[dtype]
            rounded = {key: x if key in exact else x.to(kind).to(x.dtype) for key, x in state.params.items()}
            state, differs = state._replace(params=rounded), differs or bool(state.params.keys() - exact)
        found = dict(self.assess(bundle.at(state))) if self.assess else {}
        if not name or (dtype == "float32" and not differs):
            return found
        stored = self.evaluated(state)[name] if differs else latest[name]
        gain = (self.totals.get("start", self.totals["before"])[name] or 0) - latest[name]
        if gain > 0 and not self.stage.end and stored - latest[name] > max(1e-3, gain / 10):
            log.warning(
                f"Storing the weights in {dtype} raises the held-out loss from {latest[name]:.4f} to {stored:.4f}. "
                "To keep all of the gain, run it again with `export_dtype` float32."
            )
        return found | {"loss_as_stored": stored}

    @property
    def _staged(self) -> dict[str, int]:
        return {"stage": self.stage.number} if self.stage.number else {}

    def _described(self, state: TrainState) -> Mapping[str, Any]:
        return self.columns(state) if self.columns else {}

    def _is_gguf(self, state: TrainState) -> bool:
        return bool(self.bundle and quantizers_of(self.bundle.model, state.params))

    def _export(self, name: str, state: TrainState) -> Path:
        if name == "model" and self.bundle and self._is_gguf(state):  # the run's folder stands in for the model's
            licences = {k: x for k, x in self.bundle.files.items() if any(fnmatch(k, glob) for glob in LICENCES)}
            parallel.once(write_files)(self.out, licences)
            name = RUN_GGUF
        io.save(self.out / name, self._with_card(state, self.totals["latest"]), dtype=self.export_dtype, overwrite=True)
        return self.out / name

    def _with_card(self, state: TrainState, found: Mapping[str, Any], exported: bool = False) -> Bundle:
        assert self.bundle
        config, before, bundle = self.config, self.totals["before"], self.bundle.at(state)
        figures = {"base model": config.options.get("model"), **self._staged, "steps": self.offset + int(state.step)}
        figures |= {"tokens": self.totals["tokens"], "parameters before": before["parameters"]}
        figures["parameters"] = count_parameters(bundle)
        if "eval/loss" in found:
            figures |= {"held-out loss before": before.get("eval/loss"), "held-out loss": found["eval/loss"]}
        if exported:
            found = {"loss_as_stored": found.get("eval/loss"), **found}
            figures |= {label: found.get(name) for name, label in _OF_THE_FILE.items()}
        options = {name: value for name, value in config.options.items() if name not in config.adjustable}
        return with_run(bundle, config.command, options, figures)
