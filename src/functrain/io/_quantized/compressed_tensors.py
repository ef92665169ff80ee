"""Weights in the compressed-tensors format are dequantized here, to the values that transformers computes with."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from functrain.io._quantized.codes import group_of_each_input, is_plain_float, unpacked
from functrain.io._quantized.floats import from_fp4
from functrain.quant._grid import MXFP4, NVFP4
from functrain.quant._grid_bytes import from_exponents
from functrain.tree import Params

_NUMBERS_BY_FORMAT = {
    "dense": ("int4", "int8", "float8"),
    "pack-quantized": ("int4", "int8"),
    "int-quantized": ("int8",),
    "float-quantized": ("float8",),
    "naive-quantized": ("int8", "float8"),
    "nvfp4-pack-quantized": ("float4",),
    "mxfp4-pack-quantized": ("float4",),
    "mixed-precision": ("int8", "float8"),
}
"""functrain reads these formats, each with these types of number."""
_STRATEGIES = ("tensor", "channel", "group", "tensor_group")


def obstacle(scheme: Mapping[str, Any]) -> str | None:
    """Name what this `quantization_config` has that cannot be read, if anything."""
    sparse_format = (scheme.get("sparsity_config") or {}).get("format", "dense")
    if sparse_format != "dense":
        return f"the format {sparse_format}"
    for name in ("kv_cache_scheme", "transform_config"):
        if scheme.get(name):
            return f"a {name}"
    for group in config_groups(scheme):
        weights = group.get("weights")
        if not weights or weights.get("dynamic"):
            return "a group with no stored scales for its weights"
        layout = _format_of(group, scheme)
        numbers = _NUMBERS_BY_FORMAT.get(layout, ())
        if _number_of(group) not in numbers or weights.get("strategy") not in _STRATEGIES:
            return f"{_number_of(group)} weights by {weights.get('strategy')} in the format {layout}"
    if _is_unrounded(scheme) and len({_number_of(group) for group in config_groups(scheme)}) > 1:
        return "weights that are yet to be rounded, to more than one type"
    return None


def dequantized(module: Params, scheme: Mapping[str, Any]) -> Tensor:
    """Return the weight that one module's tensors stand for."""
    if holds_fp4(module):
        return from_fp4(module["weight_packed"]).mul_(fp4_scales(module))
    zeros = module.get("weight_zero_point")
    if "weight" in module:
        stored = module["weight"]
    else:
        rows, width = module["weight_shape"].tolist()
        bits = 4 if module["weight_packed"].shape[1] == math.ceil(width / 8) else 8
        stored = unpacked(module["weight_packed"], bits)[:, :width] - 2 ** (bits - 1)
        if zeros is not None and zeros.dtype == torch.int32:  # Zero points are packed along the rows.
            zeros = unpacked(zeros.T, bits).T[:rows] - 2 ** (bits - 1)

    scales = torch.atleast_2d(module["weight_scale"])
    group_sizes = [group["weights"].get("group_size") for group in config_groups(scheme)]
    groups = group_of_each_input(module.get("weight_g_idx"), stored.shape[1], scales.shape[1], group_sizes)
    scale = scales[:, groups]
    zero = torch.zeros(()) if zeros is None else torch.atleast_2d(zeros.float())[:, groups]

    if is_plain_float(stored) and _is_unrounded(scheme):
        # transformers divides in the stored type, and that decides which way a near tie is rounded.
        stored = _rounded(stored / scale + zero.to(stored.dtype), _number_of(config_groups(scheme)[0]))
    elif is_plain_float(stored) and _holds_plain_weights(scheme):
        return stored
    return torch.mul(stored.float() - zero, scale.float())


def holds_fp4(module: Params) -> bool:
    return "weight_packed" in module and module["weight_packed"].dtype == torch.uint8


def fp4_scales(module: Params) -> Tensor:
    """Return the scale of each weight of a module in NVFP4 or MXFP4."""
    stored = module["weight_scale"]
    if stored.dtype == torch.uint8:
        return from_exponents(stored).repeat_interleave(MXFP4.group, 1)
    return (stored.float() / module["weight_global_scale"].float()).repeat_interleave(NVFP4.group, 1)


def config_groups(scheme: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """Return the settings of each set of modules that are quantized alike."""
    return list((scheme.get("config_groups") or {}).values())


def _format_of(group: Mapping[str, Any], scheme: Mapping[str, Any]) -> str:
    return str(group.get("format") or scheme.get("format") or "dense")


def _number_of(group: Mapping[str, Any]) -> str:
    """Return the type of the weights' codes, such as int4 or float8. The defaults are those of compressed-tensors."""
    return f"{group['weights'].get('type', 'int')}{group['weights'].get('num_bits', 8)}"


def _is_unrounded(scheme: Mapping[str, Any]) -> bool:
    """Tell whether the stored float weights have yet to be rounded.

    Until a model has been compressed, transformers rounds them in each forward pass.
    """
    return scheme.get("quantization_status") not in ("compressed", "decompressed")


def _holds_plain_weights(scheme: Mapping[str, Any]) -> bool:
    """Tell whether floats beside their scales are the weights themselves, and not codes in a wide type."""
    is_dense = any(_format_of(group, scheme) == "dense" for group in config_groups(scheme))
    return is_dense or scheme["quantization_status"] == "decompressed"


def _rounded(values: Tensor, number: str) -> Tensor:
    """Return the nearest codes of this type."""
    if number == "float8":
        largest = torch.finfo(torch.float8_e4m3fn).max
        return values.clamp(-largest, largest).to(torch.float8_e4m3fn)
    half = 2 ** (int(number.removeprefix("int")) - 1)
    return values.clamp(-half, half - 1).round()
