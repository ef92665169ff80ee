"""Text to a training source and a held-out part, or to the windows of an evaluation."""

import logging
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain, islice
from typing import NamedTuple, TypeAlias

import numpy as np

from functrain import random
from functrain.data._sources import RowAt, StreamedRows, batched, stored_rows
from functrain.data._text import Text
from functrain.data._tokens import Corpus, Encoder, Piece, Tokens, collate, cut_windows, separated, tokenized, truncated
from functrain.errors import InputError
from functrain.losses import Batch
from functrain.train import Source

log = logging.getLogger("functrain")

Pieces: TypeAlias = Callable[[], Iterator[Piece]]

_HELD_OUT_SHARE, _HELD_OUT_MOST = 0.05, 2_000_000
_EVAL_SPLITS = ("test", "validation", "train")


class Data(NamedTuple):
    source: Source
    held_out: list[Batch]
    fingerprint: str
    """A hash of the tokens; for a stream, of its first and held-out ones."""
    rows: int | None
    """Training rows in one epoch; None for a stream."""


def prepare(
    text: Text | str,
    tokenizer: Encoder | None,
    *,
    length: int,
    batch_size: int,
    seed: int = 0,
    vocab: int | None = None,
    pack: bool = True,
    shuffle: bool = True,
    shuffle_buffer: int = 1000,
    max_token_share: float | None = None,
    eval_text: Text | str | None = None,
    eval_windows: int = 32,
    eval_batch_size: int | None = None,
) -> Data:
    """Batches of `batch_size` rows, each of `length` inputs and targets, and up to `eval_windows` held-out rows.

    Documents are packed into full windows with EOS between them; without `pack`, each is cut to one row. Unless
    `eval_text` is given, whole documents are held out, or the tail of a single one, whatever the seed.
    """
    text, size, order_seed = _as_text(text), length + 1, seed if shuffle else None

    def pieces_of(text: Text, splits: tuple[str, ...]) -> Iterator[Piece]:
        pieces = tokenized(str(text.path), text.documents(splits), tokenizer, vocab)
        return separated(pieces, tokenizer.eos if tokenizer else None)

    def rows_of(pieces: Iterator[Piece]) -> Iterator[Tokens]:
        return cut_windows(pieces, size, length) if pack else truncated(pieces, size)

    training: Pieces = partial(pieces_of, text, ("train",))
    # The evaluation data is read first: it is the smaller, so a mistake in it shows before the long work.
    held = list(islice(rows_of(pieces_of(_as_text(eval_text), _EVAL_SPLITS)), eval_windows)) if eval_text else []
    if text.streaming:
        if not eval_text:
            front, training = _split_stream(training, rows_of, eval_windows)
            held = list(islice(rows_of(iter(front)), eval_windows))
        first = list(islice(rows_of(training()), batch_size))
        row_at: RowAt = StreamedRows(lambda: rows_of(training()), order_seed, shuffle_buffer)
        rows, fingerprint = len(first), Corpus(Piece(row, False) for row in first).fingerprint
    else:
        corpus = Corpus(training())
        if not eval_text:
            corpus, aside = _split_corpus(corpus, size if pack else 2, keep_whole=not pack)
            held = _evenly_spaced(list(rows_of(Piece(tokens, False) for tokens in aside.documents())), eval_windows)
        row, rows = _packed(corpus, length) if pack else _unpacked(corpus, size)
        row_at, fingerprint = stored_rows(row, rows, order_seed), corpus.fingerprint

    if eval_text and not held:
        raise InputError(f"{_as_text(eval_text).path} has too little text for one window of {length} tokens.")
    if rows < batch_size or not held:
        raise InputError(
            f"{text.path} has too little text: it gives {rows} training rows of {length} tokens and {len(held)} "
            f"held-out ones, and a run needs {batch_size} and 1. Give more text, or lower --length or --batch-size"
            f"{' or --eval-windows' if text.streaming else ''}."
        )
    fingerprint += Corpus(Piece(row, False) for row in held).fingerprint
    held_out = _in_batches(held, eval_batch_size or batch_size)
    return Data(batched(row_at, batch_size, max_token_share), held_out, fingerprint, None if text.streaming else rows)


def windows(
    text: Text | str,
    tokenizer: Encoder | None,
    *,
    length: int,
    limit: int | None = None,
    batch_size: int = 1,
    vocab: int | None = None,
) -> Iterator[Batch]:
    """The leading `limit` windows of `length` tokens, `length - 1` targets each, that do not overlap.

    No special tokens are added but EOS between documents, and the remainder is dropped.
    """
    text = _as_text(text)
    pieces = tokenized(str(text.path), text.documents(_EVAL_SPLITS), tokenizer, vocab)
    pieces = separated(pieces, tokenizer.eos if tokenizer else None, at_end=False)
    rows, found = islice(cut_windows(pieces, length, length), limit), 0
    while batch := list(islice(rows, batch_size)):
        found += len(batch)
        yield collate(batch)
    if not found:
        raise InputError(f"{text.path} has too little text for one window of {length} tokens. Lower --length.")
    if limit and found < limit:
        log.warning(f"{text.path} has only {found} of the {limit} windows asked for.")


def _as_text(text: Text | str) -> Text:
    return text if isinstance(text, Text) else Text(text)


def _in_batches(rows: Sequence[Tokens], size: int) -> list[Batch]:
    return [collate(rows[start : start + size]) for start in range(0, len(rows), size)]


def _evenly_spaced(rows: list[Tokens], count: int) -> list[Tokens]:
    count = min(count, len(rows))
    return [rows[i * len(rows) // count] for i in range(count)]


def _packed(corpus: Corpus, length: int) -> tuple[RowAt, int]:
    return lambda row: corpus.tokens[row * length : (row + 1) * length + 1], max(0, len(corpus.tokens) - 1) // length


def _unpacked(corpus: Corpus, size: int) -> tuple[RowAt, int]:
    lengths = np.diff(corpus.bounds)
    starts, lengths = corpus.bounds[:-1][lengths > 1], lengths[lengths > 1]
    if cut_short := int((lengths > size).sum()):
        log.info(f"{cut_short:,} of {len(lengths):,} documents are longer than a row, and lose their ends.")
    return lambda row: corpus.tokens[starts[row] : starts[row] + min(size, lengths[row])], len(starts)


def _split_corpus(corpus: Corpus, least: int, keep_whole: bool) -> tuple[Corpus, Corpus]:
    """The training part and the held-out part."""
    lengths, total = np.diff(corpus.bounds), len(corpus.tokens)
    wanted = max(least, min(int(_HELD_OUT_SHARE * total), _HELD_OUT_MOST))
    aside, taken = set(), 0
    for document in random.uniform(random.key(0), (len(lengths),)).argsort(stable=True).tolist():
        if taken >= wanted:
            break
        if taken + lengths[document] <= total / 2:
            aside.add(document)
            taken += lengths[document]
    if taken < least and not keep_whole:
        parts = np.split(corpus.tokens, [max(0, total - wanted)])
        return Corpus([Piece(parts[0], False)] if len(parts[0]) else []), Corpus([Piece(parts[1], False)])
    training, held = (
        Corpus(Piece(tokens, False) for place, tokens in enumerate(corpus.documents()) if (place in aside) == held)
        for held in (False, True)
    )
    return training, held


def _split_stream(
    pieces: Pieces, rows_of: Callable[[Iterator[Piece]], Iterator[Tokens]], wanted: int
) -> tuple[list[Piece], Pieces]:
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
