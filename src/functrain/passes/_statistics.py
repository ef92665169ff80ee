"""Sums over a matrix's inputs."""

from copy import copy
from functools import cached_property

import torch
from torch import Tensor

from functrain import parallel
from functrain._runtime.kernels import matmul
from functrain.errors import InputError
from functrain.parallel._together import largest

_GRAM_STRIP = 192  # columns


class Statistics:
    """Of a matrix's inputs X, added up a batch of rows at a time.

    `gram` asks for H = X'X beside its diagonal, `squares`. `ranges` asks for each channel's `peak`, `mean` and
    `mean_magnitude`. If some rows are flagged, `held_out` has their part of `gram` and `cross`.
    """

    def __init__(self, name: str, *, gram: bool, ranges: bool = False) -> None:
        self.name, self.tokens, self._wants_gram, self._wants_ranges = name, 0, gram, ranges
        self.cross: Tensor | None = None
        self.held_out: Statistics | None = None

    def add(
        self, x: Tensor, y: Tensor | None = None, weights: Tensor | None = None, held: Tensor | None = None
    ) -> None:
        """Rows of inputs `x`, and perhaps the outputs `y` that are wanted of them, for `cross` = Y'X.

        `weights` has one for each row, which counts in `gram` and `cross` alone. `held` flags the held-out rows.
        """
        if not hasattr(self, "squares"):
            self.squares = x.new_zeros(x.shape[1])
            if self._wants_ranges:
                self.peak, self._magnitudes, self._sums = x.new_zeros(3, x.shape[1])
            self._upper = x.new_zeros(x.shape[1], x.shape[1]) if self._wants_gram else None
        if self._wants_ranges and len(x):
            size, self._sums = x.abs(), self._sums + x.sum(0)
            self.peak, self._magnitudes = self.peak.maximum(size.amax(0)), self._magnitudes + size.sum(0)
        self.tokens += len(x)
        self.squares = self.squares + x.square().sum(0)
        if not self.squares.isfinite().all():
            raise InputError(
                f"The inputs of {self.name} are not finite on the calibration data. Check the weights before it."
            )
        if weights is not None:
            x, y = x * weights.sqrt()[:, None], None if y is None else y * weights.sqrt()[:, None]
        if held is not None:  # these join the others in `sum_over_ranks`
            self.held_out = self.held_out or Statistics(self.name, gram=self._wants_gram)
            self.held_out.add(*_flagged(held, x, y))
            x, y = _flagged(~held, x, y)
        # A fused `addmm_` rounds otherwise, and a released run would no longer repeat bit for bit.
        if y is not None and (len(x) or self.cross is None):
            self.cross = matmul(y.T, x).add_(0 if self.cross is None else self.cross)
        if self._upper is not None and len(x):  # H is symmetric, so strips from its diagonal on are enough
            for start in range(0, x.shape[1], _GRAM_STRIP):
                strip = slice(start, start + _GRAM_STRIP)
                self._upper[strip, start:] += matmul(x[:, strip].T, x[:, start:])

    def sum_over_ranks(self) -> None:
        """Call it once, after the last `add`."""
        self.tokens, self.squares = sum(parallel.from_each(self.tokens)), parallel.total(self.squares)
        self._upper, self.cross = parallel.total((self._upper, self.cross), donate=True)
        if self._wants_ranges:
            self.peak = largest(self.peak)
            self._magnitudes, self._sums = parallel.total((self._magnitudes, self._sums))
        if held := self.held_out:
            held.sum_over_ranks()
            for own, other in ((self._upper, held._upper), (self.cross, held.cross)):
                if own is not None and other is not None:
                    own += other

    @property
    def mean(self) -> Tensor:
        return torch.div(self._sums, self.tokens)

    @property
    def mean_magnitude(self) -> Tensor:
        return torch.div(self._magnitudes, self.tokens)

    @cached_property
    def gram(self) -> Tensor | None:
        """H, the sum of x x'. Read it after the last `add`."""
        upper, self._upper = self._upper, None
        return None if upper is None else upper.triu_() + upper.triu(1).T

    @cached_property
    def typical(self) -> float:
        """The median of H's diagonal entries that are not zero. Unlike their mean, a few huge ones do not move it."""
        diagonal = self.squares if self.gram is None else self.gram.diagonal()
        return float(diagonal[diagonal > 0].median().nan_to_num())

    def of_channels(self, places: Tensor | slice = slice(None), scales: Tensor | None = None) -> "Statistics":
        """Those of the inputs at `places` alone, each divided by its entry of `scales`."""
        gram, typical, found = self.gram, self.typical, copy(self)
        s = torch.ones_like(self.squares[places]) if scales is None else scales
        vars(found).update({name: x[..., places] / s for name, x in vars(self).items() if torch.is_tensor(x)})
        found.squares, found.typical = found.squares / s, typical
        found.gram = None if gram is None else gram[places][:, places] / s / s[:, None]
        found.held_out = self.held_out and self.held_out.of_channels(places, scales)
        return found


def _flagged(flags: Tensor, x: Tensor, y: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """These rows of both. They are mostly one run, which needs no copy."""
    places = flags.nonzero()[:, 0]
    first, last = places[[0, -1]].tolist() if len(places) else (0, -1)
    rows = slice(first, last + 1) if last + 1 - first == len(places) else places
    return x[rows], None if y is None else y[rows]
