"""Several sources of data as one."""

import hashlib
import math
from collections.abc import Sequence
from fractions import Fraction

from functrain.data._held_out import HeldOut
from functrain.data._prepare import Data, Split
from functrain.data._sources import Batched
from functrain.data._tokens import Tokens, in_batches
from functrain.errors import InputError
from functrain.losses import Batch


def mix(parts: Sequence[Data], weights: Sequence[float] | None = None) -> Data:
    """Rows from each of the `parts`, which `prepare` made, in proportion to `weights` and evenly interleaved.

    By default each counts by its size. The batch size and the held-out rows are the first part's, and so is the epoch:
    it ends when that part has been seen once. What the first part holds out, the others leave out too. The row at a
    position depends on nothing else, so a run resumes exactly.
    """
    split = parts[0].split if parts else None
    if split:
        parts = [parts[0], *(_apart_from(part, split.held) for part in parts[1:])]
    return _interleaved(parts, weights)


def _apart_from(part: Data, held: HeldOut) -> Data:
    return (part.split.apart_from(held) if part.split else None) or part


def _interleaved(parts: Sequence[Data], given: Sequence[float] | None) -> Data:
    sources = [part.source for part in parts if isinstance(part.source, Batched)]
    if given is None and any(part.rows is None for part in parts):
        raise InputError("A stream has no size to weigh it by. Give each source a weight.")
    weights = [part.rows or 0 for part in parts] if given is None else given
    if not (0 < len(parts) == len(sources) == len(weights) and all(0 < weight < math.inf for weight in weights)):
        raise InputError(f"A mixture needs prepared data, and a positive weight for each part. It has {list(weights)}.")
    exact, first = [Fraction(str(weight)) for weight in weights], sources[0]
    # Each part takes its share of the positions that those before it leave.
    shares = [weight / sum(exact[place:]) for place, weight in enumerate(exact)]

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
        return _interleaved([_apart_from(part, held) for part in parts], given)

    known_by = " ".join(f"{part.fingerprint} {share}" for part, share in zip(parts, shares, strict=True))
    at_once = len(parts[0].held_out[0]["inputs"]) if parts[0].held_out else first.batch_size
    return Data(
        Batched(row_at, first.batch_size, first.max_token_share),
        parts[0].held_out,
        hashlib.sha256(known_by.encode()).hexdigest()[:16] + parts[0].fingerprint[-16:],  # ends with the held-out rows'
        parts[0].rows and round(parts[0].rows / shares[0]),
        lambda count: in_batches([row_at(place) for place in range(count)], at_once),
        calibration,
        parts[0].on_records,
        Split(parts[0].split.held if parts[0].split else HeldOut(), apart_from),
    )
