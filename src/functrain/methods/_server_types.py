"""The types of a compressed-tensors folder, which vLLM and transformers load."""

from collections.abc import Collection, Mapping
from dataclasses import replace

from functrain import axes, tree
from functrain.axes import kind_of
from functrain.errors import InputError
from functrain.methods._types import DTYPE_OF_FLOAT_TYPE, ChosenTypes, kept_types
from functrain.models import Bundle, Decoder
from functrain.models._bundle import STORED_TYPES
from functrain.models._decoder.config import fresh_sizes
from functrain.models._decoder.export import padded_masks, to_hf
from functrain.models._decoder.families.connectome import MODEL_TYPE as CONNECTOME_GPT
from functrain.models._decoder.weights import stored_tensors
from functrain.passes._quantize import usual_group_size
from functrain.quant import format_names
from functrain.quant._table import quantizers_named

_MARLIN_TILE = 128
_SMALLEST_GROUP = 32


def choose_server_types(bundle: Bundle, format: str, keep_precision: Mapping[str, str], dtype: str) -> ChosenTypes:
    """Give each matrix of the blocks `format`, unless `keep_precision` names another type for it."""
    model = bundle.decoder
    has_unusual_tensors = any(stored.transposed or stored.expert == "all" for stored in stored_tensors(model))
    if model.config.family == CONNECTOME_GPT or has_unusual_tensors:
        raise InputError(f"compressed-tensors cannot hold a {model.config.family} model. Use a GGUF format.")
    if model.routers and "w8a8-dynamic" in (format, *keep_precision.values()):
        raise InputError("transformers does not load experts in w8a8-dynamic. Use fp8-dynamic, or w8a16.")

    types = _types_by_matrix(model, format, keep_precision)
    moe_branches = [branch for block in model.layout for branch in block.branches if branch.router]
    expert_types = {types.get(name) for branch in moe_branches for name in (*branch.readers, branch.writer)}
    if len(expert_types) > 1:
        raise InputError("transformers needs one format for all matrices of the experts. Change `keep_precision`.")
    return ChosenTypes(types, dtype, _stored_bytes(padded_for_servers(bundle, types.values()), types, dtype))


def padded_for_servers(bundle: Bundle, formats: Collection[str]) -> Bundle:
    """Return the model in the shapes of its Hugging Face folder, so that no later padding shifts a group."""
    model = bundle.decoder
    exported = to_hf(model, bundle.params, bundle.masks)
    unpadded_sizes = fresh_sizes(exported.model.config) | exported.widths
    live = exported.masks
    if model.routers and "w8a16" in formats:
        # In vLLM only the Marlin kernel runs experts with per-row scales, and it needs multiples of its tile size.
        wider = {
            axis: size + -size % _MARLIN_TILE
            for axis, size in fresh_sizes(exported.model.config).items()
            if kind_of(axis) in ("residual", "mlp")
        }
        exported = to_hf(exported.model, axes.pad(exported.model.axes, exported.params, wider), {})
    config = exported.model.config
    live = padded_masks(model, live, unpadded_sizes, fresh_sizes(config))
    return replace(bundle, model=replace(model, config=config), params=exported.params, masks=live)


def _types_by_matrix(model: Decoder, format: str, keep_precision: Mapping[str, str]) -> dict[str, str]:
    # vLLM fuses the matrices that share an input, so they share a type. The tables are the embedding and the head.
    tables = [(name,) for name in model.overlayable if "." not in name]
    groups = [*model.matrices, *tables]
    types: dict[str, str] = {}
    for names, kept in zip(groups, kept_types(groups, keep_precision), strict=True):
        if kept in DTYPE_OF_FLOAT_TYPE:
            continue
        if names not in tables:
            types |= dict.fromkeys(names, kept or format)
        elif kept:
            raise InputError(f"The server formats do not quantize {names[0]}. Use a GGUF format for that.")
    return types


def _stored_bytes(bundle: Bundle, types: Mapping[str, str], dtype: str) -> int:
    """Return the size of the padded model's weights and scales. It raises if a matrix cannot take its type."""
    group_size = usual_group_size(bundle.decoder, bundle.params)
    float_bytes = STORED_TYPES[dtype].itemsize
    size = tree.size(bundle.params) * float_bytes
    for name, type in types.items():
        rows, width = bundle.params[f"{name}.weight"].shape
        quantizer = quantizers_named(type, group_size)[0]
        if quantizer.group and width % _SMALLEST_GROUP:
            impossible = (type, "w8a8-dynamic") if bundle.decoder.routers else (type,)
            others = ", ".join(other for other in format_names("server") if other not in impossible)
            raise InputError(f"{name} has rows of {width}, and {type} needs a multiple of 32. It can take: {others}.")
        scales_in_row = width // (quantizer.group or width)
        quantized_row = width * quantizer.bits // 8 + scales_in_row * float_bytes
        size += rows * (quantized_row - width * float_bytes)
    return size
