"""Shards whose file names mark them as validation data are held out. Without any, the last tokens are held out."""

import logging
from collections.abc import Iterable, Sequence

import numpy as np

from functrain.data._cutter import Cutter
from functrain.data._held_out import ONE_IN, HeldOut, Rows, content_hash, sample
from functrain.data._shards import Shard, Windows, require_usable, validation_apart
from functrain.data._tokens import fingerprint

log = logging.getLogger("functrain")

_MOST_HELD_OUT = 2_000_000  # tokens
_HASHED = 4096  # tokens at each end of a shard


class Shards:
    """`Shards` splits token shards into a training part and a held-out part.

    Shards are too large to search for duplicate text, so only a copy of a whole shard is recognized as a duplicate.
    """

    def __init__(self, shards: list[Shard], cutter: Cutter) -> None:
        self._training, self._validation = validation_apart(shards)
        self._cutter = cutter
        for shard in shards:
            require_usable(shard, cutter.length, cutter.vocab)
        self._keys = [_shard_hash(shard) for shard in self._training]
        if self._validation:
            first = self._validation[0].file.name
            log.info(f"Not training on {first}, nor on any other shard that is named for validation.")

    def hold_out(self, count: int | None) -> HeldOut:
        if self._validation:
            windows = self._windows(self._validation)
            rows = [self._cutter.starting_with_bos(windows(place)) for place in range(len(windows))[:count]]
            return HeldOut(rows, whole_shards(self._validation))
        shards = dict(zip(self._keys, self._training, strict=True))
        total = sum(shard.count for shard in shards.values())
        # The cut is counted in tokens, so that it lies in the same place for every length of window.
        wanted = max(min(total // ONE_IN, _MOST_HELD_OUT), self._cutter.length + 1)
        spans = {}
        for key, shard in reversed(shards.items()):
            if wanted > 0:
                spans[key] = range(max(0, shard.count - wanted), shard.count)
                wanted -= shard.count
        windows = self._windows([shards[key].part(span) for key, span in spans.items()])
        return HeldOut([self._cutter.starting_with_bos(windows(place)) for place in sample(len(windows), count)], spans)

    def overlaps(self, held: HeldOut) -> bool:
        return any(key in held.spans for key in self._keys)

    def is_source_of(self, held: HeldOut) -> bool:
        """Tell whether `held` draws on exactly these shards, in whole or in part."""
        return held.spans.keys() == set(self._keys)

    def rows_apart_from(self, held: HeldOut) -> Rows:
        parts = [
            shard.part(range(held.spans[key].start)) if key in held.spans else shard
            for key, shard in zip(self._keys, self._training, strict=True)
        ]
        windows = self._windows(parts)
        digest = fingerprint([np.array([*self._keys, *(part.count for part in parts)], np.int64)])
        return Rows(lambda place: self._cutter.starting_with_bos(windows(place)), len(windows), digest)

    def _windows(self, shards: Sequence[Shard]) -> Windows:
        return Windows(shards, self._cutter.length, self._cutter.vocab)


def whole_shards(shards: Iterable[Shard]) -> dict[int, range]:
    """Return the spans that hold out all of these shards."""
    return {_shard_hash(shard): range(shard.count) for shard in shards}


def _shard_hash(shard: Shard) -> int:
    ends = [shard.tokens(0, _HASHED, None), shard.tokens(-_HASHED, shard.count, None), np.array([shard.count])]
    return content_hash(np.concatenate(ends, dtype=np.int64).tobytes())
