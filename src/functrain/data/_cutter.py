"""Documents are cut into the rows that a model reads."""

from collections.abc import Iterable, Iterator

from functrain.data._bos import bos_of, starting_with_bos, with_bos
from functrain.data._documents import Document
from functrain.data._tokens import Encoder, Piece, Tokens, cut_windows, separated, tokenized, truncated


class Cutter:
    """A `Cutter` tokenizes documents, adds EOS after each, and cuts them into rows of `length` inputs.

    If the tokenizer adds BOS, each document and each row starts with it. Without `pack`, a document is one row.
    """

    def __init__(self, tokenizer: Encoder | None, vocab: int | None, length: int, pack: bool = True) -> None:
        self.tokenizer = tokenizer
        self.vocab = vocab
        self.length = length
        self.pack = pack
        self._bos = bos_of(tokenizer)
        self._eos = tokenizer.eos if tokenizer else None

    def pieces(self, name: str, documents: Iterable[Document], *, eos_at_end: bool = True) -> Iterator[Piece]:
        pieces = separated(tokenized(name, documents, self.tokenizer, self.vocab), self._eos, at_end=eos_at_end)
        return with_bos(pieces, self._bos, self._eos, packed=self.pack)

    def rows(self, pieces: Iterable[Piece]) -> Iterator[Tokens]:
        """Cut rows with `length` targets. With packing, rows overlap by one token, so each token is a target once."""
        return self._cut(pieces, self.length + 1)

    def windows(self, pieces: Iterable[Piece]) -> Iterator[Tokens]:
        """Cut windows of `length` tokens that do not overlap, as published perplexities do."""
        return self._cut(pieces, self.length)

    def starting_with_bos(self, row: Tokens) -> Tokens:
        return starting_with_bos(row, self._bos, self._eos)

    def _cut(self, pieces: Iterable[Piece], size: int) -> Iterator[Tokens]:
        rows = cut_windows(pieces, size, self.length) if self.pack else truncated(pieces, self.length + 1)
        return map(self.starting_with_bos, rows)
