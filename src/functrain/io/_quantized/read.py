"""The weights of a quantized folder are read as plain ones, from compressed-tensors, GPTQ, AWQ, FP8, MXFP4 or MLX."""

import logging
import re
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

from functrain import parallel
from functrain.errors import InputError, first_line
from functrain.io._quantized import compressed_tensors, floats, gptq_awq
from functrain.io._quantized.codes import is_plain_float
from functrain.io._quantized.mlx_read import MLXWeights, is_mlx
from functrain.io._quantized.packing import PlainWeights
from functrain.tree import Params

log = logging.getLogger("functrain")

_CODES = ("weight", "weight_packed", "qweight")
_PACKED_CODES = re.compile(r"\.(weight_packed|qweight)$")
_BESIDE_THE_CODES = re.compile(
    r"weight_(scale|global_scale|shape|zero_point|g_idx)|(in|out)put_(scale|global_scale|zero_point)"
    r"|activation_scale|qzeros|scales|g_idx"
)
_BESIDE_SMALL_FLOATS = re.compile(r"_(scale_inv|activation_scale|scales)$")


def require_readable(scheme: Any) -> None:
    """Raise unless dequantizing gives the weights that this `quantization_config` means."""
    try:
        obstacle = _obstacle(scheme)
    except (AttributeError, TypeError):
        obstacle = "values of the wrong kind"
    if obstacle:
        raise InputError(
            f"The model's quantization_config has {obstacle}, which functrain does not implement. It reads GPTQ, AWQ, "
            "FP8, MXFP4, MLX, and compressed-tensors with int4, int8, fp8 or fp4 weights. Name the model that it was "
            "made from."
        )


def _obstacle(scheme: Mapping[str, Any]) -> str | None:
    method = scheme.get("quant_method")
    if method == "compressed-tensors":
        return compressed_tensors.obstacle(scheme)
    if method in ("gptq", "awq"):
        return gptq_awq.obstacle(scheme)
    return None if method in ("fp8", "mxfp4") else f"quant_method = {method!r}"


def log_dequantizing(scheme: Mapping[str, Any]) -> None:
    groups = compressed_tensors.config_groups(scheme)
    if scheme.get("quant_method") == "compressed-tensors" and not groups:  # The model is only sparse.
        return
    message = "The model's weights were quantized by another tool, and are dequantized here."
    rounds_activations = any(group.get("input_activations") or group.get("output_activations") for group in groups)
    if rounds_activations or scheme.get("quant_method") == "fp8":
        message += " Its activations are no longer rounded."
    log.info(message)


def plain_weights(stored: Params, config: Mapping[str, Any], transposed: bool = False) -> PlainWeights:
    """Return the weights of a folder with this config. `transposed` says that its matrices are (in, out)."""
    if is_mlx(config):
        return MLXWeights(stored, config)
    return Dequantized(stored, config.get("quantization_config") or {}, transposed)


class Dequantized(PlainWeights):
    """These are the weights of any folder but MLX's."""

    def __init__(self, stored: Params, scheme: Mapping[str, Any], transposed: bool = False) -> None:
        """`transposed` says that the family stores its matrices as (in, out)."""
        self._stored = stored
        self._scheme = scheme
        self._transposed = transposed
        self._modules: dict[str, Params] = {}
        for name, tensor in stored.items():
            module, _, member = name.rpartition(".")
            self._modules.setdefault(module, {})[member] = tensor
        self._names = dict.fromkeys(self._plain_name(name) for name in stored if not self._is_beside_codes(name))

    def _plain_name(self, name: str) -> str:
        stem = name.removesuffix("_blocks")
        return stem if f"{stem}_scales" in self._stored else _PACKED_CODES.sub(".weight", name)

    def _is_beside_codes(self, name: str) -> bool:
        module, _, member = name.rpartition(".")
        if _BESIDE_THE_CODES.fullmatch(member):
            return any(codes in self._modules[module] for codes in _CODES)
        stem = _BESIDE_SMALL_FLOATS.sub("", name)
        return stem != name and (f"{stem}_blocks" in self._stored or bool(self._scheme and stem in self._stored))

    def methods(self, name: str) -> tuple[str, ...]:
        if name.endswith("weight") and f"{name.removesuffix('weight')}qweight" in self._stored:
            return ("gptq", "awq")
        if name.endswith("weight") and f"{name}_scale" in self._stored:
            return ("compressed-tensors",)
        if f"{name}_scale_inv" in self._stored and f"{name}_scale_inv" not in self._names:
            return ("fp8",)
        return ("mxfp4",) if name not in self._stored and f"{name}_blocks" in self._stored else ()

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._names:
            raise KeyError(name)
        methods = self.methods(name)
        if not methods:
            # Other tensors than weights may well hold integers, as a module's buffers do.
            if name not in self._stored or (name.endswith("weight") and not is_plain_float(self._stored[name])):
                raise InputError(f"{name} holds quantized codes, and the weights lack its scales, {name}_scale.")
            return self._stored[name]
        if self._scheme.get("quant_method") not in methods:
            raise InputError(f"{name} is quantized, and the config has no quantization_config for {methods[0]}.")
        try:
            return self._dequantized(name, self._scheme["quant_method"])
        except (KeyError, IndexError, RuntimeError, ValueError) as error:
            raise InputError(f"The quantized tensors of {name} do not fit together: {first_line(error)}.") from error

    def _dequantized(self, name: str, method: str) -> Tensor:
        if method == "mxfp4":
            return floats.from_mxfp4(*parallel.whole((self._stored[f"{name}_blocks"], self._stored[f"{name}_scales"])))
        if method == "fp8":
            codes, scales = parallel.whole((self._stored[name], self._stored[f"{name}_scale_inv"]))
            return floats.from_fp8(codes, scales, self._scheme)
        module = parallel.whole(self._modules[name.rpartition(".")[0]])
        if self.part == "scales" and compressed_tensors.holds_fp4(module):
            return compressed_tensors.fp4_scales(module)
        if method == "compressed-tensors":
            return compressed_tensors.dequantized(module, self._scheme)
        weight = gptq_awq.dequantized(module, self._scheme)
        return weight if self._transposed else weight.T

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        """GPTQ's tools give every matrix a bias. Those that are all zeros are left out."""
        for name in self._names:
            is_bias_of_packed_matrix = name.removesuffix("bias") + "qweight" in self._stored
            if not is_bias_of_packed_matrix or self._stored[name].any():
                yield name

    def __len__(self) -> int:
        return sum(1 for _ in self)
