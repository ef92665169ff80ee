"""The scales and offsets that a block of one of llama.cpp's types may choose from. A block lies along the last axis."""

from functools import cache

import torch
from torch import Tensor

from functrain.quant._block_types import BlockType

_LARGEST_FP16 = 65504


def units_of(kind: BlockType, blocks: Tensor) -> Tensor:
    """Return, for each of the (rows, blocks), its super-block's unit of scales and of offsets, as (2, rows, blocks)."""
    spanning = torch.stack(_spanning(kind, blocks))
    if not kind.multiples:
        return torch.zeros_like(spanning)
    # The largest scale in a super-block becomes the largest multiple of its unit, and so does the largest offset.
    largest = _extreme(spanning.unflatten(2, (-1, kind.blocks_in_span)))
    largest_multiple = max(kind.multiples[0], kind.multiples[-1], key=abs)
    return _in_fp16(largest / largest_multiple).repeat_interleave(kind.blocks_in_span, 2)


def usual_candidates(kind: BlockType, blocks: Tensor, units: Tensor) -> tuple[Tensor, Tensor]:
    """Return scales and offsets that suit the blocks' weights and that the type can store, along a new first axis."""
    if kind.codebook:
        scales = kind.codebook.scales(blocks)
        return _nearest_multiples(kind, scales, units[0]), torch.zeros_like(scales)
    scale, offset = _spanning(kind, blocks)
    if kind.has_exponents:
        scales = _powers_of_two_around(scale)
        return scales, torch.zeros_like(scales)
    factors, shifts = (x.to(scale).view(-1, *[1] * scale.ndim) for x in _trials(kind))
    pairs = torch.stack([scale * factors, offset + scale * shifts], 1)
    if not kind.multiples:
        return _in_fp16(pairs[:, 0]), pairs[:, 1]
    storable = _nearest_multiples(kind, pairs, units)
    return storable[:, 0], storable[:, 1]


def exact_candidates(kind: BlockType, blocks: Tensor, weights: Tensor, units: Tensor) -> tuple[Tensor, Tensor]:
    """Return scales and offsets that put one weight of each of the (rows, weights) as near to the grid as they can.

    They are for a coarse type without a zero. A tiny weight may multiply a huge input, and the usual candidates would
    then cost more than losing the rest of its block. `weights` has that weight for each row.
    """
    assert kind.multiples
    if kind.codebook:
        scales = _nearest_multiples(kind, kind.codebook.scale_exact_for(blocks, weights), units[0])[None]
        return scales, torch.zeros_like(scales)
    # Each scale that can be stored gets the offset that comes nearest to centring the grid while it hits the weight.
    scales = blocks.new_tensor(kind.multiples)[:, None] * units[0]
    highest = kind.codes[-1]
    codes = ((weights - blocks.mean(-1)) / scales + highest / 2).nan_to_num_(0, 0, 0).round_().clamp_(0, highest)
    return scales, _nearest_multiples(kind, codes * scales - weights, units[1])


def _spanning(kind: BlockType, blocks: Tensor) -> tuple[Tensor, Tensor]:
    """Return the scale and the offset at which the codes just span each block."""
    if kind.has_offsets:
        low, high = blocks.aminmax(dim=-1)
        low = low.clamp(max=0)
        return (high - low) / kind.codes[-1], -low
    # Most types' codes reach further below zero than above. The scale's sign is chosen so that the weight of largest
    # magnitude gets the most negative code.
    scale = kind.codebook.largest_scale(blocks) if kind.codebook else _extreme(blocks) / kind.codes[0]
    return scale, torch.zeros_like(scale)


def _extreme(x: Tensor) -> Tensor:
    """Return the entry of largest magnitude along the last axis, with its sign."""
    low, high = x.aminmax(dim=-1)
    return torch.where(high > -low, high, low)


def _in_fp16(x: Tensor) -> Tensor:
    return x.clamp(-_LARGEST_FP16, _LARGEST_FP16).half().to(x.dtype)


def _nearest_multiples(kind: BlockType, values: Tensor, units: Tensor) -> Tensor:
    """Return the nearest scales or offsets that a super-block with these `units` can store."""
    assert kind.multiples
    lowest, highest, step = kind.multiples[0], kind.multiples[-1], kind.multiples.step
    ratios = (values / units).nan_to_num_(0, 0, 0)
    multiples = ratios.round_() if step == 1 else ((ratios - lowest) / step).round_() * step + lowest
    return multiples.clamp_(lowest, highest) * units


def _powers_of_two_around(scale: Tensor) -> Tensor:
    """Return the least power of two that is not below each scale's magnitude, and half of it, along a new axis."""
    # The bound keeps the reciprocals finite, and a block of zeros stays zero under any scale.
    above = scale.abs().clamp(min=2.0**-100).log2().ceil().exp2()
    return torch.stack([above, above / 2])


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
