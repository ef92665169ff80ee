"""llama.cpp's types. A weight is scale x code - offset, with one scale and offset for each block of a row.

In the K types and IQ4_XS, the blocks of 256 weights make a super-block. Their scales and offsets are small integers,
times an fp16 unit of the super-block. In the others each scale is an fp16 number.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from functrain.errors import InputError
from functrain.quant._quantizer import BLOCK_SCALES, Quantizer

IQ4_CODES = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_SUPER_BLOCK, _WEIGHTS_AT_ONCE = 256, 1 << 18


class BlockType(NamedTuple):
    bits: float
    """For each weight, the scales counted."""
    block: int
    codes: tuple[int, ...] | range
    multiples: range | None = None
    """Of the super-block's unit, that a scale or an offset can be."""

    @property
    def span(self) -> int:
        """What the width of a matrix must be a multiple of."""
        return _SUPER_BLOCK if self.multiples else self.block

    @property
    def counts(self) -> list[int]:
        """How many of each part of `Scales` a span has."""
        blocks = self.span // self.block
        return [blocks, blocks * self.has_offsets, int(bool(self.multiples)), int(self.has_offsets)]

    @property
    def has_offsets(self) -> bool:
        return self.codes[0] == 0

    @property
    def has_zero(self) -> bool:
        return 0 in self.codes and not self.has_offsets


TYPES = {
    "q8_0": BlockType(8.5, 32, range(-127, 128)),
    "q6_k": BlockType(6.5625, 16, range(-32, 32), range(-128, 128)),
    "q5_k": BlockType(5.5, 32, range(32), range(64)),
    "q5_0": BlockType(5.5, 32, range(-16, 16)),
    "q4_k": BlockType(4.5, 32, range(16), range(64)),
    "iq4_nl": BlockType(4.5, 32, IQ4_CODES),
    "q4_0": BlockType(4.5, 32, range(-8, 8)),
    "iq4_xs": BlockType(4.25, 32, IQ4_CODES, range(-32, 32)),
    "q3_k": BlockType(3.4375, 16, range(-4, 4), range(-32, 32)),
}
"""The larger first, and of two with one size the more exact."""


def types_for(width: int, sparse: bool) -> list[str]:
    """Those that can hold rows of this width, and if they are `sparse`, their zeros."""
    return [name for name, kind in TYPES.items() if not width % kind.span and (kind.has_zero or not sparse)]


def require_type(matrix: str, name: str, width: int, sparse: bool) -> None:
    if name not in (possible := types_for(width, sparse)):
        span = TYPES[name].span
        reason = (
            f"has rows of {width}, and {name} needs a multiple of {span}"
            if width % span
            else f"is sparse, and {name} has no zero"
        )
        raise InputError(f"{matrix} {reason}. It can take: {', '.join([*possible, 'f16'])}.")


class Scales(NamedTuple):
    """The parts of a quantizer's leaf, each as (rows, blocks) or (rows, super-blocks). Those not in use are empty."""

    scale: Tensor
    offset: Tensor
    scale_unit: Tensor
    offset_unit: Tensor


@dataclass(frozen=True)
class BlockQuantizer(Quantizer):
    """The overlay that rounds a matrix to one of llama.cpp's types, such as `BlockQuantizer("q4_0")`."""

    number: str  # type: ignore[assignment]
    per: Literal["group"] = "group"

    def __post_init__(self) -> None:
        if self.number not in TYPES or self.per != "group" or self.group not in (0, TYPES[self.number].block):
            raise InputError(f"{self} is not possible. Give only its type: one of {', '.join(TYPES)}.")
        object.__setattr__(self, "group", self.type.block)

    @property
    def type(self) -> BlockType:
        return TYPES[self.number]

    @property
    def bits(self) -> int:
        return int(self.type.bits)

    @property
    def leaf(self) -> str:
        return BLOCK_SCALES

    @property
    def axes(self) -> Mapping[str, str]:
        return {self.leaf: "out scales"}

    def parts(self, step: Tensor) -> Scales:
        """The leaf `step`, taken apart."""
        counts = self.type.counts
        return Scales(*(part.flatten(1) for part in step.unflatten(1, (-1, sum(counts))).split(counts, 2)))

    def fit(self, weight: Tensor) -> Tensor:
        """Of each block's candidates, the one with the least squared error."""
        return torch.cat([self._fit(rows) for rows in weight.split(max(1, _WEIGHTS_AT_ONCE // weight.shape[1]))])

    def _fit(self, weight: Tensor) -> Tensor:
        blocks, units = weight.unflatten(1, (-1, self.group)), self.units(weight)
        scale, offset = self.candidates(blocks, units)
        errors = (self.rounder(scale[..., None], offset[..., None])(blocks).sub_(blocks)).square_().sum(-1)
        best = errors.argmin(0, keepdim=True)
        return self.assembled(scale.gather(0, best)[0], offset.gather(0, best)[0], units)

    def round(self, weight: Tensor, step: Tensor) -> Tensor:
        blocks, *grid = self._blocked(weight, step)
        return self.rounder(*grid)(blocks).flatten(1).to(weight.dtype)

    def spread(self, step: Tensor, width: int) -> Tensor:
        gap = min(b - a for a, b in zip(self.type.codes, self.type.codes[1:], strict=False))
        return (gap * self.parts(step).scale).repeat_interleave(self.group, 1)

    def codes(self, weight: Tensor, step: Tensor) -> Tensor:
        """The nearest codes, as floats."""
        blocks, scale, offset = self._blocked(weight, step)
        return self._codes(blocks, _inverse(scale), offset).flatten(1)

    def rounder(self, scale: Tensor, offset: Tensor) -> Callable[[Tensor], Tensor]:
        inverse = _inverse(scale)

        def rounded(x: Tensor) -> Tensor:
            values = self._codes(x, inverse, offset).mul_(scale)
            return values.sub_(offset) if self.type.has_offsets else values

        return rounded

    def units(self, weight: Tensor) -> Tensor:
        """For each block, its super-block's unit of scales and of offsets, as (2, rows, blocks)."""
        kind = self.type
        if weight.shape[1] % kind.span:
            raise InputError(f"{self.number} needs rows of a multiple of {kind.span}, and not of {weight.shape[1]}.")
        usual = torch.stack(self._spanning(weight.unflatten(1, (-1, kind.block))))
        if not kind.multiples:
            return torch.zeros_like(usual)
        most = _extreme(usual.unflatten(2, (-1, kind.span // kind.block)))
        return _in_fp16(most / max(kind.multiples[0], kind.multiples[-1], key=abs)).repeat_interleave(
            kind.span // kind.block, 2
        )

    def candidates(self, blocks: Tensor, units: Tensor) -> tuple[Tensor, Tensor]:
        """Scales and offsets that the type can store, along a new first axis, for blocks along the last."""
        kind, (scale, offset) = self.type, self._spanning(blocks)
        factors, shifts = (x.to(scale).view(-1, *[1] * scale.ndim) for x in _trials(kind))
        found = torch.stack([scale * factors, offset + scale * shifts], 1)
        if not kind.multiples:
            return _in_fp16(found[:, 0]), found[:, 1]
        found = (found / units).nan_to_num_(0, 0, 0).round_().clamp_(kind.multiples[0], kind.multiples[-1]) * units
        return found[:, 0], found[:, 1]

    def assembled(self, scale: Tensor, offset: Tensor, units: Tensor) -> Tensor:
        """The leaf, in which each span's numbers stand together."""
        counts = self.type.counts
        parts = (part.unflatten(1, (-1, counts[0])) for part in (scale, offset, *units))
        return torch.cat([part[..., :count] for part, count in zip(parts, counts, strict=True)], 2).flatten(1)

    def _spanning(self, blocks: Tensor) -> tuple[Tensor, Tensor]:
        """The scale and offset at which the codes just span each block. A sign puts the longer side to use."""
        if not self.type.has_offsets:
            scale = _extreme(blocks) / self.type.codes[0]
            return scale, torch.zeros_like(scale)
        low, high = blocks.aminmax(dim=-1)
        return (high - low.clamp(max=0)) / self.type.codes[-1], -low.clamp(max=0)

    def _blocked(self, weight: Tensor, step: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        scale, offset, _, _ = self.parts(step)
        return weight.to(step.dtype).unflatten(1, (-1, self.group)), scale[..., None], offset[..., None]

    def _codes(self, x: Tensor, inverse: Tensor, offset: Tensor) -> Tensor:
        if isinstance(codes := self.type.codes, range):
            return ((x + offset if self.type.has_offsets else x) * inverse).round_().clamp_(codes[0], codes[-1])
        # The middle of two codes is a multiple of a half, so a table by halves is exact.
        places = (x * (2 * inverse)).add_(256).clamp_(0, 511).nan_to_num_().int()
        return _by_halves(x.device, x.dtype).index_select(0, places.flatten()).view(places.shape)


def _inverse(scale: Tensor) -> Tensor:
    return scale.reciprocal().nan_to_num_(0, 0, 0)


def _extreme(x: Tensor) -> Tensor:
    """The entry of largest magnitude along the last axis, with its sign."""
    low, high = x.aminmax(dim=-1)
    return torch.where(high > -low, high, low)


def _in_fp16(x: Tensor) -> Tensor:
    return x.clamp(-65504, 65504).half().to(x.dtype)


@cache
def _by_halves(device: torch.device, dtype: torch.dtype) -> Tensor:
    codes = torch.tensor(IQ4_CODES, device=device, dtype=dtype)
    return codes[
        torch.bucketize(torch.arange(512, device=device, dtype=dtype) / 2 - 127.75, (codes[1:] + codes[:-1]) / 2)
    ]


@cache
def _trials(kind: BlockType) -> tuple[Tensor, Tensor]:
    """Factors on the spanning scale, and what to add to the offset, in scales."""
    low, high, gap = kind.codes[0], kind.codes[-1], kind.codes[1] - kind.codes[0]
    if kind.has_offsets:  # how far each end of the block lies beyond the last code
        below, above = torch.cartesian_prod(*[torch.linspace(-0.45, 0.6, 5)] * 2).T
        factors = high / (high + below + above)
        return factors, -below * factors
    if kind.bits > 8:
        return torch.ones(1), torch.zeros(1)
    # Where the extreme weight lands: near the lowest code, or with the other sign near the highest.
    ends = torch.cat([low - gap * torch.linspace(-0.7, 1.1, 14), high + gap * torch.linspace(-0.4, 1.1, 8)])
    return low / ends, torch.zeros_like(ends)
