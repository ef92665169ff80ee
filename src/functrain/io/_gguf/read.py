"""A GGUF file is read as a bundle. A matrix keeps its quantizer if functrain can write that type, or is dequantized."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import torch
from torch import Tensor

from functrain import axes, limits, models
from functrain.errors import InputError, first_line
from functrain.io._gguf.architecture import (
    ARCHITECTURES,
    RELU_SHARPNESS,
    Architecture,
    file_shape,
    interleave,
    interleaved_modules,
    tensor_names,
)
from functrain.io._gguf.header import StoredTensor, UnknownFormatError, read_header
from functrain.io._gguf.read_settings import Settings
from functrain.io._gguf.read_vocabulary import read_vocabulary, special_ids
from functrain.io._gguf.write import FLOAT_TYPES, SPARSE_KEY
from functrain.models import Decoder
from functrain.models._bundle import Bundle, Placer
from functrain.models._decoder.config import fresh_sizes
from functrain.quant import BlockQuantizer
from functrain.quant._blocks import TYPES
from functrain.quant._format import with_overlays
from functrain.quant._packing import unpacked_scales
from functrain.sparse import find_pattern
from functrain.text._tokenizer import Tokenizer
from functrain.tree import Params

log = logging.getLogger("functrain")


class _Module(NamedTuple):
    """This is one of the decoder's modules, such as `blocks.0.q`."""

    name: str
    leaves: Params
    type_name: str
    """The file has its weight in this type."""


class GGUFFile:
    """Opening a file reads its header, and gives its `fields` and its Hugging Face `config`."""

    def __init__(self, file: Path) -> None:
        self._file = file
        self.fields, self._tensors = _header_of(file)
        self._architecture = _architecture_in(file, self.fields)

        name = self._architecture.name
        settings = {key.removeprefix(f"{name}."): value for key, value in self.fields.items()}
        self._settings = Settings(name, settings, self._tensors.__contains__, self._values, self._not_implemented)
        layers = settings.get("block_count")
        if isinstance(layers, int) and layers > limits.LAYERS:
            raise InputError(f"{file} claims {layers:,} layers, and the limit is {limits.LAYERS:,}.")
        try:
            vocab = self._tensors["token_embd.weight"].shape[0]
            self.config = special_ids(self.fields) | {"vocab_size": vocab} | self._settings.config()
        except (KeyError, TypeError, ZeroDivisionError) as error:
            raise InputError(f"{file} is damaged: it lacks a sound value for {error}.") from error

    def tokenizer(self) -> Tokenizer | None:
        try:
            return read_vocabulary(self._file, self.fields)
        except InputError:
            raise
        except Exception as error:
            raise InputError(f"The tokenizer in {self._file} is damaged: {first_line(error)}.") from error

    def bundle(self, place: Placer | None) -> Bundle:
        """Return the model without its tokenizer. With no `place` for the leaves, they have shapes alone."""
        model = models.decoder(self.config)
        params = Params()
        masks = Params()
        stacks = {}
        for module in self._modules(model, meta=place is None):
            if module.type_name in TYPES and module.name in model.overlayable:
                stacks[module.name] = (BlockQuantizer(module.type_name),)
            if self._is_sparse(model, module):
                mask = module.leaves["weight"] != 0
                masks[f"{module.name}.weight"] = place(mask) if place else mask
            for name, leaf in module.leaves.items():
                params[f"{module.name}.{name}"] = place(leaf) if place else leaf

        type_names = {_type_name(tensor) for tensor in self._tensors.values()}
        dequantized = sorted(type_names - {*TYPES, *FLOAT_TYPES.values()})
        if dequantized and place:
            log.info(
                f"The matrices of {self._file} in {', '.join(dequantized)} are dequantized, and stay so if it is saved."
            )
        ordered = {name: params[name] for name in model.axes.patterns} | params
        return Bundle(
            with_overlays(model, stacks), ordered, self.config, masks=masks, stored_dtype=_stored_dtype(type_names)
        )

    def _is_sparse(self, model: Decoder, module: _Module) -> bool:
        """Tell whether the module's zeros are to be kept by a mask.

        A quantized matrix has zeros by chance, so it is sparse only if the file's metadata says so. A float matrix is
        also sparse if its zeros form a pattern.
        """
        if module.name in self.fields.get(SPARSE_KEY, ()):
            return True
        is_float_matrix = module.name in model.in_blocks and module.type_name in FLOAT_TYPES.values()
        return is_float_matrix and bool(find_pattern(module.leaves["weight"]))

    def _axis_sizes(self, model: Decoder) -> dict[str, int]:
        size_of = fresh_sizes(model.config)
        for layer, (mlp, heads, kv_heads) in enumerate(zip(*self._settings.layer_sizes(), strict=False)):
            if not model.routers:
                size_of[f"mlp.{layer}"] = mlp
            size_of[f"kv_heads.{layer}"] = kv_heads
            size_of[f"group.{layer}"] = heads // kv_heads
        return size_of

    def _modules(self, model: Decoder, meta: bool) -> Iterator[_Module]:
        """Yield each of the decoder's modules, and then raise if the file has a tensor that none of them took."""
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

            type_name = _type_name(self._tensors[f"{name}.weight"])
            rows = [shape[0] for shape in shapes]
            for index, module in enumerate(modules):
                leaves = {leaf: value.split(rows)[index].clone() for leaf, value in stacked.items()}
                if module in interleaved:
                    head_dim = model.config.head_dim
                    leaves = {leaf: interleave(value, head_dim, undo=True) for leaf, value in leaves.items()}
                yield _Module(module, leaves, type_name)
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
        if _type_name(tensor) in TYPES and first_module in model.overlayable:
            quantizer = BlockQuantizer(_type_name(tensor))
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


def _header_of(file: Path) -> tuple[dict[str, Any], dict[str, StoredTensor]]:
    if not file.is_file():
        raise InputError(f"There is no file {file}.")
    try:
        return read_header(file)
    except UnknownFormatError as error:
        raise InputError(f"{file} has {error}, which functrain cannot read. Name the original model.") from error
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror}.") from error
    except ValueError as error:
        raise InputError(f"{file} is not a whole GGUF file: {first_line(error)}.") from error


def _architecture_in(file: Path, fields: Mapping[str, Any]) -> Architecture:
    if fields.get("split.count", 1) > 1:
        raise InputError(f"{file} is one part of a split model. Join them with `llama-gguf-split --merge`.")
    name = fields.get("general.architecture")
    if not isinstance(name, str) or name not in ARCHITECTURES:
        raise InputError(f"{file} has the architecture {name!r}, and functrain reads {', '.join(ARCHITECTURES)}.")
    return ARCHITECTURES[name]


def _type_name(tensor: StoredTensor) -> str:
    return str(tensor.type.name.lower())


def _stored_dtype(type_names: set[str]) -> str:
    if "bf16" in type_names:
        return "bfloat16"
    return "float32" if type_names == {"f32"} else "float16"
