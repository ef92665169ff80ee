"""A file in one of the decoder's architectures is read from its metadata alone, whoever wrote it."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import gguf
import torch
from torch import Tensor

from functrain import axes, limits, models
from functrain.errors import InputError
from functrain.io._gguf.architecture import (
    ARCHITECTURES,
    RELU_SHARPNESS,
    Architecture,
    file_shape,
    interleave,
    interleaved_modules,
    tensor_names,
)
from functrain.io._gguf.header import StoredTensor
from functrain.io._gguf.read_layout import Module
from functrain.io._gguf.read_settings import Settings
from functrain.io._gguf.read_vocabulary import special_ids
from functrain.models import Decoder
from functrain.models._decoder.config import fresh_sizes
from functrain.quant import BlockQuantizer
from functrain.quant._block_types import TYPES
from functrain.quant._packing import unpacked_scales
from functrain.tree import Params


class DecoderReader:
    """It has the file's Hugging Face `config`, and its `model`."""

    def __init__(self, file: Path, fields: Mapping[str, Any], tensors: Mapping[str, StoredTensor]) -> None:
        self._file = file
        self._tensors = tensors
        self._architecture = _architecture_in(file, fields)

        name = self._architecture.name
        settings = {key.removeprefix(f"{name}."): value for key, value in fields.items()}
        self._settings = Settings(name, settings, self._tensors.__contains__, self._values, self._not_implemented)
        layers = settings.get("block_count")
        if isinstance(layers, int) and layers > limits.LAYERS:
            raise InputError(f"{file} claims {layers:,} layers, and the limit is {limits.LAYERS:,}.")
        try:
            vocab = self._tensors["token_embd.weight"].shape[0]
            self.config = special_ids(fields) | {"vocab_size": vocab} | self._settings.config()
        except (KeyError, TypeError, ZeroDivisionError) as error:
            raise InputError(f"{file} is damaged: it lacks a sound value for {error}.") from error

    @cached_property
    def model(self) -> Decoder:
        return models.decoder(self.config)

    def _axis_sizes(self, model: Decoder) -> dict[str, int]:
        size_of = fresh_sizes(model.config)
        for layer, (mlp, heads, kv_heads) in enumerate(zip(*self._settings.layer_sizes(), strict=False)):
            if not model.routers:
                size_of[f"mlp.{layer}"] = mlp
            size_of[f"kv_heads.{layer}"] = kv_heads
            size_of[f"group.{layer}"] = heads // kv_heads
        return size_of

    def modules(self, meta: bool) -> Iterator[Module]:
        """Yield each of the decoder's modules, and then raise if the file has a tensor that none of them took."""
        model = self.model
        size_of = self._axis_sizes(model)
        interleaved = interleaved_modules(model, self._architecture)
        unread = self._tensors.keys() - {"rope_freqs.weight"}  # The config was made from the tables of RoPE.
        if model.config.rotary and model.config.rotary.long:
            unread -= {"rope_factors_long.weight", "rope_factors_short.weight"}

        for name, modules in tensor_names(model, self._architecture).items():
            shapes = [axes.shape(model.axes, f"{module}.weight", size_of) for module in modules]
            stacked = self._stacked_leaves(model, name, modules[0], shapes, meta)
            unread -= {f"{name}.{leaf}" for leaf in stacked}
            if self._architecture.name == "mpt" and name.endswith("ffn_up"):
                sharpness = f"{name.removesuffix('_up')}.act.scales"
                stacked = self._without_relu_sharpness(stacked, sharpness)
                unread.discard(sharpness)

            type_name = self._tensors[f"{name}.weight"].type_name
            rows = [shape[0] for shape in shapes]
            for index, module in enumerate(modules):
                leaves = {leaf: value.split(rows)[index].clone() for leaf, value in stacked.items()}
                if module in interleaved:
                    head_dim = model.config.head_dim
                    leaves = {leaf: interleave(value, head_dim, undo=True) for leaf, value in leaves.items()}
                is_quantized = type_name in TYPES and module in model.overlayable
                yield Module(module, leaves, type_name, BlockQuantizer(type_name) if is_quantized else None)
        if unread:
            raise self._not_implemented(f"the tensor {min(unread)}")

    def _stacked_leaves(
        self, model: Decoder, name: str, first_module: str, shapes: Sequence[Sequence[int]], meta: bool
    ) -> Params:
        """Return the weight, bias and scales of the tensor `name`, which stacks modules of these shapes."""
        rows = sum(shape[0] for shape in shapes)
        weight = self._values(f"{name}.weight", file_shape(model.config, name, shapes), meta)
        leaves = {"weight": weight.view(rows, *shapes[0][1:])}
        if f"{first_module}.bias" in model.axes.patterns:
            is_stored = f"{name}.bias" in self._tensors
            leaves["bias"] = self._values(f"{name}.bias", (rows,), meta) if is_stored else weight.new_zeros(rows)

        tensor = self._tensors[f"{name}.weight"]
        if tensor.type_name in TYPES and first_module in model.overlayable:
            quantizer = BlockQuantizer(tensor.type_name)
            data = (
                torch.empty(tensor.data.shape, dtype=torch.uint8, device="meta") if meta else torch.tensor(tensor.data)
            )
            leaves[quantizer.leaf] = unpacked_scales(quantizer, data.flatten(0, -2))
        return leaves

    def _without_relu_sharpness(self, leaves: Params, sharpness: str) -> Params:
        """Undo the factor by which `mpt` stands in for ReLU. The tensor `sharpness` must hold just that factor."""
        if (self._values(sharpness, (len(leaves["weight"]),)) != RELU_SHARPNESS).any():
            raise self._not_implemented(sharpness)
        return {name: leaf / RELU_SHARPNESS for name, leaf in leaves.items()}

    def _values(self, name: str, shape: tuple[int, ...], meta: bool = False) -> Tensor:
        """Return a tensor in fp32. It must have this shape."""
        tensor = self._tensors.get(name)
        if tensor is None:
            raise InputError(f"{self._file} lacks the tensor {name}.")
        if tensor.shape != shape:
            raise InputError(f"{name} has shape {tensor.shape} in {self._file}, whose sizes call for {shape}.")
        if meta:
            return torch.empty(shape, device="meta")
        try:
            return torch.tensor(gguf.dequantize(tensor.data, tensor.type)).view(shape)
        except NotImplementedError:
            raise self._not_implemented(f"{name} in {tensor.type.name}") from None

    def _not_implemented(self, feature: str) -> InputError:
        return InputError(f"{self._file} has {feature}, which functrain does not implement.")


def _architecture_in(file: Path, fields: Mapping[str, Any]) -> Architecture:
    name = fields.get("general.architecture")
    if not isinstance(name, str) or name not in ARCHITECTURES:
        raise InputError(
            f"{file} has the architecture {name!r}, and functrain reads {', '.join(ARCHITECTURES)}. It reads any other "
            "only in a file that it wrote. Name the original model."
        )
    return ARCHITECTURES[name]
