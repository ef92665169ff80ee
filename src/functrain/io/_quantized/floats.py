"""Small floats: FP8 with a scale for each block, and the 4-bit floats of MXFP4 and NVFP4."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from functrain.quant._grid import FP4_MAGNITUDES, FP4_VALUES
from functrain.quant._grid_bytes import from_exponents, in_stream

_FP4_SIGN = 8


def from_fp8(codes: Tensor, scales: Tensor, scheme: Mapping[str, Any]) -> Tensor:
    """Return the weight of FP8 `codes`. Each scale serves a block of their last two dimensions, or all of them."""
    if not codes.is_floating_point():
        raise ValueError(f"its codes are {codes.dtype}, and not FP8")
    scales = from_exponents(scales) if scales.dtype == torch.uint8 else scales.float()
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

    `blocks` are (experts, outputs, groups, 16) bytes.
    """
    if blocks.dtype != torch.uint8 or blocks.shape[:-1] != exponents.shape:
        raise ValueError(f"its blocks are {tuple(blocks.shape)}, and its scales {tuple(exponents.shape)}")
    return from_fp4(blocks).mul_(from_exponents(exponents)[..., None]).flatten(-2).mT


def from_fp4(data: Tensor) -> Tensor:
    """Return the 4-bit floats in these bytes. Each byte has two, with the first in its low bits."""
    magnitudes = torch.tensor(FP4_MAGNITUDES)
    values = torch.cat([magnitudes, -magnitudes])
    every_byte = torch.arange(256)
    pairs = torch.stack([values[every_byte % 16], values[every_byte // 16]], 1)
    return pairs[data.int()].flatten(-2)


def in_fp4(codes: Tensor) -> Tensor:
    """Return the bytes of a matrix whose `codes` are places among the `FP4_VALUES`."""
    nibbles = [FP4_MAGNITUDES.index(abs(value)) + (_FP4_SIGN if value < 0 else 0) for value in FP4_VALUES]
    return in_stream(codes.new_tensor(nibbles)[codes.int()], 4)
