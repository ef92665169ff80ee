"""Text or records to a training source and a held-out part, or to the windows of an evaluation."""

import logging
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from typing import Any, NamedTuple, cast

from functrain.data import _rows
from functrain.data._instructions import Examples, RecordEncoder, tokenize_records
from functrain.data._records import holds_records_alone, read_records
from functrain.data._sources import Batched, stored_rows
from functrain.data._text import Text
from functrain.data._tokens import (
    Corpus,
    Encoder,
    Piece,
    Tokens,
    collate,
    cut_windows,
    in_batches,
    separated,
    tokenized,
    truncated,
)
from functrain.errors import InputError
from functrain.losses import Batch
from functrain.train import Source

log = logging.getLogger("functrain")

EVAL_SPLITS = ("test", "validation", "train")


class Data(NamedTuple):
    """What a run trains, evaluates and calibrates on."""

    source: Source
    held_out: list[Batch]
    fingerprint: str
    """A hash of the tokens; for a stream or shards, of a sample of them."""
    rows: int | None
    """Training rows in one epoch; None for a stream."""
    leading: Callable[[int], list[Batch]]
    """The first n rows that training sees, in batches like the held-out ones."""
    calibration: Callable[[int], list[Batch]]
    """n evenly spaced windows of the training part, as `windows` would cut it; from a stream, its seeded first n."""
    on_records: bool = False
    """Whether the held-out rows are records, and not windows of text."""


def prepare(
    text: Text | str | Examples,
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
    eval_text: Text | str | Examples | None = None,
    eval_windows: int = 32,
    eval_batch_size: int | None = None,
    hold_out_all: bool = False,
) -> Data:
    """Batches of `batch_size` rows, each of `length` inputs and targets, and up to `eval_windows` held-out rows.

    Documents are packed into full windows with EOS between them; without `pack`, each is cut to one row. Unless
    `eval_text` is given, whole documents are held out, or the tail of a single one, whatever the seed: a twentieth of
    the text, or with `hold_out_all` as much more as `eval_windows` needs. Records give a row each, as in
    `prepare_records`.

    The rows come in an order that `seed` fixes, or without `shuffle` in sequence; a stream is shuffled within
    `shuffle_buffer` rows. A batch in which one token makes up more than `max_token_share` is skipped. Held-out rows
    come `eval_batch_size` at a time. It returns a `Data`, whose `source` gives the batches.
    """
    size, order_seed = length + 1, seed if shuffle else None
    wanted, at_once = 0 if eval_text else eval_windows, eval_batch_size or batch_size
    least = wanted if hold_out_all else min(wanted, 1)

    def pieces_of(text: Text, splits: tuple[str, ...] = ("train",)) -> Iterator[Piece]:
        pieces = tokenized(str(text.path), text.documents(splits), tokenizer, vocab)
        return separated(pieces, tokenizer.eos if tokenizer else None)

    def rows_of(pieces: Iterator[Piece], size: int = size) -> Iterator[Tokens]:
        return cut_windows(pieces, size, length) if pack else truncated(pieces, length + 1)

    # The evaluation data is read first: it is the smaller, so a mistake in it shows before the long work.
    held, given_records = list[Tokens](), False
    if eval_text:
        found = _opened(eval_text, tokenizer, length, vocab, EVAL_SPLITS, eval_windows)
        given_records = isinstance(found, Examples)
        listed = found.rows if isinstance(found, Examples) else rows_of(pieces_of(found, EVAL_SPLITS), length)
        if not (held := list(islice(listed, eval_windows))) and isinstance(found, Text):
            raise InputError(f"{found.path} has too little text for one window of {length} tokens.")
    if isinstance(text := _opened(text, tokenizer, length, vocab), Examples):
        how: dict[str, Any] = {"seed": seed, "shuffle": shuffle, "eval_batch_size": at_once}
        given = Examples(held, 0, 0) if held else None
        data = prepare_records(text, given, batch_size=batch_size, eval_records=eval_windows, **how)
        return data._replace(on_records=given_records or not eval_text)
    shards = text.shards()
    streaming = text.streaming and not shards
    if shards and not pack:
        raise InputError(f"{text.path} holds token shards, which are packed already. Leave out `pack=False`.")
    if shards:
        rows = _rows.from_shards(shards, length, vocab, least, wanted)
    elif streaming:
        pieces = partial(pieces_of, text)
        rows = _rows.from_stream(pieces, text.files(), rows_of, wanted, batch_size, order_seed, shuffle_buffer)
    else:
        rows = _rows.from_corpus(Corpus(pieces_of(text)), rows_of, length, pack, least, wanted)
    held = held or rows.held
    if rows.size < batch_size or len(held) < max(min(1, eval_windows), least):
        raise InputError(
            f"{text.path} has too little text: it gives {rows.size} training rows of {length} tokens and {len(held)} "
            f"held-out ones, and the run needs {batch_size} and {max(1, least)}. Give more text, or lower `length` "
            f"or `batch_size`{' or `eval_windows`' * (streaming or hold_out_all)}."
        )
    row_at = rows.at if streaming else stored_rows(rows.at, rows.size, order_seed)

    def calibration(count: int) -> list[Batch]:
        if not streaming and count > rows.size:
            raise InputError(
                f"{text.path} has too little text for {count} calibration windows of {length} tokens apart from the "
                f"held-out ones: it gives {rows.size}. Give more text, or lower their `count` or `length`."
            )
        places = range(count) if streaming else (i * rows.size // count for i in range(count))
        return in_batches([rows.at(place)[:length] for place in places], at_once)

    return Data(
        Batched(row_at, batch_size, max_token_share),
        in_batches(held, at_once),
        rows.fingerprint + _rows.fingerprint(held),
        None if streaming else rows.size,
        lambda count: in_batches([row_at(place) for place in range(count)], at_once),
        calibration,
        given_records,
    )


def prepare_records(
    training: Examples,
    held_out: Examples | None = None,
    *,
    batch_size: int,
    seed: int = 0,
    shuffle: bool = True,
    eval_records: int | None = None,
    eval_batch_size: int | None = None,
) -> Data:
    """Batches of `batch_size` records. Without `held_out`, every twentieth record is held out, whatever the seed.

    `training` and `held_out` come from `tokenize_records`. Up to `eval_records` are evaluated on, `eval_batch_size` at
    a time. Without `shuffle`, the records come in sequence. It returns a `Data`, whose `source` gives the batches.
    """
    rows, at_once = _rows.from_records(training.rows, 0 if held_out else eval_records), eval_batch_size or batch_size
    held = held_out.rows[:eval_records] if held_out else rows.held
    row_at = stored_rows(rows.at, rows.size, seed if shuffle else None)

    def calibration(count: int) -> list[Batch]:
        count = min(count, rows.size)
        return in_batches([rows.at(i * rows.size // count) for i in range(count)], at_once)

    return Data(
        Batched(row_at, batch_size, None),
        in_batches(held, at_once),
        rows.fingerprint + _rows.fingerprint(held),
        rows.size,
        lambda count: in_batches([row_at(place) for place in range(count)], at_once),
        calibration,
        on_records=True,
    )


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

    No special tokens are added but EOS between documents, and the remainder is dropped. Records give a row each.
    """
    if isinstance(opened := _opened(text, tokenizer, length, vocab, EVAL_SPLITS, limit), Examples):
        yield from opened.batches(batch_size)
        return
    text = opened
    pieces = tokenized(str(text.path), text.documents(EVAL_SPLITS), tokenizer, vocab)
    pieces = separated(pieces, tokenizer.eos if tokenizer else None, at_end=False)
    rows, found = islice(cut_windows(pieces, length, length), limit), 0
    while batch := list(islice(rows, batch_size)):
        found += len(batch)
        yield collate(batch)
    if not found:
        raise InputError(f"{text.path} has too little text for one window of {length} tokens. Lower `length`.")
    if limit and found < limit:
        log.warning(f"{text.path} has only {found} of the {limit} windows asked for.")


def _opened(
    data: Text | str | Examples,
    tokenizer: Encoder | None,
    length: int,
    vocab: int | None,
    splits: tuple[str, ...] = ("train",),
    limit: int | None = None,
) -> Text | Examples:
    """Text as it is, and the leading `limit` records tokenized."""
    text = data if isinstance(data, Text | Examples) else Text(data)
    if isinstance(text, Examples) or not holds_records_alone(text, splits):
        return text
    if tokenizer is None:
        raise InputError("The model comes with no tokenizer, which records need. Name one with `tokenizer`.")
    records = read_records(text, splits, on_disk=True)
    records = records if limit is None else records[:limit]
    return tokenize_records(records, cast(RecordEncoder, tokenizer), length=length, vocab=vocab)
