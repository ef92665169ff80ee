"""Held-out data is identified by hashes of its content, so that training can leave out every copy of it."""

import hashlib
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple, Protocol

from functrain.data._sources import RowAt, permuted
from functrain.data._tokens import Tokens

ONE_IN = 20
"""The held-out share of the data is 1 / `ONE_IN`."""


class HeldOut(NamedTuple):
    """A `HeldOut` has the rows to evaluate on, and hashes that identify all of the held-out data.

    More data may be held out than is evaluated on.
    """

    rows: Sequence[Tokens] = ()
    spans: Mapping[int, range] = MappingProxyType({})
    """This maps the hash of a document or a shard to the range of its characters or tokens that is held out."""
    prompts: frozenset[int] = frozenset()
    """These are the hashes of the held-out records' first prompts."""
    records: frozenset[int] = frozenset()
    """Each of these is the hash of all the rows of one held-out record."""

    def joined(self, other: "HeldOut") -> "HeldOut":
        """Return a `HeldOut` that holds out the data of both `self` and `other`, and has the rows of `self`."""
        spans = dict(self.spans)
        for key, span in other.spans.items():
            earlier = spans.get(key, span)
            spans[key] = range(min(earlier.start, span.start), max(earlier.stop, span.stop))
        return HeldOut(self.rows, spans, self.prompts | other.prompts, self.records | other.records)


class Rows(NamedTuple):
    """These are the rows to train on."""

    at: RowAt
    """This function returns the row at a position: in the data's order, or for a stream in the order of training."""
    size: int
    """This is the number of rows. A stream's length is unknown, so its rows are counted only up to one batch."""
    fingerprint: str


class Splittable(Protocol):
    """Records, documents and shards are each split into a training part and a held-out one through these methods."""

    def hold_out(self, count: int | None) -> HeldOut:
        """Choose the held-out part, which no seed affects, and return it with its first `count` rows to evaluate on."""

    def overlaps(self, held: HeldOut) -> bool:
        """Tell whether some of this data may also be in `held`."""

    def is_source_of(self, held: HeldOut) -> bool:
        """Tell whether `held` holds out exactly this data, as when one file is given for training and evaluation."""

    def rows_apart_from(self, held: HeldOut) -> Rows: ...


def content_hash(content: bytes) -> int:
    """Return a 63-bit hash of `content`. Unlike Python's `hash`, it is the same in every process."""
    return int.from_bytes(hashlib.sha256(content).digest()[:8]) >> 1


def sample(size: int, count: int | None) -> list[int]:
    """Return the first `count` indices of a fixed shuffle of `range(size)`, so any count gives an unbiased sample."""
    return [permuted(place, size, "sample") for place in range(size)[:count]]
