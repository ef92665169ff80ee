"""Some tokenizers put tokens before a text, such as Llama's BOS. Each document and each window then gets them too."""

from collections.abc import Iterable, Iterator

import numpy as np

from functrain.data._documents import IGNORED
from functrain.data._tokens import Encoder, Piece, Tokens


def bos_of(tokenizer: Encoder | None) -> list[int]:
    """Return the ids that the tokenizer adds before a text. Many tokenizers add none, and a few add several."""
    if tokenizer is None:
        return []
    plain = tokenizer.encode("a")
    marked = tokenizer.encode("a", special=True)
    # Some tokenizers append EOS too, so the text has to be found between the two.
    starts = [start for start in range(len(marked)) if marked[start : start + len(plain)] == plain]
    return marked[: max(starts, default=0)] if plain else []


def untargeted(ids: list[int]) -> Tokens:
    """Return `ids` as tokens labelled `IGNORED`, which the model reads as inputs but is not trained to predict."""
    return np.array([(token, IGNORED) for token in ids], np.int32).reshape(-1, 2)


def starts_with(tokens: Tokens, ids: list[int]) -> bool:
    return bool(tokens[: len(ids), 0].tolist() == ids)


def with_bos(pieces: Iterable[Piece], bos: list[int], eos: int | None, *, packed: bool = True) -> Iterator[Piece]:
    """Put BOS before each document that does not start with it.

    Where BOS and EOS are one token, as in OPT, the EOS of one `packed` document also starts the next.
    """
    if not bos:
        yield from pieces
        return
    eos_starts_next = packed and bos == [eos]
    for number, piece in enumerate(pieces):
        follows_bos = eos_starts_next and number > 0
        if follows_bos or piece.continues or starts_with(piece.tokens, bos):
            yield piece
        else:
            yield piece._replace(tokens=np.concatenate([untargeted(bos), piece.tokens]))


def starting_with_bos(window: Tokens, bos: list[int], eos: int | None) -> Tokens:
    """Put BOS in the place of a window's first token, as llama.cpp's `llama-perplexity` does.

    A window's first token is never a target, so replacing it loses no target. Any other BOS in the window gets the
    label `IGNORED`, unless BOS and EOS are the same token.
    """
    if not bos:
        return window
    rest = window[len(bos) :]
    # A document starts right after the replaced token. Its own BOS is dropped, so that the model does not see two.
    if starts_with(rest, bos):
        rest = np.concatenate([rest[len(bos) :], untargeted([0] * len(bos))])
    window = np.concatenate([untargeted(bos), rest])[: len(window)]
    window[np.isin(window[:, 0], [token for token in bos if token != eos]), 1] = IGNORED
    return window
