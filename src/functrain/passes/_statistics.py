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
    """These are sums over a matrix's inputs X, which are added a batch of rows at a time.

    The number of `tokens` and each channel's sum of `squares` are always computed. `gram` also asks for the Gram matrix
    `H = X.T @ X`. `ranges` asks for each channel's `peak`, `mean` and `mean_magnitude`. If some rows are flagged as
    held out, `held_out` has their part of `gram` and `cross`.
    """

    squares: Tensor

    def __init__(self, name: str, *, gram: bool, ranges: bool = False) -> None:
        self.name = name
        self.tokens = 0
        self.cross: Tensor | None = None
        self.held_out: Statistics | None = None
        self._wants_gram = gram
        self._wants_ranges = ranges

    def add(
        self, x: Tensor, y: Tensor | None = None, weights: Tensor | None = None, held: Tensor | None = None
    ) -> None:
        """Add rows of inputs `x`. If their target outputs `y` are given, `cross` accumulates `y.T @ x`.

        `weights` has a weight for each row, which affects only `gram` and `cross`. `held` flags the held-out rows.
        """
        if not hasattr(self, "squares"):
            self._start(x)
        self.tokens += len(x)
        self.squares = self.squares + x.square().sum(0)
        if self._wants_ranges and len(x):
            self._add_ranges(x)

        if weights is not None:
            roots = weights.sqrt()[:, None]
            x = x * roots
            y = None if y is None else y * roots
        if held is not None:
            # The held-out rows are summed apart, and join the others in `sum_over_ranks`.
            if len(held) != len(x):  # An example that is not text may have several rows, as an image has patches.
                held = held.repeat_interleave(len(x) // len(held))
            self.held_out = self.held_out or Statistics(self.name, gram=self._wants_gram)
            self.held_out.add(*_flagged_rows(held, x, y))
            x, y = _flagged_rows(~held, x, y)
        self._add_products(x, y)

    def _start(self, x: Tensor) -> None:
        """Make the sums, whose width, type and device only the first rows tell."""
        width = x.shape[1]
        self.squares = x.new_zeros(width)
        self._upper_gram: Tensor | None = x.new_zeros(width, width) if self._wants_gram else None
        if self._wants_ranges:
            self.peak: Tensor = x.new_zeros(width)
            self._magnitudes: Tensor = x.new_zeros(width)
            self._sums: Tensor = x.new_zeros(width)

    def _add_ranges(self, x: Tensor) -> None:
        magnitudes = x.abs()
        self.peak = self.peak.maximum(magnitudes.amax(0))
        self._magnitudes = self._magnitudes + magnitudes.sum(0)
        self._sums = self._sums + x.sum(0)

    def _add_products(self, x: Tensor, y: Tensor | None) -> None:
        if y is not None:
            if self.cross is None:
                self.cross = matmul(y.T, x)
            elif len(x):
                self.cross += matmul(y.T, x)
        if self._upper_gram is not None and len(x):
            # H is symmetric, so strips from its diagonal to its right edge are enough.
            for start in range(0, x.shape[1], _GRAM_STRIP):
                strip = slice(start, start + _GRAM_STRIP)
                self._upper_gram[strip, start:] += matmul(x[:, strip].T, x[:, start:])

    def sum_over_ranks(self) -> None:
        """Finish the sums. Call it once, after the last `add`, also if there is only one rank."""
        self.tokens = sum(parallel.from_each(self.tokens))
        self.squares = parallel.total(self.squares)
        if not self.squares.isfinite().all():  # This comes after the sum, so that all ranks raise together.
            raise InputError(
                f"The inputs of {self.name} are not finite on the calibration data. Check the weights before it."
            )
        self._upper_gram, self.cross = parallel.total((self._upper_gram, self.cross), donate=True)
        if self._wants_ranges:
            self.peak = largest(self.peak)
            self._magnitudes, self._sums = parallel.total((self._magnitudes, self._sums))
        if held_out := self.held_out:
            held_out.sum_over_ranks()
            if self._upper_gram is not None and held_out._upper_gram is not None:
                self._upper_gram += held_out._upper_gram
            if self.cross is not None and held_out.cross is not None:
                self.cross += held_out.cross

    @property
    def mean(self) -> Tensor:
        return torch.div(self._sums, self.tokens)

    @property
    def mean_magnitude(self) -> Tensor:
        return torch.div(self._magnitudes, self.tokens)

    @cached_property
    def gram(self) -> Tensor | None:
        """This is the Gram matrix `H = X.T @ X`. Read it only after the last `add`."""
        upper = self._upper_gram
        self._upper_gram = None
        return None if upper is None else upper.triu_() + upper.triu(1).T

    @cached_property
    def typical(self) -> float:
        """This is the median of H's nonzero diagonal entries. Unlike their mean, a few huge ones do not move it."""
        diagonal = self.squares if self.gram is None else self.gram.diagonal()
        return float(diagonal[diagonal > 0].median().nan_to_num())

    def of_channels(self, places: Tensor | slice = slice(None), scales: Tensor | None = None) -> "Statistics":
        """Return the statistics of the inputs at `places` alone, each divided by its entry of `scales`."""
        if scales is None:
            scales = torch.ones_like(self.squares[places])
        gram = self.gram
        part = copy(self)
        # Ridges are multiples of `typical`, so keeping it gives a ridge the same strength as before.
        part.typical = self.typical
        part.squares = self.squares[places] / scales / scales
        if gram is not None:
            part.gram = gram[places][:, places] / scales / scales[:, None]
        if self.cross is not None:
            part.cross = self.cross[:, places] / scales
        if self._wants_ranges:
            part.peak = self.peak[places] / scales
            part._magnitudes = self._magnitudes[places] / scales
            part._sums = self._sums[places] / scales
        if self.held_out:
            part.held_out = self.held_out.of_channels(places, scales)
        return part


def _flagged_rows(flags: Tensor, x: Tensor, y: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """Return the flagged rows of `x` and `y`. They mostly follow each other, and then need no copy."""
    places = flags.nonzero()[:, 0]
    first, last = places[[0, -1]].tolist() if len(places) else (0, -1)
    are_consecutive = last + 1 - first == len(places)
    rows = slice(first, last + 1) if are_consecutive else places
    return x[rows], None if y is None else y[rows]
