"""A number format that is given by its values and its scales, as NF4, the 4-bit floats and MLX's types are."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import pairwise
from typing import Literal, NamedTuple, Self, TypeAlias

import torch
from torch import Tensor

from functrain.errors import InputError, require_among
from functrain.quant._quantizer import Quantizer

ScaleType: TypeAlias = Literal["16-bit", "float16", "float32", "fp8", "power-of-two"]

GRID_SCALES = "grid_step"
LARGEST_FP8 = 448

_SCALE_BYTES = {"16-bit": 2, "float16": 2, "float32": 4, "fp8": 1, "power-of-two": 1}
_POSITIVE_SCALES = ("fp8", "power-of-two")
_LARGEST_16_BIT = 65280  # This is the largest number that both float16 and bfloat16 hold.
_SMALLEST_FP8 = 2.0**-9
_SMALLEST_POWER = 2.0**-100
_MOST_VALUES = 256
_WEIGHTS_AT_ONCE = 1 << 18


@dataclass(frozen=True)
class Grid(Quantizer):
    """This overlay rounds each weight to one of the `values`, times a scale that `group` inputs of a row share.

    `number` is the format's name. With `offsets`, each group also has a number that is added to all of its weights.

    `scales` says which numbers a scale or an offset may be. `16-bit` numbers are exact in both float16 and bfloat16, so
    they suit a model of any type. The others are `float16`, `float32`, `power-of-two`, and `fp8`, which is E4M3 times
    one power of two for the whole matrix. For another rule, replace `storable` in a subclass.

    `per`, `scaling` and `fp8_unit` are not for you to set.

    >>> ternary = Grid("ternary", values=(-1, 0, 1), group=4)
    >>> weight = torch.tensor([[0.5, -0.5, 0.1, 0.0]])
    >>> ternary.round(weight, ternary.fit(weight)), ternary.bits_per_weight
    (tensor([[ 0.5000, -0.5000,  0.0000,  0.0000]]), 6.0)
    """

    number: str  # type: ignore[assignment]
    per: Literal["group"] = field(default="group", kw_only=True, repr=False)
    group: int = field(default=32, kw_only=True)
    scaling: None = field(default=None, kw_only=True, repr=False)
    values: tuple[float, ...] = ()
    scales: ScaleType = field(default="16-bit", kw_only=True)
    offsets: bool = field(default=False, kw_only=True)
    fp8_unit: float = field(default=0.0, kw_only=True, repr=False)
    """`for_matrices` sets this power of two while it is needed, and otherwise it is 0."""

    def __post_init__(self) -> None:
        require_among("type of scales", self.scales, _SCALE_BYTES)
        try:
            values = tuple(sorted({float(value) for value in self.values}))
        except (TypeError, ValueError):
            values = ()
        if not 2 <= len(values) <= _MOST_VALUES or not all(map(math.isfinite, values)):
            raise InputError(f"The grid {self.number} needs 2 to {_MOST_VALUES} different finite numbers as `values`.")
        object.__setattr__(self, "values", values)
        if not isinstance(self.number, str) or not self.number:
            raise InputError(f"A grid's first argument is its name, and not {self.number!r}.")
        if type(self.group) is not int or self.group < 1 or self.per != "group" or self.scaling:
            raise InputError(f"The grid {self.number} needs a `group` of 1 or more, and takes no `per` or `scaling`.")
        if self.offsets and self.scales in _POSITIVE_SCALES:
            raise InputError(f"The grid {self.number} has `offsets`, which cannot be of the type {self.scales}.")
        if not self.offsets and not values[0] < 0 < values[-1]:
            raise InputError(f"The grid {self.number} needs `values` of both signs, or else `offsets`.")

    @property
    def bits(self) -> int:
        return (len(self.values) - 1).bit_length()

    @property
    def bits_per_weight(self) -> float:
        """A weight takes so many bits, with its share of the scales and offsets."""
        numbers_in_group = 2 if self.offsets else 1
        return self.bits + 8 * _SCALE_BYTES[self.scales] * numbers_in_group / self.group

    @property
    def has_zero(self) -> bool:
        """This tells whether every group can hold an exact zero, as a sparse matrix needs."""
        return 0 in self.values and not self.offsets

    @property
    def leaf(self) -> str:
        return GRID_SCALES

    @property
    def axes(self) -> Mapping[str, str]:
        return {self.leaf: "out scales"}

    def obstacle(self, width: int, sparse: bool) -> str:
        """Say why a matrix of this `width`, which may be `sparse`, cannot be on the grid, if it cannot."""
        if width % self.group:
            return f"has rows of {width}, and {self.number} needs a multiple of {self.group}"
        return f"is sparse, and {self.number} has no exact zero" if sparse and not self.has_zero else ""

    def storable(self, numbers: Tensor) -> Tensor:
        """Return the nearest `numbers` that the format can store as scales or offsets."""
        if self.scales == "float32":
            return numbers.float().to(numbers.dtype)
        if self.scales == "power-of-two":
            return numbers.clamp(min=_SMALLEST_POWER).log2().round().exp2()
        if self.scales == "fp8":  # No scale is zero, because compressed-tensors divides by it.
            unit = self.fp8_unit or fp8_unit_for(numbers)
            multiples = (numbers / unit).clamp(_SMALLEST_FP8, LARGEST_FP8)
            return multiples.to(torch.float8_e4m3fn).to(numbers.dtype) * unit
        halves = numbers.clamp(-_LARGEST_16_BIT, _LARGEST_16_BIT).half()
        return (halves if self.scales == "float16" else halves.bfloat16()).to(numbers.dtype)

    def for_matrices(self, weight: Tensor) -> Self:
        """Return the grid that rounds any rows of `weight` with one power of two, if its scales need one."""
        if self.scales != "fp8" or self.fp8_unit or weight.is_meta:
            return self
        largest_scale, _ = self._spanning(torch.stack(weight.aminmax()))
        # The search may try larger scales than those that span the weights.
        return replace(self, fp8_unit=fp8_unit_for(2 * largest_scale))

    def parts(self, step: Tensor) -> tuple[Tensor, Tensor]:
        """Return the scales and the offsets in the leaf `step`, each as (rows, groups)."""
        return (step[:, 0::2], step[:, 1::2]) if self.offsets else (step, torch.zeros_like(step))

    def assembled(self, scale: Tensor, offset: Tensor, units: Tensor | None = None) -> Tensor:
        return torch.stack([scale, offset], 2).flatten(1) if self.offsets else scale

    def fit(self, weight: Tensor) -> Tensor:
        """Return the leaf in which each group has the candidate with the least squared error."""
        if obstacle := self.obstacle(weight.shape[1], sparse=False):
            raise InputError(f"A matrix {obstacle}.")
        grid = self.for_matrices(weight)
        rows_at_once = max(1, _WEIGHTS_AT_ONCE // weight.shape[1])
        return torch.cat([grid._fit(rows) for rows in weight.split(rows_at_once)])

    def _fit(self, weight: Tensor) -> Tensor:
        groups = weight.unflatten(1, (-1, self.group))
        scales, offsets = self.candidates(groups, self.units(weight))
        rounded = self.rounder(scales[..., None], offsets[..., None])(groups)
        best = rounded.sub_(groups).square_().sum(-1).argmin(0, keepdim=True)
        return self.assembled(scales.gather(0, best)[0], offsets.gather(0, best)[0])

    def candidates(self, groups: Tensor, units: Tensor) -> tuple[Tensor, Tensor]:
        trials = _trials(self.values, self.scales, self.offsets)
        factors, shifts = (numbers.to(groups).view(-1, *[1] * (groups.ndim - 1)) for numbers in trials)
        scale, offset = self._spanning(groups)
        if self.offsets:
            return self.storable(scale * factors), self.storable(offset + scale * shifts)
        mirrored_scale, _ = self._spanning(-groups)
        scales = self.storable(torch.where(factors > 0, scale, mirrored_scale) * factors)
        return scales, torch.zeros_like(scales)

    def _spanning(self, groups: Tensor) -> tuple[Tensor, Tensor]:
        """Return the scale and the offset at which the values just span each group."""
        low, high = groups.aminmax(dim=-1)
        lowest, highest = self.values[0], self.values[-1]
        if self.offsets:
            scale = (high - low) / (highest - lowest)
            return scale, low - lowest * scale
        scale = torch.maximum(high / highest, low / lowest)
        return scale, torch.zeros_like(scale)

    def rounder(self, scale: Tensor, offset: Tensor) -> Callable[[Tensor], Tensor]:
        table = _table(self.values, scale.device, scale.dtype)
        inverse = _inverse(scale)

        def rounded(x: Tensor) -> Tensor:
            if self.offsets:
                return table.nearest((x - offset) * inverse).mul_(scale).add_(offset)
            return table.nearest(x * inverse).mul_(scale)

        return rounded

    def round(self, weight: Tensor, step: Tensor) -> Tensor:
        groups, scale, offset = self._grouped(weight, step)
        return self.rounder(scale, offset)(groups).flatten(1).to(weight.dtype)

    def spread(self, step: Tensor, width: int) -> Tensor:
        """Return, for each weight, the least distance between two values of its group's grid."""
        smallest_gap = min(upper - lower for lower, upper in pairwise(self.values))
        return (smallest_gap * self.parts(step)[0]).repeat_interleave(self.group, 1)

    def codes(self, weight: Tensor, step: Tensor) -> Tensor:
        """Return the place of each entry of `weight` among the `values`, as bytes, under the leaf `step`."""
        groups, scale, offset = self._grouped(weight, step)
        table = _table(self.values, scale.device, scale.dtype)
        return table.places((groups - offset).mul_(_inverse(scale))).flatten(1).to(torch.uint8)

    def decoded(self, codes: Tensor, step: Tensor) -> Tensor:
        """Return the weights that these `codes` stand for under the leaf `step`."""
        groups, scale, offset = self._grouped(step.new_tensor(self.values)[codes.int()], step)
        return groups.mul_(scale).add_(offset).flatten(1)

    def _grouped(self, weight: Tensor, step: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the weights as (rows, groups, size), with scales and offsets that broadcast against them."""
        scale, offset = self.parts(step)
        return weight.to(step.dtype).unflatten(1, (-1, self.group)), scale[..., None], offset[..., None]


def fp8_unit_for(scales: Tensor) -> float:
    """Return the least power of two of which these scales are multiples within FP8's range."""
    return 2.0 ** math.ceil(math.log2(max(float(scales.max()) / LARGEST_FP8, _SMALLEST_POWER)))


def _inverse(scale: Tensor) -> Tensor:
    """Return 1 / scale, and 0 for the scale of a group whose weights are all alike."""
    return scale.reciprocal().nan_to_num_(0, 0, 0)


class _Table(NamedTuple):
    """This finds the nearest of a grid's values."""

    values: Tensor
    midpoints: Tensor
    integers: range | None
    """If the values are consecutive integers, this has them, and no search is needed."""

    def places(self, x: Tensor) -> Tensor:
        if self.integers:
            return self.nearest(x).sub_(self.integers[0])
        return torch.bucketize(x.contiguous(), self.midpoints, out_int32=True)

    def nearest(self, x: Tensor) -> Tensor:
        """Return the nearest values. It may overwrite `x`."""
        if self.integers:
            return x.round_().clamp_(self.integers[0], self.integers[-1])
        return self.values.index_select(0, self.places(x).flatten()).view(x.shape)


@cache
def _table(values: tuple[float, ...], device: torch.device, dtype: torch.dtype) -> _Table:
    numbers = torch.tensor(values, device=device, dtype=dtype)
    integers = range(int(values[0]), int(values[0]) + len(values))
    return _Table(numbers, (numbers[1:] + numbers[:-1]) / 2, integers if tuple(integers) == values else None)


@cache
def _trials(values: tuple[float, ...], scales: ScaleType, offsets: bool) -> tuple[Tensor, Tensor]:
    """Return a factor and a shift for each candidate, relative to the scale s and the offset that span a group.

    The candidate's scale is factor x s, and its offset is the spanning offset plus shift x s. The coarser a grid is,
    the more it gains from clipping the outermost weights, and so the further the candidates reach.
    """
    lowest, highest = values[0], values[-1]
    outer_gap = max(values[1] - lowest, highest - values[-2])
    if offsets:
        # The group's smallest and largest weights each fall beyond the outermost value by one of these amounts.
        overshoots = outer_gap * torch.linspace(-0.4 + 1.6 / len(values), 0.6 + 3 / len(values), 5)
        below, above = torch.cat([torch.zeros(1, 2), torch.cartesian_prod(overshoots, overshoots)]).T
        factors = (highest - lowest) / (highest - lowest + below + above)
        return factors, lowest + (below - lowest) * factors

    if scales == "power-of-two":
        factors = torch.tensor([1, 2, 0.5])
    else:
        coarseness = outer_gap / max(highest, -lowest)
        smaller = (1 + 1.5 * coarseness) ** -torch.linspace(0, 1, 9)
        larger = (1 - min(1.1 * coarseness, 0.4)) ** -torch.linspace(0, 1, 7)
        factors = torch.cat([smaller, larger[1:]])
    is_symmetric = values == tuple(-value for value in reversed(values))
    if not is_symmetric and scales not in _POSITIVE_SCALES:  # A negative scale mirrors the grid.
        factors = torch.cat([factors, -factors])
    return factors, torch.zeros_like(factors)


FP4_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
"""These are the magnitudes of E2M1, in the order of their bits."""
FP4_VALUES = (*(-magnitude for magnitude in reversed(FP4_MAGNITUDES[1:])), *FP4_MAGNITUDES)

NVFP4 = Grid("nvfp4", FP4_VALUES, group=16, scales="fp8")
MXFP4 = Grid("mxfp4", FP4_VALUES, group=32, scales="power-of-two")
