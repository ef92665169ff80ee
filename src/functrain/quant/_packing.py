"""The bytes of llama.cpp's block types. The `gguf` package dequantizes them, but it only packs its own rounding.

A span's record is a row of fields, each of which holds some bits of these numbers:

- `codes`: one for each weight.
- `d` and `dmin`: the fp16 units of the scales and of the offsets. Without super-blocks, `d` is the block's scale.
- `scales`: each block's scale, as a multiple of `d`.
- `pairs`: in the types with offsets, the eight scales and eight offsets of 6 bits, packed into 12 bytes.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from functrain.quant._blocks import BlockQuantizer, BlockType

_WEIGHTS_AT_ONCE = 1 << 20
_PAIR_BYTES = 12


class _Field(NamedTuple):
    """A field holds `bits` bits of each of the `numbers`, from the bit `shift` up.

    The numbers that share a byte are `stride` places apart.
    """

    numbers: str
    bits: int
    shift: int = 0
    stride: int = 1


_D = _Field("d", bits=16)
_DMIN = _Field("dmin", bits=16)
_PAIRS = _Field("pairs", bits=8)
_NIBBLES = _Field("codes", bits=4, stride=16)
_LAYOUTS = {
    "q8_0": (_D, _Field("codes", bits=8)),
    "q5_0": (_D, _Field("codes", bits=1, shift=4), _NIBBLES),
    "q4_0": (_D, _NIBBLES),
    "iq4_nl": (_D, _NIBBLES),
    "iq4_xs": (_D, _Field("scales", bits=2, shift=4), _Field("scales", bits=4), _NIBBLES),
    "q6_k": (
        _Field("codes", bits=4, stride=64),
        _Field("codes", bits=2, shift=4, stride=32),
        _Field("scales", bits=8),
        _D,
    ),
    "q5_k": (_D, _DMIN, _PAIRS, _Field("codes", bits=1, shift=4, stride=32), _Field("codes", bits=4, stride=32)),
    "q4_k": (_D, _DMIN, _PAIRS, _Field("codes", bits=4, stride=32)),
    "q3_k": (
        _Field("codes", bits=1, shift=2, stride=32),
        _Field("codes", bits=2, stride=32),
        _Field("scales", bits=4, stride=8),
        _Field("scales", bits=2, shift=4, stride=4),
        _D,
    ),
}


def packed(quantizer: BlockQuantizer, weight: Tensor, leaf: Tensor) -> Tensor:
    """Return the matrix as (rows, bytes). It goes a few rows at a time, since packing takes several copies of them."""
    rows_at_once = max(1, _WEIGHTS_AT_ONCE // weight.shape[1])
    parts = zip(weight.split(rows_at_once), leaf.split(rows_at_once), strict=True)
    return torch.cat([_packed_rows(quantizer, rows, scales) for rows, scales in parts])


def _packed_rows(quantizer: BlockQuantizer, weight: Tensor, leaf: Tensor) -> Tensor:
    kind = quantizer.type
    parts = quantizer.parts(leaf)
    codes = quantizer.codes(weight, leaf).view(-1, kind.span)
    if not isinstance(kind.codes, range):  # an uneven code is stored as its place in the list
        codes = torch.bucketize(codes, codes.new_tensor(kind.codes))

    # Each entry has a row for each span.
    numbers = {"codes": codes.int() - _bias(kind.codes)}
    numbers["d"] = (parts.scale_unit if kind.multiples else parts.scale).reshape(-1, 1)
    if kind.multiples:
        scales = _multiples(parts.scale.reshape(-1, kind.blocks_in_span), numbers["d"])
        numbers["scales"] = scales - _bias(kind.multiples)
    if kind.has_offsets:
        numbers["dmin"] = parts.offset_unit.reshape(-1, 1)
        offsets = _multiples(parts.offset.reshape(-1, kind.blocks_in_span), numbers["dmin"])
        numbers["pairs"] = _packed_pairs(numbers["scales"], offsets)
    fields = [_bytes_of(numbers[field.numbers], field) for field in _LAYOUTS[quantizer.number]]
    return torch.cat(fields, 1).view(len(weight), -1)


def unpacked_scales(quantizer: BlockQuantizer, data: Tensor) -> Tensor:
    """Return the quantizer's leaf, read from the (rows, bytes) of its matrix."""
    kind = quantizer.type
    layout = _LAYOUTS[quantizer.number]
    sizes = [_count(kind, field) * field.bits // 8 for field in layout]
    records = data.reshape(-1, sum(sizes))
    numbers: dict[str, Tensor] = {}
    for field, stored in zip(layout, records.split(sizes, 1), strict=True):
        if field.numbers != "codes":
            numbers[field.numbers] = numbers.get(field.numbers, 0) + _numbers_of(stored, field)

    if kind.has_offsets:
        multiples = _unpacked_pairs(numbers["pairs"])
    elif kind.multiples:
        bias = _bias(kind.multiples)
        multiples = numbers["scales"] + bias if bias else numbers["scales"].to(torch.int8)
    else:
        multiples = torch.ones(())
    # A type without offsets has no `dmin`, and `assembled` drops what stands in for it.
    units = torch.stack([numbers["d"], numbers.get("dmin", numbers["d"])]).expand(-1, -1, kind.blocks_in_span)
    scale, offset = (units * multiples).reshape(2, len(data), -1)
    return quantizer.assembled(scale, offset, units.reshape(2, len(data), -1))


def _packed_pairs(scales: Tensor, offsets: Tensor) -> Tensor:
    """Pack eight scales and eight offsets of 6 bits into 12 bytes.

    The first four of each get a byte, whose two spare bits take the top bits of the last four. The low four bits of the
    last four scales and offsets then share four more bytes.
    """
    first, last = torch.stack([scales, offsets], 1).split(4, 2)
    with_top_bits = first | ((last >> 4) << 6)
    low_bits = (last[:, 0] & 15) | (last[:, 1] << 4)
    return torch.cat([with_top_bits.flatten(1), low_bits], 1)


def _unpacked_pairs(pairs: Tensor) -> Tensor:
    """Undo `_packed_pairs`, and return the scales and the offsets as (2, spans, 8)."""
    with_top_bits = pairs[:, :8].unflatten(1, (2, 4))
    low_bits = torch.stack([pairs[:, 8:] & 15, pairs[:, 8:] >> 4], 1)
    first = with_top_bits & 63
    last = low_bits | ((with_top_bits >> 6) << 4)
    return torch.cat([first, last], 2).transpose(0, 1)


def _bias(values: tuple[int, ...] | range) -> int:
    """Return the value that a stored zero stands for, since numbers are stored as offsets from their lowest value.

    It is 0 for 8-bit numbers, which are stored as signed bytes, and for IQ4's codes, which are stored as indices.
    """
    return values[0] if isinstance(values, range) and len(values) <= 64 else 0


def _count(kind: BlockType, field: _Field) -> int:
    """Return how many numbers the field holds for one span."""
    counts = {"codes": kind.span, "scales": kind.blocks_in_span, "pairs": _PAIR_BYTES, "d": 1, "dmin": 1}
    return counts[field.numbers]


def _multiples(values: Tensor, unit: Tensor) -> Tensor:
    return torch.where(unit == 0, 0, values / unit).round().int()


def _places_in_byte(field: _Field, device: torch.device) -> Tensor:
    return torch.arange(0, 8, field.bits, device=device, dtype=torch.int32)[:, None]


def _bytes_of(numbers: Tensor, field: _Field) -> Tensor:
    if field.bits == 16:
        # Adding 0 turns -0 into 0, so that equal models give equal files.
        return (numbers.half() + 0).contiguous().view(torch.uint8)
    bits = (numbers >> field.shift) & (2**field.bits - 1)
    by_byte = bits.unflatten(1, (-1, 8 // field.bits, field.stride))
    return torch.sum(by_byte << _places_in_byte(field, numbers.device), 2).flatten(1).to(torch.uint8)


def _numbers_of(data: Tensor, field: _Field) -> Tensor:
    if field.bits == 16:
        return data.contiguous().view(torch.float16).float()
    by_byte = data.int().unflatten(1, (-1, 1, field.stride)) >> _places_in_byte(field, data.device)
    bits = by_byte & (2**field.bits - 1)
    return torch.flatten(bits << field.shift, 1)
