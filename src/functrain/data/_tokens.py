"""Documents become tokens, and tokens become the rows of a batch."""

import hashlib
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from itertools import chain
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from functrain.data._documents import IGNORED, Document
from functrain.data._spool import Scratch
from functrain.errors import InputError
from functrain.losses import Batch

Tokens: TypeAlias = NDArray[np.int32]
"""The shape is (count, 2). Each token has its id and its label, which is `IGNORED` unless it is a target."""

# These four count characters.
_TOKENIZE_AT_ONCE = 1 << 19
_PART = 1 << 16  # A text that is longer than `_TOKENIZE_AT_ONCE` is tokenized in parts of about this size.
_CONTEXT = 256  # So much of the text before a part is tokenized with it.
_SEAM_WITHIN = 64  # The search for a place to end a part goes this far.

_TOKEN_BYTES = 8


class Encoder(Protocol):
    @property
    def eos(self) -> int | None: ...
    @property
    def size(self) -> int: ...
    def encode(self, text: str, *, special: bool = False) -> list[int]: ...
    def encode_each(self, texts: Sequence[str]) -> Sequence[Sequence[int]]: ...


class Piece(NamedTuple):
    tokens: Tokens
    continues: bool


def tokenized(
    name: str, documents: Iterable[Document], tokenizer: Encoder | None, vocab: int | None, workers: int = 1
) -> Iterator[Piece]:
    """Yield each document's tokens, with no special ones added. Several `workers` read ahead, and keep the order."""
    encode = partial(_encoded, name, tokenizer=tokenizer, vocab=vocab)
    if workers == 1:
        yield from chain.from_iterable(map(encode, _groups(documents)))
        return
    with ThreadPoolExecutor(workers) as pool:
        running = deque[Future[list[Piece]]]()
        for group in _groups(documents):
            running.append(pool.submit(encode, group))
            if len(running) > workers:
                yield from running.popleft().result()
        for future in running:
            yield from future.result()


def _encoded(name: str, group: list[Document], tokenizer: Encoder | None, vocab: int | None) -> list[Piece]:
    texts = [document.content for document in group if isinstance(document.content, str)]
    if texts and tokenizer is None:
        raise InputError("The model comes with no tokenizer. Name one with `tokenizer`, or give tokenized data.")
    ids_of_texts = iter(_ids(texts, tokenizer) if tokenizer and texts else ())
    pieces = []
    for document in group:
        is_text = isinstance(document.content, str)
        ids = np.asarray(next(ids_of_texts) if is_text else document.content, np.int64)
        if not len(ids):
            continue
        if document.labels is None:
            labels = ids
            _require_in_vocabulary(name, ids, vocab)
        else:
            labels = np.asarray(document.labels, np.int64)
            _require_in_vocabulary(name, np.concatenate([ids, labels[labels != IGNORED]]), vocab)
        tokens = np.empty((len(ids), 2), np.int32)
        tokens[:, 0] = ids
        tokens[:, 1] = labels
        pieces.append(Piece(tokens, document.continues))
    return pieces


def _require_in_vocabulary(name: str, ids: NDArray[np.int64], vocab: int | None) -> None:
    for token in (ids.min(), ids.max()):
        if not 0 <= token < (vocab or 2**31):
            raise InputError(
                f"{name} has the token id {token}, outside the model's vocabulary of {vocab}. "
                "Use the tokenizer that the model was made for."
            )


def _ids(texts: list[str], tokenizer: Encoder) -> Sequence[ArrayLike]:
    """Tokenize the texts of one group. Only the last can be long, since a long text fills its group."""
    *others, last = texts
    if len(last) <= _TOKENIZE_AT_ONCE:
        return tokenizer.encode_each(texts)
    return [*tokenizer.encode_each(others), _ids_in_parts(last, tokenizer)]


def _ids_in_parts(text: str, tokenizer: Encoder) -> NDArray[np.int32]:
    """Tokenize a long text in parts, since a tokenizer needs about a hundred times its input in memory.

    Each part is tokenized with the end of the previous part as context, so the ids equal those of the whole text.
    """
    parts = []
    start = 0
    while start < len(text):
        candidates = range(start + _PART, len(text))[:_SEAM_WITHIN]
        end = next((position for position in candidates if _is_seam(text, position, tokenizer)), len(text))
        context = text[max(0, start - _CONTEXT) : start]
        context_ids, ids = tokenizer.encode_each([context, context + text[start:end]])
        parts.append(np.asarray(ids[len(context_ids) :], np.int32))
        start = end
    return np.concatenate(parts)


def _is_seam(text: str, position: int, tokenizer: Encoder) -> bool:
    """Tell whether a token ends at this position, whatever follows.

    How a run of characters, such as digits, is tokenized depends on where the run begins. The test is therefore made
    twice, with contexts that start one character apart.
    """
    for start in (position - _CONTEXT, position - _CONTEXT + 1):
        before, across = tokenizer.encode_each([text[start:position], text[start : position + _CONTEXT]])
        if list(before) != list(across[: len(before)]):
            return False
    return True


def _groups(documents: Iterable[Document]) -> Iterator[list[Document]]:
    group = []
    size = 0
    for document in documents:
        group.append(document)
        size += len(document.content)
        if size >= _TOKENIZE_AT_ONCE:
            yield group
            group = []
            size = 0
    yield group


def separated(pieces: Iterable[Piece], eos: int | None, *, at_end: bool = True) -> Iterator[Piece]:
    """Put EOS after each document that does not end in one. The last document gets it only if `at_end`."""

    def closed(piece: Piece) -> Piece:
        last_id, last_label = piece.tokens[-1]
        if eos is None or last_id == eos:
            return piece
        end = np.array([[eos, IGNORED if last_label == IGNORED else eos]], np.int32)
        return piece._replace(tokens=np.concatenate([piece.tokens, end]))

    waiting = None
    for piece in pieces:
        if waiting is not None:
            yield waiting if piece.continues else closed(waiting)
        waiting = piece
    if waiting is not None:
        yield closed(waiting) if at_end else waiting


class Corpus:
    """A `Corpus` stores tokenized documents end to end in a temporary file, so that memory use does not grow."""

    def __init__(self, pieces: Iterable[Piece]) -> None:
        digest = hashlib.sha256()
        starts = []
        self.size = 0

        def counted(piece: Piece) -> memoryview:
            if not piece.continues:
                starts.append(self.size)
            self.size += len(piece.tokens)
            digest.update(piece.tokens.data)
            return piece.tokens.data

        self._scratch = Scratch(map(counted, pieces))
        self.bounds = np.array([*starts, self.size])
        self.fingerprint = digest.hexdigest()[:16]

    def read(self, start: int, end: int) -> Tokens:
        return np.frombuffer(self._scratch.read(_TOKEN_BYTES * start, _TOKEN_BYTES * end), np.int32).reshape(-1, 2)


def cut_windows(pieces: Iterable[Piece], size: int, stride: int) -> Iterator[Tokens]:
    """Yield full windows over the pieces laid end to end. What is left at the end is dropped."""
    rest: Tokens = np.empty((0, 2), np.int32)
    for piece in pieces:
        rest = np.concatenate([rest, piece.tokens]) if len(rest) else piece.tokens
        while len(rest) >= size:
            yield rest[:size]
            rest = rest[stride:]


def truncated(pieces: Iterable[Piece], size: int) -> Iterator[Tokens]:
    """Yield the start of each document that has a target."""
    return (tokens[:size] for tokens, continues in pieces if not continues and len(tokens) > 1)


def collate(rows: Sequence[Tokens]) -> Batch:
    """Pad the rows into a batch, in which each token's target is the next token's label.

    Padding is determined from the rows' lengths and never from token ids, since the padding id may equal EOS.
    """
    padded = np.full((len(rows), max(map(len, rows)), 2), (0, IGNORED), np.int64)
    for place, row in enumerate(rows):
        padded[place, : len(row)] = row
    inputs = torch.from_numpy(padded[:, :-1, 0].copy())
    labels = torch.from_numpy(padded[:, 1:, 1].copy())
    return {"inputs": inputs, "targets": labels.clamp(min=0), "weights": (labels != IGNORED).float()}


def in_batches(rows: Sequence[Tokens], size: int) -> list[Batch]:
    return [collate(rows[start : start + size]) for start in range(0, len(rows), size)]


def fingerprint(arrays: Iterable[NDArray[Any]]) -> str:
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(array.tobytes())
    return digest.hexdigest()[:16]
