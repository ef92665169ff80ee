"""Text and records become a training source and a held-out part, or the windows of an evaluation."""

import logging
from collections.abc import Callable, Iterator
from itertools import islice
from typing import NamedTuple, cast

from functrain.data._cutter import Cutter
from functrain.data._held_out import HeldOut, Splittable, sample
from functrain.data._instructions import Examples, RecordEncoder, tokenize_records
from functrain.data._records import holds_records, read_records
from functrain.data._shards import shards_to_evaluate
from functrain.data._sources import Batched, stored_rows
from functrain.data._split_documents import Documents, Stream, hold_out_text
from functrain.data._split_records import Records
from functrain.data._split_shards import Shards, whole_shards
from functrain.data._text import Text
from functrain.data._tokens import Encoder, collate, fingerprint, in_batches
from functrain.errors import InputError
from functrain.losses import Batch
from functrain.train import Source

log = logging.getLogger("functrain")

EVAL_SPLITS = ("test", "validation", "train")


class Split(NamedTuple):
    """`mix` needs this to keep the held-out part of one source out of the others."""

    held: HeldOut
    apart_from: Callable[[HeldOut], "Data | None"]
    """This function takes another source's held-out part, and returns this data with that part removed as well.

    It returns None if this data contains nothing of that part.
    """


class Data(NamedTuple):
    """`Data` holds a run's training batches, its held-out batches and its calibration data."""

    source: Source
    held_out: list[Batch]
    fingerprint: str
    """This is a hash of the tokens. For a stream or for shards, only a sample of the tokens is hashed."""
    rows: int | None
    """This is the number of training rows in one epoch. It is None for a stream."""
    leading: Callable[[int], list[Batch]]
    """`leading(n)` returns the first n rows that training sees, in batches of the evaluation batch size."""
    calibration: Callable[[int], list[Batch]]
    """`calibration(n)` returns n evenly spaced training windows, a fixed sample of n records, or a stream's first n."""
    on_records: bool = False
    """This is true if the held-out rows are records, and false if they are windows of text."""
    split: Split | None = None
    """`mix` uses this to keep this data's held-out part out of the other sources of a mixture."""


class _Batching(NamedTuple):
    batch_size: int
    eval_batch_size: int
    seed: int | None
    """None keeps the order of the data."""
    max_token_share: float | None = None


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
) -> Data:
    """Make batches of `batch_size` rows, each of `length` inputs and targets, and up to `eval_windows` held-out rows.

    Documents are packed into full windows with EOS between them; without `pack`, each is cut to one row. If the
    tokenizer adds BOS, each document and each row starts with it. Records give a row each, as in `prepare_records`.

    A twentieth of the text is held out: whole documents, picked by a hash of their content, and the ends of long ones.
    The seed does not affect this choice. With `eval_windows=0` nothing is held out. If `eval_text` is given, it is held
    out instead, and its files, documents and records are left out of training. If `eval_text` is the same data as
    `text`, the data is split as if no `eval_text` had been given.

    The rows come in an order that `seed` fixes, or without `shuffle` in sequence; a stream is shuffled within
    `shuffle_buffer` rows. A batch in which one token makes up more than `max_token_share` is skipped. Held-out rows
    come `eval_batch_size` at a time. It returns a `Data`, whose `source` gives the batches.
    """
    text = text if isinstance(text, Text | Examples) else Text(text)
    eval_text = eval_text if isinstance(eval_text, Text | Examples | None) else Text(eval_text)
    if isinstance(text, Text) and isinstance(eval_text, Text):
        if text.is_same_as(eval_text):
            eval_text = None
        else:
            text = text.apart_from(eval_text)
    cutter = Cutter(tokenizer, vocab, length, pack)
    batching = _Batching(batch_size, eval_batch_size or batch_size, seed if shuffle else None, max_token_share)

    # The evaluation data is read first: it is the smaller, so a mistake in it shows before the long work.
    given = None if eval_text is None else _evaluation_data(eval_text, cutter, eval_windows)
    text = _opened(text, cutter)
    if isinstance(text, Examples):
        records = Records(text)
        return _of_records(records, _held_out(records, given, eval_windows), batching)

    data: Splittable
    shards = text.shards()
    if shards and not pack:
        raise InputError(f"{text.path} holds token shards, which are packed already. Leave out `pack=False`.")
    if shards:
        data = Shards(shards, cutter)
    elif text.streaming:
        data = Stream(text, cutter, batch_size, batching.seed, shuffle_buffer)
    else:
        data = Documents(str(text.path), text.documents(), cutter)
    held = _held_out(data, given, eval_windows)
    if eval_windows and not held.rows:
        raise InputError(
            f"{text.path} has too little text: it does not fill one held-out row of {length} tokens. Give more text, "
            "or lower `length`."
        )
    return _of_text(str(text.path), data, held, length, batching)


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
    """Make batches of `batch_size` records, from the `training` and `held_out` that `tokenize_records` gave.

    Without `held_out`, or if it is the same as `training`, a twentieth of the records is held out, at most 1,000. They
    are picked by a hash of their content. Either way, training leaves out any record whose first prompt equals that of
    a held-out record. The leading `eval_records` are evaluated on, `eval_batch_size` at a time.
    With `eval_records=0` none is held out.

    The records come in an order that `seed` fixes, or without `shuffle` in sequence. It returns a `Data`, whose
    `source` gives the batches.
    """
    records = Records(training)
    given = None if held_out is None else Records(held_out).hold_out_all(eval_records)
    batching = _Batching(batch_size, eval_batch_size or batch_size, seed if shuffle else None)
    return _of_records(records, _held_out(records, given, eval_records), batching)


def windows(
    text: Text | str,
    tokenizer: Encoder | None,
    *,
    length: int,
    limit: int | None = None,
    batch_size: int = 1,
    vocab: int | None = None,
) -> Iterator[Batch]:
    """Cut the leading `limit` windows of `length` tokens, `length - 1` targets each, that do not overlap.

    EOS stands between documents, and the remainder is dropped. If the tokenizer adds BOS, each document starts with
    it, and it takes the place of each window's first token, as in llama.cpp. Records give a row each.
    """
    cutter = Cutter(tokenizer, vocab, length)
    data = _opened(text if isinstance(text, Text) else Text(text), cutter, EVAL_SPLITS, limit)
    if isinstance(data, Examples):
        yield from data.batches(batch_size)
        return
    pieces = cutter.pieces(str(data.path), data.documents(EVAL_SPLITS), eos_at_end=False)
    rows = islice(cutter.windows(pieces), limit)
    count = 0
    while batch := list(islice(rows, batch_size)):
        count += len(batch)
        yield collate(batch)
    if not count:
        raise InputError(f"{data.path} has too little text for one window of {length} tokens. Lower `length`.")
    if limit and count < limit:
        log.warning(f"{data.path} has only {count} of the {limit} windows asked for.")


def _opened(
    data: Text | Examples, cutter: Cutter, splits: tuple[str, ...] = ("train",), limit: int | None = None
) -> Text | Examples:
    """If `data` holds records, tokenize and return the first `limit` of them. Otherwise return `data` unchanged."""
    if isinstance(data, Examples) or not holds_records(data, splits):
        return data
    if cutter.tokenizer is None:
        raise InputError("The model comes with no tokenizer, which records need. Name one with `tokenizer`.")
    records = read_records(data, splits, on_disk=True)
    records = records if limit is None else records[:limit]
    return tokenize_records(records, cast(RecordEncoder, cutter.tokenizer), length=cutter.length, vocab=cutter.vocab)


def _evaluation_data(data: Text | Examples, cutter: Cutter, count: int) -> HeldOut:
    """Hold out all of this data, and give its leading `count` rows."""
    data = _opened(data, cutter, EVAL_SPLITS)
    if isinstance(data, Examples):
        return Records(data).hold_out_all(count)
    held = hold_out_text(data, EVAL_SPLITS, cutter, count)
    if not held.rows:
        raise InputError(f"{data.path} has too little text for one window of {cutter.length} tokens.")
    shards = data.shards()
    return HeldOut(held.rows, whole_shards(shards_to_evaluate(shards))) if shards else held


def _held_out(data: Splittable, given: HeldOut | None, count: int | None) -> HeldOut:
    """Return the `given` evaluation data. If there is none, or it equals `data`, hold out a part of `data`."""
    if given is not None and data.is_source_of(given):
        log.info("The evaluation data is the training data, so a part of it is held out.")
    elif given is not None:
        return given
    return HeldOut() if count == 0 else data.hold_out(count)


def _of_text(name: str, data: Splittable, held: HeldOut, length: int, batching: _Batching) -> Data:
    rows = data.rows_apart_from(held)
    streaming = isinstance(data, Stream)
    if rows.size < batching.batch_size:
        raise InputError(
            f"{name} has too little text: apart from what is held out, it gives {rows.size} training rows of {length} "
            f"tokens, and the run needs {batching.batch_size}. Give more text, or lower `length` or `batch_size`."
        )
    row_at = rows.at if streaming else stored_rows(rows.at, rows.size, batching.seed)

    def calibration(count: int) -> list[Batch]:
        if not streaming and count > rows.size:
            raise InputError(
                f"{name} has too little text for {count} calibration windows of {length} tokens apart from the "
                f"held-out ones: it gives {rows.size}. Give more text, or lower their `count` or `length`."
            )
        places = range(count) if streaming else (i * rows.size // count for i in range(count))
        return in_batches([rows.at(place)[:length] for place in places], batching.eval_batch_size)

    def apart_from(other: HeldOut) -> Data | None:
        return _of_text(name, data, held.joined(other), length, batching) if data.overlaps(other) else None

    return Data(
        source=Batched(row_at, batching.batch_size, batching.max_token_share),
        held_out=in_batches(held.rows, batching.eval_batch_size),
        fingerprint=rows.fingerprint + fingerprint(held.rows),
        rows=None if streaming else rows.size,
        leading=lambda count: in_batches([row_at(place) for place in range(count)], batching.eval_batch_size),
        calibration=calibration,
        on_records=bool(held.records),
        split=Split(held, apart_from),
    )


def _of_records(records: Records, held: HeldOut, batching: _Batching) -> Data:
    rows = records.rows_apart_from(held)
    row_at = stored_rows(rows.at, rows.size, batching.seed)

    def calibration(count: int) -> list[Batch]:
        # Evenly spaced records would all be of one kind in a file whose kinds take turns.
        places = sorted(sample(rows.size, count))
        return in_batches([rows.at(place) for place in places], batching.eval_batch_size)

    def apart_from(other: HeldOut) -> Data | None:
        return _of_records(records, held.joined(other), batching) if records.overlaps(other) else None

    return Data(
        source=Batched(row_at, batching.batch_size, None),
        held_out=in_batches(held.rows, batching.eval_batch_size),
        fingerprint=rows.fingerprint + fingerprint(held.rows),
        rows=rows.size,
        leading=lambda count: in_batches([row_at(place) for place in range(count)], batching.eval_batch_size),
        calibration=calibration,
        on_records=bool(held.records),
        split=Split(held, apart_from),
    )
