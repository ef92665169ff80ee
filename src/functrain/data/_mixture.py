"""A data mixture interleaves the rows of several sources."""

import hashlib
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import cast

from functrain.data._held_out import HeldOut
from functrain.data._prepare import Data, Split
from functrain.data._sources import Batched
from functrain.data._tokens import Tokens, in_batches
from functrain.errors import InputError
from functrain.losses import Batch


def mix(parts: Sequence[Data], weights: Sequence[float] | None = None) -> Data:
    """Take rows from each of the `parts`, which `prepare` made, in proportion to `weights` and evenly interleaved.

    By default each part is weighted by its number of rows. The mixture takes its batch size and its held-out rows from
    the first part, and an epoch ends when the first part has been seen once. Data that the first part holds out is also
    removed from the other parts. Each row is determined by its position alone, so a run resumes exactly.
    """
    split = parts[0].split if parts else None
    if split:
        parts = [parts[0], *(_apart_from(part, split.held) for part in parts[1:])]
    return _interleaved(parts, weights)


def _apart_from(part: Data, held: HeldOut) -> Data:
    reduced = part.split.apart_from(held) if part.split else None
    return part if reduced is None else reduced


def _shares(parts: Sequence[Data], weights: Sequence[float] | None) -> list[Fraction]:
    """Return each part's weight as a share of its own and all later parts' weights. The last share is therefore 1."""
    if weights is None:
        if any(part.rows is None for part in parts):
            raise InputError("A stream has no size to weigh it by. Give each source a weight.")
        weights = [part.rows or 0 for part in parts]
    are_prepared = len(parts) > 0 and all(isinstance(part.source, Batched) for part in parts)
    are_weighted = len(weights) == len(parts) and all(0 < weight < math.inf for weight in weights)
    if not (are_prepared and are_weighted):
        raise InputError(f"A mixture needs prepared data, and a positive weight for each part. It has {list(weights)}.")
    fractions = [Fraction(str(weight)) for weight in weights]
    return [weight / sum(fractions[place:]) for place, weight in enumerate(fractions)]


def _interleaved(parts: Sequence[Data], weights: Sequence[float] | None) -> Data:
    shares = _shares(parts, weights)
    sources = [cast(Batched, part.source) for part in parts]

    def row_at(position: int) -> Tokens:
        for source, share in zip(sources, shares, strict=True):
            taken = math.ceil(position * share)
            if math.ceil((position + 1) * share) > taken:
                return source.row_at(taken)
            position -= taken
        raise AssertionError("the last part takes all that is left")

    def calibration(count: int) -> list[Batch]:
        batches = list[Batch]()
        for part, share in zip(parts, shares, strict=True):
            wanted = math.ceil(count * share)
            count -= wanted
            if wanted:
                batches += part.calibration(min(wanted, part.rows or wanted))
        return batches

    def apart_from(held: HeldOut) -> Data:
        return _interleaved([_apart_from(part, held) for part in parts], weights)

    first = parts[0]
    description = " ".join(f"{part.fingerprint} {share}" for part, share in zip(parts, shares, strict=True))
    held_out_fingerprint = first.fingerprint[-16:]  # Every fingerprint ends with that of the held-out rows.
    eval_batch_size = len(first.held_out[0]["inputs"]) if first.held_out else sources[0].batch_size
    return Data(
        source=Batched(row_at, sources[0].batch_size, sources[0].max_token_share),
        held_out=first.held_out,
        fingerprint=hashlib.sha256(description.encode()).hexdigest()[:16] + held_out_fingerprint,
        rows=None if first.rows is None else round(first.rows / shares[0]),
        leading=lambda count: in_batches([row_at(place) for place in range(count)], eval_batch_size),
        calibration=calibration,
        on_records=first.on_records,
        split=Split(first.split.held if first.split else HeldOut(), apart_from),
    )
