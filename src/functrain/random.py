"""Keys, and draws that are pure functions of a key.

A draw hashes the key with each entry's coordinates (SplitMix64, in int64 tensor operations), so it works under `vmap`
and `torch.compile`, and a smaller draw is a corner of a larger one:

>>> torch.equal(normal(key(0), (2, 3)), normal(key(0), (4, 8))[:2, :3])
True

A key is two int64s: a seed, and the row at which draws start. The step moves that row for each micro-batch, so any
draw whose first axis is the batch gives a sequence the same numbers however the batch is split or padded. For any other
draw in an objective, use `for_whole_batch(key)`.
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

_AT_ONCE = 1 << 17  # entries


def _signed(number: int) -> int:
    return (number + 2**63) % 2**64 - 2**63


_GOLDEN, _FIRST, _SECOND = _signed(0x9E3779B97F4A7C15), _signed(0xBF58476D1CE4E5B9), _signed(0x94D049BB133111EB)


def _shift(z: Tensor, bits: int) -> Tensor:
    """A right shift that brings in zeros, which int64's own does not."""
    return (z >> bits) & ((1 << (64 - bits)) - 1)


def _mix(z: Tensor) -> Tensor:
    z = (z ^ _shift(z, 30)) * _FIRST
    z = (z ^ _shift(z, 27)) * _SECOND
    return z ^ _shift(z, 31)


def key(seed: int | Key, device: torch.device | str | None = None) -> Key:
    """The key for a seed. A key passes through."""
    if not isinstance(seed, Tensor):
        return torch.tensor([_signed(int(seed)), 0], device=device)
    seed = seed.to(device)
    return seed if seed.ndim else torch.stack([seed.long(), torch.zeros_like(seed).long()])


def fold_in(key: Key, data: int | str | Tensor) -> Key:
    """A key that is independent of `key`, and of the keys for other `data`."""
    number = zlib.crc32(data.encode()) + 2**40 if isinstance(data, str) else data
    offset = (number.long() + 1) * _GOLDEN if isinstance(number, Tensor) else _signed((int(number) + 1) * _GOLDEN)
    return torch.stack([_mix(key[0] + offset), key[1]])


def split(key: Key, count: int) -> Key:
    """`count` independent keys, stacked."""
    return torch.stack([fold_in(key, index) for index in range(count)])


def skip_rows(key: Key, rows: int) -> Key:
    """The key whose draws start `rows` further along their first axis."""
    return torch.stack([key[0], key[1] + rows])


def for_whole_batch(key: Key) -> Key:
    """The same key in every micro-batch and on every rank, for a draw that has no batch axis, such as weight noise."""
    return torch.stack([key[0], torch.zeros_like(key[1])])


def uniform(key: Key, shape: Sequence[int] = ()) -> Tensor:
    """fp32 draws strictly between 0 and 1."""
    return _by_rows(_uniform, key, shape)


def normal(key: Key, shape: Sequence[int] = ()) -> Tensor:
    """fp32 draws with mean 0 and variance 1."""
    return _by_rows(lambda *own: torch.erfinv(2 * _uniform(*own) - 1) * math.sqrt(2), key, shape)


def _by_rows(draw: Callable[[Key, Sequence[int]], Tensor], key: Key, shape: Sequence[int]) -> Tensor:
    """The hash makes a dozen passes over int64s, so a CPU takes as many rows at a time as stay in its cache."""
    if not key.is_cpu or torch.compiler.is_compiling() or math.prod(shape) <= _AT_ONCE:
        return draw(key, shape)
    step, (rows, *rest) = max(1, _AT_ONCE // math.prod(shape[1:])), shape
    return torch.cat([draw(skip_rows(key, row), (min(step, rows - row), *rest)) for row in range(0, rows, step)])


def _uniform(key: Key, shape: Sequence[int]) -> Tensor:
    bits = _mix(key[0] + _SECOND)
    for axis, size in enumerate(shape):
        counter = torch.arange(1, size + 1, device=key.device)
        bits = _mix(bits.unsqueeze(-1) + (counter + key[1] if axis == 0 else counter) * _GOLDEN)
    return (_shift(bits, 41).float() + 0.5) * 2.0**-23


def exponential(key: Key, shape: Sequence[int] = ()) -> Tensor:
    """Draws with mean 1."""
    return -uniform(key, shape).log()


def choice(chances: Tensor, draws: Tensor) -> Tensor:
    """For each row of `chances`, the place that its uniform draw picks."""
    sums = chances.cumsum(-1)
    return torch.searchsorted(sums, draws[..., None].to(sums) * sums[..., -1:])[..., 0].clamp(max=sums.shape[-1] - 1)


def dropout(key: Key, x: Tensor, rate: float) -> Tensor:
    """Zero each entry with probability `rate`, and scale the others to keep the mean."""
    return x * (uniform(key, x.shape) >= rate) * (1 / (1 - rate) if rate < 1 else 0.0)
