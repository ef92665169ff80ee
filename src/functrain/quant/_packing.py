"""The bytes of llama.cpp's block types. The `gguf` package dequantizes them, but it only packs its own rounding."""

from typing import NamedTuple

import torch
from torch import Tensor

from functrain.quant._blocks import BlockQuantizer, BlockType

_WEIGHTS_AT_ONCE = 1 << 20


class _Field(NamedTuple):
    """Some `bits` of each number, from the bit `shift` up. The numbers in one byte are `stride` places apart."""

    of: str
    bits: int
    shift: int = 0
    stride: int = 1


_D, _DMIN, _NIBBLES = _Field("d", 16), _Field("dmin", 16), _Field("codes", 4, 0, 16)
_PAIRS = _Field("pairs", 8)  # eight scales and eight offsets of 6 bits, in 12 bytes
_LAYOUTS = {
    "q8_0": (_D, _Field("codes", 8)),
    "q5_0": (_D, _Field("codes", 1, 4), _NIBBLES),
    "q4_0": (_D, _NIBBLES),
    "iq4_nl": (_D, _NIBBLES),
    "iq4_xs": (_D, _Field("scales", 2, 4), _Field("scales", 4), _NIBBLES),
    "q6_k": (_Field("codes", 4, 0, 64), _Field("codes", 2, 4, 32), _Field("scales", 8), _D),
    "q5_k": (_D, _DMIN, _PAIRS, _Field("codes", 1, 4, 32), _Field("codes", 4, 0, 32)),
    "q4_k": (_D, _DMIN, _PAIRS, _Field("codes", 4, 0, 32)),
    "q3_k": (
        _Field("codes", 1, 2, 32),
        _Field("codes", 2, 0, 32),
        _Field("scales", 4, 0, 8),
        _Field("scales", 2, 4, 4),
        _D,
    ),
}


def packed(quantizer: BlockQuantizer, weight: Tensor, step: Tensor) -> Tensor:
    """The matrix as (rows, bytes). It goes a few rows at a time, since packing takes several copies of them."""
    rows = max(1, _WEIGHTS_AT_ONCE // weight.shape[1])
    return torch.cat([_packed(quantizer, *own) for own in zip(weight.split(rows), step.split(rows), strict=True)])


def _packed(quantizer: BlockQuantizer, weight: Tensor, step: Tensor) -> Tensor:
    kind, (scale, offset, unit, offset_unit) = quantizer.type, quantizer.parts(step)
    codes, blocks = quantizer.codes(weight, step).view(-1, kind.span), kind.counts[0]
    if not isinstance(kind.codes, range):
        codes = torch.bucketize(codes, codes.new_tensor(kind.codes))
    numbers = {"codes": codes.int() - _bias(kind.codes), "d": (unit if kind.multiples else scale).reshape(-1, 1)}
    if kind.multiples:
        numbers["scales"] = _multiples(scale.reshape(-1, blocks), numbers["d"]) - _bias(kind.multiples)
    if kind.has_offsets:
        numbers["dmin"] = offset_unit.reshape(-1, 1)
        both = torch.stack([numbers["scales"], _multiples(offset.reshape(-1, blocks), numbers["dmin"])], 1)
        early, late = both.split(4, 2)
        numbers["pairs"] = torch.cat([(early | late >> 4 << 6).flatten(1), late[:, 0] & 15 | late[:, 1] << 4], 1)
    fields = [_bytes_of(numbers[field.of], field) for field in _LAYOUTS[quantizer.number]]
    return torch.cat(fields, 1).view(len(weight), -1)


def unpacked_scales(quantizer: BlockQuantizer, data: Tensor) -> Tensor:
    """The quantizer's leaf, from the (rows, bytes) of its matrix."""
    kind, layout, numbers = quantizer.type, _LAYOUTS[quantizer.number], dict[str, Tensor]()
    sizes = [_count(kind, field) * field.bits // 8 for field in layout]
    for field, own in zip(layout, data.reshape(-1, sum(sizes)).split(sizes, 1), strict=True):
        if field.of != "codes":
            numbers[field.of] = numbers.get(field.of, 0) + _numbers_of(own, field)
    units = torch.stack([numbers["d"], numbers.get("dmin", numbers["d"])]).expand(-1, -1, kind.counts[0])
    if kind.has_offsets:
        early, late = numbers["pairs"][:, :8].unflatten(1, (2, 4)), numbers["pairs"][:, 8:]
        multiples = torch.cat([early & 63, torch.stack([late & 15, late >> 4], 1) | early >> 6 << 4], 2).transpose(0, 1)
    elif kind.multiples:
        multiples = numbers["scales"] + _bias(kind.multiples) if _bias(kind.multiples) else numbers["scales"].char()
    else:
        multiples = torch.ones(())
    scale, offset = (units * multiples).reshape(2, len(data), -1)
    return quantizer.assembled(scale, offset, units.reshape(2, len(data), -1))


def _bias(values: tuple[int, ...] | range) -> int:
    """What a stored zero stands for. A number that fills a byte keeps its sign."""
    return values[0] if isinstance(values, range) and len(values) <= 64 else 0


def _count(kind: BlockType, field: _Field) -> int:
    return {"codes": kind.span, "scales": kind.counts[0], "pairs": 12}.get(field.of, 1)


def _multiples(values: Tensor, unit: Tensor) -> Tensor:
    return torch.where(unit == 0, 0, values / unit).round().int()


def _shifts(field: _Field, device: torch.device) -> Tensor:
    return torch.arange(0, 8, field.bits, device=device, dtype=torch.int32)[:, None]


def _bytes_of(numbers: Tensor, field: _Field) -> Tensor:
    if field.bits == 16:  # adding 0 leaves one kind of zero, so that equal models give equal files
        return (numbers.half() + 0).contiguous().view(torch.uint8)
    own = (numbers >> field.shift & 2**field.bits - 1).unflatten(1, (-1, 8 // field.bits, field.stride))
    return torch.sum(own << _shifts(field, own.device), 2).flatten(1).to(torch.uint8)


def _numbers_of(data: Tensor, field: _Field) -> Tensor:
    if field.bits == 16:
        return data.contiguous().view(torch.float16).float()
    own = data.int().unflatten(1, (-1, 1, field.stride)) >> _shifts(field, data.device)
    return torch.flatten((own & 2**field.bits - 1) << field.shift, 1)
