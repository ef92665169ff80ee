"""A source is a function `cursor -> (batch, cursor)`. This module builds sources from stored or streamed rows."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from itertools import count, islice
from typing import TypeAlias

import numpy as np

from functrain.data._tokens import Tokens, collate
from functrain.errors import InputError
from functrain.losses import Batch
from functrain.train import Cursor, Source
from functrain.tree import Tree

RowAt: TypeAlias = Callable[[int], Tokens]
"""This function returns the row at a position. Positions count on from one epoch to the next, without end."""

# The token-share filter skips a batch in which one token makes up more than `max_token_share`. It raises if it has kept
# too small a share of the batches after a trial period, or has kept none for a long time.
_FILTER_TRIAL = 200  # batches
_FILTER_LEAST_KEPT = 0.05
_FILTER_LONGEST_GAP = 2000  # batches


def from_batches(batches: Sequence[Tree]) -> Source:
    """Return a source that gives these batches in order, over and over."""
    if not len(batches):
        raise InputError("A source needs at least one batch.")

    def source(cursor: Cursor) -> tuple[Tree, Cursor]:
        drawn = cursor["batches"] if cursor else 0
        return batches[drawn % len(batches)], {"batches": drawn + 1}

    return source


def stored_rows(row: RowAt, rows: int, seed: int | None) -> RowAt:
    """Repeat the rows, each epoch in another order that the seed fixes. With no seed, they keep the data's order."""
    if seed is None:
        return lambda position: row(position % rows)
    return lambda position: row(permuted(position % rows, rows, f"{seed} {position // rows}"))


def permuted(index: int, size: int, salt: str) -> int:
    """Return entry `index` of a pseudorandom permutation of `range(size)`, without storing the permutation.

    A Feistel cipher that is keyed by `salt` is applied to the index repeatedly, until the result is below `size`.
    """
    half = max(2, ((size - 1).bit_length() + 1) // 2)
    while True:
        left, right = divmod(index, 1 << half)
        for turn in range(6):
            noise = hashlib.blake2b(f"{salt} {turn} {right}".encode(), digest_size=8).digest()
            left, right = right, (left ^ int.from_bytes(noise)) % (1 << half)
        index = left << half | right
        if index < size:
            return index


class StreamedRows:
    """`StreamedRows` returns a stream's rows by position, and restarts the stream for each epoch.

    To return to an earlier position it replays the stream from the start, which gives exactly the same rows.
    """

    def __init__(self, one_pass: Callable[[], Iterator[Tokens]], seed: int | None, buffer: int) -> None:
        self._one_pass = one_pass
        self._seed = seed
        self._buffer_size = buffer
        self._rows = self._endless()
        self._position = 0

    def __call__(self, position: int) -> Tokens:
        if position < self._position:
            self._rewind()
        try:
            row = next(islice(self._rows, position - self._position, None))
        except BaseException:
            self._rewind()  # A generator that has raised is finished.
            raise
        self._position = position + 1
        return row

    def _rewind(self) -> None:
        self._rows = self._endless()
        self._position = 0

    def _endless(self) -> Iterator[Tokens]:
        for epoch in count():
            yield from self._one_pass() if self._seed is None else self._shuffled([self._seed % 2**64, epoch])

    def _shuffled(self, seed: list[int]) -> Iterator[Tokens]:
        # numpy promises that a bit generator's raw stream never changes; it does not promise that of `integers`.
        bits = np.random.PCG64(seed)
        rows = (row.copy() for row in self._one_pass())
        buffer = list(islice(rows, self._buffer_size))
        while buffer:
            place = int(bits.random_raw()) % len(buffer)
            buffer[place], buffer[-1] = buffer[-1], buffer[place]
            yield buffer.pop()
            buffer.extend(islice(rows, 1))


class Batched:
    """This source gives consecutive rows as batches. It passes over a batch that the token-share filter rejects."""

    def __init__(self, row_at: RowAt, batch_size: int, max_token_share: float | None) -> None:
        self.row_at = row_at
        self.batch_size = batch_size
        self.max_token_share = max_token_share
        # A run looks at its next batch before it trains on it. Without the cache, a stream would then start again.
        self._cached_next = lru_cache(maxsize=1)(self._next_accepted)

    def __call__(self, cursor: Cursor) -> tuple[Batch, Cursor]:
        cursor = cursor or {"batches": 0, "kept": 0}
        rows, drawn = self._cached_next(cursor["batches"], cursor["kept"])
        return collate(rows), {"batches": drawn, "kept": cursor["kept"] + 1}

    def _next_accepted(self, start: int, kept: int) -> tuple[list[Tokens], int]:
        """Return the first batch from `start` on that the filter accepts, and how many have then been drawn."""
        drawn = start
        while True:
            rows = [self.row_at(drawn * self.batch_size + place) for place in range(self.batch_size)]
            drawn += 1
            if self.max_token_share is None:
                return rows, drawn
            ids, counts = np.unique(np.concatenate(rows)[:, 0], return_counts=True)
            share = counts.max() / counts.sum()
            if share <= self.max_token_share:
                return rows, drawn
            keeps_too_few = drawn >= _FILTER_TRIAL and kept < _FILTER_LEAST_KEPT * drawn
            if keeps_too_few or drawn - start >= _FILTER_LONGEST_GAP:
                raise InputError(
                    f"The token-share filter rejects nearly every batch: it kept {kept:,} of {drawn:,}. In the last "
                    f"one, token {ids[counts.argmax()]} made up {share:.0%}, and the limit is "
                    f"{self.max_token_share:.0%}. Raise `max_token_share`, or leave it out."
                )
