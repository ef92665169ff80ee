"""`fit`: the one loop, with a run folder around it."""

import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from functrain import io
from functrain.errors import InputError
from functrain.io import Bundle
from functrain.io._checkpoint import newest_whole
from functrain.io._files import read_json, strict, write_json
from functrain.run import _folder as folder
from functrain.run._figures import file_bytes, size_and_speed
from functrain.run._folder import RunConfig
from functrain.run._loggers import Logger
from functrain.run._metrics import METRICS, append_row, drop_rows_after
from functrain.run._report import report as write_report
from functrain.run._terminal import deferred_signals, progress_bar
from functrain.train import Cursor, Edit, Progress, Source, Step, TrainState, loop

log = logging.getLogger("functrain")

Columns: TypeAlias = Callable[[TrainState], Mapping[str, Any]]


class Result(NamedTuple):
    state: TrainState
    cursor: Cursor
    summary: dict[str, Any]
    finished: bool
    """False if `stop_at` came first."""


def fit(
    step: Step,
    state: TrainState,
    source: Source,
    *,
    steps: int,
    out: str | Path,
    bundle: Bundle | None = None,
    config: RunConfig | Mapping[str, Any] | None = None,
    cursor: Cursor = None,
    edit: Edit | None = None,
    columns: Columns | None = None,
    evaluate: Columns | None = None,
    log_every: int = 1,
    eval_every: int | None = None,
    save_every: int | None = None,
    keep: int | None = 2,
    stop_at: int | None = None,
    export_dtype: str | None = None,
    loggers: Sequence[Logger] = (),
    progress: bool = True,
    report: bool = True,
    donate: bool = False,
) -> Result:
    """Train to step `steps` in the run folder `out`, from its newest whole checkpoint if it has one.

    `config` holds the options that tell this run from another. With a `bundle`, the result is exported to `model/`.
    `columns(state)` adds to each row. `evaluate(state)` runs before, after and every `eval_every` steps, and its
    keys get the prefix `eval/`. `keep=None` keeps all checkpoints. `state` is copied unless `donate` gives it away.
    """
    out, end = Path(out), min(steps, stop_at or steps)
    if any(value is not None and value < 1 for value in (steps, log_every, eval_every, save_every, keep, stop_at)):
        raise InputError("steps, log_every, eval_every, save_every, keep and stop_at must each be at least 1.")
    first_batch = source(cursor)[0]
    config = _identified(config, steps, state, first_batch)
    folder.check_folder(out, config)

    def evaluated(state: TrainState) -> dict[str, Any]:
        return {f"eval/{name}": value for name, value in evaluate(state).items()} if evaluate else {}

    def described(state: TrainState) -> Mapping[str, Any]:
        return columns(state) if columns else {}

    def figures(state: TrainState) -> dict[str, Any]:
        return {**size_and_speed(state, bundle, first_batch, export_dtype), **described(state)}

    with ExitStack() as stack:
        interrupts = stack.enter_context(deferred_signals())
        stack.enter_context(folder.locked(out))
        if saved := newest_whole(out / "checkpoints", with_model=False):
            template, cursor, totals = state, saved.cursor, saved.totals
            state = folder.restored(saved, template)
            folder.release(template if donate else ())
            donate, saved = True, None
            log.info(f"Resuming {out} from step {int(state.step)}.")
        elif (out / "summary.json").exists():
            raise InputError(f"{out} holds this run's results, but no whole checkpoint to resume. Name another --out.")
        else:
            totals = {"tokens": 0, "seconds": 0.0, "before": evaluated(state) | figures(state)}
        start = int(state.step)
        show = stack.enter_context(progress_bar(start, end, progress and start < end))

        for now in loop(step, state, source, end, cursor=cursor, edit=edit, donate=donate):
            if now.step == start + 1:  # not before, so that a mistake that the first step shows leaves no trace
                _begin(out, config, start, loggers, stack)
            state, cursor = now.state, now.cursor
            totals["tokens"] += round(now.metrics["weight"])
            totals["seconds"] += now.metrics["step_seconds"]
            evaluating = _falls_on(now.step, eval_every) or now.step == steps
            if evaluating:
                totals["latest"] = evaluated(state)
            probing = any(probe.interval > 1 and _falls_on(now.step, probe.interval) for probe in step.probes.values())
            if evaluating or probing or _falls_on(now.step, log_every):
                row = strict({**_row(now, totals), **described(state), **(totals["latest"] if evaluating else {})})
                append_row(out / METRICS, row)
                for logger in loggers:
                    logger.write(row)
            stopping = bool(interrupts)
            if stopping or now.step == end or _falls_on(now.step, save_every):
                io.save_checkpoint(
                    out / "checkpoints" / f"step-{now.step:06d}", state, cursor, bundle=bundle, totals=totals
                )
                folder.discard_checkpoints(out, after=now.step, keep=keep)
            show(now.step, now.metrics["loss"])
            if stopping:
                log.warning(f"Interrupted, and saved at step {now.step}. Run the same command to resume.")
                return Result(state, cursor, {}, False)

        if start >= end and not (out / folder.CONFIG).exists():
            raise InputError(f"The state has taken {start} steps already, so there is none to take before step {end}.")
        summary = _summary(state, steps, totals, figures(state))
        if summary["finished"] and bundle:
            io.save(out / "model", bundle.at(state), dtype=export_dtype, overwrite=True)
            summary["bytes"] = file_bytes(out / "model")
        write_json(out / "summary.json", summary)
        if report:
            write_report(out)
    return Result(state, cursor, read_json(out / "summary.json"), summary["finished"])


def _identified(config: RunConfig | Mapping[str, Any] | None, steps: int, state: TrainState, batch: Any) -> RunConfig:
    config = config if isinstance(config, RunConfig) else RunConfig(config or {})
    own = {
        "seed": state.key.tolist(),
        "starting model": folder.fingerprint(state.params),
        "first batch": folder.fingerprint(batch),
    }
    return replace(config, options={"steps": steps, **config.options}, fingerprints={**config.fingerprints, **own})


def _begin(out: Path, config: RunConfig, start: int, loggers: Sequence[Logger], stack: ExitStack) -> None:
    """Bring the folder back to step `start`, so that no step is logged twice."""
    for logger in loggers:
        logger.open(out, strict(config.options), start)
        stack.callback(logger.close)
    folder.write_config(out, config)
    folder.discard_checkpoints(out, after=start)
    drop_rows_after(out / METRICS, start)


def _falls_on(step: int, interval: int | None) -> bool:
    return interval is not None and step % interval == 0


def _row(now: Progress, totals: Mapping[str, Any]) -> dict[str, Any]:
    drawn = {"batches": now.cursor["batches"]} if isinstance(now.cursor, dict) and "batches" in now.cursor else {}
    return {"step": now.step, **now.metrics, "tokens": totals["tokens"], **drawn}


def _summary(state: TrainState, steps: int, totals: Mapping[str, Any], figures: Mapping[str, Any]) -> dict[str, Any]:
    finished = int(state.step) >= steps
    counts = {"finished": finished, "steps": int(state.step), "skipped": int(state.skipped), "tokens": totals["tokens"]}
    final = totals["latest"] if finished else {}
    return {**counts, "train_seconds": totals["seconds"], **final, **figures, "before": totals["before"]}
