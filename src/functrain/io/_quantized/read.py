"""The weights of a quantized folder are read as plain ones, from compressed-tensors, GPTQ or AWQ."""

import logging
import re
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

from functrain import parallel
from functrain.errors import InputError, first_line
from functrain.io._quantized import compressed_tensors, gptq_awq
from functrain.io._quantized.codes import is_plain_float
from functrain.tree import Params

log = logging.getLogger("functrain")

_PACKED_CODES = re.compile(r"\.(weight_packed|qweight)$")
_BESIDE_THE_CODES = re.compile(
    r"\.(weight_(scale|shape|zero_point|g_idx)|(in|out)put_(scale|zero_point)|qzeros|scales|g_idx)$"
)


def require_readable(scheme: Any) -> None:
    """Raise unless dequantizing gives the weights that this `quantization_config` means."""
    try:
        obstacle = _obstacle(scheme)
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
        return compressed_tensors.obstacle(scheme)
    if method in ("gptq", "awq"):
        return gptq_awq.obstacle(scheme)
    return f"quant_method = {method!r}"


def log_dequantizing(scheme: Mapping[str, Any]) -> None:
    groups = compressed_tensors.config_groups(scheme)
    if scheme["quant_method"] == "compressed-tensors" and not groups:  # The model is only sparse.
        return
    message = "The model's weights were quantized by another tool, and are dequantized here."
    if any(group.get("input_activations") or group.get("output_activations") for group in groups):
        message += " Its activations are no longer rounded."
    log.info(message)


class Dequantized(Mapping[str, Tensor]):
    """It maps Hugging Face's names to plain weights. Each is dequantized when it is asked for."""

    def __init__(self, stored: Params, scheme: Mapping[str, Any], transposed: bool = False) -> None:
        """`transposed` says that the family stores its matrices as (in, out)."""
        self._stored = stored
        self._scheme = scheme
        self._transposed = transposed
        names = [name for name in stored if not _BESIDE_THE_CODES.search(name)]
        self._names = dict.fromkeys(_PACKED_CODES.sub(".weight", name) for name in names)

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._names:
            raise KeyError(name)
        prefix = name.removesuffix("weight")
        is_gptq_or_awq = f"{prefix}qweight" in self._stored
        if not is_gptq_or_awq and f"{name}_scale" not in self._stored:
            if name not in self._stored or not is_plain_float(self._stored[name]):
                raise InputError(f"{name} holds quantized codes, and the weights lack its scales, {name}_scale.")
            return self._stored[name]

        methods = ("gptq", "awq") if is_gptq_or_awq else ("compressed-tensors",)
        if self._scheme.get("quant_method") not in methods:
            raise InputError(f"{name} is quantized, and the config has no quantization_config for {methods[0]}.")
        module = {key.removeprefix(prefix): tensor for key, tensor in self._stored.items() if key.startswith(prefix)}
        module = parallel.whole(module)
        try:
            if not is_gptq_or_awq:
                return compressed_tensors.dequantized(module, self._scheme)
            weight = gptq_awq.dequantized(module, self._scheme)
        except (KeyError, IndexError, RuntimeError, ValueError) as error:
            raise InputError(f"The quantized tensors of {name} do not fit together: {first_line(error)}.") from error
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
