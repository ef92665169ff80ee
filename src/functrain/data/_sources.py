"""Sources: `cursor -> (batch, cursor)`, over rows that are stored or streamed."""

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
"""The row at a position in the endless sequence of epochs."""

_FILTER_TRIAL, _FILTER_LEAST_KEPT, _FILTER_LONGEST_GAP = 200, 0.05, 2000


def from_batches(batches: Sequence[Tree]) -> Source:
    """The source that gives these batches in order, over and over."""
    if not len(batches):
        raise InputError("A source needs at least one batch.")

    def source(cursor: Cursor) -> tuple[Tree, Cursor]:
        drawn = cursor["batches"] if cursor else 0
        return batches[drawn % len(batches)], {"batches": drawn + 1}

    return source


def stored_rows(row: RowAt, rows: int, seed: int | None) -> RowAt:
    """Each epoch in its own order, which the seed fixes; with no seed, in the order of the data."""
    if seed is None:
        return lambda position: row(position % rows)
    return lambda position: row(permuted(position % rows, rows, f"{seed} {position // rows}"))


def permuted(index: int, size: int, salt: str) -> int:
    """One entry of a random permutation, with no table: a Feistel cipher, repeated until it lands below `size`."""
    half = max(2, ((size - 1).bit_length() + 1) // 2)
    while True:
        left, right = divmod(index, 1 << half)
        for turn in range(6):
            noise = hashlib.blake2b(f"{salt} {turn} {right}".encode(), digest_size=8).digest()
            left, right = right, (left ^ int.from_bytes(noise)) % (1 << half)
        if (index := left << half | right) < size:
            return index


class StreamedRows:
    """Rows from a stream that starts anew for each epoch. To go back it replays, which unlike saved state is exact."""

    def __init__(self, one_pass: Callable[[], Iterator[Tokens]], seed: int | None, buffer: int) -> None:
        self._one_pass, self._seed, self._buffer = one_pass, seed, buffer
        self._rows, self._position = self._endless(), 0

    def __call__(self, position: int) -> Tokens:
        if position < self._position:
            self._rows, self._position = self._endless(), 0
        try:
            row = next(islice(self._rows, position - self._position, None))
        except BaseException:
            self._rows, self._position = self._endless(), 0  # a generator that has raised is finished
            raise
        self._position = position + 1
        return row

    def _endless(self) -> Iterator[Tokens]:
        for epoch in count():
            yield from self._one_pass() if self._seed is None else self._shuffled([self._seed % 2**64, epoch])

    def _shuffled(self, seed: list[int]) -> Iterator[Tokens]:
        # numpy promises that a bit generator's raw stream never changes; it does not promise that of `integers`.
        bits, rows = np.random.PCG64(seed), (row.copy() for row in self._one_pass())
        held = list(islice(rows, self._buffer))
        while held:
            place = int(bits.random_raw()) % len(held)
            held[place], held[-1] = held[-1], held[place]
            yield held.pop()
            held.extend(islice(rows, 1))


class Batched:
    """Consecutive rows as batches. A batch that the filter rejects moves the cursor, and is not returned."""

    def __init__(self, row_at: RowAt, batch_size: int, max_token_share: float | None) -> None:
        self.row_at, self.batch_size, self.max_token_share = row_at, batch_size, max_token_share
        # A run looks at its next batch before it trains on it, and a stream would start again.
        self._remembered = lru_cache(maxsize=1)(self._accepted)

    def __call__(self, cursor: Cursor) -> tuple[Batch, Cursor]:
        start, kept = (cursor["batches"], cursor["kept"]) if cursor else (0, 0)
        rows, drawn = self._remembered(start, kept)
        return collate(rows), {"batches": drawn, "kept": kept + 1}

    def _accepted(self, start: int, kept: int) -> tuple[list[Tokens], int]:
        for drawn in count(start + 1):
            rows = [self.row_at((drawn - 1) * self.batch_size + place) for place in range(self.batch_size)]
            if self.max_token_share is None:
                break
            ids, counts = np.unique(np.concatenate(rows)[:, 0], return_counts=True)
            if (share := counts.max() / counts.sum()) <= self.max_token_share:
                break
            if (drawn >= _FILTER_TRIAL and kept < _FILTER_LEAST_KEPT * drawn) or drawn - start >= _FILTER_LONGEST_GAP:
                raise InputError(
                    f"The token-share filter rejects nearly every batch: it kept {kept:,} of {drawn:,}. In the last "
                    f"one, token {ids[counts.argmax()]} made up {share:.0%}, and the limit is "
                    f"{self.max_token_share:.0%}. Raise `max_token_share`, or leave it out."
                )
        return rows, drawn
