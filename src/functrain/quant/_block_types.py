"""llama.cpp's types. A weight is scale x code - offset, with one scale and one offset for each block of a row.

In the K types, the IQ2 and IQ3 types and IQ4_XS, consecutive blocks form super-blocks of 256 weights. Each block's
scale and offset is a small integer times an fp16 number of the super-block, which is called its unit. In the other
types each scale is stored as it is.

In the IQ2 and IQ3 types, a codebook allows only some runs of 8 or 4 codes. In MXFP4 each scale is a power of two.

A span is what a file stores as one record: a super-block if the type has them, and otherwise a block.
"""

from typing import NamedTuple

from functrain.errors import InputError
from functrain.quant._codebooks import Codebook
from functrain.quant._grid import FP4_VALUES

IQ4_CODES = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
FP4_CODES = tuple(2 * value for value in FP4_VALUES)  # llama.cpp doubles the values, and halves the scale
SUPER_BLOCK = 256


class BlockType(NamedTuple):
    """This describes the grid of one of llama.cpp's types."""

    bits: float
    """A weight takes so many bits, with its share of the scales."""
    block: int
    """So many weights share a scale."""
    codes: tuple[float, ...] | range
    multiples: range | None = None
    """A scale or an offset is one of these multiples of the super-block's unit. Without super-blocks, this is None."""
    codebook: Codebook | None = None
    has_exponents: bool = False
    """If this is true, each scale is a power of two. If not, it is an fp16 number or a multiple of one."""

    @property
    def span(self) -> int:
        """A span has so many weights, and the width of a matrix must be a multiple of that."""
        return SUPER_BLOCK if self.multiples else self.block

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


def _with_codebook(codebook: Codebook, bits: float, block: int) -> BlockType:
    codes = (*(-magnitude for magnitude in reversed(codebook.magnitudes)), *codebook.magnitudes)
    return BlockType(bits, block, codes, multiples=range(1, 32, 2), codebook=codebook)


TYPES = {
    "q8_0": BlockType(bits=8.5, block=32, codes=range(-127, 128)),
    "q6_k": BlockType(bits=6.5625, block=16, codes=range(-32, 32), multiples=range(-128, 128)),
    "q5_k": BlockType(bits=5.5, block=32, codes=range(32), multiples=range(64)),
    "q5_0": BlockType(bits=5.5, block=32, codes=range(-16, 16)),
    "q4_k": BlockType(bits=4.5, block=32, codes=range(16), multiples=range(64)),
    "iq4_nl": BlockType(bits=4.5, block=32, codes=IQ4_CODES),
    "q4_0": BlockType(bits=4.5, block=32, codes=range(-8, 8)),
    "iq4_xs": BlockType(bits=4.25, block=32, codes=IQ4_CODES, multiples=range(-32, 32)),
    "mxfp4": BlockType(bits=4.25, block=32, codes=FP4_CODES, has_exponents=True),
    "iq3_s": _with_codebook(Codebook("iq3_s", divisor=1, has_even_signs=False), bits=3.4375, block=32),
    "q3_k": BlockType(bits=3.4375, block=16, codes=range(-4, 4), multiples=range(-32, 32)),
    "iq3_xxs": _with_codebook(Codebook("iq3_xxs", divisor=4, has_even_signs=True), bits=3.0625, block=32),
    "q2_k": BlockType(bits=2.625, block=16, codes=range(4), multiples=range(16)),
    "iq2_s": _with_codebook(Codebook("iq2_s", divisor=8, has_even_signs=False), bits=2.5625, block=16),
    "iq2_xs": _with_codebook(Codebook("iq2_xs", divisor=8, has_even_signs=True), bits=2.3125, block=16),
    "iq2_xxs": _with_codebook(Codebook("iq2_xxs", divisor=8, has_even_signs=True), bits=2.0625, block=32),
}
"""The larger types come first. Of two with the same size, the more exact one comes first."""

FORMAT_OF_TYPE = {name: name for name in TYPES} | {"mxfp4": "mxfp4-gguf"}
"""A user asks for each type by this name. `mxfp4` alone is the format of compressed-tensors."""
TYPE_OF_FORMAT = {format: name for name, format in FORMAT_OF_TYPE.items()}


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
    formats = [FORMAT_OF_TYPE[type] for type in possible]
    raise InputError(f"{matrix} {reason}. It can take: {', '.join([*formats, 'f16'])}.")
