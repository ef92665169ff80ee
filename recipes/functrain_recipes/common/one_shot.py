"""What `compress` and `quantize` share: a run with no steps."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import functrain as ft
from functrain_recipes.common import compressing, loading, memory, records, results, training
from functrain_recipes.common.compressing import MOST_ROWS
from functrain_recipes.common.options import Count, RunOptions


@dataclass(frozen=True, kw_only=True)
class OneShotOptions(RunOptions):
    model: str = "HuggingFaceTB/SmolLM2-135M"
    """A Hub id, a model or run folder, a GGUF file, or a built-in size such as tiny-llama for fresh weights."""
    batch_size: Count = 2
    """Rows in one forward pass."""
    stop_at: Count | None = None
    """Stop after this many blocks. Each is saved when it is done, so the same command resumes after a kill too."""


Options = TypeVar("Options", bound=OneShotOptions)


def resolve(given: Options, base: ft.Bundle, export_dtype: str) -> tuple[Options, int]:
    """The options with each one that was not given worked out, and the length of a row."""
    length = loading.choose_length(given, base, 512)
    derived: dict[str, Any] = {
        "length": length,
        "dtype": loading.choose_device(given)[1],
        "export_dtype": export_dtype,
        "eval_windows": training.held_out_rows(given, length),
    }
    return replace(given, **derived), length


def _usual_rows(length: int, most_tokens: int) -> int:
    return min(MOST_ROWS, max(1, most_tokens // length))


def announce_memory(options: OneShotOptions, base: ft.Bundle, length: int, rows: int | None, most_tokens: int) -> None:
    """Before any data is read. Records may be short and few, so only text counts with its tokens."""
    is_text = records.fitting_length(options, base) is None
    memory.of_passes(options, base, length, length * (rows or _usual_rows(length, most_tokens)) if is_text else 1)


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
        text,
        base.tokenizer,
        length=length,
        batch_size=1,
        seed=options.seed,
        vocab=base.model.vocab,
        eval_text=held_out,
        eval_windows=training.held_out_rows(options, length),
        eval_batch_size=options.batch_size,
    )
    data = loading.mixed(options, data, base, length)
    return data, data.calibration(rows or min(usual, data.rows or usual))


def run(
    options: OneShotOptions,
    config: ft.run.RunConfig,
    original: ft.Bundle,
    data: ft.data.Data,
    change: Callable[[ft.Bundle, Path], ft.Bundle],
    *,
    facts: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Apply `change` to the model in the run folder. Print and return the summary."""
    fingerprints = {"data": data.fingerprint, **training.checksum_of("original model", options.model, original)}
    # The passes use up the weights that they are given, so the judge gets a copy, which stays on disk where it can.
    judge = cache(lambda: ft.run.Judge(loading.load_paged(options), data.held_out, on_records=data.on_records))

    def evaluate(model: ft.Bundle) -> dict[str, float]:
        if loading.can_page(options):
            return judge().evaluate(judge().original if model is original else model)
        rounded = ft.quant.rounded(model.model, model.params)
        return ft.run.held_out_figures(model.model, rounded, data.held_out, on_records=data.on_records)

    summary = ft.run.one_shot(
        original,
        change,
        out=options.out,
        config=replace(config, fingerprints=fingerprints),
        evaluate=evaluate,
        assess=lambda model: judge().assess(model),
        sample=data.source(None)[0],
        facts=facts,
        export_dtype=options.export_dtype,
        allow_dequantized=options.allow_dequantized,
    )
    results.conclude(options, summary)
    return summary
