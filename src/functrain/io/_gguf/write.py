"""A GGUF file is written one tensor at a time, so that only one is ever held in its stored form."""

import filecmp
import json
import logging
import math
import tempfile
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import closing
from pathlib import Path

import gguf
import numpy
import torch
from torch import Tensor

from functrain import parallel
from functrain._files import replacing_file
from functrain.errors import InputError
from functrain.io._described import checked_config
from functrain.io._gguf.decoder_layout import decoder_layout
from functrain.io._gguf.families import family_layout, text_config
from functrain.io._gguf.layout import Entry, Layout, quantizable, require_all_held
from functrain.io._gguf.like.tokens import with_chat_settings
from functrain.io._gguf.metadata import add_metadata
from functrain.io._gguf.modelfile import require_nameable, write_modelfile
from functrain.io._gguf.shape import quantizers_of, shaped, warn_of_lost_zeros
from functrain.io._gguf.stored_layout import CONFIG_KEY, LAYOUT_KEY, packed_layout
from functrain.io._gguf.write_vocabulary import add_vocabulary, require_same_ids
from functrain.io._sharing import without_paths
from functrain.models import Decoder, ModuleLM
from functrain.models._bundle import Bundle, model_of
from functrain.quant import BlockQuantizer
from functrain.quant._block_types import TYPES
from functrain.quant._packing import packed
from functrain.sparse._pattern import is_sparse

log = logging.getLogger("functrain")

FLOAT_TYPES = {"float32": "f32", "float16": "f16", "bfloat16": "bf16"}
SPARSE_KEY = "functrain.sparse"
"""This metadata key lists the matrices that were pruned. Their zeros alone do not tell, since a quantized matrix has
many zeros by chance."""

_TORCH_TYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
_LARGEST_F16 = 65504
_LABEL_OF_TYPE = {"IQ2_S": "IQ2_M", "MXFP4": "MXFP4_MOE"}  # These are the mixtures that mostly have those types.
_GENERAL = gguf.Keys.General
_REWRITTEN_KEYS = (
    *(_GENERAL.ARCHITECTURE, _GENERAL.FILE_TYPE, _GENERAL.QUANTIZATION_VERSION, _GENERAL.ALIGNMENT),
    *(SPARSE_KEY, CONFIG_KEY, LAYOUT_KEY),
)
"""A layout may come from another file, of which alone these keys are true."""


def usual_dtype(bundle: Bundle) -> str:
    return "bfloat16" if bundle.stored_dtype == "bfloat16" else "float16"


def layout_of(bundle: Bundle) -> Layout:
    """Return the layout of a `shaped` model's file. It raises if the model has none."""
    model = model_of(bundle)
    layout: Layout | None = bundle.gguf_layout
    if layout is None and isinstance(model, Decoder):
        return decoder_layout(model, bundle.params)
    if layout is None:
        assert isinstance(model, ModuleLM)
        layout = family_layout(model, bundle.params)
    require_all_held(layout, model, bundle.params)
    return layout


def narrowed_leaves(bundle: Bundle) -> set[str]:
    """Return the leaves that the model's file holds in a quantized type or its float type. All others are in F32."""
    if isinstance(bundle.model, Decoder) and bundle.gguf_layout is None:  # This spares padding the whole model.
        return {f"{matrix}.weight" for matrix in bundle.model.overlayable}
    return {leaf for entry in layout_of(shaped(bundle)).entries if not entry.is_f32 for leaf in entry.leaves}


def save_gguf(file: Path, bundle: Bundle, dtype: str | None, overwrite: bool) -> None:
    """Write the file, and a `Modelfile` beside it. A matrix that has no quantizer is stored in `dtype`."""
    require_nameable(file)
    warn_of_lost_zeros(bundle)
    float_type = FLOAT_TYPES[dtype or usual_dtype(bundle)]
    bundle = shaped(bundle)
    layout = layout_of(bundle)
    typed_entries = _typed_entries(bundle, layout, float_type)
    writer, warning = _header(bundle, layout, typed_entries)
    if warning:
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
    _log_what_is_left_out(file, bundle)


def _log_what_is_left_out(file: Path, bundle: Bundle) -> None:
    if any(bundle.config.get(tower) for tower in ("vision_config", "audio_config")):
        log.info(f"{file.name} reads text alone. A tower needs an mmproj file, which llama.cpp's converter makes.")
    if bundle.gguf_layout is None and any(name.startswith("mtp.") for name in bundle.carried):
        log.info(f"{file.name} leaves out the layers that predict several tokens at once, which only add speed.")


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
    layout = layout_of(bundle)
    writer, _ = _header(bundle, layout, _typed_entries(bundle, layout, "f32"))
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "header")
        _write_header(writer, file)
        return writer.ggml_pad(file.stat().st_size, writer.data_alignment)


def description_of(bundle: Bundle, layout: Layout) -> dict[str, str]:
    """Return the metadata with which `load` turns the file back into the model. The decoder's layout needs none."""
    model = bundle.model
    if bundle.gguf_layout is None:
        of_text = text_config(model) if isinstance(model, ModuleLM) else None
        return {CONFIG_KEY: json.dumps(without_paths(of_text))} if of_text else {}
    config = model.config if isinstance(model, ModuleLM) else checked_config(bundle.decoder, bundle.config)
    return {
        CONFIG_KEY: json.dumps(without_paths(config or {})),
        LAYOUT_KEY: packed_layout(layout, isinstance(model, ModuleLM)),
    }


def _typed_entries(bundle: Bundle, layout: Layout, float_type: str) -> list[tuple[Entry, str]]:
    """Return each entry with its type. It raises if the file cannot hold a matrix as its quantizer rounds it."""
    quantizers = quantizers_of(bundle.model, bundle.params)
    entries_of = quantizable(layout.entries, model_of(bundle), bundle.params)
    for name, quantizer in quantizers.items():
        if name not in entries_of:
            raise InputError(f"llama.cpp's {layout.architecture} cannot hold {name} quantized. Use `quantize`.")
        if getattr(quantizer, "columns", ()) != entries_of[name][0].columns:
            raise InputError(
                f"The file has the columns of {name} in another order than its quantizer, which would split its "
                "blocks. Use `quantize`, which rounds in the file's order."
            )
    types = {name: quantizer.number for name, quantizer in quantizers.items()}
    return [(entry, _type_of(entry, types, float_type)) for entry in layout.entries]


def _type_of(entry: Entry, types: Mapping[str, str], float_type: str) -> str:
    unquantized = entry.unquantized_type(float_type)
    type_names = {types.get(name, unquantized) for name in entry.modules}
    if len(type_names) > 1:
        raise InputError(f"{', '.join(entry.modules)} are one tensor in this architecture, so they need one type.")
    return type_names.pop() if type_names else unquantized


def _stored_bytes(bundle: Bundle, entry: Entry, type_name: str) -> Tensor:
    if entry.data:
        return torch.tensor(entry.data.data)
    values = entry.values(bundle.params)
    name = entry.name if entry.is_f32 else entry.modules[0]
    if type_name in TYPES:
        quantizer = BlockQuantizer(type_name)
        scales = entry.stacked([bundle.params[f"{module}.{quantizer.leaf}"] for module in entry.modules])
        scales = entry.conversion.apply(scales.float())
        is_finite = torch.stack(values.aminmax()).isfinite().all()  # This makes no copy of a large table.
        if not (is_finite and _fits_f16(quantizer, scales)):
            raise InputError(
                f"{name} is not finite, or beyond the range of F16, in which {type_name} stores its scales."
            )
        return packed(quantizer, values.flatten(0, -2), scales)
    narrowed = values.to(_TORCH_TYPES[type_name])
    if not narrowed.isfinite().all():
        advice = "Store it as bfloat16 with `export_dtype`." if values.isfinite().all() else "Has the run diverged?"
        raise InputError(f"{name} has a weight that is not finite in {type_name.upper()}. {advice}")
    return narrowed.contiguous().view(torch.uint8)


def _fits_f16(quantizer: BlockQuantizer, scales: Tensor) -> bool:
    """Tell whether the scales that the file stores in F16 are within its range.

    These are the super-blocks' scales in a type that has super-blocks, and otherwise each block's scale.
    """
    if quantizer.type.has_exponents:
        return True
    parts = quantizer.parts(scales)
    in_f16 = torch.cat(parts[2:], 1) if quantizer.type.multiples else parts.scale
    return bool((in_f16.abs() < _LARGEST_F16).all())


def _write_header(writer: gguf.GGUFWriter, file: Path) -> None:
    with closing(writer):
        writer.write_header_to_file(file)
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()


def _header(
    bundle: Bundle, layout: Layout, typed_entries: list[tuple[Entry, str]]
) -> tuple[gguf.GGUFWriter, str | None]:
    """Return a writer that has the file's metadata and the name, shape and type of each tensor, and any warning."""
    writer = gguf.GGUFWriter(None, layout.architecture)
    for entry, type_name in typed_entries:
        ggml_type = gguf.GGMLQuantizationType[type_name.upper()]
        writer.add_tensor_info(entry.name, entry.shape, numpy.dtype("f"), entry.byte_count(type_name), ggml_type)
    writer.add_file_type(_file_type(typed_entries))
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    if _GENERAL.NAME not in layout.fields:
        add_metadata(writer, bundle, sum(math.prod(entry.shape) for entry, _ in typed_entries))
    writer.add_array(SPARSE_KEY, [name for name in model_of(bundle).overlayable if is_sparse(bundle.masks, name)])
    has_tokenizer = gguf.Keys.Tokenizer.MODEL in layout.fields
    fields = with_chat_settings(bundle, layout.fields) if has_tokenizer else layout.fields
    for key, field in fields.items():
        if key not in _REWRITTEN_KEYS and field.value != []:  # The writer cannot store an empty list.
            writer.kv_data[0][key] = field
    for key, text in description_of(bundle, layout).items():
        writer.add_string(key, text)
    if has_tokenizer:
        return writer, None
    add_vocabulary(writer, bundle)
    return writer, require_same_ids(writer, bundle)


def _file_type(typed_entries: list[tuple[Entry, str]]) -> gguf.LlamaFileType:
    """Return the label that tools show for the file. It names the type that most weights of the blocks have."""
    weights_by_type = Counter[str]()
    for entry, type_name in typed_entries:
        is_block_matrix = entry.leaves and not entry.is_f32 and entry.name.startswith("blk.")
        weights_by_type[type_name.upper()] += math.prod(entry.shape) if is_block_matrix else 0
    commonest, _ = weights_by_type.most_common(1)[0]
    commonest = _LABEL_OF_TYPE.get(commonest, commonest)
    labels = gguf.LlamaFileType.__members__
    return labels.get(f"MOSTLY_{commonest}") or labels.get(f"MOSTLY_{commonest}_M") or labels["ALL_F32"]
