"""This module tokenizes records: into rows in which only the answers are targets, or into prompts for generation."""

import hashlib
import logging
from array import array
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from itertools import takewhile
from typing import NamedTuple

import numpy as np

from functrain import limits
from functrain.data._documents import IGNORED
from functrain.data._held_out import content_hash
from functrain.data._record_tokens import Question as Question
from functrain.data._record_tokens import RecordEncoder as RecordEncoder
from functrain.data._record_tokens import clipped, encoded, question_of, with_input
from functrain.data._record_tokens import prompt_of as prompt_of
from functrain.data._shapes import Record
from functrain.data._spool import Spool
from functrain.data._tokens import Tokens, in_batches
from functrain.errors import InputError
from functrain.losses import Batch
from functrain.text._chat import Encoded, is_target

log = logging.getLogger("functrain")

_MOST_TOO_LONG = 1 / 20  # This share of the records may be cut or dropped when no length was asked for.
_MOST_DROPPED = 1 / 2  # This share may be dropped at any length.
_LONGEST_REFERENCE = 4096  # So many tokens of an answer are always kept for scoring.


class Examples(NamedTuple):
    """These are tokenized records, with the counts of those that were truncated and dropped."""

    rows: Sequence[Tokens]
    """The rows are a list, or a sequence in a temporary file if the records were read with `on_disk`."""
    truncated: int
    dropped: int
    groups: Sequence[int] | None = None
    """Each row has a 63-bit hash of its record's first prompt. Rows with the same one are held out together."""
    records: Sequence[int] | None = None
    """For each row, this has a hash of all rows of its record. The split keeps a record's rows on the same side."""

    def batches(self, size: int) -> list[Batch]:
        """Return batches of `size` rows, with one record in each. The losses do no work on the padding."""
        return in_batches(self.rows, size)


def tokenize_records(
    records: Sequence[Record],
    tokenizer: RecordEncoder,
    *,
    length: int | None = None,
    positions: int | None = None,
    vocab: int | None = None,
) -> Examples:
    """Tokenize the records into rows, in which each answer follows the prompt that a server would give the model.

    A record normally gives one row. An answer gets an additional row if the chat template renders it differently once
    later turns follow it.

    With no `length`, records stay whole up to the model's `positions`, and it is an error if more than one in twenty do
    not fit. With a `length`, any record may be cut to it: a record loses the end of its input first, and then its own
    end. One with no target left is dropped, and it is an error if most are. Both kinds are counted and logged.
    """
    limit = length or positions or limits.RECORD
    tally = _Tally()
    groups = array("q")
    record_hashes = array("q")

    def each_row() -> Iterator[Tokens]:
        for record in records:
            rows, too_long = _rows(record, tokenizer, limit, vocab)
            tally.count(record, kept=bool(rows), too_long=too_long)
            if rows:
                groups.extend([_group(record)] * len(rows))
                record_hashes.extend([content_hash(b"".join(row.tobytes() for row in rows))] * len(rows))
            yield from rows

    rows = Spool(each_row()) if isinstance(records, Spool) else list(each_row())
    source = records[0].place.rpartition(",")[0] if records else "The data"
    tally.judge(source, len(records), limit, cuts_asked_for=length is not None)
    return Examples(rows, tally.truncated, tally.dropped, groups, record_hashes)


class _Tally:
    """A `_Tally` counts the records that are truncated or dropped, and decides whether there are too many."""

    def __init__(self) -> None:
        self.truncated = 0
        self.dropped = 0
        self._too_long = 0
        self._first_lost = ""
        self._first_too_long = ""

    def count(self, record: Record, *, kept: bool, too_long: bool) -> None:
        if not kept:
            self.dropped += 1
        elif too_long:
            self.truncated += 1
        if too_long:
            self._too_long += 1
            self._first_too_long = self._first_too_long or record.place
        if too_long or not kept:
            self._first_lost = self._first_lost or record.place

    def judge(self, source: str, total: int, limit: int, *, cuts_asked_for: bool) -> None:
        """Raise if too many of the `total` records are lost, and log it if a few are."""
        room = f"the {limit:,} tokens of `length`" if cuts_asked_for else f"the model's {limit:,} positions"
        if self.dropped == total:
            raise InputError(
                f"{source} has no targets left: each of its {total:,} records has no answer, or does not fit in {room}."
            )
        if not cuts_asked_for and self._too_long > max(1, _MOST_TOO_LONG * total):
            raise InputError(
                f"{self._too_long:,} of {total:,} records do not fit in {room}. The first is {self._first_too_long}. "
                "Shorten them, take a model with more positions, or give a `length` to have them cut to it."
            )
        if self.dropped > _MOST_DROPPED * total:
            advice = "Raise `length`, or leave those out" if cuts_asked_for and self._too_long else "Leave those out"
            raise InputError(
                f"{self.dropped:,} of {total:,} records would be dropped, since they have no answer within {room}. "
                f"See {self._first_lost}. {advice}."
            )
        if self._first_lost:
            log.warning(
                "%s: of %s records, %s are truncated to %s tokens, and %s are dropped for lack of an answer within "
                "those. The first is %s.",
                source,
                *(f"{count:,}" for count in (total, self.truncated, limit, self.dropped)),
                self._first_lost,
            )


def _group(record: Record) -> int:
    """Hash the turns before the first answer, ignoring the system prompt and differences in whitespace.

    Every process gets the same number."""
    digest = hashlib.sha256()
    if record.tokens:
        ids, labels = _as_given(record).T
        first_target = np.argmax(labels != IGNORED)
        digest.update((ids[:first_target] if first_target > 1 else ids).tobytes())  # it may have no prompt but BOS
    for turn in takewhile(lambda turn: not is_target(turn), record.messages):
        if turn["role"] != "system":
            digest.update(" ".join([turn["role"], *turn["content"].split(), "\n"]).encode())
    return int.from_bytes(digest.digest()[:8]) >> 1


def _rows(record: Record, tokenizer: RecordEncoder, length: int, vocab: int | None) -> tuple[list[Tokens], bool]:
    """Return the record's rows that have a target within `length` tokens, and whether the record was too long."""

    def fits(rows: list[Tokens]) -> bool:
        return all((row[length:, 1] == IGNORED).all() for row in rows)

    def rows_of(record: Record) -> list[Tokens]:
        return [_as_given(record)] if record.tokens else [_labelled(row) for row in encoded(record, tokenizer)]

    record = clipped(record, tokenizer, length)
    rows = rows_of(record)
    too_long = not fits(rows)
    if too_long and record.input:
        shortened = _with_fitting_input(record, lambda shorter: fits(rows_of(shorter)))
        # If the record does not fit even without its input, it is dropped. A truncated answer to a missing input would
        # teach nothing.
        rows = rows_of(shortened) if shortened else []
    largest = max((int(row.max(initial=0)) for row in rows), default=0)
    if vocab and largest >= vocab:
        raise InputError(f"{record.place} has the token id {largest}, outside the model's vocabulary of {vocab}.")
    return [row[:length].copy() for row in rows if (row[1:length, 1] != IGNORED).any()], too_long


def _as_given(record: Record) -> Tokens:
    """Return the row of a record that is tokenized already."""
    assert record.tokens
    row = np.array([record.tokens.content, record.tokens.labels], np.int64).T
    ids = np.concatenate([row[:, 0], row[row[:, 1] != IGNORED, 1]])
    invalid = ids[(ids < 0) | (ids >= 2**31)]
    if len(invalid):
        raise InputError(f"{record.place} has {invalid[0]}, which is no token id. A label that is no target is -100.")
    return row.astype(np.int32)


def _labelled(encoded_row: Encoded) -> Tokens:
    row = np.full((len(encoded_row.ids), 2), IGNORED, np.int32)
    row[:, 0] = encoded_row.ids
    for answer in encoded_row.answers:
        row[answer, 1] = row[answer, 0]
    return row


def _with_fitting_input(record: Record, fits: Callable[[Record], bool]) -> Record | None:
    """Return the record with as much of its input as fits, or None if it is too long even without that."""

    def cut_to(characters: int) -> Record:
        return with_input(record, record.input[:characters])

    too_many = bisect_left(range(len(record.input)), True, key=lambda characters: not fits(cut_to(characters)))
    return cut_to(too_many - 1) if too_many else None


def questions(records: Sequence[Record], tokenizer: RecordEncoder, *, room: int) -> list[Question]:
    """Return each record's prompt in at most `room` tokens, with its last answer, however long that is."""

    def fits(record: Record) -> bool:
        return len(question_of(record, tokenizer).prompt) <= room

    asked = []
    shortened = 0
    for record in records:
        if not any(map(is_target, record.messages)):
            continue
        record = clipped(record, tokenizer, max(room, _LONGEST_REFERENCE))
        question = question_of(record, tokenizer)
        if len(question.prompt) <= room:
            asked.append(question)
        elif shorter := _with_fitting_input(record, fits):
            asked.append(question_of(shorter, tokenizer))
            shortened += 1
    if not asked:
        raise InputError(f"No record has an answer and a prompt of at most {room} tokens. Raise `room`.")
    if shortened or len(asked) < len(records):
        log.warning(
            f"A prompt may have {room:,} tokens. Of {len(records):,} records, {shortened:,} lose the end of their "
            f"input, and {len(records) - len(asked):,} are not asked, since they are too long or have no answer."
        )
    return asked


def shown(record: Record, tokenizer: RecordEncoder, *, length: int) -> list[list[tuple[str, bool]]]:
    """Return a record's rows as the model sees them: runs of text with special tokens, and whether each is a target."""
    hf = getattr(tokenizer, "stock", None)

    def decoded(run: Tokens) -> tuple[str, bool]:
        ids = run[:, 0].tolist()
        text = str(hf.decode(ids)) if hf else bytes(ids).decode(errors="replace")
        return text, bool(run[0, 1] != IGNORED)

    rows, _ = _rows(record, tokenizer, length, None)
    runs_by_row = []
    for row in rows:
        changes = np.flatnonzero(np.diff(row[:, 1] != IGNORED)) + 1
        runs_by_row.append([decoded(run) for run in np.split(row, changes)])
    return runs_by_row
