"""From the shared options to records, to the length that fits them, and to their batches."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import functrain as ft
from functrain_recipes.common import loading
from functrain_recipes.common.options import RunOptions, TextOptions, TrainOptions
from functrain_recipes.common.training import held_out_rows

log = logging.getLogger("functrain")

CONVERSATIONS = ("instruction", "messages")
"""The shapes that are read as records even where a table has a column of text too."""
ALL_SHAPES = (*CONVERSATIONS, "conversations", "prompt", "question", "labels")
"""The same for `finetune`, which reads text only where it finds no answers."""

_LONGEST_ROWS: WeakKeyDictionary[object, dict[str, int]] = WeakKeyDictionary()
"""By tokenizer and source. A command asks for its length several times, and each answer takes a pass over the data."""


class Records(NamedTuple):
    training: Sequence[ft.data.Record]
    held_out: Sequence[ft.data.Record] | None

    def prepare(
        self, options: RunOptions, bundle: ft.Bundle, length: int, **settings: Any
    ) -> tuple[ft.data.Data, dict[str, int]]:
        """Return the batches, and how many records were read, truncated and dropped."""
        training, counts = tokenized(self.training, bundle, length)
        evaluation: ft.data.Examples | ft.data.Text | None = loading.eval_text_of(options)
        if self.held_out:
            evaluation, eval_counts = tokenized(self.held_out, bundle, length)
            counts |= {f"eval/{name}": count for name, count in eval_counts.items()}
        data = ft.data.prepare(
            training,
            bundle.tokenizer,
            length=length,
            batch_size=options.batch_size,
            seed=options.seed,
            vocab=bundle.model.vocab,
            eval_text=evaluation,
            eval_windows=held_out_rows(options, length),
            **settings,
        )
        return loading.mixed(options, data, bundle, length, shuffle=settings.get("shuffle", True)), counts


def tokenized(
    records: Sequence[ft.data.Record], bundle: ft.Bundle, length: int
) -> tuple[ft.data.Examples, dict[str, int]]:
    examples = ft.data.tokenize_records(records, ft.io.tokenizer_of(bundle), length=length, vocab=bundle.model.vocab)
    counts = {"records": len(records), "truncated_records": examples.truncated, "dropped_records": examples.dropped}
    return examples, counts


def read(options: RunOptions, beside_text: tuple[str, ...] = CONVERSATIONS) -> Records:
    """Read the records of --data, and of --eval-data unless that is text."""
    training = ft.data.read_records(loading.text_of(options), on_disk=True)
    evaluation = None if loading.evaluates_on_own_text(options) else loading.eval_text_of(options)
    if evaluation and ft.data.holds_records(evaluation, ft.data.EVAL_SPLITS, beside_text=beside_text):
        return Records(training, ft.data.read_records(evaluation, ft.data.EVAL_SPLITS, on_disk=True))
    return Records(training, None)


def fitting_length(options: TextOptions, bundle: ft.Bundle) -> int | None:
    """Return the tokens in the longest row of the command's records, or None if it reads no records.

    That is at most the model's positions, and it raises if many records need more. It depends on the records and the
    tokenizer alone, so a resumed run finds the same length.
    """
    sources = sources_of(options, () if isinstance(options, TrainOptions) else CONVERSATIONS)
    if isinstance(options, RunOptions) and options.dry_run:
        # A look at the first row of a Hub data set would download it.
        sources = [source for source in sources if not source.text.is_on_hub and source.holds_records()]
        if sources and bundle.tokenizer is None:  # a dry run loads none unless it is asked to
            bundle = loading.load_model(options, weights="shapes")
    return longest_row(sources, bundle)


class Source(NamedTuple):
    """Data that a command reads, with the arguments of `ft.data.holds_records` that say how."""

    text: ft.data.Text
    splits: tuple[str, ...]
    beside_text: tuple[str, ...]

    def holds_records(self) -> bool:
        return ft.data.holds_records(self.text, self.splits, beside_text=self.beside_text)


def sources_of(options: TextOptions, beside_text: tuple[str, ...]) -> list[Source]:
    """List the data of --data, --eval-data and --mix, without the text that the model samples."""
    sources = []
    if not loading.is_own(options.data):
        splits = ("train",) if isinstance(options, RunOptions) else ft.data.EVAL_SPLITS
        sources.append(Source(loading.text_of(options), splits, beside_text))
    if isinstance(options, RunOptions):
        evaluation = None if loading.evaluates_on_own_text(options) else loading.eval_text_of(options)
        if evaluation:
            sources.append(Source(evaluation, ft.data.EVAL_SPLITS, beside_text))
        for name, text in zip(options.mix, loading.mixed_texts(options), strict=True):
            if not loading.is_own(name):
                sources.append(Source(text, ("train",), ()))
    return sources


def longest_row(sources: Sequence[Source], bundle: ft.Bundle) -> int | None:
    """Return the tokens in the longest row of those sources that hold records, up to the model's positions."""
    if bundle.tokenizer is None:
        return None
    known = _LONGEST_ROWS.setdefault(bundle.tokenizer, {})
    lengths = []
    for source in sources:
        key = repr((source, bundle.model.positions))
        if key not in known:
            with _unlogged():  # the command will read the same data again, and should say each thing once
                known[key] = _longest_row_of(source, bundle)
        lengths.append(known[key])
    return max(lengths, default=0) or None


def _longest_row_of(source: Source, bundle: ft.Bundle) -> int:
    if not source.holds_records():
        return 0
    records = ft.data.read_records(source.text, source.splits, on_disk=True)
    examples = ft.data.tokenize_records(records, ft.io.tokenizer_of(bundle), positions=bundle.model.positions)
    return max(len(row) for row in examples.rows)


@contextmanager
def _unlogged() -> Iterator[None]:
    was_disabled, log.disabled = log.disabled, True
    try:
        yield
    finally:
        log.disabled = was_disabled
