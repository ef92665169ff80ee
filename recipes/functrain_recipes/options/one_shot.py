"""What `compress` and `quantize` share: a run with no steps."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import functrain as ft
from functrain_recipes.command_line.values import Count
from functrain_recipes.options import compression, memory, records
from functrain_recipes.options.data import is_sampled
from functrain_recipes.options.run import RunOptions, checksum_of, mixed, sample_text


@dataclass(frozen=True, kw_only=True)
class OneShotOptions(RunOptions):
    model: str = "HuggingFaceTB/SmolLM2-135M"
    """A Hub id, a model or run folder, a GGUF file, or a built-in size such as tiny-llama for fresh weights."""
    batch_size: Count = 2
    """Rows in one forward pass."""
    stop_at: Count | None = None
    """Stop after this many blocks. Each is saved when it is done, so the same command resumes after a kill too."""


Options = TypeVar("Options", bound=OneShotOptions)


def resolve(given: Options, base: ft.Bundle, export_dtype: str | None) -> tuple[Options, int]:
    """Work out each option that was not given. Return the options, and the length of a row."""
    length = given.choose_length(base, 512)
    derived: dict[str, Any] = {
        "length": length,
        "dtype": given.loader.compute_type(),
        "export_dtype": export_dtype,
        "eval_windows": given.held_out_rows(length),
    }
    return replace(given, **derived), length


def _usual_rows(length: int, most_tokens: int) -> int:
    return min(compression.MOST_ROWS, max(1, most_tokens // length))


def announce_memory(options: OneShotOptions, base: ft.Bundle, length: int, rows: int | None, most_tokens: int) -> None:
    """Announce the memory that calibration needs, before any data is read.

    The calibration tokens are counted only for text, since records may be short and few.
    """
    is_text = options.longest_record(base) is None
    tokens = length * (rows or _usual_rows(length, most_tokens)) if is_text else 1
    memory.announce_passes(options, base, length, tokens)


def load_data(
    options: OneShotOptions, base: ft.Bundle, length: int, rows: int | None, most_tokens: int
) -> tuple[ft.data.Data, list[ft.losses.Batch]]:
    """Return the data, and the batches to calibrate on: `rows` of them, or by default up to `most_tokens` of text."""
    if options.push_to_hub:
        ft.parallel.once(ft.io.check_push)(options.push_to_hub)
    usual = _usual_rows(length, most_tokens)
    sampled = is_sampled(options.data)
    if sampled:  # sampling it is a part of the work
        announce_memory(options, base, length, rows, most_tokens)
    sample_text(options, base, length, rows or usual)
    data, windows = _read(options, base, length, rows, usual)
    if not sampled:
        memory.announce_passes(options, base, length, compression.tokens_of(windows))
    return data, windows


def _read(
    options: OneShotOptions, base: ft.Bundle, length: int, rows: int | None, usual: int
) -> tuple[ft.data.Data, list[ft.losses.Batch]]:
    text = options.text()
    held_out = options.eval_text()
    if ft.data.holds_records(text):
        data = records.read(options).prepare(options, base, length)[0]
        return data, data.calibration(rows or (usual if options.mix else compression.MOST_ROWS))
    data = ft.data.prepare(
        text,
        base.tokenizer,
        length=length,
        batch_size=1,
        seed=options.seed,
        vocab=base.model.vocab,
        eval_text=held_out,
        eval_windows=options.held_out_rows(length),
        eval_batch_size=options.batch_size,
    )
    data = mixed(options, data, base, length)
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
    """Apply `change` to the model in the run folder. Return the summary."""
    settings = _run_settings(options, config, original, data)
    return ft.run.one_shot(original, change, facts=facts, export_dtype=options.export_dtype, **settings)


def run_each(
    options: OneShotOptions,
    config: ft.run.RunConfig,
    original: ft.Bundle,
    data: ft.data.Data,
    change: Callable[[ft.Bundle, Path, list[str]], Mapping[str, ft.Bundle]],
    dtypes: Mapping[str, str],
) -> dict[str, Any]:
    """Do what `run` does for several models. `dtypes` has the name of each, and the type that it is stored in."""
    settings = _run_settings(options, config, original, data)
    return ft.run.one_shot_each(original, change, list(dtypes), export_dtypes=dtypes, **settings)


def _run_settings(
    options: OneShotOptions, config: ft.run.RunConfig, original: ft.Bundle, data: ft.data.Data
) -> dict[str, Any]:
    """Return the arguments that `one_shot` and `one_shot_each` have in common."""
    fingerprints = {"data": data.fingerprint, **checksum_of("original model", options.model, original)}
    # The passes use up the weights that they are given, so the judge gets a copy, which stays on disk where it can.
    judge = cache(lambda: ft.run.Judge(options.loader.load_paged(), data.held_out, on_records=data.on_records))

    def evaluate(model: ft.Bundle) -> dict[str, float]:
        if options.loader.can_page():
            return judge().evaluate(judge().original if model is original else model)
        rounded = ft.quant.rounded(model.model, model.params)
        return ft.run.held_out_figures(model.model, rounded, data.held_out, on_records=data.on_records)

    return {
        "out": options.out,
        "config": replace(config, fingerprints={**config.fingerprints, **fingerprints}),
        "evaluate": evaluate,
        "assess": lambda model: judge().assess(model),
        "sample": data.source(None)[0],
        "allow_dequantized": options.allow_dequantized,
    }
