"""From the shared options to instruction records, and to their batches."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import functrain as ft
from functrain_recipes.common import loading
from functrain_recipes.common.options import RunOptions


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
