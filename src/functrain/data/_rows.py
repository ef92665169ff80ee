"""The training rows and the held-out ones of a corpus, of a stream and of shards."""

import hashlib
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple, TypeAlias

import numpy as np

from functrain import random
from functrain.data._shards import Shard, Windows, validation_apart
from functrain.data._sources import RowAt, StreamedRows
from functrain.data._spool import Spool
from functrain.data._tokens import Corpus, FurtherRow, Piece, Tokens
from functrain.errors import InputError

log = logging.getLogger("functrain")

Pieces: TypeAlias = Callable[[], Iterator[Piece]]
Cutter: TypeAlias = Callable[[Iterator[Piece]], Iterator[Tokens]]

_HELD_OUT_SHARE, _HELD_OUT_MOST = 0.05, 2_000_000


class Rows(NamedTuple):
    at: RowAt
    """In the order of the data; a stream's, in the order of training."""
    size: int
    """For a stream, only as many as make one batch."""
    held: list[Tokens]
    fingerprint: str


def fingerprint(rows: Iterable[Tokens]) -> str:
    digest = hashlib.sha256()
    for row in rows:
        digest.update(row.tobytes())
    return digest.hexdigest()[:16]


def from_corpus(corpus: Corpus, rows_of: Cutter, length: int, pack: bool, least: int, wanted: int) -> Rows:
    """Holds out `least` rows if it can, and returns up to `wanted` of those that it holds out."""
    held = list[Tokens]()
    if wanted:
        corpus, aside = _split_corpus(corpus, least * length + 1 if pack else 2, keep_whole=not pack)
        rows = Spool(rows_of(aside.documents(range(len(aside.bounds) - 1))))
        held = [rows[i * len(rows) // min(wanted, len(rows))] for i in range(min(wanted, len(rows)))]
    return Rows(*(_packed(corpus, length) if pack else _unpacked(corpus, length + 1)), held, corpus.fingerprint)


def from_records(rows: Sequence[Tokens], wanted: int | None) -> Rows:
    """Holds out every twentieth record from the end, up to `wanted` of them."""
    owners = np.cumsum([not isinstance(row, FurtherRow) for row in rows])
    aside = np.isin(owners, range(owners[-1], 0, -round(1 / _HELD_OUT_SHARE))[:wanted])
    kept, held = np.flatnonzero(~aside), [rows[place] for place in np.flatnonzero(aside).tolist()]
    if not len(kept):
        raise InputError("A single record cannot serve for training and for validation. Give more, or `held_out`.")
    return Rows(lambda place: rows[kept[place]], len(kept), held, fingerprint(rows[int(at)] for at in kept))


def from_stream(
    pieces: Pieces, files: list[Path], rows_of: Cutter, wanted: int, batch_size: int, seed: int | None, buffer: int
) -> Rows:
    front, training = _split_stream(pieces, rows_of, wanted) if wanted else ([], pieces)
    held, first = list(islice(rows_of(iter(front)), wanted)), list(islice(rows_of(training()), batch_size))
    # Only the stream's start has been read, so its files' sizes stand for the rest.
    known_by = fingerprint(first) + fingerprint([np.array([file.stat().st_size for file in files], dtype=np.int64)])
    return Rows(StreamedRows(lambda: rows_of(training()), seed, buffer), len(first), held, known_by)


def from_shards(shards: list[Shard], length: int, vocab: int | None, least: int, wanted: int) -> Rows:
    """Holds out the shards that are named for validation, or else the tail."""
    training, validation = validation_apart(shards)
    row = Windows(training, length, vocab)
    if validation:
        log.info(f"Not training on {validation[0].file.name}, nor on any other shard that is named for validation.")
        held_row = Windows(validation, length, vocab)
        rows, held = len(row), [held_row(place) for place in range(min(wanted, len(held_row)))]
    else:
        aside = max(least, min(int(_HELD_OUT_SHARE * len(row)), _HELD_OUT_MOST // length)) if wanted else 0
        rows = max(0, len(row) - aside)
        held = [row(place) for place in range(rows, min(rows + wanted, len(row)))]
    ends = (part for s in training for part in (s.tokens(0, 256, None), s.tokens(-256, s.count, None), [s.count]))
    return Rows(row, rows, held, fingerprint(np.asarray(part).astype(np.int32) for part in ends))


def _packed(corpus: Corpus, length: int) -> tuple[RowAt, int]:
    return lambda row: corpus.read(row * length, (row + 1) * length + 1), max(0, corpus.size - 1) // length


def _unpacked(corpus: Corpus, size: int) -> tuple[RowAt, int]:
    lengths = np.diff(corpus.bounds)
    starts, lengths = corpus.bounds[:-1][lengths > 1], lengths[lengths > 1]
    if cut_short := int((lengths > size).sum()):
        log.info(f"{cut_short:,} of {len(lengths):,} documents are longer than a row, and lose their ends.")
    return lambda row: corpus.read(starts[row], starts[row] + min(size, lengths[row])), len(starts)


def _split_corpus(corpus: Corpus, least: int, keep_whole: bool) -> tuple[Corpus, Corpus]:
    """The training part and the held-out part."""
    lengths, total = np.diff(corpus.bounds), corpus.size
    wanted = max(least, min(int(_HELD_OUT_SHARE * total), _HELD_OUT_MOST))
    aside, taken = set(), 0
    for document in random.uniform(random.key(0), (len(lengths),)).argsort(stable=True).tolist():
        if taken >= wanted:
            break
        if taken + lengths[document] <= total / 2:
            aside.add(document)
            taken += lengths[document]
    if taken < least and not keep_whole:
        cut = max(0, total - wanted)
        return Corpus(corpus.pieces(0, cut)), Corpus(corpus.pieces(cut, total))
    training = (place for place in range(len(lengths)) if place not in aside)
    return Corpus(corpus.documents(training)), Corpus(corpus.documents(sorted(aside)))


def _split_stream(pieces: Pieces, rows_of: Cutter, wanted: int) -> tuple[list[Piece], Pieces]:
    """The leading documents that give `wanted` rows, and the stream without them. A single document is split."""
    front: list[Piece] = []
    stream = pieces()

    def recorded() -> Iterator[Piece]:
        for piece in stream:
            front.append(piece)
            yield piece

    used = sum(len(row) for row in islice(rows_of(recorded()), wanted))
    following = next(stream, None)
    single = len(front) == 1 and (following is None or following.continues) and used < len(front[0].tokens)
    rest = [Piece(front[0].tokens[used:], False)] if single else []
    return front, lambda: chain(rest, islice(pieces(), len(front), None))
