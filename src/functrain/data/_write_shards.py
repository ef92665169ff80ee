"""Any text can be tokenized into shards, in llm.c's formats."""

import logging
import os
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, groupby
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from functrain import limits
from functrain._files import is_taken, replacing, taken
from functrain.data._bos import bos_of, with_bos
from functrain.data._documents import IGNORED, Document
from functrain.data._record_tokens import encoded
from functrain.data._records import holds_records, read_records
from functrain.data._shards import FORMATS, HEADER_WORDS
from functrain.data._text import Text
from functrain.data._tokens import Encoder, Piece, separated, tokenized
from functrain.errors import InputError

log = logging.getLogger("functrain")

# If the last shard would have fewer tokens than this, they are added to the shard before it.
_SHORTEST_TAIL = 1 << 16


def write_shards(
    text: Text | str,
    tokenizer: Encoder,
    out: str | Path,
    *,
    shard_tokens: int = 100_000_000,
    workers: int | None = None,
    on_tokens: Callable[[int], object] = lambda count: None,
) -> list[Path]:
    """Tokenize into a new folder of shards, whole or not at all, with EOS after each document.

    If the tokenizer adds BOS, each document starts with it.

    Each shard but the last has `shard_tokens` tokens. A short remainder is added to the last shard, since a shard of
    its own might not hold one window. `workers` threads tokenize, by default one for each core and at most 8, and the
    files are the same for any number. The function writes to the folder `out`, calls `on_tokens(count)` as it goes, and
    returns the shards' paths.
    """
    text = text if isinstance(text, Text) else Text(text)
    out = Path(out)
    if not 0 < shard_tokens <= limits.SHARD_TOKENS:
        raise InputError(f"`shard_tokens` is {shard_tokens:,}. Give a number from 1 to {limits.SHARD_TOKENS:,}.")
    signature = next(key for key, dtype in FORMATS.items() if tokenizer.size <= np.iinfo(dtype).max + 1)
    dtype = FORMATS[signature]  # It is the narrowest that holds every id.
    documents = _whole_records(text, tokenizer) if holds_records(text) else text.documents()
    pieces = tokenized(str(text.path), documents, tokenizer, tokenizer.size, workers or min(8, os.cpu_count() or 1))
    pieces = separated((_with_every_target(piece, text) for piece in pieces), tokenizer.eos)
    ids = (piece.tokens[:, 0].astype(dtype) for piece in with_bos(pieces, bos_of(tokenizer), tokenizer.eos))

    first = next(ids)
    if is_taken(out) and not _starts_with(out / "shard_000000.bin", first[:shard_tokens]):
        raise taken(out)
    with replacing(out, overwrite=False) as scratch:
        for number, parts in groupby(_by_shard(chain([first], ids), shard_tokens), itemgetter(0)):
            arrays = (tokens for _, tokens in parts)
            _write_shard(scratch / f"shard_{number:06d}.bin", signature, arrays, on_tokens)
    return sorted(out.glob("shard_*.bin"))


def _write_shard(
    file: Path, signature: tuple[int, int], arrays: Iterable[NDArray[Any]], on_tokens: Callable[[int], object]
) -> None:
    """Write the tokens, and then the header, which has the magic number and version of `signature` and their count."""
    header = np.zeros(HEADER_WORDS, "<i4")
    count = 0
    with file.open("wb") as stream:
        stream.seek(header.nbytes)
        for tokens in arrays:
            stream.write(tokens.data)
            count += len(tokens)
            on_tokens(len(tokens))
        header[:3] = (*signature, count)
        stream.seek(0)
        stream.write(header.data)


def _whole_records(text: Text, tokenizer: Any) -> Iterator[Document]:
    log.warning(f"{text.path} holds records, and shards cannot mark their answers. Every token will be a target.")
    return (Document(encoded(record, tokenizer)[0].ids) for record in read_records(text, on_disk=True))


def _starts_with(shard: Path, ids: NDArray[Any]) -> bool:
    """Tell whether an existing shard starts with `ids`, and so may come from an earlier run of the same job.

    This lets a folder that holds other data be refused before the slow tokenization.
    """
    return shard.is_file() and np.array_equal(np.fromfile(shard, ids.dtype, len(ids), offset=4 * HEADER_WORDS), ids)


def _with_every_target(piece: Piece, text: Text) -> Piece:
    if (piece.tokens[:, 1] == IGNORED).any():
        raise InputError(f"{text.path} has labels that ignore tokens, which shards cannot hold. Train on it as it is.")
    return piece


def _by_shard(arrays: Iterable[NDArray[Any]], size: int) -> Iterator[tuple[int, NDArray[Any]]]:
    """Yield the tokens in parts, each with the number of its shard.

    The last tokens are always held back, so that a new shard starts only if there are enough to be worth it.
    """
    held_back = min(size, _SHORTEST_TAIL)
    written = 0
    waiting: list[NDArray[Any]] = []
    waiting_count = 0
    for array in arrays:
        waiting.append(array)
        waiting_count += len(array)
        if waiting_count < 2 * held_back:
            continue
        tokens = np.concatenate(waiting)
        while len(tokens) >= 2 * held_back:
            room = size - written % size
            part, tokens = np.split(tokens, [min(room, len(tokens) - held_back)])
            yield written // size, part
            written += len(part)
        waiting = [tokens]
        waiting_count = len(tokens)

    tokens = np.concatenate(waiting)
    room = size - written % size
    if len(tokens) - room >= held_back:
        yield written // size, tokens[:room]
        tokens = tokens[room:]
        written += room
    yield written // size, tokens
