"""A GGUF file is written one tensor at a time, so that only one is ever held in its stored form."""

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
    Architecture,
    architecture_of,
    file_shape,
    gemma_score_scale,
    interleave,
    interleaved_modules,
    tensor_names,
)
from functrain.io._gguf.metadata import add_metadata
from functrain.io._gguf.modelfile import require_nameable, write_modelfile
from functrain.io._gguf.shape import quantizers_of, shaped, warn_of_lost_zeros
from functrain.io._gguf.write_settings import add_settings
from functrain.io._gguf.write_vocabulary import add_vocabulary, require_same_ids
from functrain.models import Config, Rotary
from functrain.models._bundle import Bundle
from functrain.models._decoder.layers import frequencies
from functrain.quant import BlockQuantizer
from functrain.quant._blocks import TYPES
from functrain.quant._packing import packed
from functrain.sparse._pattern import is_sparse

log = logging.getLogger("functrain")

FLOAT_TYPES = {"float32": "f32", "float16": "f16", "bfloat16": "bf16"}
SPARSE_KEY = "functrain.sparse"
"""This metadata key lists the matrices that were pruned. Their zeros alone do not tell, since a quantized matrix has
many zeros by chance."""

_TORCH_TYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
_LARGEST_F16 = 65504


class Entry(NamedTuple):
    """An entry is one tensor of the file, before its type is chosen."""

    name: str
    shape: tuple[int, ...]
    matrices: tuple[str, ...]
    """It stacks these matrices of the decoder. If there are none it cannot be quantized, and is F32."""
    values: Callable[[], Tensor]
    factor: float = 1.0
    """The file holds the values times this."""

    def size(self, type: str) -> int:
        """Return its bytes in the file, with the padding that follows it."""
        return gguf.GGUFWriter.ggml_pad(_byte_count(self.shape, type), gguf.GGUF_DEFAULT_ALIGNMENT)


def usual_dtype(bundle: Bundle) -> str:
    return "bfloat16" if bundle.stored_dtype == "bfloat16" else "float16"


def save_gguf(file: Path, bundle: Bundle, dtype: str | None, overwrite: bool) -> None:
    """Write the file, and a `Modelfile` beside it. A matrix that has no quantizer is stored in `dtype`."""
    require_nameable(file)
    warn_of_lost_zeros(bundle)
    float_type = FLOAT_TYPES[dtype or usual_dtype(bundle)]
    bundle = shaped(bundle)
    types = {name: quantizer.number for name, quantizer in quantizers_of(bundle.model, bundle.params).items()}
    typed_entries = [(entry, _type_of(entry, types, float_type)) for entry in entries(bundle)]
    writer = _header(bundle, typed_entries)
    if warning := require_same_ids(writer, bundle):
        log.warning(warning)
    if file.is_dir():
        raise InputError(f"{file} is a folder. Name a file.")

    tensors = (_stored_bytes(bundle, entry, type_name) for entry, type_name in typed_entries)
    if parallel.rank() == 0:
        _write(file, writer, tensors, overwrite)
    else:
        for _ in tensors:  # The other ranks only help to gather each tensor.
            pass
    parallel.once(write_modelfile)(file, bundle)


def _write(file: Path, writer: gguf.GGUFWriter, tensors: Iterator[Tensor], overwrite: bool) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    with replacing_file(file) as scratch:
        _write_header(writer, scratch)
        # The package's own writer goes through numpy, whose error for a full disk has no errno.
        with scratch.open("ab") as stream:
            stream.write(bytes(-stream.tell() % writer.data_alignment))
            for tensor in tensors:
                stream.write(tensor.cpu().contiguous().numpy().data)
                stream.write(bytes(-stream.tell() % writer.data_alignment))
                del tensor  # It would otherwise be held while the next is made.
        # Replacing a file with the same bytes loses nothing, and happens when a killed command is run again.
        if not overwrite and file.exists() and not filecmp.cmp(scratch, file, shallow=False):
            raise InputError(f"{file} exists already. Name a new file.")


def header_bytes(bundle: Bundle) -> int:
    """Return the size of a `shaped` model's header, which the types do not change. It raises if saving would."""
    writer = _header(bundle, [(entry, "f32") for entry in entries(bundle)])
    require_same_ids(writer, bundle)
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "header")
        _write_header(writer, file)
        return writer.ggml_pad(file.stat().st_size, writer.data_alignment)


def entries(bundle: Bundle) -> Iterator[Entry]:
    """Yield the tensors of a `shaped` model's file, in their order there."""
    config = bundle.decoder.config
    architecture = _architecture(bundle)
    names = tensor_names(bundle.decoder, architecture)
    if architecture.needs_head and config.tied:
        names["output"] = ("embed",)
    for name, modules in names.items():
        yield from _entries_of(bundle, architecture, name, modules)
    yield from _rope_entries(config)


def _architecture(bundle: Bundle) -> Architecture:
    return architecture_of(bundle.decoder.config, axes.sizes(bundle.decoder.axes, bundle.params))


def _entries_of(bundle: Bundle, architecture: Architecture, name: str, modules: tuple[str, ...]) -> Iterator[Entry]:
    """Yield the weight of the tensor `name`, which stacks these modules, and the vectors that go with it."""
    config = bundle.decoder.config
    shapes = [bundle.params[f"{module}.weight"].shape for module in modules]
    rows = sum(shape[0] for shape in shapes)
    feeds_relu = architecture.name == "mpt" and name.endswith("ffn_up")
    factor = RELU_SHARPNESS if feeds_relu else 1.0
    if architecture.name == "gemma3" and name.endswith("q_norm"):  # Its weight makes up for llama.cpp's fixed scale.
        fixed_scale = gemma_score_scale(config.layers, config.width, config.heads, config.head_dim)
        factor = (config.score_scale or config.head_dim**-0.5) / fixed_scale

    unused_rows = config.position_offset if modules == ("positions",) else 0
    length, *rest = file_shape(config, name, shapes)
    matrices = modules if modules[0] in bundle.decoder.overlayable else ()
    weight = partial(_stacked, bundle, modules, "weight", unused_rows)
    yield Entry(f"{name}.weight", (length - unused_rows, *rest), matrices, weight, factor)

    if f"{modules[0]}.bias" in bundle.params:
        yield Entry(f"{name}.bias", (rows,), (), partial(_stacked, bundle, modules, "bias"), factor)
    elif config.norm == "layer" and name.startswith("blk."):  # The architectures with LayerNorm insist on biases.
        yield Entry(f"{name}.bias", (rows,), (), partial(torch.zeros, rows))
    if feeds_relu:  # llama.cpp divides the activations by these.
        yield Entry(f"{name.removesuffix('_up')}.act.scales", (rows,), (), partial(torch.ones, rows), factor)


def _rope_entries(config: Config) -> Iterator[Entry]:
    """Yield the factors by which Llama 3's scaling or LongRoPE slows each frequency down."""
    rotary = config.rotary
    if rotary and rotary.band:
        plain = frequencies(Rotary(rotary.base), config.head_dim, torch.float64)
        slowed = frequencies(rotary, config.head_dim, torch.float64)
        yield Entry("rope_freqs.weight", (len(slowed),), (), lambda: plain / slowed)
    if rotary and rotary.long:
        for name, slowdowns in (("long", rotary.long.long), ("short", rotary.long.short)):
            yield Entry(f"rope_factors_{name}.weight", (len(slowdowns),), (), partial(torch.tensor, slowdowns))


def _type_of(entry: Entry, types: Mapping[str, str], float_type: str) -> str:
    type_names = {types.get(name, float_type) for name in entry.matrices}
    if len(type_names) > 1:
        raise InputError(f"{', '.join(entry.matrices)} are one tensor in this architecture, so they need one type.")
    return type_names.pop() if type_names else "f32"


def _byte_count(shape: tuple[int, ...], type_name: str) -> int:
    block_weights, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[type_name.upper()]]
    return math.prod(shape) // block_weights * block_bytes


def _stacked(bundle: Bundle, modules: tuple[str, ...], leaf: str, unused_rows: int = 0) -> Tensor:
    """Return this leaf of each module as one tensor, with its rows in llama.cpp's order."""
    interleaved = interleaved_modules(bundle.decoder, _architecture(bundle))
    parts = []
    for module in modules:
        part = parallel.whole(bundle.params[f"{module}.{leaf}"])
        parts.append(interleave(part, bundle.decoder.config.head_dim) if module in interleaved else part)
    return torch.cat(parts)[unused_rows:]


def _stored_bytes(bundle: Bundle, entry: Entry, type_name: str) -> Tensor:
    values = entry.values().detach().float() * entry.factor
    name = entry.matrices[0] if entry.matrices else entry.name
    if type_name in TYPES:
        quantizer = BlockQuantizer(type_name)
        scales = _stacked(bundle, entry.matrices, quantizer.leaf).float() * entry.factor
        if not (values.isfinite().all() and _fits_f16(quantizer, scales)):
            raise InputError(
                f"{name} is not finite, or beyond the range of F16, in which {type_name} stores its scales."
            )
        return packed(quantizer, values, scales)
    narrowed = values.to(_TORCH_TYPES[type_name])
    if not narrowed.isfinite().all():
        advice = "Store it as bfloat16 with `export_dtype`." if values.isfinite().all() else "Has the run diverged?"
        raise InputError(f"{name} has a weight that is not finite in {type_name.upper()}. {advice}")
    return narrowed.contiguous().view(torch.uint8)


def _fits_f16(quantizer: BlockQuantizer, scales: Tensor) -> bool:
    """Tell whether the scales that the file stores in F16 are within its range.

    These are the super-blocks' scales in a type that has super-blocks, and otherwise each block's scale.
    """
    parts = quantizer.parts(scales)
    in_f16 = torch.cat(parts[2:], 1) if quantizer.type.multiples else parts.scale
    return bool((in_f16.abs() < _LARGEST_F16).all())


def _write_header(writer: gguf.GGUFWriter, file: Path) -> None:
    with closing(writer):
        writer.write_header_to_file(file)
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()


def _header(bundle: Bundle, typed_entries: list[tuple[Entry, str]]) -> gguf.GGUFWriter:
    """Return a writer that has the file's metadata, and the name, shape and type of each tensor."""
    model = bundle.decoder
    architecture = _architecture(bundle)
    writer = gguf.GGUFWriter(None, architecture.name)
    for entry, type_name in typed_entries:
        ggml_type = gguf.GGMLQuantizationType[type_name.upper()]
        writer.add_tensor_info(
            entry.name, entry.shape, numpy.dtype("f"), _byte_count(entry.shape, type_name), ggml_type
        )
    writer.add_file_type(_file_type(typed_entries))
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    add_metadata(writer, bundle, sum(math.prod(entry.shape) for entry, _ in typed_entries))
    writer.add_array(SPARSE_KEY, [name for name in model.overlayable if is_sparse(bundle.masks, name)])
    add_settings(writer, model.config, architecture, axes.sizes(model.axes, bundle.params))
    add_vocabulary(writer, bundle)
    return writer


def _file_type(typed_entries: list[tuple[Entry, str]]) -> gguf.LlamaFileType:
    """Return the label that tools show for the file. It names the type that most weights of the blocks have."""
    weights_by_type = Counter[str]()
    for entry, type_name in typed_entries:
        is_block_matrix = entry.matrices and entry.name.startswith("blk.")
        weights_by_type[type_name.upper()] += math.prod(entry.shape) if is_block_matrix else 0
    commonest, _ = weights_by_type.most_common(1)[0]
    labels = gguf.LlamaFileType.__members__
    return labels.get(f"MOSTLY_{commonest}") or labels.get(f"MOSTLY_{commonest}_M") or labels["ALL_F32"]
