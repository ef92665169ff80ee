"""From the shared options to instruction records, and to their batches."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import functrain as ft
from functrain_recipes.common import loading
from functrain_recipes.common.options import RunOptions, TextOptions, TrainOptions

_LONGEST_ROWS: WeakKeyDictionary[object, dict[str, int]] = WeakKeyDictionary()
"""By tokenizer and source. A command asks for its length several times, and each answer takes a pass over the data."""


class Records(NamedTuple):
    training: Sequence[ft.data.Record]
    held_out: list[ft.data.Record] | None

    def planned(self, options: RunOptions) -> int:
        """How many train, if none is dropped."""
        count, apart = len(self.training), self.held_out or options.eval_data
        return count if apart else max(1, count - min(options.eval_windows, math.ceil(count / 20)))

    def prepare(
        self, options: RunOptions, bundle: ft.Bundle, length: int, **settings: Any
    ) -> tuple[ft.data.Data, dict[str, int]]:
        """The batches, and how many records were read, truncated and dropped."""
        training, counts = tokenized(self.training, bundle, length)
        held_out, more = (
            tokenized(self.held_out[: options.eval_windows], bundle, length) if self.held_out else (None, {})
        )
        counts |= {f"eval/{name}": count for name, count in more.items()}
        data = ft.data.prepare(
            training, bundle.tokenizer, length=length, batch_size=options.batch_size, seed=options.seed,
            vocab=bundle.model.vocab, eval_text=held_out or loading.eval_text_of(options),
            eval_windows=options.eval_windows, **settings,
        )  # fmt: skip
        return loading.mixed(options, data, bundle, length, shuffle=settings.get("shuffle", True)), counts


def tokenized(
    records: Sequence[ft.data.Record], bundle: ft.Bundle, length: int
) -> tuple[ft.data.Examples, dict[str, int]]:
    found = ft.data.tokenize_records(records, ft.io.tokenizer_of(bundle), length=length, vocab=bundle.model.vocab)
    return found, {"records": len(records), "truncated_records": found.truncated, "dropped_records": found.dropped}


def read(options: RunOptions) -> Records:
    """Those of --data, and of --eval-data unless that is text."""
    other, training = loading.eval_text_of(options), ft.data.read_records(loading.text_of(options), on_disk=True)
    if other and not loading.is_own(options.eval_data) and ft.data.holds_records(other, ft.data.EVAL_SPLITS):
        return Records(training, ft.data.read_records(other, ft.data.EVAL_SPLITS))
    return Records(training, None)


def fitting_length(options: TextOptions, bundle: ft.Bundle) -> int | None:
    """The tokens in the longest row of the command's records, up to the model's positions. None if it reads no records.

    It depends on the records and the tokenizer alone, so a resumed run finds the same length. It raises if many records
    do not fit the model.
    """
    if bundle.tokenizer is None:
        return None
    lengths = []
    for text, splits in _sources(options):
        if isinstance(options, RunOptions) and options.dry_run and text.is_on_hub:
            continue  # a look at its first row would download it
        if isinstance(options, TrainOptions):  # training prefers a column of text, as `ft.data.prepare` does
            has_records = ft.data.holds_records(text, splits, beside_text=())
        else:
            has_records = ft.data.holds_records(text, splits)
        if has_records:
            lengths.append(_longest_row(text, splits, bundle))
    return max(lengths, default=None)


def _sources(options: TextOptions) -> list[tuple[ft.data.Text, tuple[str, ...]]]:
    """The data that a command reads, each with the splits to try. Text that the model samples is left out."""
    if not isinstance(options, RunOptions):
        return [] if loading.is_own(options.data) else [(loading.text_of(options), ft.data.EVAL_SPLITS)]
    names = (options.data, *options.mix)
    texts = (loading.text_of(options), *loading.mixed_texts(options))
    sources: list[tuple[ft.data.Text, tuple[str, ...]]] = [
        (text, ("train",)) for name, text in zip(names, texts, strict=True) if not loading.is_own(name)
    ]
    eval_text = loading.eval_text_of(options)
    if eval_text and not loading.is_own(options.eval_data):
        sources.append((eval_text, ft.data.EVAL_SPLITS))
    return sources


def _longest_row(text: ft.data.Text, splits: tuple[str, ...], bundle: ft.Bundle) -> int:
    tokenizer = ft.io.tokenizer_of(bundle)
    known = _LONGEST_ROWS.setdefault(tokenizer, {})
    source = repr((text, splits, bundle.model.positions))
    if source not in known:
        records = ft.data.read_records(text, splits, on_disk=True)
        examples = ft.data.tokenize_records(records, tokenizer, positions=bundle.model.positions)
        known[source] = max(len(row) for row in examples.rows)
    return known[source]
