"""Two formats of small floats are published by the models' makers: FP8 with a scale for each block, and MXFP4."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

_FP4_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_EXPONENT_BIAS = 127


def from_fp8(codes: Tensor, scales: Tensor, scheme: Mapping[str, Any]) -> Tensor:
    """Return the weight of FP8 `codes`. Each scale serves a block of their last two dimensions, or all of them."""
    if not codes.is_floating_point():
        raise ValueError(f"its codes are {codes.dtype}, and not FP8")
    scales = _powers_of_two(scales) if scales.dtype == torch.uint8 else scales.float()
    if scales.ndim < codes.ndim:  # There is one for the matrix, or one for each expert.
        scales = scales.reshape(*codes.shape[:-2], 1, 1)
    for dim, block in zip((-2, -1), scheme.get("weight_block_size") or (None, None), strict=True):
        size, count = codes.shape[dim], scales.shape[dim]
        if not block or math.ceil(size / block) != count:
            block, remainder = divmod(size, count)
            if remainder:
                raise ValueError(f"{count} scales do not divide {size} weights")
        scales = scales.repeat_interleave(block, dim).narrow(dim, 0, size)
    return codes.float() * scales


def from_mxfp4(blocks: Tensor, exponents: Tensor) -> Tensor:
    """Return gpt-oss's experts as (experts, inputs, outputs).

    `blocks` are (experts, outputs, groups, 16) bytes. Each byte has two codes, with the first in its low bits.
    """
    if blocks.dtype != torch.uint8 or blocks.shape[:-1] != exponents.shape:
        raise ValueError(f"its blocks are {tuple(blocks.shape)}, and its scales {tuple(exponents.shape)}")
    magnitudes = torch.tensor(_FP4_MAGNITUDES)
    values = torch.cat([magnitudes, -magnitudes])
    every_byte = torch.arange(256)
    pairs = torch.stack([values[every_byte % 16], values[every_byte // 16]], 1)
    groups = pairs[blocks.int()].flatten(-2).mul_(_powers_of_two(exponents)[..., None])
    return groups.flatten(-2).mT


def _powers_of_two(exponents: Tensor) -> Tensor:
    return torch.exp2(exponents.float() - _EXPONENT_BIAS)
