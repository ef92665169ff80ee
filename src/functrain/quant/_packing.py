"""The bytes of llama.cpp's block types. The `gguf` package dequantizes them, but it only packs its own rounding.

A span's record is a row of fields, each of which holds some bits of these numbers:

- `codes`: one for each weight.
- `d` and `dmin`: the fp16 units of the scales and of the offsets. Without super-blocks, `d` is the block's scale.
- `scales`: each block's scale, as a multiple of `d`.
- `offsets`: each block's offset, as a multiple of `dmin`.
- `pairs`: in Q4_K and Q5_K, the eight scales and eight offsets of 6 bits, packed into 12 bytes.
- `exponent`: in MXFP4, the block's scale is 2 to the power of this minus 128.
- `entries` and `signs`: with a codebook, these replace the codes. A number of `signs` has a bit for each of 8 weights.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from functrain.quant._block_types import BlockType
from functrain.quant._blocks import BlockQuantizer
from functrain.quant._codebooks import SIGNS_IN_BYTE

_WEIGHTS_AT_ONCE = 1 << 20
_PAIR_BYTES = 12
_EXPONENT_BIAS = 128
_FP4_SIGN_BIT = 8


class _Field(NamedTuple):
    """A field holds `bits` bits of each of the `numbers`, from the bit `shift` up.

    The numbers that share a byte are `stride` places apart.
    """

    numbers: str
    bits: int
    shift: int = 0
    stride: int = 1


class _Interleaved(NamedTuple):
    """This field is a stream of bits, in which each of `turns` has its share of each part, from the lowest bit up."""

    turns: int
    parts: tuple[_Field, ...]


_D = _Field("d", bits=16)
_DMIN = _Field("dmin", bits=16)
_PAIRS = _Field("pairs", bits=8)
_NIBBLES = _Field("codes", bits=4, stride=16)
_SCALES = _Field("scales", bits=4)
_ENTRIES = _Field("entries", bits=8)
_SIGNS = _Field("signs", bits=8)
_EVEN_SIGNS = _Field("signs", bits=7)  # the eighth follows from the others
_LAYOUTS: dict[str, tuple[_Field | _Interleaved, ...]] = {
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
    "q2_k": (_Interleaved(16, (_SCALES, _Field("offsets", bits=4))), _Field("codes", bits=2, stride=32), _D, _DMIN),
    "mxfp4": (_Field("exponent", bits=8), _NIBBLES),
    "iq3_s": (_D, _ENTRIES, _Field("entries", bits=1, shift=8), _SIGNS, _SCALES),
    "iq3_xxs": (_D, _ENTRIES, _Interleaved(8, (_EVEN_SIGNS, _SCALES))),
    "iq2_s": (_D, _ENTRIES, _SIGNS, _Field("entries", bits=2, shift=8), _SCALES),
    "iq2_xs": (_D, _Interleaved(32, (_Field("entries", bits=9), _EVEN_SIGNS)), _SCALES),
    "iq2_xxs": (_D, _Interleaved(8, (_ENTRIES, _EVEN_SIGNS, _SCALES))),
}
_OF_WEIGHTS = ("codes", "entries", "signs")


def packed(quantizer: BlockQuantizer, weight: Tensor, leaf: Tensor) -> Tensor:
    """Return the matrix as (rows, bytes). It goes a few rows at a time, since packing takes several copies of them."""
    rows_at_once = max(1, _WEIGHTS_AT_ONCE // weight.shape[1])
    parts = zip(weight.split(rows_at_once), leaf.split(rows_at_once), strict=True)
    return torch.cat([_packed_rows(quantizer, rows, scales) for rows, scales in parts])


def _packed_rows(quantizer: BlockQuantizer, weight: Tensor, leaf: Tensor) -> Tensor:
    kind = quantizer.type
    layout = _LAYOUTS[quantizer.number]
    parts = quantizer.parts(leaf)

    # Each entry has a row for each span.
    numbers = _stored_codes(kind, quantizer.codes(weight, leaf).reshape(-1, kind.span))
    numbers["d"] = (parts.scale_unit if kind.multiples else parts.scale).reshape(-1, 1)
    if kind.has_exponents:
        numbers["exponent"] = (numbers["d"].log2().round() + _EXPONENT_BIAS).clamp(min=0).int()
    if kind.multiples:
        scales = _multiples(parts.scale.reshape(-1, kind.blocks_in_span), numbers["d"])
        numbers["scales"] = (scales - _bias(kind.multiples)) // kind.multiples.step
    if kind.has_offsets:
        numbers["dmin"] = parts.offset_unit.reshape(-1, 1)
        numbers["offsets"] = _multiples(parts.offset.reshape(-1, kind.blocks_in_span), numbers["dmin"])
    if _PAIRS in layout:
        numbers["pairs"] = _packed_pairs(numbers["scales"], numbers["offsets"])
    fields = [
        _bytes_of(numbers[field.numbers], field) if isinstance(field, _Field) else _interleaved_bytes(numbers, field)
        for field in layout
    ]
    return torch.cat(fields, 1).view(len(weight), -1)


def _stored_codes(kind: BlockType, codes: Tensor) -> dict[str, Tensor]:
    """Return the numbers that stand for these (spans, codes)."""
    if kind.codebook:
        entries = kind.codebook.places(codes.abs().view(-1, kind.codebook.size)).view(len(codes), -1)
        signs = _bytes_of((codes < 0).int(), _Field("signs", bits=1))
        return {"entries": entries.int(), "signs": signs.int()}
    if isinstance(kind.codes, range):
        return {"codes": codes.int() - _bias(kind.codes)}
    if kind.has_exponents:  # a float of 4 bits has a sign, and the place of its magnitude
        magnitudes = codes.new_tensor([code for code in kind.codes if code >= 0])
        return {"codes": torch.bucketize(codes.abs(), magnitudes).int() + _FP4_SIGN_BIT * (codes < 0)}
    return {"codes": torch.bucketize(codes, codes.new_tensor(kind.codes)).int()}  # its place in the list


def unpacked_scales(quantizer: BlockQuantizer, data: Tensor) -> Tensor:
    """Return the quantizer's leaf, read from the (rows, bytes) of its matrix."""
    kind = quantizer.type
    layout = _LAYOUTS[quantizer.number]
    sizes = [_bit_count(kind, field) // 8 for field in layout]
    records = data.reshape(-1, sum(sizes))
    numbers: dict[str, Tensor] = {}
    for field, stored in zip(layout, records.split(sizes, 1), strict=True):
        if isinstance(field, _Interleaved):
            numbers |= _interleaved_scales(kind, stored, field)
        elif field.numbers not in _OF_WEIGHTS:
            numbers[field.numbers] = numbers.get(field.numbers, 0) + _numbers_of(stored, field)

    if kind.has_exponents:
        numbers["d"] = (numbers["exponent"] - _EXPONENT_BIAS).float().exp2()
    if _PAIRS in layout:
        multiples = _unpacked_pairs(numbers["pairs"])
    elif kind.has_offsets:
        multiples = torch.stack([numbers["scales"], numbers["offsets"]])
    elif kind.multiples:
        bias = _bias(kind.multiples)
        multiples = numbers["scales"] * kind.multiples.step + bias if bias else numbers["scales"].to(torch.int8)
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


def _bias(values: range) -> int:
    """Return the value that a stored zero stands for, since numbers are stored as offsets from their lowest value.

    It is 0 for 8-bit numbers, which are stored as signed bytes.
    """
    return values[0] if len(values) <= 64 else 0


def _bit_count(kind: BlockType, field: _Field | _Interleaved) -> int:
    """Return how many bits the field holds for one span."""
    if isinstance(field, _Interleaved):
        return sum(_bit_count(kind, part) for part in field.parts)
    counts = {
        "codes": kind.span,
        "entries": kind.span // kind.codebook.size if kind.codebook else 0,
        "signs": kind.span // SIGNS_IN_BYTE,
        "scales": kind.blocks_in_span,
        "offsets": kind.blocks_in_span,
        "pairs": _PAIR_BYTES,
    }
    return counts.get(field.numbers, 1) * field.bits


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


def _interleaved_bytes(numbers: dict[str, Tensor], field: _Interleaved) -> Tensor:
    streams = []
    for part in field.parts:
        by_turn = numbers[part.numbers].unflatten(1, (field.turns, -1, 1))
        places = torch.arange(part.bits, device=by_turn.device, dtype=torch.int32)
        streams.append((by_turn >> places).flatten(2))
    return _bytes_of(torch.cat(streams, 2).flatten(1), _Field("stream", bits=1))


def _interleaved_scales(kind: BlockType, data: Tensor, field: _Interleaved) -> dict[str, Tensor]:
    """Return the field's scales and offsets. A turn has at most one of each, which lies within one byte."""
    by_turn = data.unflatten(1, (field.turns, -1))
    numbers = {}
    start = 0
    for part in field.parts:
        if part.numbers not in _OF_WEIGHTS:
            byte, shift = divmod(start, 8)
            numbers[part.numbers] = (by_turn[..., byte].int() >> shift) & (2**part.bits - 1)
        start += _bit_count(kind, part) // field.turns
    return numbers
