"""What `compress` and `quantize` share: a run with no steps, whose one stage changes the model."""

from __future__ import annotations

from dataclasses import dataclass, replace

import functrain as ft
from functrain_recipes.common import compressing, damage, loading, memory, records, results
from functrain_recipes.common.compressing import MOST_ROWS
from functrain_recipes.common.options import Count, RunOptions


@dataclass(frozen=True, kw_only=True)
class OneShotOptions(RunOptions):
    model: str = "HuggingFaceTB/SmolLM2-135M"
    """A Hub id, a model or run folder, a GGUF file, or a built-in size such as tiny-llama for fresh weights."""
    batch_size: Count = 2
    """Rows in one forward pass."""
    eval_windows: Count = 16
    """Held-out rows to evaluate on, before and after."""
    stop_at: Count | None = None
    """Stop after this many blocks. Each is saved when it is done, so the same command resumes after a kill too."""


def _usual_rows(length: int, most_tokens: int) -> int:
    return min(MOST_ROWS, max(1, most_tokens // length))


def announce_memory(options: OneShotOptions, base: ft.Bundle, length: int, rows: int | None, most_tokens: int) -> None:
    """Before any data is read, so every row counts as full."""
    memory.of_passes(options, base, length, length * (rows or _usual_rows(length, most_tokens)))


def load_data(
    options: OneShotOptions, base: ft.Bundle, length: int, rows: int | None, most_tokens: int
) -> tuple[ft.data.Data, list[ft.losses.Batch]]:
    """The data, and the batches to calibrate on: `rows` of them, or by default up to `most_tokens` of text."""
    if options.push_to_hub:
        ft.parallel.once(ft.io.check_push)(options.push_to_hub)
    usual = _usual_rows(length, most_tokens)
    if own := loading.is_own(options.data):  # writing it is a part of the work
        announce_memory(options, base, length, rows, most_tokens)
    loading.write_own_text(options, base, length, rows or usual)
    data, windows = _read(options, base, length, rows, usual)
    if not own:
        memory.of_passes(options, base, length, compressing.tokens_of(windows))
    return data, windows


def _read(
    options: OneShotOptions, base: ft.Bundle, length: int, rows: int | None, usual: int
) -> tuple[ft.data.Data, list[ft.losses.Batch]]:
    text, held_out = loading.text_of(options), loading.eval_text_of(options)
    if ft.data.holds_records(text):
        data = records.read(options).prepare(options, base, length)[0]
        return data, data.calibration(rows or (usual if options.mix else MOST_ROWS))
    data = ft.data.prepare(
        text, base.tokenizer, length=length, batch_size=1, seed=options.seed, vocab=base.model.vocab,
        eval_text=held_out, eval_windows=options.eval_windows, eval_batch_size=options.batch_size,
        hold_out_all=loading.is_own(options.data),
    )  # fmt: skip
    data = loading.mixed(options, data, base, length)
    return data, data.calibration(rows or min(usual, data.rows or usual))


def run(
    options: OneShotOptions, config: ft.run.RunConfig, base: ft.Bundle, data: ft.data.Data, stage: ft.run.Stage,
    columns: ft.run.Columns | None = None,
) -> ft.run.Result:  # fmt: skip
    idle = compressing.idle_step(base)

    def evaluate(state: ft.TrainState) -> damage.Figures:
        return ft.evaluate.perplexity(base.model, ft.quant.rounded(base.model, state.params), data.held_out)

    # A source on disk can stay at hand through the run, and each model then reads the held-out rows once.
    judge = damage.Judge(options, data.held_out) if loading.can_page(options) else None
    result = ft.fit(
        idle,
        idle.init(base.params, options.seed, masks=base.masks),
        data.source,
        steps=0,
        out=options.out,
        bundle=base,
        config=replace(config, fingerprints={"data": data.fingerprint}),
        stage=stage,
        columns=columns,
        evaluate=judge.evaluation(base) if judge else evaluate,
        assess=judge.assess if judge else damage.assessment(options, data.held_out),
        export_dtype=options.export_dtype,
        donate=True,
    )
    return results.finish(options, result)
