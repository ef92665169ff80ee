"""The records of a run, and their batches."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import functrain as ft
from functrain_recipes.options.run import RunOptions, mixed


class Records(NamedTuple):
    """The records to train or calibrate on, and those of --eval-data if it has any."""

    training: Sequence[ft.data.Record]
    held_out: Sequence[ft.data.Record] | None

    def prepare(
        self, options: RunOptions, bundle: ft.Bundle, length: int, **settings: Any
    ) -> tuple[ft.data.Data, dict[str, int]]:
        """Return the batches, and how many records were read, truncated and dropped."""
        examples, counts = tokenized(self.training, bundle, length)
        evaluation: ft.data.Examples | ft.data.Text | None = options.eval_text()
        if self.held_out:
            evaluation, eval_counts = tokenized(self.held_out, bundle, length)
            counts |= {f"eval/{name}": count for name, count in eval_counts.items()}
        data = ft.data.prepare(
            examples,
            bundle.tokenizer,
            length=length,
            batch_size=options.batch_size,
            seed=options.seed,
            vocab=bundle.model.vocab,
            eval_text=evaluation,
            eval_windows=options.held_out_rows(length),
            **settings,
        )
        return mixed(options, data, bundle, length, shuffle=settings.get("shuffle", True)), counts


def tokenized(
    records: Sequence[ft.data.Record], bundle: ft.Bundle, length: int
) -> tuple[ft.data.Examples, dict[str, int]]:
    """Return the examples, and how many records were read, truncated and dropped."""
    examples = ft.data.tokenize_records(records, ft.io.tokenizer_of(bundle), length=length, vocab=bundle.model.vocab)
    counts = {"records": len(records), "truncated_records": examples.truncated, "dropped_records": examples.dropped}
    return examples, counts


def read(options: RunOptions) -> Records:
    """Read the records of --data, and of --eval-data unless that is text."""
    rows = ft.data.read_records(options.text(), on_disk=True)
    evaluation = options.given_eval_text()
    if evaluation and ft.data.holds_records(evaluation, ft.data.EVAL_SPLITS):
        return Records(rows, ft.data.read_records(evaluation, ft.data.EVAL_SPLITS, on_disk=True))
    return Records(rows, None)
