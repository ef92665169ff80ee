"""Writing a GGUF file, a tensor at a time."""

import filecmp
import logging
import math
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy
import torch
from torch import Tensor

from functrain import axes, parallel
from functrain._files import replacing_file
from functrain.errors import InputError
from functrain.io._gguf.architecture import (
    RELU_SHARPNESS,
    architecture_of,
    file_shape,
    gemma_score_scale,
    interleave,
    tensor_names,
    turned_rows,
)
from functrain.io._gguf.metadata import add_metadata
from functrain.io._gguf.modelfile import require_nameable, write_modelfile
from functrain.io._gguf.settings import add_settings
from functrain.io._gguf.shape import quantizers_of, shaped, warn_of_lost_zeros
from functrain.io._gguf.vocabulary import add_vocabulary, require_same_ids
from functrain.models import Rotary
from functrain.models._bundle import Bundle
from functrain.models._decoder.layers import frequencies
from functrain.quant import BlockQuantizer
from functrain.quant._blocks import TYPES
from functrain.quant._packing import packed
from functrain.sparse._pattern import is_sparse

log = logging.getLogger("functrain")

FLOAT_TYPES = {"float32": "f32", "float16": "f16", "bfloat16": "bf16"}
SPARSE_KEY = "functrain.sparse"
"""The matrices whose zeros are meant. A quantized matrix has many by chance."""


class Entry(NamedTuple):
    """A tensor of the file."""

    name: str
    shape: tuple[int, ...]
    matrices: tuple[str, ...]
    """Those of ours that it stacks, if it can be quantized. All else is F32."""
    values: Callable[[], Tensor]
    factor: float = 1.0

    def size(self, type: str) -> int:
        """In the file, with the padding that follows it."""
        return gguf.GGUFWriter.ggml_pad(_bytes(self.shape, type), gguf.GGUF_DEFAULT_ALIGNMENT)


def usual_dtype(bundle: Bundle) -> str:
    return "bfloat16" if bundle.stored_dtype == "bfloat16" else "float16"


def save_gguf(file: Path, bundle: Bundle, dtype: str | None, overwrite: bool) -> None:
    """What has no quantizer is stored in `dtype`."""
    require_nameable(file)
    warn_of_lost_zeros(bundle)
    plain, bundle = FLOAT_TYPES[dtype or usual_dtype(bundle)], shaped(bundle)
    types = {name: own.number for name, own in quantizers_of(bundle.model, bundle.params).items()}
    listed = [(entry, _type_of(entry, types, plain)) for entry in entries(bundle)]
    writer = _described(bundle, listed)
    if difference := require_same_ids(writer, bundle):
        log.warning(difference)
    if file.is_dir():
        raise InputError(f"{file} is a folder. Name a file.")
    if parallel.rank():  # the others only help to gather
        for entry, type in listed:
            _data(bundle, entry, type)
    else:
        file.parent.mkdir(parents=True, exist_ok=True)
        with replacing_file(file) as scratch:
            _write_header(writer, scratch)
            # The package's own writer goes through numpy, whose error for a full disk has no errno.
            with scratch.open("ab") as stream:
                stream.write(bytes(-stream.tell() % writer.data_alignment))
                for entry, type in listed:
                    stream.write(_data(bundle, entry, type).cpu().contiguous().numpy().data)
                    stream.write(bytes(-stream.tell() % writer.data_alignment))
            # The same bytes are no loss, as when a killed command is run again.
            if not overwrite and file.exists() and not filecmp.cmp(scratch, file, shallow=False):
                raise InputError(f"{file} exists already. Name a new file.")
    parallel.once(write_modelfile)(file, bundle)


def header_bytes(bundle: Bundle) -> int:
    """What the file of a `shaped` model holds before its tensors, whatever their types. Raises as saving would."""
    writer = _described(bundle, [(entry, "f32") for entry in entries(bundle)])
    require_same_ids(writer, bundle)
    with tempfile.TemporaryDirectory() as folder:
        _write_header(writer, file := Path(folder, "header"))
        return writer.ggml_pad(file.stat().st_size, writer.data_alignment)


def entries(bundle: Bundle) -> Iterator[Entry]:
    """The tensors of a `shaped` model."""
    model, params, config = bundle.decoder, bundle.params, bundle.decoder.config
    architecture = architecture_of(config, axes.sizes(model.axes, params))
    names, sharp = tensor_names(model, architecture), architecture.name == "mpt"
    ups = {block.branches[1].readers[0] for block in model.layout if sharp}
    for name, parts in (names | ({"output": ("embed",)} if architecture.needs_head and config.tied else {})).items():
        shapes, factor = [params[f"{part}.weight"].shape for part in parts], RELU_SHARPNESS if parts[0] in ups else 1.0
        rows, skipped = sum(shape[0] for shape in shapes), config.position_offset * (parts == ("positions",))
        weights = partial(_stacked, bundle, parts, "weight", skipped)
        matrices = parts if parts[0] in model.overlayable else ()
        if architecture.name == "gemma3" and name.endswith("q_norm"):
            theirs = gemma_score_scale(config.layers, config.width, config.heads, config.head_dim)
            factor = (config.score_scale or config.head_dim**-0.5) / theirs
        first, *others = file_shape(config, name, shapes)
        yield Entry(f"{name}.weight", (first - skipped, *others), matrices, weights, factor)
        if f"{parts[0]}.bias" in params:
            yield Entry(f"{name}.bias", (rows,), (), partial(_stacked, bundle, parts, "bias", 0), factor)
        elif config.norm == "layer" and name.startswith("blk."):  # these architectures insist on it
            yield Entry(f"{name}.bias", (rows,), (), partial(torch.zeros, rows))
        if parts[0] in ups:
            yield Entry(f"{name.removesuffix('_up')}.act.scales", (rows,), (), partial(torch.ones, rows), factor)
    if (rotary := config.rotary) and rotary.band:
        plain, own = (frequencies(x, config.head_dim, torch.float64) for x in (Rotary(rotary.base), rotary))
        yield Entry("rope_freqs.weight", (len(own),), (), lambda: plain / own)
    for name, slowdowns in (("long", rotary.long.long), ("short", rotary.long.short)) if rotary and rotary.long else ():
        yield Entry(f"rope_factors_{name}.weight", (len(slowdowns),), (), partial(torch.tensor, slowdowns))


def _type_of(entry: Entry, types: Mapping[str, str], plain: str) -> str:
    if len(found := {types.get(name, plain) for name in entry.matrices}) > 1:
        raise InputError(f"{', '.join(entry.matrices)} are one tensor in this architecture, so they need one type.")
    return found.pop() if found else "f32"


def _bytes(shape: tuple[int, ...], type: str) -> int:
    weights, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[type.upper()]]
    return int(numpy.prod(shape)) // weights * size


def _stacked(bundle: Bundle, parts: tuple[str, ...], leaf: str, skipped: int = 0) -> Tensor:
    """In llama.cpp's order of rows."""
    model = bundle.decoder
    turned = turned_rows(model, architecture_of(model.config, axes.sizes(model.axes, bundle.params)))
    found = {part: parallel.whole(bundle.params[f"{part}.{leaf}"]) for part in parts}
    return torch.cat([interleave(x, model.config.head_dim) if k in turned else x for k, x in found.items()])[skipped:]


def _data(bundle: Bundle, entry: Entry, type: str) -> Tensor:
    """The tensor's bytes."""
    values, name = entry.values().detach().float() * entry.factor, (entry.matrices or (entry.name,))[0]
    if type in TYPES:
        quantizer = BlockQuantizer(type)
        step = _stacked(bundle, entry.matrices, quantizer.leaf).float() * entry.factor
        parts = quantizer.parts(step)
        stored = torch.cat(parts[2:], 1) if quantizer.type.multiples else parts.scale
        if values.isfinite().all() and (stored.abs() < 65504).all():
            return packed(quantizer, values, step)
        raise InputError(f"{name} is not finite, or beyond the range of F16, in which {type} stores its scales.")
    narrow = values.to(getattr(torch, next(ours for ours, theirs in FLOAT_TYPES.items() if theirs == type)))
    if not narrow.isfinite().all():
        mend = "Store it as bfloat16 with `export_dtype`." if values.isfinite().all() else "Has the run diverged?"
        raise InputError(f"{name} has a weight that is not finite in {type.upper()}. {mend}")
    return narrow.contiguous().view(torch.uint8)


def _write_header(writer: gguf.GGUFWriter, file: Path) -> None:
    with closing(writer):
        writer.write_header_to_file(file)
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()


def _described(bundle: Bundle, listed: list[tuple[Entry, str]]) -> gguf.GGUFWriter:
    model, size_of = bundle.decoder, axes.sizes(bundle.decoder.axes, bundle.params)
    architecture = architecture_of(model.config, size_of)
    writer, shares = gguf.GGUFWriter(None, architecture.name), Counter[str]()
    for entry, type in listed:
        raw = gguf.GGMLQuantizationType[type.upper()]
        writer.add_tensor_info(entry.name, entry.shape, numpy.dtype("f"), _bytes(entry.shape, type), raw)
        shares[type] += int(numpy.prod(entry.shape)) * bool(entry.matrices and entry.name.startswith("blk."))
    usual = shares.most_common(1)[0][0].upper()  # only a label, which tools show
    labels = gguf.LlamaFileType.__members__
    writer.add_file_type(labels.get(f"MOSTLY_{usual}") or labels.get(f"MOSTLY_{usual}_M") or labels["ALL_F32"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    add_metadata(writer, bundle, sum(math.prod(entry.shape) for entry, _ in listed))
    writer.add_array(SPARSE_KEY, [name for name in model.overlayable if is_sparse(bundle.masks, name)])
    add_settings(writer, model, architecture, size_of)
    add_vocabulary(writer, bundle)
    return writer
