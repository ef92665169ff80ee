"""The quantizer that rounds a matrix to one of llama.cpp's types, which `_block_types` describes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache
from itertools import pairwise
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from functrain.errors import InputError
from functrain.quant._block_scales import units_of, usual_candidates
from functrain.quant._block_types import TYPES, BlockType
from functrain.quant._codebooks import Codebook
from functrain.quant._quantizer import BLOCK_SCALES, Quantizer

_WEIGHTS_AT_ONCE = 1 << 18
_LARGE_MATRIX = 1 << 24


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
        if weight.numel() <= _LARGE_MATRIX or weight.is_meta:
            return self._round(weight, step)
        # Rounding takes several copies of what it rounds, and a table may take gigabytes.
        rounded = torch.empty_like(weight)
        rows_at_once = max(1, _LARGE_MATRIX // weight.shape[1])
        for start in range(0, len(weight), rows_at_once):
            rows = slice(start, start + rows_at_once)
            rounded[rows] = self._round(weight[rows], step[rows])
        return rounded

    def _round(self, weight: Tensor, step: Tensor) -> Tensor:
        blocks, scale, offset = self._blocked(weight, step)
        return self.rounder(scale, offset)(blocks).flatten(1).to(weight.dtype)

    def spread(self, step: Tensor, width: int) -> Tensor:
        """Return, for each weight, the least distance between two values of its block's grid."""
        smallest_gap = min(upper - lower for lower, upper in pairwise(self.type.codes))
        return (smallest_gap * self.parts(step).scale).repeat_interleave(self.group, 1)

    def codes(self, weight: Tensor, step: Tensor) -> Tensor:
        """Return the nearest codes, as floats."""
        blocks, scale, offset = self._blocked(weight, step)
        return self._codes(blocks, inverse_of(scale), offset).flatten(1)

    def rounder(self, scale: Tensor, offset: Tensor) -> Callable[[Tensor], Tensor]:
        inverse = inverse_of(scale)

        def rounded(x: Tensor) -> Tensor:
            values = self._codes(x, inverse, offset).mul_(scale)
            return values.sub_(offset) if self.type.has_offsets else values

        return rounded

    def units(self, weight: Tensor) -> Tensor:
        """Return, for each block, its super-block's unit of scales and of offsets, as (2, rows, blocks)."""
        kind = self.type
        if weight.shape[1] % kind.span:
            raise InputError(f"{self.number} needs rows of a multiple of {kind.span}, and not of {weight.shape[1]}.")
        return units_of(kind, weight.unflatten(1, (-1, kind.block)))

    def candidates(self, blocks: Tensor, units: Tensor) -> tuple[Tensor, Tensor]:
        """Return scales and offsets that the type can store, along a new first axis. A block lies along the last."""
        return usual_candidates(self.type, blocks, units)

    def assembled(self, scale: Tensor, offset: Tensor, units: Tensor) -> Tensor:
        """Return the leaf, in which the numbers of each span stand together."""
        by_span = [part.unflatten(1, (-1, self.type.blocks_in_span)) for part in (scale, offset, *units)]
        stored = [part[..., :count] for part, count in zip(by_span, self.type.counts, strict=True)]
        return torch.cat(stored, 2).flatten(1)

    def _blocked(self, weight: Tensor, step: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the weights as (rows, blocks, block size), with scales and offsets that broadcast against them."""
        parts = self.parts(step)
        blocks = weight.to(step.dtype).unflatten(1, (-1, self.group))
        return blocks, parts.scale[..., None], parts.offset[..., None]

    def _codes(self, x: Tensor, inverse_scale: Tensor, offset: Tensor) -> Tensor:
        if self.type.codebook:
            return self.type.codebook.nearest(x * inverse_scale)
        codes = self.type.codes
        if isinstance(codes, range):
            shifted = x + offset if self.type.has_offsets else x
            return (shifted * inverse_scale).round_().clamp_(codes[0], codes[-1])
        # The codes of IQ4 and MXFP4 are unevenly spaced. The midpoint between two codes is always a multiple of 0.5, so
        # a lookup table with steps of 0.5 gives exactly the nearest code.
        places = (x * (2 * inverse_scale)).add_(256).clamp_(0, 511).nan_to_num_().int()
        return _codes_by_halves(codes, x.device, x.dtype).index_select(0, places.flatten()).view(places.shape)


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


def codebook_of(quantizer: Quantizer) -> Codebook | None:
    return quantizer.type.codebook if isinstance(quantizer, BlockQuantizer) else None


def inverse_of(scale: Tensor) -> Tensor:
    """Return 1 / scale, and 0 for the scale of a block of zeros."""
    return scale.reciprocal().nan_to_num_(0, 0, 0)


@cache
def _codes_by_halves(values: tuple[float, ...], device: torch.device, dtype: torch.dtype) -> Tensor:
    """Return the nearest code for each interval of width 1/2 from -128 to 128."""
    codes = torch.tensor(values, device=device, dtype=dtype)
    boundaries = (codes[1:] + codes[:-1]) / 2
    centres = torch.arange(512, device=device, dtype=dtype) / 2 - 127.75
    return codes[torch.bucketize(centres, boundaries)]
