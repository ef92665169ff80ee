"""This module memory-maps token shards: llm.c's two formats, which have a header, and nanoGPT's bare uint16."""

import bisect
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from functrain.errors import InputError

HEADER_WORDS = 256
FORMATS: dict[tuple[int, int], np.dtype[Any]] = {(20240520, 1): np.dtype("<u2"), (20240801, 7): np.dtype("<u4")}
"""A header's magic number and version tell the type of the tokens."""

_OTHER_FILES = {b"PK\x03\x04": "a zip archive or a PyTorch file", b"\x93NUMPY": "a .npy file", b"\x1f\x8b\x08": "gzip"}
_VALIDATION = re.compile(r"(?<![a-z])val(id|idation)?(?![a-z])")
_CHECKED_AT_ONCE = 1 << 24  # tokens
_PIECE = 1 << 20  # tokens
_OPEN_AT_ONCE = 128  # shards


@dataclass(frozen=True)
class Shard:
    file: Path
    dtype: np.dtype[Any]
    offset: int
    count: int

    def tokens(self, start: int, end: int, vocab: int | None) -> NDArray[Any]:
        ids = _mapped(self)[start:end]
        largest = int(ids.max(initial=0))
        if largest >= (vocab or 2**31):
            raise InputError(
                f"{self.file} has the token id {largest}, outside the model's vocabulary of {vocab}. Use the model "
                "or the `vocab` that its tokenizer needs."
            )
        return ids

    def part(self, span: range) -> "Shard":
        return replace(self, offset=self.offset + span.start * self.dtype.itemsize, count=len(span))

    def pieces(self) -> Iterator[NDArray[Any]]:
        return (self.tokens(start, start + _PIECE, None) for start in range(0, self.count, _PIECE))


@lru_cache(_OPEN_AT_ONCE)
def _mapped(shard: Shard) -> NDArray[Any]:
    return np.memmap(shard.file, shard.dtype, "r", shard.offset, (shard.count,)).view(np.ndarray)


def open_shards(files: Sequence[Path]) -> list[Shard]:
    _mapped.cache_clear()  # a file may have been written anew under the same name
    return [_open(file) for file in files]


def _open(file: Path) -> Shard:
    size = file.stat().st_size
    with file.open("rb") as stream:
        start = stream.read(4 * HEADER_WORDS)
    magic, version, count, *rest = np.frombuffer(start.ljust(4 * HEADER_WORDS, b"\0"), "<i4").tolist()
    if (magic, version) in FORMATS:
        shard = Shard(file, FORMATS[magic, version], 4 * HEADER_WORDS, count)
        if count < 0:
            raise InputError(f"{file} is damaged: its header claims {count:,} tokens. Make it again.")
        expected = shard.offset + count * shard.dtype.itemsize
        if size != expected:
            fault = "is cut short" if size < expected else "is too long"
            raise InputError(f"{file} {fault}: its header's {count:,} tokens take {expected:,} bytes, not {size:,}.")
    elif foreign := _other_kind(start, magic, version, rest):
        raise InputError(f"{file} is not a token shard: {foreign}. Make shards with functrain tokenize.")
    elif size % 2:
        raise InputError(f"{file} is cut short: without a header it must hold uint16 tokens, and its size is odd.")
    else:
        shard = Shard(file, np.dtype("<u2"), 0, size // 2)
    if not shard.count:
        raise InputError(f"{file} is empty: it holds no tokens.")
    return shard


def _other_kind(start: bytes, magic: int, version: int, rest: list[int]) -> str | None:
    """Describe what a file without a known header seems to be, or return None if it may be a nanoGPT shard.

    Any file can be read as uint16 tokens, so without this check a wrong file would be trained on with no error.
    """
    for signature, kind in _OTHER_FILES.items():
        if start.startswith(signature):
            return f"it is {kind}"
    if len(start) < 4 * HEADER_WORDS:
        return None
    ends_in_zeros = not any(rest[len(rest) // 2 :])  # A header does, and tokens do not.
    has_known_magic = any(magic == known for known, _ in FORMATS)
    if magic and (ends_in_zeros or has_known_magic):
        return f"its header has the magic number {magic} and version {version}"
    has_control_bytes = re.search(rb"[\0-\x08\x0e-\x1f]", start)
    if not has_control_bytes:
        return "it holds text"
    if any(rest) and all(0 <= word < 1 << 18 for word in rest):
        return "it holds 32-bit ids with no header"
    return None


def validation_apart(shards: list[Shard]) -> tuple[list[Shard], list[Shard]]:
    """Return the training shards, and those that are named for validation, such as `fineweb_val_000000.bin`."""
    validation = [shard for shard in shards if _VALIDATION.search(shard.file.stem.lower())]
    training = [shard for shard in shards if shard not in validation]
    return (training, validation) if training else (shards, [])


def shards_to_evaluate(shards: list[Shard]) -> list[Shard]:
    """Return the shards that are named for validation, or all shards if there are none."""
    training, validation = validation_apart(shards)
    return validation or training


def require_usable(shard: Shard, length: int, vocab: int | None) -> None:
    if shard.count <= length:
        raise InputError(f"{shard.file} has {shard.count} tokens, too few for one window of {length} targets.")
    shard.tokens(0, _CHECKED_AT_ONCE, vocab)  # the rest is checked as it is read


class Windows:
    """`Windows` reads rows of `length` + 1 tokens from shards, by index. No row crosses from one shard to the next."""

    def __init__(self, shards: Sequence[Shard], length: int, vocab: int | None) -> None:
        self._shards = shards
        self._length = length
        self._vocab = vocab
        self._starts = [0, *accumulate(max(0, shard.count - 1) // length for shard in shards)]

    def __len__(self) -> int:
        return self._starts[-1]

    def __call__(self, row: int) -> NDArray[np.int32]:
        number = bisect.bisect_right(self._starts, row) - 1
        start = (row - self._starts[number]) * self._length
        ids = self._shards[number].tokens(start, start + self._length + 1, self._vocab)
        return np.stack([ids, ids], 1).astype(np.int32)
