"""The one table of number formats."""

from dataclasses import replace
from typing import Literal, NamedTuple, TypeAlias, get_args

from functrain.errors import require_among
from functrain.quant._block_types import TYPE_OF_FORMAT
from functrain.quant._blocks import BlockQuantizer
from functrain.quant._grid import MXFP4, NVFP4, Grid
from functrain.quant._quantizer import Quantizer

Family: TypeAlias = Literal["llama.cpp", "server", "mlx", "modelopt"]

DEFAULT_GROUP_SIZE = 128
MLX_GROUP_SIZE = 64


class NumberFormat(NamedTuple):
    """A row of `FORMATS` says where a format comes from, and how it rounds a matrix."""

    family: Family
    """This is `llama.cpp` for GGUF's types, `server` for vLLM's, `mlx` for MLX's, or `modelopt` for Model Optimizer."""
    quantizers: tuple[Quantizer, ...]
    """They apply in this order. A model may get smaller groups than are listed for int4 and for MLX's types."""


_INT4_GROUPS = Quantizer("int4", "group", DEFAULT_GROUP_SIZE)
_INT4_AWQ = Quantizer("int4", "group", DEFAULT_GROUP_SIZE, scaling="awq")
_INT8_ROWS = Quantizer("int8", "row")
_INT8_SMOOTHQUANT = Quantizer("int8", "row", scaling="smoothquant")
_INT8_INPUTS = Quantizer("int8", "input")
_FP8_TENSOR = Quantizer("fp8", "tensor")
_FP8_INPUTS = Quantizer("fp8", "input")
_MLX_GRIDS = [
    Grid(f"mlx-{bits}", tuple(range(2**bits)), group=MLX_GROUP_SIZE, offsets=True) for bits in (2, 3, 4, 5, 6, 8)
]

FORMATS: dict[str, NumberFormat] = {
    **{name: NumberFormat("llama.cpp", (BlockQuantizer(type),)) for name, type in TYPE_OF_FORMAT.items()},
    # These names are those of compressed-tensors. vLLM can fuse their matrices as they are.
    "w4a16": NumberFormat("server", (_INT4_GROUPS,)),
    "w8a16": NumberFormat("server", (_INT8_ROWS,)),
    "fp8-dynamic": NumberFormat("server", (Quantizer("fp8", "row"), Quantizer("fp8", "token"))),
    "w8a8-dynamic": NumberFormat("server", (_INT8_ROWS, Quantizer("int8", "token"))),
    "nvfp4": NumberFormat("server", (NVFP4,)),
    "mxfp4": NumberFormat("server", (MXFP4,)),
    **{grid.number: NumberFormat("mlx", (grid,)) for grid in _MLX_GRIDS},
    "INT8_DEFAULT_CFG": NumberFormat("modelopt", (_INT8_ROWS, _INT8_INPUTS)),
    "INT8_SMOOTHQUANT_CFG": NumberFormat("modelopt", (_INT8_SMOOTHQUANT, _INT8_INPUTS)),
    "FP8_DEFAULT_CFG": NumberFormat("modelopt", (_FP8_TENSOR, _FP8_INPUTS)),
    "INT4_AWQ_CFG": NumberFormat("modelopt", (_INT4_AWQ,)),
    "W4A8_AWQ_BETA_CFG": NumberFormat("modelopt", (_INT4_AWQ, _FP8_TENSOR, _FP8_INPUTS)),
}
"""This table maps the name of each number format to its `NumberFormat`."""


def format_names(family: Family) -> list[str]:
    """Return the names in `FORMATS` that belong to a `family`: `llama.cpp`, `server`, `mlx` or `modelopt`."""
    require_among("family of formats", family, get_args(Family))
    return [name for name, format in FORMATS.items() if format.family == family]


def quantizers_named(name: str, group_size: int = DEFAULT_GROUP_SIZE) -> tuple[Quantizer, ...]:
    """Return the quantizers of a format, with `group_size` inputs in each group of int4. MLX's get 64 or 32."""
    require_among("quantization format", name, FORMATS)
    family, quantizers = FORMATS[name]
    if family == "mlx":
        group_size = MLX_GROUP_SIZE if group_size % MLX_GROUP_SIZE == 0 else MLX_GROUP_SIZE // 2
    elif family == "llama.cpp" or isinstance(quantizers[0], Grid):  # the type fixes the size of its blocks
        return quantizers
    return tuple(replace(quantizer, group=group_size) if quantizer.group else quantizer for quantizer in quantizers)


def family_of_grid(overlay: object) -> Family | None:
    """Return the family whose runtimes know this `Grid`. It is None for a user's own, and for any other overlay."""
    if not isinstance(overlay, Grid) or overlay.number not in FORMATS:
        return None
    is_listed = (overlay,) == quantizers_named(overlay.number, overlay.group)
    return FORMATS[overlay.number].family if is_listed else None


def is_users_grid(overlay: object) -> bool:
    """Tell whether this is a `Grid` that no other program knows."""
    return isinstance(overlay, Grid) and family_of_grid(overlay) is None
