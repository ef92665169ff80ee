"""A GGUF file is read as a bundle. A matrix keeps its quantizer if functrain can write that type, or is dequantized."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gguf

from functrain.errors import InputError, first_line
from functrain.io._gguf.header import StoredTensor, UnknownFormatError, read_header
from functrain.io._gguf.read_decoder import DecoderReader
from functrain.io._gguf.read_layout import LayoutReader, Module, stored_config
from functrain.io._gguf.read_vocabulary import read_vocabulary, special_ids
from functrain.io._gguf.stored_layout import CONFIG_KEY
from functrain.io._gguf.write import FLOAT_TYPES, SPARSE_KEY
from functrain.models import Model
from functrain.models._bundle import Bundle, Placer
from functrain.quant._block_types import TYPES
from functrain.quant._format import with_overlays
from functrain.sparse import find_pattern
from functrain.text._tokenizer import Tokenizer
from functrain.tree import Params

log = logging.getLogger("functrain")


class GGUFFile:
    """Opening a file reads its header, and gives its `fields` and its Hugging Face `config`."""

    def __init__(self, file: Path) -> None:
        self._file = file
        self._typed_fields, self._tensors = header_of(file)
        self.fields = {key: field.value for key, field in self._typed_fields.items()}
        if self.fields.get("split.count", 1) > 1:
            raise InputError(f"{file} is one part of a split model. Join them with `llama-gguf-split --merge`.")
        self._decoder_reader = None if CONFIG_KEY in self.fields else DecoderReader(file, self.fields, self._tensors)
        self.config = self._decoder_reader.config if self._decoder_reader else _config_in(file, self.fields)

    def tokenizer(self) -> Tokenizer | None:
        try:
            return read_vocabulary(self._file, self.fields)
        except InputError:
            raise
        except Exception as error:
            raise InputError(f"The tokenizer in {self._file} is damaged: {first_line(error)}.") from error

    def bundle(self, place: Placer | None) -> Bundle:
        """Return the model without its tokenizer. With no `place` for the leaves, they have shapes alone."""
        reader = self._decoder_reader or LayoutReader(self._file, self.config, self._typed_fields, self._tensors)
        model = reader.model
        params = Params()
        masks = Params()
        stacks = {}
        for module in reader.modules(meta=place is None):
            if module.quantizer:
                stacks[module.name] = (module.quantizer,)
            if "weight" in module.leaves and self._is_sparse(model, module):
                mask = module.leaves["weight"] != 0
                masks[f"{module.name}.weight"] = place(mask) if place else mask
            for name, leaf in module.leaves.items():
                params[f"{module.name}.{name}".removeprefix(".")] = place(leaf) if place else leaf

        type_names = {tensor.type_name for tensor in self._tensors.values()}
        dequantized = sorted(type_names - {*TYPES, *FLOAT_TYPES.values()})
        if dequantized and place:
            log.info(
                f"The matrices of {self._file} in {', '.join(dequantized)} are dequantized, and stay so if it is saved."
            )
        ordered = params if isinstance(reader, LayoutReader) else {name: params[name] for name in model.axes.patterns}
        return Bundle(
            with_overlays(model, stacks),
            ordered | params,
            self.config,
            masks=masks,
            stored_dtype=_stored_dtype(type_names),
            gguf_layout=reader.converters_layout if isinstance(reader, LayoutReader) else None,
        )

    def _is_sparse(self, model: Model, module: Module) -> bool:
        """Tell whether the module's zeros are to be kept by a mask.

        A quantized matrix has zeros by chance, so it is sparse only if the file's metadata says so. A float matrix is
        also sparse if its zeros form a pattern.
        """
        if module.name in self.fields.get(SPARSE_KEY, ()):
            return True
        is_float_matrix = module.name in model.in_blocks and module.type_name in FLOAT_TYPES.values()
        return is_float_matrix and bool(find_pattern(module.leaves["weight"]))


def _config_in(file: Path, fields: Mapping[str, Any]) -> dict[str, Any]:
    """Return the config that the file holds, with all of the file's stop tokens."""
    stops = special_ids(fields)["eos_token_id"]
    return stored_config(file, fields) | ({} if stops is None else {"eos_token_id": stops})


def header_of(file: Path) -> tuple[dict[str, gguf.GGUFValue], dict[str, StoredTensor]]:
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


def _stored_dtype(type_names: set[str]) -> str:
    if "bf16" in type_names:
        return "bfloat16"
    return "float32" if type_names == {"f32"} else "float16"
