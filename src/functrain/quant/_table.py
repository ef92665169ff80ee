"""The one table of number formats."""

from dataclasses import replace
from typing import Literal, NamedTuple, TypeAlias, get_args

from functrain.errors import require_among
from functrain.quant._block_types import TYPE_OF_FORMAT
from functrain.quant._blocks import BlockQuantizer
from functrain.quant._quantizer import Quantizer

Family: TypeAlias = Literal["llama.cpp", "server", "modelopt"]

DEFAULT_GROUP_SIZE = 128


class NumberFormat(NamedTuple):
    """A row of `FORMATS` says where a format comes from, and how it rounds a matrix."""

    family: Family
    """This is `llama.cpp` for GGUF's types, `server` for those of vLLM, and `modelopt` for Model Optimizer's."""
    quantizers: tuple[Quantizer, ...]
    """They apply in this order. The groups of int4 are listed with 128 inputs, and a model may get smaller ones."""


_INT4_GROUPS = Quantizer("int4", "group", DEFAULT_GROUP_SIZE)
_INT4_AWQ = Quantizer("int4", "group", DEFAULT_GROUP_SIZE, scaling="awq")
_INT8_ROWS = Quantizer("int8", "row")
_INT8_SMOOTHQUANT = Quantizer("int8", "row", scaling="smoothquant")
_INT8_INPUTS = Quantizer("int8", "input")
_FP8_TENSOR = Quantizer("fp8", "tensor")
_FP8_INPUTS = Quantizer("fp8", "input")

FORMATS: dict[str, NumberFormat] = {
    **{name: NumberFormat("llama.cpp", (BlockQuantizer(type),)) for name, type in TYPE_OF_FORMAT.items()},
    # These names are those of compressed-tensors. No scale serves two rows, so vLLM can fuse matrices as they are.
    "w4a16": NumberFormat("server", (_INT4_GROUPS,)),
    "w8a16": NumberFormat("server", (_INT8_ROWS,)),
    "fp8-dynamic": NumberFormat("server", (Quantizer("fp8", "row"), Quantizer("fp8", "token"))),
    "w8a8-dynamic": NumberFormat("server", (_INT8_ROWS, Quantizer("int8", "token"))),
    "INT8_DEFAULT_CFG": NumberFormat("modelopt", (_INT8_ROWS, _INT8_INPUTS)),
    "INT8_SMOOTHQUANT_CFG": NumberFormat("modelopt", (_INT8_SMOOTHQUANT, _INT8_INPUTS)),
    "FP8_DEFAULT_CFG": NumberFormat("modelopt", (_FP8_TENSOR, _FP8_INPUTS)),
    "INT4_AWQ_CFG": NumberFormat("modelopt", (_INT4_AWQ,)),
    "W4A8_AWQ_BETA_CFG": NumberFormat("modelopt", (_INT4_AWQ, _FP8_TENSOR, _FP8_INPUTS)),
}
"""This table maps the name of each number format to its `NumberFormat`."""


def format_names(family: Family) -> list[str]:
    """Return the names in `FORMATS` that belong to a `family`: `llama.cpp`, `server` or `modelopt`."""
    require_among("family of formats", family, get_args(Family))
    return [name for name, format in FORMATS.items() if format.family == family]


def quantizers_named(name: str, group_size: int = DEFAULT_GROUP_SIZE) -> tuple[Quantizer, ...]:
    """Return the quantizers of a format, with `group_size` inputs in each group of int4."""
    require_among("quantization format", name, FORMATS)
    family, quantizers = FORMATS[name]
    if family == "llama.cpp":  # the type fixes the size of its blocks
        return quantizers
    return tuple(replace(quantizer, group=group_size) if quantizer.group else quantizer for quantizer in quantizers)
