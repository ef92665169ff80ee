"""GPTQ and AWQ store a matrix as (inputs, outputs). GPTQ packs codes along the inputs, and AWQ along the outputs."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from functrain.io._quantized.codes import group_of_each_input, unpacked
from functrain.tree import Params

_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # Each of a word's eight outputs stands at this place in it.


def obstacle(scheme: Mapping[str, Any]) -> str | None:
    """Name what this `quantization_config` has that cannot be read, if anything."""
    bits = scheme.get("bits", 4)
    if scheme["quant_method"] == "gptq":
        if scheme.get("dynamic"):
            return "settings that differ by module, under dynamic"
        if scheme.get("pack_dtype", "int32") != "int32":
            return f"codes that are packed in {scheme['pack_dtype']}"
        layout = _gptq_format(scheme)
        is_readable = bits in (2, 4, 8) and layout in ("gptq", "gptq_v2")
    else:
        layout = str(scheme.get("version") or scheme.get("format") or "gemm").lower()
        is_readable = bits == 4 and layout == "gemm"
    return None if is_readable else f"{bits} bits in the {layout} format"


def dequantized(module: Params, scheme: Mapping[str, Any]) -> Tensor:
    """Return the weight that one module's tensors stand for, as (inputs, outputs)."""
    if scheme["quant_method"] == "awq":
        codes = _unpacked_awq(module["qweight"])
        zeros = _unpacked_awq(module["qzeros"])
    else:
        bits = scheme.get("bits", 4)
        codes = unpacked(module["qweight"].T, bits).T
        zeros = _gptq_zeros(unpacked(module["qzeros"], bits), bits, scheme)
    scales = module["scales"].float()
    groups = group_of_each_input(module.get("g_idx"), len(codes), len(scales), [scheme.get("group_size")])
    return torch.mul(codes - zeros[groups], scales[groups])


def _gptq_format(scheme: Mapping[str, Any]) -> str:
    """Return the checkpoint's format, from the same two keys as transformers and in the same order."""
    return str(scheme.get("checkpoint_format") or scheme.get("format") or "gptq").lower()


def _gptq_zeros(stored: Tensor, bits: int, scheme: Mapping[str, Any]) -> Tensor:
    """Return the true zero points. The `gptq` format stores each one minus 1, and `gptq_v2` stores it unchanged."""
    middle = 2 ** (bits - 1)
    # Tools mislabel the format. But a symmetric grid has its zero in the middle, whichever way that was stored.
    if scheme.get("sym", True) and ((stored == middle).all() or (stored == middle - 1).all()):
        return torch.full_like(stored, middle)
    return stored if _gptq_format(scheme) == "gptq_v2" else torch.remainder(stored + 1, 2**bits)


def _unpacked_awq(words: Tensor) -> Tensor:
    by_word = torch.unflatten(unpacked(words, 4), 1, (-1, 8))
    return by_word[..., _AWQ_PLACES].flatten(1)
