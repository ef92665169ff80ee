"""The weights of an MLX folder are read as plain ones, under the names that transformers has in memory."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from functrain import parallel
from functrain.errors import InputError, first_line
from functrain.io._layouts.carried import is_of_other_part
from functrain.io._quantized.floats import from_fp4
from functrain.io._quantized.mlx_names import from_mlx, has_converted_convolutions, joined, unconverted
from functrain.io._quantized.mlx_settings import family_obstacle
from functrain.io._quantized.packing import PlainWeights
from functrain.quant._grid_bytes import from_exponents, from_stream
from functrain.tree import Params

_MODES = ("affine", "mxfp4", "nvfp4")
_BITS = (2, 3, 4, 5, 6, 8)


def is_mlx(config: Mapping[str, Any]) -> bool:
    return isinstance(config.get("quantization"), dict) and "bits" in config["quantization"]


def require_readable_mlx(config: Mapping[str, Any]) -> None:
    """Raise unless dequantizing gives the weights that the config of this MLX folder means."""
    quantization = config["quantization"]
    obstacle = family_obstacle(config)
    for settings in [quantization, *(value for value in quantization.values() if isinstance(value, dict))]:
        if settings.get("mode", "affine") not in _MODES or settings.get("bits", 4) not in _BITS:
            obstacle = f"it has {settings.get('bits')} bits in the mode {settings.get('mode', 'affine')}"
        if settings.get("global_scale") or config.get("quantize_activations"):
            obstacle = "it has global scales, or rounds activations"
    if obstacle:
        raise InputError(f"This MLX folder cannot be read: {obstacle}. Name the model that it was made from.")


class MLXWeights(PlainWeights):
    """Towers are left out, since MLX has them in layouts of its own."""

    def __init__(self, stored: Params, config: Mapping[str, Any]) -> None:
        self._stored = stored
        self._config = config
        self._is_converted = has_converted_convolutions(stored)
        names = [name for name in stored if not is_of_other_part(name) and not self._is_beside_codes(name)]
        self._sources = from_mlx(names, config)

    def _is_beside_codes(self, name: str) -> bool:
        module, _, member = name.rpartition(".")
        return member in ("scales", "biases") and f"{module}.weight" in self._stored

    def __getitem__(self, name: str) -> Tensor:
        parts = [self._plain(stored_name) for stored_name in self._sources[name]]
        return joined(name, parts, self._config)

    def _plain(self, name: str) -> Tensor:
        tensor = self._stored[name]
        if tensor.dtype != torch.uint32:
            return unconverted(name, tensor, self._config) if self._is_converted else tensor
        try:
            return self._dequantized(name.removesuffix(".weight"))
        except (KeyError, RuntimeError, ValueError) as error:
            raise InputError(f"The quantized tensors of {name} do not fit together: {first_line(error)}.") from error

    def _dequantized(self, module: str) -> Tensor:
        settings = self._config["quantization"]
        if isinstance(settings.get(module), dict):
            settings = settings[module]
        words, scales = parallel.whole((self._stored[f"{module}.weight"], self._stored[f"{module}.scales"]))
        bits, group = settings["bits"], settings["group_size"]
        width = scales.shape[-1] * group
        if words.shape[:-1] != scales.shape[:-1] or words.shape[-1] * 32 != width * bits:
            raise ValueError(f"they do not hold {bits} bits in groups of {group}")
        stream = words.flatten(0, -2).view(torch.uint8)

        mode = settings.get("mode", "affine")
        if mode != "affine":
            scales = from_exponents(scales) if mode == "mxfp4" else scales.view(torch.float8_e4m3fn).float()
            return from_fp4(stream).view(*scales.shape, group).mul_(scales[..., None]).flatten(-2)
        biases = parallel.whole(self._stored[f"{module}.biases"])
        if self.part:
            numbers: Tensor = scales if self.part == "scales" else biases
            return numbers.repeat_interleave(group, -1)
        groups = from_stream(stream, bits, width).view(*scales.shape, group).float()
        return groups.mul_(scales.float()[..., None]).add_(biases.float()[..., None]).flatten(-2)

    def __contains__(self, name: object) -> bool:
        return name in self._sources

    def __iter__(self) -> Iterator[str]:
        return iter(self._sources)

    def __len__(self) -> int:
        return len(self._sources)
