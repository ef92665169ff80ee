"""A file that functrain wrote with another layout than the decoder's is read by undoing that layout."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import torch
from torch import Tensor

from functrain import axes, models
from functrain.errors import InputError, first_line
from functrain.io._gguf.families import family_layout
from functrain.io._gguf.header import StoredTensor
from functrain.io._gguf.layout import Entry, Layout, quantizable, require_all_held
from functrain.io._gguf.stored_layout import CONFIG_KEY, LAYOUT_KEY, unpacked_layout
from functrain.models import Model, ModuleLM
from functrain.models._decoder.config import fresh_sizes
from functrain.models._wrapped.stock import stock_model
from functrain.quant import BlockQuantizer
from functrain.quant._block_types import TYPES
from functrain.quant._blocks import block_quantizer
from functrain.quant._packing import unpacked_scales
from functrain.tree import Params


class Module(NamedTuple):
    """This is one of the model's modules, such as `blocks.0.q`, with some of its leaves under their short names."""

    name: str
    leaves: Params
    type_name: str
    """The file has its weight in this type."""
    quantizer: BlockQuantizer | None = None


def stored_config(file: Path, fields: Mapping[str, Any]) -> dict[str, Any]:
    try:
        return dict(json.loads(fields[CONFIG_KEY]))
    except (TypeError, ValueError) as error:
        raise InputError(f"{file} is damaged: its {CONFIG_KEY} is no config.") from error


class LayoutReader:
    """It has the file's `model`, and the `converters_layout` if the file was made like a converter's."""

    def __init__(
        self,
        file: Path,
        config: Mapping[str, Any],
        fields: Mapping[str, gguf.GGUFValue],
        tensors: Mapping[str, StoredTensor],
    ) -> None:
        self._file = file
        self._tensors = tensors
        self.converters_layout: Layout | None = None
        is_wrapped = True
        if LAYOUT_KEY in fields:
            try:
                self.converters_layout, is_wrapped = unpacked_layout(fields, tensors)
            except (AttributeError, KeyError, TypeError, ValueError) as error:
                raise InputError(f"{file} is damaged: its {LAYOUT_KEY} is unsound, {first_line(error)}.") from error
        self.model: Model = stock_model(config) if is_wrapped else models.decoder(config)
        self.shapes = _shapes(self.model)
        """These are the model's leaves on the meta device."""

        if self.converters_layout:
            self._layout = self.converters_layout
        else:
            assert isinstance(self.model, ModuleLM)
            self._layout = family_layout(self.model, self.shapes)
        require_all_held(self._layout, self.model, self.shapes)
        self._require_same_tensors()

    def _require_same_tensors(self) -> None:
        for entry in self._layout.entries:
            tensor = self._tensors.get(entry.name)
            if tensor is None:
                raise InputError(f"{self._file} lacks the tensor {entry.name}.")
            # ggml drops leading dimensions of 1 when it copies a file.
            if [size for size in tensor.shape if size != 1] != [size for size in entry.shape if size != 1]:
                raise InputError(
                    f"{entry.name} has shape {tensor.shape} in {self._file}, whose sizes call for {entry.shape}."
                )
        if unread := self._tensors.keys() - {entry.name for entry in self._layout.entries}:
            raise InputError(f"{self._file} has the tensor {min(unread)}, for which its model has no place.")

    def modules(self, meta: bool) -> Iterator[Module]:
        """Yield each leaf as a module of its own, with its scales if it is quantized."""
        entries_of = defaultdict(list)
        for entry in self._layout.entries:
            for leaf in entry.leaves:
                entries_of[leaf].append(entry)
        matrices = quantizable(self._layout.entries, self.model, self.shapes)
        for leaf in self.shapes:
            entries = entries_of[leaf]
            if not entries:
                raise InputError(f"{self._file} lacks {leaf}, which llama.cpp does not need. Name the original model.")
            name, _, kind = leaf.rpartition(".")
            type_names = {self._tensors[entry.name].type_name for entry in entries}
            type_name = max(type_names)
            leaves = {kind: self._leaf(leaf, entries, meta)}
            quantizer = None
            # `llama-quantize` may have given the parts of one matrix different types. It is then dequantized.
            if kind == "weight" and name in matrices and type_name in TYPES and len(type_names) == 1:
                quantizer = block_quantizer(type_name, entries[0].columns)
                leaves[quantizer.leaf] = self._scales(leaf, entries, quantizer, meta)
            yield Module(name, leaves, type_name, quantizer)

    def _leaf(self, leaf: str, entries: list[Entry], meta: bool) -> Tensor:
        shape = self.shapes[leaf].shape
        if meta:
            return self.shapes[leaf]
        parts = [entry.rows_from(self._values(entry), shape[1:]) for entry in entries]
        return self._gathered(leaf, entries, parts).view(shape).to(self.shapes[leaf].dtype)

    def _scales(self, leaf: str, entries: list[Entry], quantizer: BlockQuantizer, meta: bool) -> Tensor:
        if meta:
            rows, width = self.shapes[leaf].shape
            return torch.empty(rows, width // quantizer.type.span * sum(quantizer.type.counts), device="meta")
        parts = []
        for entry in entries:
            data = torch.tensor(self._tensors[entry.name].data).flatten(0, -2)
            parts.append(entry.conversion.undo(unpacked_scales(quantizer, data)))
        return self._gathered(leaf, entries, parts)

    def _gathered(self, leaf: str, entries: list[Entry], parts: list[Tensor]) -> Tensor:
        """Return the leaf's rows, given the rows of each entry that has some. A row that none has is zero."""
        if len(entries) == 1 and entries[0].leaves == (leaf,) and entries[0].rows is None:
            return parts[0].contiguous()
        height = len(self.shapes[leaf])
        gathered = parts[0].new_zeros(height, *parts[0].shape[1:])
        for entry, part in zip(entries, parts, strict=True):
            start = sum(len(self.shapes[before]) for before in entry.leaves[: entry.leaves.index(leaf)])
            places = (torch.arange(len(part)) if entry.rows is None else entry.rows) - start
            is_of_leaf = (places >= 0) & (places < height)
            gathered[places[is_of_leaf]] = part[is_of_leaf]
        return gathered

    def _values(self, entry: Entry) -> Tensor:
        tensor = self._tensors[entry.name]
        try:
            return torch.tensor(gguf.dequantize(tensor.data, tensor.type)).view(entry.shape)
        except NotImplementedError:
            raise InputError(
                f"{self._file} has {entry.name} in {tensor.type.name}, which functrain does not implement."
            ) from None


def _shapes(model: Model) -> Params:
    if isinstance(model, ModuleLM):
        return dict(model.meta_leaves)
    assert isinstance(model, models.Decoder)
    size_of = fresh_sizes(model.config)
    return {name: torch.empty(axes.shape(model.axes, name, size_of), device="meta") for name in model.axes.patterns}
