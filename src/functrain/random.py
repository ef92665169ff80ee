"""Every random draw is a pure function of a key.

A draw hashes the key with each entry's coordinates (SplitMix64, in int64 tensor operations), so it works under `vmap`
and `torch.compile`, and a smaller draw is a corner of a larger one:

>>> torch.equal(normal(key(0), (2, 3)), normal(key(0), (4, 8))[:2, :3])
True

A key is two int64s: a seed, and a row offset along the first axis of a draw. The step sets the offset to the first row
of each micro-batch. So if a draw's first axis is the batch, each sequence gets the same numbers however the batch is
split or padded. For any other draw in an objective, use `for_whole_batch(key)`.
"""

import math
import zlib
from collections.abc import Callable, Sequence
from typing import TypeAlias

import torch
from torch import Tensor

__all__ = [
    "Key",
    "dropout",
    "exponential",
    "fold_in",
    "for_whole_batch",
    "key",
    "normal",
    "skip_rows",
    "split",
    "uniform",
]

Key: TypeAlias = Tensor

_AT_ONCE = 1 << 17
"""A CPU draws about this many entries at a time. They then stay in cache during the hash's dozen passes."""


def _as_int64(number: int) -> int:
    """Wrap an integer around into the range of int64."""
    return (number + 2**63) % 2**64 - 2**63


# These are SplitMix64's constants.
_INCREMENT = _as_int64(0x9E3779B97F4A7C15)
_FIRST_MULTIPLIER = _as_int64(0xBF58476D1CE4E5B9)
_SECOND_MULTIPLIER = _as_int64(0x94D049BB133111EB)


def _shift_right(z: Tensor, bits: int) -> Tensor:
    """Shift right and bring in zeros. The `>>` of int64 brings in the sign bit."""
    return (z >> bits) & ((1 << (64 - bits)) - 1)


def _mix(z: Tensor) -> Tensor:
    """Apply SplitMix64's hash to each entry."""
    z = (z ^ _shift_right(z, 30)) * _FIRST_MULTIPLIER
    z = (z ^ _shift_right(z, 27)) * _SECOND_MULTIPLIER
    return z ^ _shift_right(z, 31)


def key(seed: int | Key, device: torch.device | str | None = None) -> Key:
    """Return the key for a seed. If `seed` is already a key, it is only moved to `device`."""
    if not isinstance(seed, Tensor):
        return torch.tensor([_as_int64(int(seed)), 0], device=device)
    seed = seed.to(device)
    if seed.ndim == 0:
        return torch.stack([seed.long(), torch.zeros_like(seed).long()])
    return seed


def fold_in(key: Key, data: int | str | Tensor) -> Key:
    """Return a key that is independent of `key`, and of the keys for other `data`."""
    if isinstance(data, str):
        data = zlib.crc32(data.encode()) + 2**40  # The shift keeps names apart from small numbers.
    offset = (data.long() + 1) * _INCREMENT if isinstance(data, Tensor) else _as_int64((int(data) + 1) * _INCREMENT)
    return torch.stack([_mix(key[0] + offset), key[1]])


def split(key: Key, count: int) -> Key:
    """Return `count` independent keys, stacked."""
    return torch.stack([fold_in(key, index) for index in range(count)])


def skip_rows(key: Key, rows: int) -> Key:
    """Return the key whose draws start `rows` further along their first axis."""
    return torch.stack([key[0], key[1] + rows])


def for_whole_batch(key: Key) -> Key:
    """Return a key that is the same in every micro-batch and on every rank.

    Use it for a draw that has no batch axis, such as weight noise.
    """
    return torch.stack([key[0], torch.zeros_like(key[1])])


def uniform(key: Key, shape: Sequence[int] = ()) -> Tensor:
    """Draw fp32 values that lie strictly between 0 and 1."""
    return _in_chunks(_uniform, key, shape)


def normal(key: Key, shape: Sequence[int] = ()) -> Tensor:
    """Draw fp32 values from the normal distribution with mean 0 and variance 1."""
    return _in_chunks(_normal, key, shape)


def exponential(key: Key, shape: Sequence[int] = ()) -> Tensor:
    """Draw fp32 values from the exponential distribution with mean 1."""
    return -uniform(key, shape).log()


def _in_chunks(draw: Callable[[Key, Sequence[int]], Tensor], key: Key, shape: Sequence[int]) -> Tensor:
    """Return `draw(key, shape)`. On a CPU, a large draw is made a few rows at a time."""
    if not key.is_cpu or torch.compiler.is_compiling() or math.prod(shape) <= _AT_ONCE:
        return draw(key, shape)
    rows, *row_shape = shape
    rows_at_once = max(1, _AT_ONCE // math.prod(row_shape))
    chunks = []
    for start in range(0, rows, rows_at_once):
        chunk_rows = min(rows_at_once, rows - start)
        chunks.append(draw(skip_rows(key, start), (chunk_rows, *row_shape)))
    return torch.cat(chunks)


def _uniform(key: Key, shape: Sequence[int]) -> Tensor:
    # The seed is hashed with one coordinate after another, and each round adds an axis.
    bits = _mix(key[0] + _SECOND_MULTIPLIER)
    for axis, size in enumerate(shape):
        coordinates = torch.arange(1, size + 1, device=key.device)
        bits = bits.unsqueeze(-1)
        if axis == 0:
            coordinates = coordinates + key[1]
        bits = _mix(bits + coordinates * _INCREMENT)
    # The top 23 bits choose one of 2^23 equal intervals, and the draw is its midpoint.
    return (_shift_right(bits, 41).float() + 0.5) * 2.0**-23


def _normal(key: Key, shape: Sequence[int]) -> Tensor:
    return torch.erfinv(2 * _uniform(key, shape) - 1) * math.sqrt(2)


def choice(chances: Tensor, draws: Tensor) -> Tensor:
    """Return, for each row of `chances`, the index that its uniform draw picks. A row need not add up to 1."""
    cumulative = chances.cumsum(-1)
    thresholds = draws[..., None].to(cumulative) * cumulative[..., -1:]
    indices = torch.searchsorted(cumulative, thresholds)[..., 0]
    return indices.clamp(max=cumulative.shape[-1] - 1)


def dropout(key: Key, x: Tensor, rate: float) -> Tensor:
    """Zero each entry with probability `rate`, and scale the others to keep the mean."""
    kept = uniform(key, x.shape) >= rate
    scale = 1 / (1 - rate) if rate < 1 else 0.0
    return x * kept * scale
