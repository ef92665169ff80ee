"""The bytes of a matrix on a `Grid`. Codes of any number of bits form one stream, with the first in the lowest bits."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from functrain.quant._grid import Grid, fp8_unit_for

_CODES_AT_ONCE = 1 << 20
_EXPONENT_BIAS = 127
_FLOAT_TYPES = {"16-bit": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}


def in_stream(codes: Tensor, bits: int) -> Tensor:
    """Return each row's codes as a stream of bytes. Eight codes fill `bits` bytes, which are the low ones of a word."""
    width = codes.shape[1]
    shifts = bits * torch.arange(8, device=codes.device)
    streams = []
    for rows in codes.split(max(1, _CODES_AT_ONCE // width)):
        eights = pad(rows, (0, -width % 8)).unflatten(1, (-1, 8)).long()
        words = (eights << shifts).sum(2, keepdim=True)
        streams.append(words.view(torch.uint8)[..., :bits].flatten(1)[:, : math.ceil(width * bits / 8)])
    return torch.cat(streams)


def from_stream(stream: Tensor, bits: int, width: int) -> Tensor:
    """Undo `in_stream`, for rows of `width` codes."""
    shifts = bits * torch.arange(8, device=stream.device)
    codes = []
    for rows in stream.split(max(1, _CODES_AT_ONCE // width)):
        low_bytes = pad(rows, (0, -rows.shape[1] % bits)).unflatten(1, (-1, bits))
        words = low_bytes.new_zeros(*low_bytes.shape[:2], 8)
        words[..., :bits] = low_bytes
        eights = (words.view(torch.int64) >> shifts) & (2**bits - 1)
        codes.append(eights.flatten(1)[:, :width].to(torch.uint8))
    return torch.cat(codes)


def as_exponents(powers_of_two: Tensor) -> Tensor:
    """Return these numbers in E8M0, as bytes."""
    return (powers_of_two.log2().round() + _EXPONENT_BIAS).to(torch.uint8)


def from_exponents(exponents: Tensor) -> Tensor:
    return torch.exp2(exponents.float() - _EXPONENT_BIAS)


def row_bytes(grid: Grid, width: int) -> int:
    """Return the size of one row of `packed`."""
    exponent_of_unit = 1 if grid.scales == "fp8" else 0
    return math.ceil(width * grid.bits_per_weight / 8 - 1e-6) + exponent_of_unit


def packed(grid: Grid, weight: Tensor, leaf: Tensor) -> Tensor:
    """Return the matrix as (rows, bytes). Each row has its codes, and then its part of the leaf."""
    if grid.scales == "power-of-two":
        scales = as_exponents(leaf)
    elif grid.scales == "fp8":  # Each row begins with its own unit, since stacked experts have different ones.
        units = leaf.new_tensor([fp8_unit_for(largest) for largest in leaf.amax(1)])[:, None]
        scales = torch.cat([as_exponents(units), (leaf / units).to(torch.float8_e4m3fn).view(torch.uint8)], 1)
    else:
        scales = leaf.to(_FLOAT_TYPES[grid.scales]).contiguous().view(torch.uint8)
    return torch.cat([in_stream(grid.codes(weight, leaf), grid.bits), scales], 1)


def unpacked(grid: Grid, data: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """Return the weight and the leaf of a `packed` matrix of this width."""
    stream, scales = data.tensor_split([math.ceil(width * grid.bits / 8)], 1)
    if grid.scales == "power-of-two":
        leaf = from_exponents(scales)
    elif grid.scales == "fp8":
        leaf = from_exponents(scales[:, :1]) * scales[:, 1:].view(torch.float8_e4m3fn).float()
    else:
        leaf = scales.flatten().clone().view(_FLOAT_TYPES[grid.scales]).view(len(data), -1).float()
    return grid.decoded(from_stream(stream, grid.bits, width), leaf), leaf
