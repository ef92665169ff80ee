"""The codebooks of llama.cpp's IQ2 and IQ3 types. Each run of 8 or 4 weights is one entry of magnitudes, with signs.

The searches take weights that are already divided by their block's scale.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import gguf
import torch
from torch import Tensor

from functrain._runtime import compat

SIGNS_IN_BYTE = 8
# A CPU's scores should stay in its cache, and a GPU should get few kernels.
_SCORES_AT_ONCE_ON_CPU = 1 << 19
_SCORES_AT_ONCE_ON_GPU = 1 << 26
_RUN_OF_SCORES = 32
_AROUND_TYPICAL = (0.9, 1.0, 1.12, 1.25)
_AROUND_PEAK = (0.85, 1.0)
_HEADROOM = 1.2


@dataclass(frozen=True)
class Codebook:
    """This is the list of magnitudes that one type can store, which the `gguf` package has."""

    type: str
    divisor: int
    """The package's magnitudes are divided by this, which makes each block's scale an odd multiple of its unit."""
    has_even_signs: bool
    """If this is true, each 8 weights have an even number of minus signs, since the file stores only 7 signs."""

    @property
    def size(self) -> int:
        """One entry has so many weights."""
        return int(self._in_package.grid_shape[1])

    @property
    def run(self) -> int:
        """So many neighbours depend on each other, through their entry or through their signs."""
        return SIGNS_IN_BYTE if self.has_even_signs else self.size

    @property
    def magnitudes(self) -> tuple[float, ...]:
        """The entries are made of these values."""
        return tuple(value / self.divisor for value in self._in_package.grid_map)

    @property
    def _in_package(self) -> Any:
        return getattr(gguf.quants, self.type.upper())

    def scales(self, blocks: Tensor) -> Tensor:
        """Return the scales to try for each block, along a new first axis. A block lies along the last.

        Some suit the block's root mean square. The others suit its largest weight, which the first would clip.
        """
        typical, peak = self._typical_and_peak(blocks)
        return torch.stack([typical * x for x in _AROUND_TYPICAL] + [peak * x for x in _AROUND_PEAK])

    def scale_exact_for(self, blocks: Tensor, weights: Tensor) -> Tensor:
        """Return the scale near each block's usual one at which its one of the `weights` is one of the magnitudes."""
        typical, _ = self._typical_and_peak(blocks)
        return weights.abs() / blocks.new_tensor(self.magnitudes)[_nearest_magnitudes(self, weights.abs() / typical)]

    def largest_scale(self, blocks: Tensor) -> Tensor:
        """Return the largest scale that each block is likely to need."""
        typical, peak = self._typical_and_peak(blocks)
        return torch.maximum(_HEADROOM * typical, peak)

    def _typical_and_peak(self, blocks: Tensor) -> tuple[Tensor, Tensor]:
        entries = _tables(self, blocks.device, blocks.dtype).entries
        typical = (blocks.square().mean(-1) / entries.square().mean()).sqrt()
        return typical, blocks.abs().amax(-1) / self.magnitudes[-1]

    def signs(self, x: Tensor, costs: Tensor | float = 1.0, is_odd: Tensor | bool = False) -> Tensor:
        """Return the signs, as 1 and -1, for weights that end a run along the last axis.

        If they must be even, the cheapest one is flipped where needed. `costs` weigh the errors of the columns, and
        `is_odd` tells whether the run's earlier weights have an odd number of minus signs.
        """
        is_negative = x < 0
        if self.has_even_signs:
            needs_flip = (is_negative.sum(-1) + is_odd) % 2 == 1
            cheapest = (x.abs() * costs).min(-1, keepdim=True).indices
            is_cheapest = torch.arange(x.shape[-1], device=x.device) == cheapest
            is_negative = is_negative ^ (is_cheapest & needs_flip[..., None])
        return 1 - 2 * is_negative.to(x.dtype)

    def nearest(self, x: Tensor) -> Tensor:
        """Return the nearest entries with their signs. The last axis holds whole runs."""
        if x.is_meta:
            return torch.empty_like(x)
        # The search's loop depends on the values, so a compiler would trace it again and again.
        search: Callable[[Tensor], Tensor] = self._nearest
        if torch.compiler.is_compiling():
            search = torch.compiler.disable(search)
        return search(x)

    def _nearest(self, x: Tensor) -> Tensor:
        tables = _tables(self, x.device, x.dtype)
        signs = self.signs(x.unflatten(-1, (-1, self.run))).reshape(x.shape)
        targets = (x * signs).reshape(-1, self.size)
        if compat.functorch_active():  # `vmap` allows no shapes that depend on values.
            places = self._searched(targets)
        else:
            # Weights that were rounded before need no search.
            places = self.places(targets)
            is_missing = places < 0
            places[is_missing] = self._searched(targets[is_missing])
        return tables.entries[places].view(x.shape) * signs

    def nearest_under(self, metric: Tensor, x: Tensor, signs: Tensor) -> Tensor:
        """Return, for each row of `x`, the entry with these `signs` whose error e has the least e `metric` e'."""
        tables = _tables(self, x.device, x.dtype)
        # The term that is quadratic in the entry depends on the signs alone, and stays the same if all are flipped.
        quadratic = (tables.sign_products * metric.flatten()) @ tables.entry_products.T
        bit_values = 2 ** torch.arange(self.size - 1, device=x.device)
        patterns = ((signs[:, :-1] != signs[:, -1:]) * bit_values).sum(1)
        pulls = signs * (x @ metric)

        def scores(rows: slice) -> Tensor:
            return quadratic.index_select(0, patterns[rows]).addmm_(pulls[rows], tables.entries.T, alpha=-2)

        return tables.entries[_places_of_least(scores, len(x), tables.entries)] * signs

    def places(self, magnitudes: Tensor) -> Tensor:
        """Round each magnitude alone, and return each row's place in the codebook, or -1 if that is no entry."""
        tables = _tables(self, magnitudes.device, magnitudes.dtype)
        return tables.place_of_key[_keys(self, magnitudes)]

    def _searched(self, targets: Tensor) -> Tensor:
        entries = _tables(self, targets.device, targets.dtype).entries
        squares = entries.square().sum(1)

        def scores(rows: slice) -> Tensor:
            return squares.addmm(targets[rows], entries.T, alpha=-2)

        # In 16 bits, training would find other entries than the saved file gets.
        with torch.autocast(targets.device.type, enabled=False):
            return _places_of_least(scores, len(targets), entries)


class _Tables(NamedTuple):
    entries: Tensor
    """These are the magnitudes, as (entries, size)."""
    entry_products: Tensor
    """Each row has the products of all pairs of an entry's magnitudes."""
    sign_products: Tensor
    """Row p has the products of all pairs of signs, where sign i is negative if bit i of p is set."""
    place_of_key: Tensor


@cache
def _tables(codebook: Codebook, device: torch.device, dtype: torch.dtype) -> _Tables:
    in_package = codebook._in_package
    in_package.init_grid()
    entries = torch.tensor(in_package.grid[0, 0]) / codebook.divisor
    size = codebook.size
    signs = 1 - 2 * ((torch.arange(2 ** (size - 1))[:, None] >> torch.arange(size)) & 1)
    no_places = torch.full((len(codebook.magnitudes) ** size,), -1)
    return _Tables(
        entries=entries.to(device, dtype),
        entry_products=_products(entries).to(device, dtype),
        sign_products=_products(signs).to(device, dtype),
        place_of_key=no_places.scatter(0, _keys(codebook, entries), torch.arange(len(entries))).to(device),
    )


def _products(rows: Tensor) -> Tensor:
    return (rows[:, :, None] * rows[:, None]).flatten(1)


def _keys(codebook: Codebook, magnitudes: Tensor) -> Tensor:
    """Return a number for each row, whose digits tell the nearest of the codebook's magnitudes to each of the row's."""
    digit_values = len(codebook.magnitudes) ** torch.arange(codebook.size, device=magnitudes.device)
    return torch.sum(_nearest_magnitudes(codebook, magnitudes) * digit_values, 1)


def _nearest_magnitudes(codebook: Codebook, x: Tensor) -> Tensor:
    """Return, for each value, the place of the nearest one among the codebook's `magnitudes`."""
    magnitudes = x.new_tensor(codebook.magnitudes)
    return torch.bucketize(x.contiguous(), (magnitudes[1:] + magnitudes[:-1]) / 2)


def _places_of_least(scores_of: Callable[[slice], Tensor], count: int, entries: Tensor) -> Tensor:
    """Return the entry with the least score for each of `count` rows. `scores_of` gives (rows, entries) for some."""
    scores_at_once = _SCORES_AT_ONCE_ON_CPU if entries.is_cpu else _SCORES_AT_ONCE_ON_GPU
    rows_at_once = scores_at_once // len(entries)
    places = []
    for start in range(0, max(count, 1), rows_at_once):
        # A CPU finds the least value many times as fast as its place. So places are only sought among the least values
        # of short runs, and then within the best run.
        runs = scores_of(slice(start, start + rows_at_once)).unflatten(1, (-1, _RUN_OF_SCORES))
        best_run = runs.amin(2).min(1).indices
        within_run = runs[torch.arange(len(runs), device=runs.device), best_run].min(1).indices
        places.append(best_run * _RUN_OF_SCORES + within_run)
    return torch.cat(places)
