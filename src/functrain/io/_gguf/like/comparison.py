"""A comparison tells whether a tensor of a file holds some values of the model, as they are or after training."""

from typing import NamedTuple

import torch
from torch import Tensor

from functrain.io._gguf.layout import Entry

ROUNDING = 2**-8
"""Storing a tensor in bfloat16 changes it by less than this share of its norm."""
MOST_MOVED = 0.6
"""A tensor is recognized if it differs by less than this share of its spread. An unrelated one differs by about 1.4."""

_CHUNK = 2**16  # This many numbers are summed in fp32, and fit in a CPU's cache.


class UnclearOriginError(Exception):
    """The values do not tell how a tensor is made. The message is the rest of a sentence about that tensor."""


class Comparison(NamedTuple):
    """This compares a stored tensor with the values that an entry gives. Each figure is a norm."""

    size: float
    """This is the norm of the stored tensor."""
    spread: float
    """This is its norm once its mean is taken off."""
    distance: float
    residual: float
    """This distance remains after the best factor and offset."""

    @classmethod
    def of(cls, stored: Tensor, values: Tensor) -> "Comparison":
        # The differences are summed themselves, and the first value is taken off, so that no large sums cancel.
        first = float(stored.flatten()[0])
        sums = torch.zeros(5, dtype=torch.float64)
        for stored_part, part in zip(stored.flatten().split(_CHUNK), values.flatten().split(_CHUNK), strict=True):
            x = stored_part.float()
            difference = part - x
            x = x - first
            sums += torch.stack([terms.sum() for terms in (x, difference, x * x, x * difference, difference**2)])
        total, total_change, squares, cross, change = sums.tolist()

        count = stored.numel()
        variance = max(0.0, squares - total**2 / count)
        covariance = cross - total * total_change / count
        unexplained = change - total_change**2 / count - (covariance**2 / variance if variance else 0)
        size = (variance + count * (first + total / count) ** 2) ** 0.5
        return cls(size, variance**0.5, change**0.5, max(0.0, unexplained) ** 0.5)

    @property
    def is_exact(self) -> bool:
        return self.distance <= ROUNDING * self.size

    @property
    def is_recognized(self) -> bool:
        return self.distance < MOST_MOVED * self.spread

    @property
    def differs_by_a_constant(self) -> bool:
        """This tells whether a factor or an offset explains all of a clear difference, which training never does."""
        is_explained = self.residual < min(ROUNDING * self.size, 0.1 * self.spread, 0.1 * self.distance)
        return is_explained and self.distance > 4 * ROUNDING * self.size


def unexplained_constant(entry: Entry) -> UnclearOriginError:
    """Return the error for a constant that may be the converter's, and so be needed, or be an edit of the model."""
    return UnclearOriginError(f"differs from {entry.leaves[0]} by a constant that the model's config does not explain")
