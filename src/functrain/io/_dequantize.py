"""Plain weights from those of a quantized folder: compressed-tensors, GPTQ and AWQ."""

import logging
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from functrain import parallel
from functrain.errors import InputError, first_line
from functrain.io._quantized import shifts
from functrain.tree import Params

log = logging.getLogger("functrain")

_BESIDE = r"\.(weight_(scale|shape|zero_point|g_idx)|(in|out)put_(scale|zero_point)|qzeros|scales|g_idx)$"
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # where each of a word's eight outputs stands in it
_NUMBERS_BY_FORMAT = {
    "dense": ("int4", "int8", "float8"),
    "pack-quantized": ("int4", "int8"),
    "int-quantized": ("int8",),
    "float-quantized": ("float8",),
    "naive-quantized": ("int8", "float8"),
    "mixed-precision": ("int8", "float8"),
}
"""The formats of compressed-tensors that we read."""


def require_readable(scheme: Any, ours: bool) -> None:
    """Raise unless dequantizing gives the weights that this `quantization_config` means."""
    try:
        obstacle = None if ours else _obstacle(scheme)
    except (AttributeError, TypeError):
        obstacle = "values of the wrong kind"
    if obstacle:
        raise InputError(
            f"The model's quantization_config has {obstacle}, which functrain does not implement. It reads GPTQ, AWQ, "
            "and compressed-tensors with int4, int8 or fp8 weights. Name the model that it was made from."
        )


def _obstacle(scheme: Mapping[str, Any]) -> str | None:
    method = scheme.get("quant_method")
    if method == "compressed-tensors":
        return _compressed_tensors_obstacle(scheme)
    bits = scheme.get("bits", 4)
    if method == "gptq":
        if scheme.get("dynamic"):
            return "settings that differ by module, under dynamic"
        if scheme.get("pack_dtype", "int32") != "int32":
            return f"codes that are packed in {scheme['pack_dtype']}"
        layout = _gptq_format(scheme)
        is_readable = bits in (2, 4, 8) and layout in ("gptq", "gptq_v2")
    elif method == "awq":
        layout = str(scheme.get("version") or scheme.get("format") or "gemm").lower()
        is_readable = bits == 4 and layout == "gemm"
    else:
        return f"quant_method = {method!r}"
    return None if is_readable else f"{bits} bits in the {layout} format"


def _gptq_format(scheme: Mapping[str, Any]) -> str:
    """transformers reads it under two names, and this order."""
    return str(scheme.get("checkpoint_format") or scheme.get("format") or "gptq").lower()


def _compressed_tensors_obstacle(scheme: Mapping[str, Any]) -> str | None:
    sparse_format = (scheme.get("sparsity_config") or {}).get("format", "dense")
    if sparse_format != "dense":
        return f"the format {sparse_format}"
    for name in ("kv_cache_scheme", "transform_config"):
        if scheme.get(name):
            return f"a {name}"
    for group in _groups(scheme):
        weights = group.get("weights")
        if not weights or weights.get("dynamic"):
            return "a group with no stored scales for its weights"
        layout = _format_of(group, scheme)
        numbers = _NUMBERS_BY_FORMAT.get(layout, ())
        if _number_of(group) not in numbers or weights.get("strategy") not in ("tensor", "channel", "group"):
            return f"{_number_of(group)} weights by {weights.get('strategy')} in the format {layout}"
    if _is_unrounded(scheme) and len({_number_of(group) for group in _groups(scheme)}) > 1:
        return "weights that are yet to be rounded, to more than one type"
    return None


def _groups(scheme: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    return list((scheme.get("config_groups") or {}).values())


def _format_of(group: Mapping[str, Any], scheme: Mapping[str, Any]) -> str:
    return str(group.get("format") or scheme.get("format") or "dense")


def _number_of(group: Mapping[str, Any]) -> str:
    """Such as int4 or float8. The defaults are those of compressed-tensors."""
    return f"{group['weights'].get('type', 'int')}{group['weights'].get('num_bits', 8)}"


def _is_unrounded(scheme: Mapping[str, Any]) -> bool:
    """Until a model has been compressed, transformers rounds its float weights in each forward pass."""
    return scheme.get("quantization_status") not in ("compressed", "decompressed")


def tell_of(scheme: Mapping[str, Any]) -> None:
    groups = _groups(scheme)
    if scheme["quant_method"] == "compressed-tensors" and not groups:  # it is only sparse
        return
    message = "The model's weights were quantized by another tool, and are dequantized here."
    if any(group.get("input_activations") or group.get("output_activations") for group in groups):
        message += " Its activations are no longer rounded."
    log.info(message)


class Dequantized(Mapping[str, Tensor]):
    """Hugging Face weights from compressed ones, each made when it is asked for."""

    def __init__(self, stored: Params, scheme: Mapping[str, Any], transposed: bool = False) -> None:
        """`transposed` says that the family stores its matrices as (in, out)."""
        self._stored, self._scheme, self._transposed = stored, scheme, transposed
        names = (re.sub(r"\.(weight_packed|qweight)$", ".weight", x) for x in stored if not re.search(_BESIDE, x))
        self._names = dict.fromkeys(names)

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._names:
            raise KeyError(name)
        prefix = name.removesuffix("weight")
        is_gptq_or_awq = f"{prefix}qweight" in self._stored
        if not is_gptq_or_awq and f"{name}_scale" not in self._stored:
            if name not in self._stored or not _is_plain_float(self._stored[name]):
                raise InputError(f"{name} holds quantized codes, and the weights lack its scales, {name}_scale.")
            return self._stored[name]
        methods = ("gptq", "awq") if is_gptq_or_awq else ("compressed-tensors",)
        if self._scheme.get("quant_method") not in methods:
            raise InputError(f"{name} is quantized, and the config has no quantization_config for {methods[0]}.")
        module = {key.removeprefix(prefix): tensor for key, tensor in self._stored.items() if key.startswith(prefix)}
        module = parallel.whole(module)
        try:
            return self._gptq_or_awq(module) if is_gptq_or_awq else _compressed_tensors(module, self._scheme)
        except (KeyError, IndexError, RuntimeError, ValueError) as error:
            raise InputError(f"The quantized tensors of {name} do not fit together: {first_line(error)}.") from error

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        """Without the biases of zeros that GPTQ's tools give every matrix."""
        for name in self._names:
            if name.removesuffix("bias") + "qweight" not in self._stored or self._stored[name].any():
                yield name

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def _gptq_or_awq(self, module: Params) -> Tensor:
        """Both store (inputs, outputs). GPTQ packs the codes along the inputs, and AWQ along the outputs."""
        if self._scheme["quant_method"] == "awq":
            codes = _unpacked_awq(module["qweight"])
            zeros = _unpacked_awq(module["qzeros"])
        else:
            bits = self._scheme.get("bits", 4)
            codes = _unpacked(module["qweight"].T, bits).T
            zeros = _gptq_zeros(_unpacked(module["qzeros"], bits), bits, self._scheme)
        scales = module["scales"].float()
        groups = _group_of_each_input(module.get("g_idx"), len(codes), len(scales), [self._scheme.get("group_size")])
        weight = torch.mul(codes - zeros[groups], scales[groups])
        return weight if self._transposed else weight.T


def _is_plain_float(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.itemsize > 1


def _unpacked(words: Tensor, bits: int) -> Tensor:
    return torch.flatten(words[..., None] >> shifts(bits) & 2**bits - 1, 1)


def _unpacked_awq(words: Tensor) -> Tensor:
    by_word = torch.unflatten(_unpacked(words, 4), 1, (-1, 8))
    return by_word[..., _AWQ_PLACES].flatten(1)


def _gptq_zeros(stored: Tensor, bits: int, scheme: Mapping[str, Any]) -> Tensor:
    """The first format stores each zero point less 1, and the second stores it as it is."""
    middle = 2 ** (bits - 1)
    # Tools mislabel the format. But a symmetric grid has its zero in the middle, whichever way that was stored.
    if scheme.get("sym", True) and ((stored == middle).all() or (stored == middle - 1).all()):
        return torch.full_like(stored, middle)
    return stored if _gptq_format(scheme) == "gptq_v2" else torch.remainder(stored + 1, 2**bits)


def _group_of_each_input(stored: Tensor | None, inputs: int, groups: int, group_sizes: list[Any]) -> Tensor:
    """Without a `stored` order the groups are runs of inputs. The last may be short, so the config has their size."""
    if stored is not None and (stored >= 0).all():  # -1 stands for no order
        return stored.long()
    fitting = [size for size in group_sizes if isinstance(size, int) and size > 0 and -(-inputs // size) == groups]
    size = fitting[0] if fitting else math.ceil(inputs / groups)
    return torch.floor_divide(torch.arange(inputs), size)


def _compressed_tensors(module: Params, scheme: Mapping[str, Any]) -> Tensor:
    zeros = module.get("weight_zero_point")
    if "weight" in module:
        stored = module["weight"]
    else:
        rows, width = module["weight_shape"].tolist()
        bits = 4 if module["weight_packed"].shape[1] == math.ceil(width / 8) else 8
        stored = _unpacked(module["weight_packed"], bits)[:, :width] - 2 ** (bits - 1)
        if zeros is not None and zeros.dtype == torch.int32:  # packed along the rows
            zeros = _unpacked(zeros.T, bits).T[:rows] - 2 ** (bits - 1)

    scales = torch.atleast_2d(module["weight_scale"])
    group_sizes = [group["weights"].get("group_size") for group in _groups(scheme)]
    groups = _group_of_each_input(module.get("weight_g_idx"), stored.shape[1], scales.shape[1], group_sizes)
    scale = scales[:, groups]
    zero = torch.zeros(()) if zeros is None else torch.atleast_2d(zeros.float())[:, groups]

    if _is_plain_float(stored) and _is_unrounded(scheme):
        # In the stored type, as transformers divides, since that decides which way a near tie is rounded.
        stored = _rounded(stored / scale + zero.to(stored.dtype), _number_of(_groups(scheme)[0]))
    elif _is_plain_float(stored) and _holds_plain_weights(scheme):
        return stored
    return torch.mul(stored.float() - zero, scale.float())


def _holds_plain_weights(scheme: Mapping[str, Any]) -> bool:
    """Whether floats beside their scales are the weights themselves, and not codes in a wide type."""
    is_dense = any(_format_of(group, scheme) == "dense" for group in _groups(scheme))
    return is_dense or scheme["quantization_status"] == "decompressed"


def _rounded(values: Tensor, number: str) -> Tensor:
    """Return the nearest codes of this type."""
    if number == "float8":
        largest = torch.finfo(torch.float8_e4m3fn).max
        return values.clamp(-largest, largest).to(torch.float8_e4m3fn)
    half = 2 ** (int(number.removeprefix("int")) - 1)
    return values.clamp(-half, half - 1).round()
