"""From documents to tokens, and from tokens to the rows of a batch."""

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
"""(count, 2): each token's id, and its label when it is a target."""

_TOKENIZE_AT_ONCE, _PART, _CONTEXT, _SEAM_WITHIN = 1 << 19, 1 << 16, 256, 64  # characters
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
    """Each document's tokens, with no special ones added. Several `workers` read a little ahead, and keep the order."""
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
    encoded, pieces = iter(_ids(texts, tokenizer) if tokenizer and texts else ()), []
    for document in group:
        ids = np.asarray(next(encoded) if isinstance(document.content, str) else document.content, np.int64)
        if not len(ids):
            continue
        labels = ids if document.labels is None else np.asarray(document.labels, np.int64)
        used = ids if labels is ids else np.concatenate([ids, labels[labels != IGNORED]])
        if (bad := used.min()) < 0 or (bad := used.max()) >= (vocab or 2**31):
            raise InputError(
                f"{name} has the token id {bad}, outside the model's vocabulary of {vocab}. "
                "Use the tokenizer that the model was made for."
            )
        tokens = np.empty((len(ids), 2), np.int32)
        tokens[:, 0], tokens[:, 1] = ids, labels
        pieces.append(Piece(tokens, document.continues))
    return pieces


def _ids(texts: list[str], tokenizer: Encoder) -> Sequence[ArrayLike]:
    """A tokenizer needs about a hundred times its input in memory, so a long text goes in parts.

    Each part follows the end of the one before, which makes the ids those of the whole text.
    """
    *others, text = texts  # a long one has filled its group
    if len(text) <= _TOKENIZE_AT_ONCE:
        return tokenizer.encode_each(texts)
    parts, start = [], 0
    while start < len(text):
        near = range(start + _PART, len(text))[:_SEAM_WITHIN]
        end = next((at for at in near if _is_seam(text, at, tokenizer)), len(text))
        known, ids = tokenizer.encode_each([text[max(0, start - _CONTEXT) : at] for at in (start, end)])
        parts.append(np.asarray(ids[len(known) :], np.int32))
        start = end
    return [*tokenizer.encode_each(others), np.concatenate(parts)]


def _is_seam(text: str, at: int, tokenizer: Encoder) -> bool:
    """Whether a token ends here whatever follows. Two starts tell a run whose tokens depend on where it began."""
    spans = [text[at - back : end] for back in (_CONTEXT, _CONTEXT - 1) for end in (at, at + _CONTEXT)]
    ids = [list(own) for own in tokenizer.encode_each(spans)]
    return all(before == across[: len(before)] for before, across in (ids[:2], ids[2:]))


def _groups(documents: Iterable[Document]) -> Iterator[list[Document]]:
    group, size = [], 0
    for document in documents:
        group.append(document)
        size += len(document.content)
        if size >= _TOKENIZE_AT_ONCE:
            yield group
            group, size = [], 0
    yield group


def separated(pieces: Iterable[Piece], eos: int | None, *, at_end: bool = True) -> Iterator[Piece]:
    """The pieces, with EOS after each document that does not end in one; after the last only if `at_end`."""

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
    """Documents end to end, in a temporary file, so that memory stays flat however large they are."""

    def __init__(self, pieces: Iterable[Piece]) -> None:
        digest, starts, self.size = hashlib.sha256(), [], 0

        def placed(piece: Piece) -> memoryview:
            if not piece.continues:
                starts.append(self.size)
            self.size += len(piece.tokens)
            digest.update(piece.tokens.data)
            return piece.tokens.data

        self._scratch = Scratch(map(placed, pieces))
        self.bounds = np.array([*starts, self.size])
        self.fingerprint = digest.hexdigest()[:16]

    def read(self, start: int, end: int) -> Tokens:
        return np.frombuffer(self._scratch.read(_TOKEN_BYTES * start, _TOKEN_BYTES * end), np.int32).reshape(-1, 2)


def cut_windows(pieces: Iterable[Piece], size: int, stride: int) -> Iterator[Tokens]:
    """Full windows over the pieces laid end to end. What is left at the end is dropped."""
    rest: Tokens = np.empty((0, 2), np.int32)
    for piece in pieces:
        rest = np.concatenate([rest, piece.tokens]) if len(rest) else piece.tokens
        while len(rest) >= size:
            yield rest[:size]
            rest = rest[stride:]


def truncated(pieces: Iterable[Piece], size: int) -> Iterator[Tokens]:
    """The start of each document that has a target."""
    return (tokens[:size] for tokens, continues in pieces if not continues and len(tokens) > 1)


def collate(rows: Sequence[Tokens]) -> Batch:
    """Each token predicts the next one's label. Padding is found from lengths, never from ids: pad may equal EOS."""
    padded = np.full((len(rows), max(map(len, rows)), 2), (0, IGNORED), np.int64)
    for place, row in enumerate(rows):
        padded[place, : len(row)] = row
    inputs, labels = torch.from_numpy(padded[:, :-1, 0].copy()), torch.from_numpy(padded[:, 1:, 1].copy())
    return {"inputs": inputs, "targets": labels.clamp(min=0), "weights": (labels != IGNORED).float()}


def in_batches(rows: Sequence[Tokens], size: int) -> list[Batch]:
    return [collate(rows[start : start + size]) for start in range(0, len(rows), size)]


def fingerprint(arrays: Iterable[NDArray[Any]]) -> str:
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(array.tobytes())
    return digest.hexdigest()[:16]
