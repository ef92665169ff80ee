"""Reading a GGUF file. A matrix in a type that we can write keeps its quantizer, and any other is dequantized."""

import logging
from collections.abc import Iterator, Mapping
from pathlib import Path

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
    tensor_names,
    turned_rows,
)
from functrain.io._gguf.header import Reader, UnknownFormatError
from functrain.io._gguf.settings import BY_LAYER, Settings
from functrain.io._gguf.vocabulary import read_vocabulary, special_ids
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

_ROPE_TABLES = {f"rope_{name}.weight" for name in ("freqs", "factors_long", "factors_short")}


class GGUFFile:
    def __init__(self, file: Path) -> None:
        if not file.is_file():
            raise InputError(f"There is no file {file}.")
        try:
            reader = Reader(file)
            self.fields = {name: field.contents() for name, field in reader.fields.items()}
        except UnknownFormatError as error:
            raise InputError(f"{file} has {error}, which functrain cannot read. Name the model's source.") from error
        except OSError as error:
            raise InputError(f"Cannot read {file}: {error.strerror}.") from error
        except Exception as error:
            raise InputError(f"{file} is not a whole GGUF file: {first_line(error)}.") from error
        self._file, self._tensors = file, {tensor.name: tensor for tensor in reader.tensors}
        name = self.fields.get("general.architecture")
        if self.fields.get("split.count", 1) > 1:
            raise InputError(f"{file} is one part of a split model. Join them with `llama-gguf-split --merge`.")
        if not isinstance(name, str) or name not in ARCHITECTURES:
            raise InputError(f"{file} has the architecture {name!r}, and functrain reads {', '.join(ARCHITECTURES)}.")
        self._architecture: Architecture = ARCHITECTURES[name]
        own = {key.removeprefix(f"{name}."): value for key, value in self.fields.items()}
        self._settings = Settings(name, own, self._tensors.__contains__, self._values, self._unknown)
        if isinstance(layers := own.get("block_count"), int) and layers > limits.LAYERS:
            raise InputError(f"{file} claims {layers:,} layers, and the limit is {limits.LAYERS:,}.")
        try:
            vocabulary = special_ids(self.fields) | {"vocab_size": int(self._tensors["token_embd.weight"].shape[-1])}
            self.config = vocabulary | self._settings.config()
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
        """With no `place`, the shapes alone."""
        model, params, masks, stacks = models.decoder(self.config), Params(), Params(), {}
        size_of, in_blocks = fresh_sizes(model.config), set(model.in_blocks)
        for i, (mlp, heads, kv_heads) in enumerate(zip(*map(self._settings.by_layer, BY_LAYER), strict=False)):
            size_of |= {} if model.routers else {f"mlp.{i}": mlp}
            size_of |= {f"kv_heads.{i}": kv_heads, f"group.{i}": heads // kv_heads}
        for module, leaves, type in self._modules(model, size_of, meta=place is None):
            if type in TYPES and module in model.overlayable:
                stacks[module] = (BlockQuantizer(type),)
            weight = leaves["weight"]
            visible = module in in_blocks and type in FLOAT_TYPES.values() and find_pattern(weight)
            if visible or module in self.fields.get(SPARSE_KEY, ()):
                masks[f"{module}.weight"] = place(weight != 0) if place else weight != 0
            params |= {f"{module}.{name}": place(leaf) if place else leaf for name, leaf in leaves.items()}
        types = {tensor.tensor_type.name.lower() for tensor in self._tensors.values()}
        if place and (others := sorted(types - {*TYPES, *FLOAT_TYPES.values()})):
            log.info(
                f"The matrices of {self._file} in {', '.join(others)} are dequantized, and stay so if it is saved."
            )
        ordered = {name: params[name] for name in model.axes.patterns} | params
        stored = "bfloat16" if "bf16" in types else "float32" if types == {"f32"} else "float16"
        return Bundle(with_overlays(model, stacks), ordered, self.config, masks=masks, stored_dtype=stored)

    def _modules(self, model: Decoder, size_of: Mapping[str, int], meta: bool) -> Iterator[tuple[str, Params, str]]:
        """Each of ours, with its leaves and its weight's type."""
        unread, turned = set(self._tensors) - _ROPE_TABLES, turned_rows(model, self._architecture)
        if not (model.config.rotary and model.config.rotary.long):
            unread |= self._tensors.keys() & _ROPE_TABLES - {"rope_freqs.weight"}
        for name, parts in tensor_names(model, self._architecture).items():
            shapes, leaves = [axes.shape(model.axes, f"{part}.weight", size_of) for part in parts], Params()
            shape = (sum(own[0] for own in shapes), *shapes[0][1:])
            leaves["weight"] = self._values(f"{name}.weight", file_shape(model.config, name, shapes), meta).view(shape)
            if f"{parts[0]}.bias" in model.axes.patterns:
                there = f"{name}.bias" in unread
                leaves["bias"] = (
                    self._values(f"{name}.bias", shape[:1], meta) if there else leaves["weight"].new_zeros(shape[0])
                )
                unread.discard(f"{name}.bias")
            tensor = self._tensors[f"{name}.weight"]
            if (type := tensor.tensor_type.name.lower()) in TYPES and parts[0] in model.overlayable:
                quantizer = BlockQuantizer(type)
                data = (
                    torch.empty(tensor.data.shape, dtype=torch.uint8, device="meta")
                    if meta
                    else torch.tensor(tensor.data)
                )
                leaves[quantizer.leaf] = unpacked_scales(quantizer, data.flatten(0, -2))
            unread.discard(f"{name}.weight")
            if self._architecture.name == "mpt" and name.endswith("ffn_up"):
                if (self._values(act := f"{name.removesuffix('_up')}.act.scales", shape[:1]) != RELU_SHARPNESS).any():
                    raise self._unknown(act)
                leaves = {leaf: value / RELU_SHARPNESS for leaf, value in leaves.items()}
                unread.discard(act)
            split = {leaf: value.split([own[0] for own in shapes]) for leaf, value in leaves.items()}
            for place, part in enumerate(parts):
                own = {leaf: pieces[place].clone() for leaf, pieces in split.items()}
                yield (
                    part,
                    {k: interleave(x, model.config.head_dim, undo=True) for k, x in own.items()}
                    if part in turned
                    else own,
                    type,
                )
        if unread:
            raise self._unknown(f"the tensor {min(unread)}")

    def _values(self, name: str, shape: tuple[int, ...], meta: bool = False) -> Tensor:
        if (tensor := self._tensors.get(name)) is None:
            raise InputError(f"{self._file} lacks the tensor {name}.")
        if (found := tuple(tensor.shape.tolist()[::-1])) != shape:
            raise InputError(f"{name} has shape {found} in {self._file}, whose sizes call for {shape}.")
        if meta:
            return torch.empty(shape, device="meta")
        try:
            return torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type)).view(shape)
        except NotImplementedError:
            raise self._unknown(f"{name} in {tensor.tensor_type.name}") from None

    def _unknown(self, what: str) -> InputError:
        return InputError(f"{self._file} has {what}, which functrain does not implement.")
