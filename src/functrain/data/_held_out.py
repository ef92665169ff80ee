"""Held-out data is known by hashes, so that training leaves it out wherever it occurs."""

import hashlib
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple, Protocol

from functrain.data._sources import RowAt, permuted
from functrain.data._tokens import Tokens

ONE_IN = 20
"""One part in so many of the data is held out."""


class HeldOut(NamedTuple):
    """It has the rows to evaluate on, and the hashes of all that is held out, which may be more than those rows."""

    rows: Sequence[Tokens] = ()
    spans: Mapping[int, range] = MappingProxyType({})
    """The hash of a document or a shard leads to its held-out characters or tokens."""
    prompts: frozenset[int] = frozenset()
    """These are the hashes of the held-out records' first prompts."""
    records: frozenset[int] = frozenset()
    """These are the hashes of those records' rows."""

    def joined(self, other: "HeldOut") -> "HeldOut":
        """Return these rows, with all that either holds out."""
        spans = dict(self.spans)
        for key, span in other.spans.items():
            earlier = spans.get(key, span)
            spans[key] = range(min(earlier.start, span.start), max(earlier.stop, span.stop))
        return HeldOut(self.rows, spans, self.prompts | other.prompts, self.records | other.records)


class Rows(NamedTuple):
    """These are the rows to train on."""

    at: RowAt
    """It gives them in the order of the data, or for a stream in the order of training."""
    size: int
    """A stream counts only as many as make one batch."""
    fingerprint: str


class Splittable(Protocol):
    """Records, documents and shards are each split into a training part and a held-out one through these methods."""

    def hold_out(self, count: int | None) -> HeldOut:
        """Choose the held-out part from the data alone, and give the leading `count` of its rows."""

    def overlaps(self, held: HeldOut) -> bool:
        """Tell whether some of this data may be held out."""

    def equals(self, held: HeldOut) -> bool:
        """Tell whether this is the very data that is held out."""

    def rows_apart_from(self, held: HeldOut) -> Rows: ...


def content_hash(content: bytes) -> int:
    """Hash to 63 bits, which every process does alike."""
    return int.from_bytes(hashlib.sha256(content).digest()[:8]) >> 1


def sample(size: int, count: int | None) -> list[int]:
    """Return the leading `count` of `size` places in one fixed, shuffled order, so that any count is a fair sample."""
    return [permuted(place, size, "sample") for place in range(size)[:count]]
