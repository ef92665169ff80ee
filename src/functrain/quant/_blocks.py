"""llama.cpp's types. A weight is scale x code - offset, with one scale and one offset for each block of a row.

In the K types and IQ4_XS, consecutive blocks form super-blocks of 256 weights. Each block's scale and offset is a small
integer times an fp16 number of the super-block, which is called its unit. In the other types each scale is itself an
fp16 number.

A span is what a file stores as one record: a super-block if the type has them, and otherwise a block.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache
from itertools import pairwise
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from functrain.errors import InputError
from functrain.quant._quantizer import BLOCK_SCALES, Quantizer

IQ4_CODES = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_SUPER_BLOCK = 256
_WEIGHTS_AT_ONCE = 1 << 18
_LARGEST_FP16 = 65504


class BlockType(NamedTuple):
    """This describes the grid of one of llama.cpp's types."""

    bits: float
    """A weight takes so many bits, with its share of the scales."""
    block: int
    """So many weights share a scale."""
    codes: tuple[int, ...] | range
    multiples: range | None = None
    """A scale or an offset is one of these multiples of the super-block's unit. Without super-blocks, this is None."""

    @property
    def span(self) -> int:
        """A span has so many weights, and the width of a matrix must be a multiple of that."""
        return _SUPER_BLOCK if self.multiples else self.block

    @property
    def blocks_in_span(self) -> int:
        return self.span // self.block

    @property
    def counts(self) -> list[int]:
        """These count the scales, offsets, scale units and offset units in one span, in the order of `Scales`."""
        scales = self.blocks_in_span
        offsets = scales if self.has_offsets else 0
        scale_units = 1 if self.multiples else 0
        offset_units = 1 if self.has_offsets else 0
        return [scales, offsets, scale_units, offset_units]

    @property
    def has_offsets(self) -> bool:
        """A type without negative codes needs offsets to reach negative weights."""
        return self.codes[0] == 0

    @property
    def has_zero(self) -> bool:
        """This tells whether every block can hold an exact zero, as a sparse matrix needs."""
        return 0 in self.codes and not self.has_offsets


TYPES = {
    "q8_0": BlockType(bits=8.5, block=32, codes=range(-127, 128)),
    "q6_k": BlockType(bits=6.5625, block=16, codes=range(-32, 32), multiples=range(-128, 128)),
    "q5_k": BlockType(bits=5.5, block=32, codes=range(32), multiples=range(64)),
    "q5_0": BlockType(bits=5.5, block=32, codes=range(-16, 16)),
    "q4_k": BlockType(bits=4.5, block=32, codes=range(16), multiples=range(64)),
    "iq4_nl": BlockType(bits=4.5, block=32, codes=IQ4_CODES),
    "q4_0": BlockType(bits=4.5, block=32, codes=range(-8, 8)),
    "iq4_xs": BlockType(bits=4.25, block=32, codes=IQ4_CODES, multiples=range(-32, 32)),
    "q3_k": BlockType(bits=3.4375, block=16, codes=range(-4, 4), multiples=range(-32, 32)),
}
"""The larger types come first. Of two with the same size, the more exact one comes first."""


def types_for(width: int, sparse: bool) -> list[str]:
    """Return the types that can hold rows of this width, and that keep their zeros if they are `sparse`."""
    return [name for name, kind in TYPES.items() if width % kind.span == 0 and (kind.has_zero or not sparse)]


def require_type(matrix: str, name: str, width: int, sparse: bool) -> None:
    """Raise if the type `name` cannot hold the matrix."""
    possible = types_for(width, sparse)
    if name in possible:
        return
    span = TYPES[name].span
    if width % span:
        reason = f"has rows of {width}, and {name} needs a multiple of {span}"
    else:
        reason = f"is sparse, and {name} has no zero"
    raise InputError(f"{matrix} {reason}. It can take: {', '.join([*possible, 'f16'])}.")


class Scales(NamedTuple):
    """These are the parts of a quantizer's leaf, as (rows, blocks) or (rows, super-blocks). Unused ones are empty."""

    scale: Tensor
    offset: Tensor
    scale_unit: Tensor
    offset_unit: Tensor


@dataclass(frozen=True)
class BlockQuantizer(Quantizer):
    """This overlay rounds a matrix to one of llama.cpp's types, as in `BlockQuantizer("q4_0")`.

    Its one leaf, which the methods take as `step`, holds all scales, offsets and units of a matrix.
    """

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
        """Take the leaf `step` apart."""
        counts = self.type.counts
        by_span = step.unflatten(1, (-1, sum(counts)))
        return Scales(*(part.flatten(1) for part in by_span.split(counts, 2)))

    def fit(self, weight: Tensor) -> Tensor:
        """Return the leaf in which each block has the candidate with the least squared error."""
        rows_at_once = max(1, _WEIGHTS_AT_ONCE // weight.shape[1])
        return torch.cat([self._fit(rows) for rows in weight.split(rows_at_once)])

    def _fit(self, weight: Tensor) -> Tensor:
        blocks = weight.unflatten(1, (-1, self.group))
        units = self.units(weight)
        scales, offsets = self.candidates(blocks, units)
        rounded = self.rounder(scales[..., None], offsets[..., None])(blocks)
        errors = rounded.sub_(blocks).square_().sum(-1)
        best = errors.argmin(0, keepdim=True)
        return self.assembled(scales.gather(0, best)[0], offsets.gather(0, best)[0], units)

    def round(self, weight: Tensor, step: Tensor) -> Tensor:
        blocks, scale, offset = self._blocked(weight, step)
        return self.rounder(scale, offset)(blocks).flatten(1).to(weight.dtype)

    def spread(self, step: Tensor, width: int) -> Tensor:
        """Return, for each weight, the least distance between two values of its block's grid."""
        smallest_gap = min(upper - lower for lower, upper in pairwise(self.type.codes))
        return (smallest_gap * self.parts(step).scale).repeat_interleave(self.group, 1)

    def codes(self, weight: Tensor, step: Tensor) -> Tensor:
        """Return the nearest codes, as floats."""
        blocks, scale, offset = self._blocked(weight, step)
        return self._codes(blocks, _inverse(scale), offset).flatten(1)

    def rounder(self, scale: Tensor, offset: Tensor) -> Callable[[Tensor], Tensor]:
        inverse = _inverse(scale)

        def rounded(x: Tensor) -> Tensor:
            values = self._codes(x, inverse, offset).mul_(scale)
            return values.sub_(offset) if self.type.has_offsets else values

        return rounded

    def units(self, weight: Tensor) -> Tensor:
        """Return, for each block, its super-block's unit of scales and of offsets, as (2, rows, blocks)."""
        kind = self.type
        if weight.shape[1] % kind.span:
            raise InputError(f"{self.number} needs rows of a multiple of {kind.span}, and not of {weight.shape[1]}.")
        spanning = torch.stack(self._spanning(weight.unflatten(1, (-1, kind.block))))
        if not kind.multiples:
            return torch.zeros_like(spanning)
        # The largest scale in a super-block becomes the largest multiple of its unit, and so does the largest offset.
        largest = _extreme(spanning.unflatten(2, (-1, kind.blocks_in_span)))
        largest_multiple = max(kind.multiples[0], kind.multiples[-1], key=abs)
        return _in_fp16(largest / largest_multiple).repeat_interleave(kind.blocks_in_span, 2)

    def candidates(self, blocks: Tensor, units: Tensor) -> tuple[Tensor, Tensor]:
        """Return scales and offsets that the type can store, along a new first axis. A block lies along the last."""
        kind = self.type
        scale, offset = self._spanning(blocks)
        factors, shifts = (x.to(scale).view(-1, *[1] * scale.ndim) for x in _trials(kind))
        pairs = torch.stack([scale * factors, offset + scale * shifts], 1)
        if not kind.multiples:
            return _in_fp16(pairs[:, 0]), pairs[:, 1]
        multiples = (pairs / units).nan_to_num_(0, 0, 0).round_().clamp_(kind.multiples[0], kind.multiples[-1])
        storable = multiples * units
        return storable[:, 0], storable[:, 1]

    def assembled(self, scale: Tensor, offset: Tensor, units: Tensor) -> Tensor:
        """Return the leaf, in which the numbers of each span stand together."""
        by_span = [part.unflatten(1, (-1, self.type.blocks_in_span)) for part in (scale, offset, *units)]
        stored = [part[..., :count] for part, count in zip(by_span, self.type.counts, strict=True)]
        return torch.cat(stored, 2).flatten(1)

    def _spanning(self, blocks: Tensor) -> tuple[Tensor, Tensor]:
        """Return the scale and the offset at which the codes just span each block."""
        if not self.type.has_offsets:
            # The codes reach further below zero than above. The scale's sign is chosen so that the weight of largest
            # magnitude gets the most negative code.
            scale = _extreme(blocks) / self.type.codes[0]
            return scale, torch.zeros_like(scale)
        low, high = blocks.aminmax(dim=-1)
        low = low.clamp(max=0)
        return (high - low) / self.type.codes[-1], -low

    def _blocked(self, weight: Tensor, step: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the weights as (rows, blocks, block size), with scales and offsets that broadcast against them."""
        parts = self.parts(step)
        blocks = weight.to(step.dtype).unflatten(1, (-1, self.group))
        return blocks, parts.scale[..., None], parts.offset[..., None]

    def _codes(self, x: Tensor, inverse_scale: Tensor, offset: Tensor) -> Tensor:
        codes = self.type.codes
        if isinstance(codes, range):
            shifted = x + offset if self.type.has_offsets else x
            return (shifted * inverse_scale).round_().clamp_(codes[0], codes[-1])
        # IQ4's codes are unevenly spaced. The midpoint between two codes is always a multiple of 0.5, so a lookup table
        # with steps of 0.5 gives exactly the nearest code.
        places = (x * (2 * inverse_scale)).add_(256).clamp_(0, 511).nan_to_num_().int()
        return _iq4_codes_by_halves(x.device, x.dtype).index_select(0, places.flatten()).view(places.shape)


@dataclass(frozen=True)
class ReorderedBlockQuantizer(BlockQuantizer):
    """This forms its blocks from the columns in another order, which is the order in which a file stores them.

    Its leaf and its `codes` are in that order too. Weights, both given and returned, are in the model's order.
    """

    columns: tuple[int, ...] = field(default=(), repr=False)
    """The file's column i is the matrix's column `columns[i]`."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if sorted(self.columns) != list(range(len(self.columns))):
            raise InputError(f"The `columns` of {self} must name each column once.")

    @property
    def plain(self) -> BlockQuantizer:
        """This does the same to a matrix whose columns are in the file's order."""
        return BlockQuantizer(self.number)

    def in_file_order(self, matrix: Tensor) -> Tensor:
        return matrix.index_select(1, self.order(matrix.device))

    def in_model_order(self, matrix: Tensor) -> Tensor:
        return matrix.index_select(1, self.order(matrix.device).argsort())

    def order(self, device: torch.device) -> Tensor:
        return torch.tensor(self.columns, device=device)

    def fit(self, weight: Tensor) -> Tensor:
        return self.plain.fit(self.in_file_order(weight))

    def round(self, weight: Tensor, step: Tensor) -> Tensor:
        return self.in_model_order(self.plain.round(self.in_file_order(weight), step))

    def spread(self, step: Tensor, width: int) -> Tensor:
        return self.in_model_order(self.plain.spread(step, width))

    def codes(self, weight: Tensor, step: Tensor) -> Tensor:
        return self.plain.codes(self.in_file_order(weight), step)


def block_quantizer(type: str, columns: tuple[int, ...] = ()) -> BlockQuantizer:
    """Return the quantizer of a matrix that a file stores in this type, with its `columns` in this order."""
    return ReorderedBlockQuantizer(type, columns=columns) if columns else BlockQuantizer(type)


def _inverse(scale: Tensor) -> Tensor:
    """Return 1 / scale, and 0 for the scale of a block of zeros."""
    return scale.reciprocal().nan_to_num_(0, 0, 0)


def _extreme(x: Tensor) -> Tensor:
    """Return the entry of largest magnitude along the last axis, with its sign."""
    low, high = x.aminmax(dim=-1)
    return torch.where(high > -low, high, low)


def _in_fp16(x: Tensor) -> Tensor:
    return x.clamp(-_LARGEST_FP16, _LARGEST_FP16).half().to(x.dtype)


@cache
def _iq4_codes_by_halves(device: torch.device, dtype: torch.dtype) -> Tensor:
    """Return the nearest code for each interval of width 1/2 from -128 to 128."""
    codes = torch.tensor(IQ4_CODES, device=device, dtype=dtype)
    boundaries = (codes[1:] + codes[:-1]) / 2
    centres = torch.arange(512, device=device, dtype=dtype) / 2 - 127.75
    return codes[torch.bucketize(centres, boundaries)]


@cache
def _trials(kind: BlockType) -> tuple[Tensor, Tensor]:
    """Return a factor and a shift for each candidate, relative to the scale s and the offset from `_spanning`.

    The candidate's scale is factor x s, and its offset is the spanning offset plus shift x s.
    """
    lowest, highest = kind.codes[0], kind.codes[-1]
    if kind.has_offsets:
        # The block's smallest and largest weights each fall beyond the outermost code by one of these amounts.
        overshoots = torch.linspace(-0.45, 0.6, 5)
        below, above = torch.cartesian_prod(overshoots, overshoots).T
        factors = highest / (highest + below + above)
        return factors, -below * factors
    if kind.bits > 8:  # q8_0 keeps the spanning scale
        return torch.ones(1), torch.zeros(1)
    # The extreme weight lands near the lowest code or, under a scale of the other sign, near the highest.
    gap = kind.codes[1] - kind.codes[0]
    near_lowest = lowest - gap * torch.linspace(-0.7, 1.1, 14)
    near_highest = highest + gap * torch.linspace(-0.4, 1.1, 8)
    landings = torch.cat([near_lowest, near_highest])
    return lowest / landings, torch.zeros_like(landings)
