"""Plain weights from those of a quantized folder: compressed-tensors, GPTQ and AWQ."""

import logging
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

_BESIDE = r"\.(weight_(scale|shape|zero_point|g_idx)|input_(scale|zero_point)|qzeros|scales|g_idx)$"
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # where each of a word's eight outputs stands in it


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
    method, bits = scheme.get("quant_method"), scheme.get("bits", 4)
    if method == "gptq":
        layout = scheme.get("checkpoint_format", "gptq")
        plain = bits in (2, 4, 8) and layout in ("gptq", "gptq_v2") and not scheme.get("dynamic")
        return None if plain and scheme.get("pack_dtype", "int32") == "int32" else f"{bits} bits in the {layout} format"
    if method == "awq":
        layout = str(scheme.get("version") or scheme.get("format") or "gemm").lower()
        return None if bits == 4 and layout == "gemm" else f"{bits} bits in the {layout} format"
    if method != "compressed-tensors":
        return f"quant_method = {method!r}"
    if (layout := (scheme.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        return f"the format {layout}"
    for name in filter(scheme.get, ("kv_cache_scheme", "transform_config")):
        return f"a {name}"
    for group in (scheme.get("config_groups") or {}).values():
        kind, layout = group.get("weights") or {}, group.get("format") or scheme.get("format", "")
        number, packed = f"{kind.get('type')}{kind.get('num_bits')}", layout == "pack-quantized"
        known = number in ("int4", "int8") if packed else number in ("int8", "float8") and "pack" not in layout
        if not known or kind.get("strategy") not in ("tensor", "channel", "group"):
            return f"{number} weights by {kind.get('strategy')} in the format {layout}"
    return None


def tell_of(scheme: Mapping[str, Any]) -> None:
    groups = (scheme.get("config_groups") or {}).values()
    if groups or scheme["quant_method"] != "compressed-tensors":
        inputs = " Its inputs are no longer rounded." * any(group.get("input_activations") for group in groups)
        log.info(f"The model's weights were quantized by another tool, and are dequantized here.{inputs}")


class Dequantized(Mapping[str, Tensor]):
    """Hugging Face weights from compressed ones, each made when it is asked for."""

    def __init__(self, stored: Params, scheme: Mapping[str, Any], transposed: bool = False) -> None:
        """`transposed` says that the family stores its matrices as (in, out)."""
        self._stored, self._scheme, self._transposed = stored, scheme, transposed
        names = (re.sub(r"\.(weight_packed|qweight)$", ".weight", x) for x in stored if not re.search(_BESIDE, x))
        self._names = dict.fromkeys(names)

    def __getitem__(self, name: str) -> Tensor:
        prefix = name.removesuffix("weight")
        if f"{prefix}qweight" not in self._stored and f"{name}_scale" not in self._stored:
            return self._stored[name]
        own = parallel.whole({k.removeprefix(prefix): x for k, x in self._stored.items() if k.startswith(prefix)})
        try:
            return self._gptq_or_awq(own) if "qweight" in own else _compressed_tensors(own, self._scheme)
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

    def _gptq_or_awq(self, own: Params) -> Tensor:
        """Both store (inputs, outputs). GPTQ packs the codes along the inputs, and AWQ along the outputs."""
        bits, scales = self._scheme["bits"], own["scales"].float()
        if self._scheme["quant_method"] == "awq":
            codes, zeros = (_unpacked(own[x], 4).unflatten(1, (-1, 8))[..., _AWQ_PLACES] for x in ("qweight", "qzeros"))
            codes, zeros = codes.flatten(1), zeros.flatten(1)
        else:
            codes, zeros = _unpacked(own["qweight"].T, bits).T, _unpacked(own["qzeros"], bits)
            if self._scheme.get("checkpoint_format") != "gptq_v2":  # the first format stores each zero less 1
                zeros = (zeros + 1) % 2**bits
        size = self._scheme.get("group_size", -1)
        groups = own.get("g_idx", torch.arange(len(codes)) // (size if size > 0 else len(codes))).long()
        weight = torch.mul(codes - zeros[groups], scales[groups])
        return weight if self._transposed else weight.T


def _unpacked(words: Tensor, bits: int) -> Tensor:
    return torch.flatten(words[..., None] >> shifts(bits) & 2**bits - 1, 1)


def _compressed_tensors(own: Params, scheme: Mapping[str, Any]) -> Tensor:
    codes, scale, zeros = own.get("weight"), torch.atleast_2d(own["weight_scale"].float()), own.get("weight_zero_point")
    if codes is None:
        rows, width = own["weight_shape"].tolist()
        bits = 4 if own["weight_packed"].shape[1] == -(-width // 8) else 8
        codes = _unpacked(own["weight_packed"], bits)[:, :width] - 2 ** (bits - 1)
        if zeros is not None and zeros.dtype == torch.int32:  # packed along the rows
            zeros = _unpacked(zeros.T, bits).T[:rows] - 2 ** (bits - 1)
    width = codes.shape[1]
    sizes = ((group.get("weights") or {}).get("group_size") for group in (scheme.get("config_groups") or {}).values())
    size = next((n for n in sizes if n and -(-width // n) == scale.shape[1]), -(-width // scale.shape[1]))
    groups = own.get("weight_g_idx", torch.arange(width) // size).long()
    codes = codes.float() if zeros is None else codes.float() - torch.atleast_2d(zeros.float())[:, groups]
    return torch.mul(codes, scale[:, groups])
