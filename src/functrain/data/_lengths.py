"""This module finds how long a row must be to hold the longest record of a data source."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from functrain.data._instructions import tokenize_records
from functrain.data._record_tokens import RecordEncoder
from functrain.data._records import holds_records, read_records
from functrain.data._text import Text

log = logging.getLogger("functrain")


def longest_record(
    text: Text,
    tokenizer: RecordEncoder,
    splits: tuple[str, ...] = ("train",),
    *,
    positions: int | None = None,
) -> int:
    """Return the number of tokens in the longest row that the records of `text` give, or 0 if it has no records.

    `splits` are as in `holds_records`. The result is at most the model's `positions`, and it raises
    if many records need more. It takes a pass over the data, and logs nothing about it.

    >>> with open("sums.jsonl", "w") as file:
    ...     print('{"input_ids": [5, 6, 7, 8], "labels": [-100, -100, 7, 8]}', file=file)
    >>> longest_record(Text("sums.jsonl"), ft.load("tiny-llama").tokenizer)
    4
    """
    with _unlogged():  # the caller will read the same data again, and each warning should show once
        if not holds_records(text, splits):
            return 0
        examples = tokenize_records(read_records(text, splits, on_disk=True), tokenizer, positions=positions)
        return max(len(row) for row in examples.rows)


@contextmanager
def _unlogged() -> Iterator[None]:
    was_disabled = log.disabled
    log.disabled = True
    try:
        yield
    finally:
        log.disabled = was_disabled
