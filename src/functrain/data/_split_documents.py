"""The held-out documents are chosen by their text, before any tokenizer sees it.

The choice therefore does not depend on the documents' order, on duplicates, or on the model. Sizes are in characters,
or in tokens for tokenized data.
"""

import logging
import math
import sys
from array import array
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from itertools import islice

import numpy as np

from functrain.data._cutter import Cutter
from functrain.data._documents import Document
from functrain.data._held_out import ONE_IN, HeldOut, Rows, content_hash, sample
from functrain.data._sources import StreamedRows
from functrain.data._spool import Spool
from functrain.data._text import Text
from functrain.data._tokens import Corpus, Tokens, fingerprint

log = logging.getLogger("functrain")

WHOLE = range(sys.maxsize)

_MOST_HELD_OUT = 4_000_000
_START_OF_STREAM = 16_000_000
# Between these two sizes, a document counts as long if it is over a quarter of the data.
_ALWAYS_SHORT = 4096
_ALWAYS_LONG = 1_000_000


class Documents:
    """`Documents` stores documents in a temporary file and splits them. Each is identified by the hash of its text."""

    def __init__(self, name: str, documents: Iterable[Document], cutter: Cutter) -> None:
        self._name = name
        self._cutter = cutter
        keys = array("q")
        sizes = array("q")
        first_pieces = array("q")

        def measured() -> Iterator[Document]:
            for place, piece in enumerate(documents):
                if not piece.continues:
                    keys.append(document_hash(piece))
                    sizes.append(0)
                    first_pieces.append(place)
                sizes[-1] += len(piece.content)
                yield piece

        self._pieces = Spool(measured())
        self._bounds = np.append(first_pieces, len(self._pieces))
        # Duplicates count once. Sorting by hash shuffles the documents, in an order that their position in the data
        # does not affect.
        self._keys, self._first_copies = np.unique(keys, return_index=True)
        self._sizes = np.asarray(sizes)[self._first_copies]

    def hold_out(self, count: int | None) -> HeldOut:
        total = max(1, int(self._sizes.sum()))
        share = min(1 / ONE_IN, _MOST_HELD_OUT / total)
        while True:
            spans = self._spans(share)
            rows = Spool(self._cutter.rows(self._cutter.pieces(self._name, self._within(spans))))
            if len(rows) or share >= 1:
                return HeldOut([rows[place] for place in sample(len(rows), count)], spans)
            # The held-out text does not fill one window, so the share is raised. A larger share includes all that a
            # smaller one holds out.
            share = min(1, share * 1.1)

    def overlaps(self, held: HeldOut) -> bool:
        return bool(np.isin(self._keys, list(held.spans)).any())

    def is_source_of(self, held: HeldOut) -> bool:
        return len(held.spans) == len(self._keys) and held.spans.keys() == set(self._keys.tolist())

    def rows_apart_from(self, held: HeldOut) -> Rows:
        corpus = Corpus(self._cutter.pieces(self._name, outside(self._pieces, held.spans)))
        return _packed(corpus, self._cutter) if self._cutter.pack else _unpacked(corpus, self._cutter)

    def _spans(self, share: float) -> dict[int, range]:
        """Return the spans to hold out: `share` of the short documents, and the last `share` of each long one."""
        total = self._sizes.sum()
        is_long = self._sizes > min(total / 2, np.clip(total / 4, _ALWAYS_SHORT, _ALWAYS_LONG))
        sizes = self._sizes[~is_long]
        needed = int(np.searchsorted(sizes.cumsum(), share * sizes.sum())) + 1
        candidates = self._keys[~is_long][:-1]  # one stays for training
        spans = dict.fromkeys(candidates[:needed].tolist(), WHOLE)
        for key, size in zip(self._keys[is_long].tolist(), self._sizes[is_long].tolist(), strict=True):
            spans[key] = range(size - math.ceil(share * size), size)
        return spans

    def _within(self, spans: Mapping[int, range]) -> Iterator[Document]:
        """Yield the text inside these spans. A document that occurs several times is yielded only once."""
        for key, span in spans.items():
            number = self._first_copies[np.searchsorted(self._keys, key)]
            offset = 0
            for place in range(*self._bounds[number : number + 2]):
                piece = self._pieces[place]
                yield from _part(piece, offset, span)
                offset += len(piece.content)


class Stream:
    """A `Stream` reads documents during training. The held-out ones are chosen from the start of the stream."""

    def __init__(self, text: Text, cutter: Cutter, batch_size: int, seed: int | None, buffer: int) -> None:
        self._text = text
        self._cutter = cutter
        self._batch_size = batch_size
        self._seed = seed
        self._buffer = buffer

    @cached_property
    def _start(self) -> Documents:
        return Documents(str(self._text.path), _start_of(self._text.documents()), self._cutter)

    def hold_out(self, count: int | None) -> HeldOut:
        return self._start.hold_out(count)

    def overlaps(self, held: HeldOut) -> bool:
        return bool(held.spans)

    def is_source_of(self, held: HeldOut) -> bool:
        return self._start.is_source_of(held)

    def rows_apart_from(self, held: HeldOut) -> Rows:
        def one_pass() -> Iterator[Tokens]:
            documents = outside(self._text.documents(), held.spans)
            return self._cutter.rows(self._cutter.pieces(str(self._text.path), documents))

        first = list(islice(one_pass(), self._batch_size))
        # Only the stream's start has been read, so its files' sizes stand for the rest.
        sizes = np.array([file.stat().st_size for file in self._text.files()], np.int64)
        digest = fingerprint(first) + fingerprint([sizes])
        return Rows(StreamedRows(one_pass, self._seed, self._buffer), len(first), digest)


def hold_out_text(text: Text, splits: tuple[str, ...], cutter: Cutter, count: int) -> HeldOut:
    """Hold out every document, and give the leading `count` windows. Of a stream, only the start is read."""
    spans: dict[int, range] = {}

    def noted(documents: Iterable[Document]) -> Iterator[Document]:
        for piece in documents:
            if not piece.continues:
                spans[document_hash(piece)] = WHOLE
            yield piece

    documents = noted(text.documents(splits))
    rows = list(islice(cutter.windows(cutter.pieces(str(text.path), documents)), count))
    if text.streaming:  # It is read anew, so that its start is the same as when it is the training data.
        documents = noted(_start_of(text.documents(splits)))
    for _ in documents:  # Reading them notes their hashes.
        pass
    return HeldOut(rows, spans)


def document_hash(first_piece: Document) -> int:
    """Hash a document by its first piece, which is all of it unless it has millions of characters."""
    content = first_piece.content
    if isinstance(content, str):
        return content_hash(content.strip().encode(errors="surrogatepass"))
    return content_hash(np.asarray(content, np.int64).tobytes())


def outside(documents: Iterable[Document], spans: Mapping[int, range]) -> Iterator[Document]:
    """Yield the documents with the held-out spans removed. The text after a span becomes a separate document."""
    span = None
    offset = 0
    for piece in documents:
        if spans and not piece.continues:
            span = spans.get(document_hash(piece))
            offset = 0
        if span is None:
            yield piece
            continue
        yield from _part(piece, offset, range(span.start))
        yield from _part(piece, offset, range(span.stop, WHOLE.stop))
        offset += len(piece.content)


def _part(piece: Document, offset: int, span: range) -> Iterator[Document]:
    """Yield the part of `piece` that lies within `span`, if any. The piece starts at `offset` in its document."""
    start = max(0, span.start - offset)
    stop = min(len(piece.content), span.stop - offset)
    if start < stop:
        labels = None if piece.labels is None else piece.labels[start:stop]
        yield Document(piece.content[start:stop], labels, continues=offset > span.start)


def _start_of(documents: Iterable[Document]) -> Iterator[Document]:
    size = 0
    for piece in documents:
        yield piece
        size += len(piece.content)
        if size >= _START_OF_STREAM:
            return


def _packed(corpus: Corpus, cutter: Cutter) -> Rows:
    length = cutter.length

    def row_at(place: int) -> Tokens:
        return cutter.starting_with_bos(corpus.read(place * length, (place + 1) * length + 1))

    return Rows(row_at, max(0, corpus.size - 1) // length, corpus.fingerprint)


def _unpacked(corpus: Corpus, cutter: Cutter) -> Rows:
    size = cutter.length + 1
    has_target = np.diff(corpus.bounds) > 1
    starts = corpus.bounds[:-1][has_target]
    lengths = np.diff(corpus.bounds)[has_target]
    cut_short = int((lengths > size).sum())
    if cut_short:
        log.info(f"{cut_short:,} of {len(lengths):,} documents are longer than a row, and lose their ends.")

    def row_at(place: int) -> Tokens:
        return cutter.starting_with_bos(corpus.read(starts[place], starts[place] + min(size, lengths[place])))

    return Rows(row_at, len(starts), corpus.fingerprint)
