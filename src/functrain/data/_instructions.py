"""From records to rows whose targets are the answers alone, and to the prompts that ask for those answers."""

import hashlib
import logging
import sys
from array import array
from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import takewhile
from typing import Any, NamedTuple, Protocol

import numpy as np

from functrain.data._documents import IGNORED
from functrain.data._shapes import Record
from functrain.data._spool import Spool
from functrain.data._tokens import FurtherRow, Tokens, in_batches
from functrain.errors import InputError
from functrain.io.internal import Encoded, chat_of, has_answer, remembered_prompt
from functrain.losses import Batch

log = logging.getLogger("functrain")


class RecordEncoder(Protocol):
    @property
    def eos(self) -> int | None: ...
    def encode(self, text: str, *, special: bool = False) -> list[int]: ...
    def encode_chat(self, messages: Sequence[Mapping[str, Any]]) -> tuple[list[int], list[range]]: ...


class Examples(NamedTuple):
    """Tokenized records, and how many were truncated and dropped."""

    rows: Sequence[Tokens]
    """A list, unless the records are on disk."""
    truncated: int
    dropped: int
    groups: Sequence[int] | None = None
    """For each row, a 63-bit hash of its record's first prompt. Rows with the same one are held out together."""

    def batches(self, size: int) -> list[Batch]:
        """One record a row. The losses do no work on the padding."""
        return in_batches(self.rows, size)


class Question(NamedTuple):
    """A record's prompt, and the answer to compare a model's with."""

    prompt: list[int]
    answer: str
    end: int | None
    """The token that ends an answer."""


def tokenize_records(
    records: Sequence[Record],
    tokenizer: RecordEncoder,
    *,
    length: int | None = None,
    positions: int | None = None,
    vocab: int | None = None,
) -> Examples:
    """Rows of at most `length` tokens. A record loses the end of its input first, and then its own end.

    One with no target left is dropped. Both kinds are counted, and if all are dropped that is an error. A record has
    one row, and a further one for each answer that its template shows another way once it is history.
    """
    truncated, dropped, prompts = 0, 0, set[str]()
    length = length or positions or sys.maxsize
    groups = array("q")

    def each_row() -> Iterator[Tokens]:
        nonlocal truncated, dropped
        for record in records:
            kept, shortened = _rows(record, tokenizer, length, vocab)
            truncated += bool(kept) and shortened
            dropped += not kept
            groups.extend([_group(record)] * len(kept))
            prompts.add(prompt_of(record, tokenizer))
            yield from (*kept[:1], *(row.view(FurtherRow) for row in kept[1:]))

    rows = Spool(each_row()) if isinstance(records, Spool) else list(each_row())
    source = records[0].place.rpartition(",")[0] if records else "The data"
    if not rows:
        raise InputError(
            f"{source} has no targets left: each of its {len(records):,} records has no answer, or does not fit in "
            f"the {length} tokens of `length`."
        )
    if (chat := chat_of(tokenizer)) and not remembered_prompt(tokenizer) and "alpaca" in prompts:
        log.warning(f"{source} keeps Alpaca's prompt. To use the model's chat template, give `chat_template` own.")
    if chat and chat.end_of_turn is None and "chat" in prompts:
        log.warning("The chat template ends an answer with no control token, so the model cannot learn to stop.")
    if truncated or dropped:
        log.warning(
            f"{source}: {len(records):,} records, {truncated:,} truncated to {length} tokens, {dropped:,} dropped."
        )
    return Examples(rows, truncated, dropped, groups)


def _group(record: Record) -> int:
    """Hash the turns before the first answer, whatever their spacing. Every process gets the same number."""
    digest = hashlib.sha256()
    for turn in takewhile(lambda turn: not has_answer(turn), record.messages):
        digest.update(" ".join([turn["role"], *turn["content"].split(), "\n"]).encode())
    return int.from_bytes(digest.digest()[:8]) >> 1


def _rows(record: Record, tokenizer: RecordEncoder, length: int, vocab: int | None) -> tuple[list[Tokens], bool]:
    """Those that have a target, and whether anything was cut."""
    found, shortened = _within(length, record, tokenizer)
    whole = [_labelled(record, own, vocab) for own in found]
    kept = [row[:length].copy() for row in whole if (row[1:length, 1] != IGNORED).any()]
    return kept, shortened or any(len(row) > length for row in whole)


def prompt_of(record: Record, tokenizer: RecordEncoder) -> str:
    """How the model is shown this record: in its `chat` template, or in the record's own `alpaca` or `plain` prompt."""
    remembered = remembered_prompt(tokenizer)
    if record.own_prompt == "plain" and chat_of(tokenizer) and remembered != "plain":
        return "chat"
    return "chat" if remembered == "chat" else record.own_prompt or "chat"


def encoded(record: Record, tokenizer: RecordEncoder, kept: int | None = None) -> list[Encoded]:
    """Its rows, with the first `kept` characters of its input."""
    if prompt_of(record, tokenizer) == "chat":
        with _naming(record):
            chat, turns = chat_of(tokenizer), _turns(record, kept)
            return chat.rows(turns, record.variables) if chat else [Encoded(*tokenizer.encode_chat(turns))]
    # Prompts and answers are tokenized apart, as they are when the model answers.
    ids, answers, end = list[int](), [], [] if tokenizer.eos is None else [tokenizer.eos]
    for place, (text, is_answer) in enumerate(record._pieces(kept)):
        piece = tokenizer.encode(text, special=not place) + end * is_answer
        answers += [range(len(ids), len(ids) + len(piece))] * bool(is_answer and text.strip())
        ids += piece
    return [Encoded(ids, answers)]


def _turns(record: Record, kept: int | None) -> list[dict[str, Any]]:
    if kept is None:
        return record.messages
    asked = f"{record.instruction}\n\n{record.input[:kept]}" if kept else record.instruction
    return [*record.messages[:-2], {"role": "user", "content": asked}, record.messages[-1]]


@contextmanager
def _naming(record: Record) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{record.place}: {error}") from error


def _labelled(record: Record, found: Encoded, vocab: int | None) -> Tokens:
    if vocab and (largest := max(found.ids, default=0)) >= vocab:
        raise InputError(f"{record.place} has the token id {largest}, outside the model's vocabulary of {vocab}.")
    row = np.full((len(found.ids), 2), IGNORED, np.int32)
    row[:, 0] = found.ids
    for answer in found.answers:
        row[answer, 1] = row[answer, 0]
    return row


def _within(length: int, record: Record, tokenizer: RecordEncoder) -> tuple[list[Encoded], bool]:
    """Its rows with as much of the input as fits, and whether that was cut."""
    whole = encoded(record, tokenizer)
    if len(whole[0].ids) <= length or not record.input:
        return whole, False
    kept = _most_kept(record, lambda kept: len(encoded(record, tokenizer, kept)[0].ids) <= length)
    # A part of an answer to no input would teach nothing.
    return [] if kept is None else encoded(record, tokenizer, kept), True


def _most_kept(record: Record, fits: Callable[[int], bool]) -> int | None:
    """How many characters fit, of an input that is too long. None if the record is too long even without it."""
    too_long = bisect_left(range(len(record.input)), True, key=lambda kept: not fits(kept))
    return too_long - 1 if too_long else None


def questions(records: Sequence[Record], tokenizer: RecordEncoder, *, room: int) -> list[Question]:
    """Each record's prompt in at most `room` tokens, whatever its answer's length. A conversation asks for its last."""

    def within_room(record: Record) -> Question:
        if len((whole := _question(record, tokenizer, None)).prompt) <= room or not record.input:
            return whole
        kept = _most_kept(record, lambda kept: len(_question(record, tokenizer, kept).prompt) <= room)
        return _question(record, tokenizer, kept or 0)

    asked = (within_room(record) for record in records if any(map(has_answer, record.messages)))
    if not (found := [question for question in asked if len(question.prompt) <= room]):
        raise InputError(f"No record has an answer and a prompt of at most {room} tokens. Raise `room`.")
    if len(found) < len(records):
        log.warning(f"{len(records) - len(found):,} records have no answer, or a prompt of over {room} tokens.")
    return found


def _question(record: Record, tokenizer: RecordEncoder, kept: int | None) -> Question:
    turns = _turns(record, kept)
    turns = turns[: max(place for place, turn in enumerate(turns) if has_answer(turn)) + 1]
    said = turns[-1]["content"]
    if prompt_of(record, tokenizer) == "chat" and (chat := chat_of(tokenizer)):
        with _naming(record):
            prompt, answer, end = chat.last_answer(turns, record.variables)
        written = chat.hf.decode(answer, skip_special_tokens=True)
        return Question(prompt, said if written.strip() == said.strip() else written, end)
    ids, (*_, last) = encoded(record, tokenizer, kept)[0]
    closed = tokenizer.encode(said.strip())[-1:] != [ids[last[-1]]]
    return Question(ids[: last.start], said, ids[last[-1]] if closed else None)


def shown(record: Record, tokenizer: RecordEncoder, *, length: int) -> list[list[tuple[str, bool]]]:
    """Each row of a record as the model sees it: runs of text, special tokens too, and whether each is a target."""
    hf, found = getattr(tokenizer, "stock", None), []
    for row in _rows(record, tokenizer, length, None)[0]:
        runs = np.split(row, np.flatnonzero(np.diff(row[:, 1] != IGNORED)) + 1)
        ids = (run[:, 0].tolist() for run in runs)
        texts = (hf.decode(own) if hf else bytes(own).decode(errors="replace") for own in ids)
        found.append([(str(text), bool(run[0, 1] != IGNORED)) for text, run in zip(texts, runs, strict=True)])
    return found
