"""The options that name text or records, and how they are read."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, NamedTuple
from weakref import WeakKeyDictionary

import functrain as ft
from functrain import InputError
from functrain_recipes.command_line.values import Range

_LONGEST_ROWS: WeakKeyDictionary[object, dict[str, int]] = WeakKeyDictionary()
"""This caches the length of the longest record, by tokenizer and data source. A command asks for it several times,
and each answer takes a pass over the data."""


class RecordSource(NamedTuple):
    """Data that may hold records, with the arguments of `ft.data.holds_records` that say how to read it."""

    text: ft.data.Text
    splits: tuple[str, ...]

    def holds_records(self) -> bool:
        return ft.data.holds_records(self.text, self.splits)


@dataclass(frozen=True, kw_only=True)
class SourceOptions:
    data: str = "builtin:python"
    """A file (text, JSON, CSV, parquet, xlsx, token shard), folder, glob or Hub id, with text or records.
    builtin:python is Python's library, and self is text that the model samples."""
    text_column: str | None = None
    """The column that holds the text. By default input_ids, text, code or content."""
    columns: tuple[str, ...] = ()
    """Map the fields of a record to columns with other names, as FIELD=COLUMN: prompt=Frage completion=Antwort."""
    data_config: str | None = None
    """The config of a Hub data set."""
    data_revision: str | None = None
    """The branch, tag or commit of a Hub data set."""
    split: str | None = None
    """The split of a Hub data set."""
    where: tuple[str, ...] = ()
    """Keep only the rows with COLUMN=VALUE. * and ? are wildcards."""
    streaming: bool = False
    """Read the data as it is needed, instead of all at first."""
    encoding: str = "utf-8"
    """The encoding of local files."""

    def text(self) -> ft.data.Text:
        """Return the data of --data."""
        return self._text_at(self.data, self.data_revision)

    def _text_at(self, path: str, revision: str | None) -> ft.data.Text:
        where = _pairs("--where", "COLUMN=VALUE", self.where)
        columns = _pairs("--columns", "FIELD=COLUMN", self.columns)
        return ft.data.Text(
            path,
            self.text_column,
            self.data_config,
            self.split,
            where,
            self.streaming,
            self.encoding,
            columns,
            revision,
        )


@dataclass(frozen=True, kw_only=True)
class TextOptions(SourceOptions):
    length: Annotated[int, Range(2)] | None = None
    """Tokens in a row. By default 128 to 512 of text, or enough for the longest record, as --dry-run shows."""

    def choose_length(self, bundle: ft.Bundle, usual: int) -> int:
        """Return --length, or else the command's `usual` length, raised until the records fit."""
        positions = bundle.model.positions
        if self.length and positions and self.length > positions:
            raise InputError(f"--length is {self.length}, and the model has {positions} positions. Lower it.")
        return self.length or self._default_length(bundle, min(usual, positions or usual))

    def _default_length(self, bundle: ft.Bundle, usual: int) -> int:
        # Short records do not lower it, since text may be read beside them.
        return max(usual, self.longest_record(bundle) or 0)

    def longest_record(self, bundle: ft.Bundle) -> int | None:
        """Return the tokens in the longest row of the command's records, or None if it reads no records.

        It depends on the records and the tokenizer alone, so a resumed run finds the same length.
        """
        return longest_row(self.record_sources(), bundle)

    def record_sources(self) -> list[RecordSource]:
        """List the data that the command reads, without the text that the model samples."""
        if is_sampled(self.data):
            return []
        return [RecordSource(self.text(), ft.data.EVAL_SPLITS)]


def eval_shape(options: TextOptions, bundle: ft.Bundle, batch_size: int | None) -> tuple[int, int]:
    """Return the rows in a batch of `eval_windows`, and their length."""
    length = options.choose_length(bundle, 512)
    return batch_size or max(1, 1024 // length), length


def eval_windows(
    options: TextOptions, bundle: ft.Bundle, count: int | None, batch_size: int | None, seed: int
) -> Iterable[ft.losses.Batch]:
    """Return the batches that `eval` and `compare` measure on: the first `count` windows or records."""
    batch_size, length = eval_shape(options, bundle, batch_size)
    if is_sampled(options.data):
        return ft.data.own_windows(bundle, count or 16, length, key=seed, batch_size=batch_size, progress=True)
    text = options.text()
    vocab = bundle.model.vocab
    if not ft.data.holds_records(text, ft.data.EVAL_SPLITS):
        return ft.data.windows(text, bundle.tokenizer, length=length, limit=count, batch_size=batch_size, vocab=vocab)
    rows = ft.data.read_records(text, ft.data.EVAL_SPLITS, on_disk=True)
    if count is not None:
        rows = rows[:count]
    return ft.data.tokenize_records(rows, ft.io.tokenizer_of(bundle), length=length, vocab=vocab).batches(batch_size)


def longest_row(sources: Sequence[RecordSource], bundle: ft.Bundle) -> int | None:
    """Return the tokens in the longest row of those sources that hold records, up to the model's positions."""
    if bundle.tokenizer is None:
        return None
    positions = bundle.model.positions
    known = _LONGEST_ROWS.setdefault(bundle.tokenizer, {})
    lengths = []
    for source in sources:
        key = repr((source, positions))
        if key not in known:
            known[key] = ft.data.longest_record(source.text, bundle.tokenizer, source.splits, positions=positions)
        lengths.append(known[key])
    return max(lengths, default=0) or None


def is_sampled(data: str | None) -> bool:
    """Tell whether `data` is `self`, the text that the model samples. An existing path of that name is just a path."""
    return data is not None and weighted(data)[0] == "self" and not Path("self").exists()


def weighted(source: str) -> tuple[str, float | None]:
    """Split a source from its weight, as in `general.txt:0.2`. The name of an existing path is never split."""
    match = re.fullmatch(r"(.+):(-?[\d.]+(?:e-?\d+)?)", source)
    if not match or os.path.exists(source):  # noqa: PTH110  (a name may be too long for `Path.exists`)
        return source, None
    try:
        return match[1], float(match[2])
    except ValueError:
        raise InputError(f"The weight in {source} is not a number.") from None


def _pairs(flag: str, form: str, words: Sequence[str]) -> dict[str, str]:
    if malformed := [word for word in words if "=" not in word]:
        raise InputError(f"{flag} takes {form}, and was given {malformed[0]!r}.")
    pairs = dict(word.split("=", 1) for word in words)
    if len(pairs) < len(words):
        raise InputError(f"{flag} names a {form.partition('=')[0].lower()} twice. Give each one value.")
    return pairs
