"""The types of a compressed-tensors folder, which vLLM and transformers load, and what any folder's types need."""

import logging
import math
from collections.abc import Collection, Mapping
from dataclasses import replace

import torch

from functrain import axes, tree
from functrain.axes import kind_of
from functrain.errors import InputError
from functrain.io._described import is_own
from functrain.io._layouts import HFModel, to_hf, with_mlps_padded, writer_of
from functrain.io._own_weights import as_stored
from functrain.io._quantized import unpackable
from functrain.io._source import Source
from functrain.io._storable import fitting_carried
from functrain.methods._types import DTYPE_OF_FLOAT_TYPE, ChosenTypes, kept_types
from functrain.models import Bundle, Decoder, Model
from functrain.models._bundle import STORED_TYPES, model_type
from functrain.models._decoder.config import fresh_sizes
from functrain.models._decoder.export import padded_masks
from functrain.passes._quantize import usual_group_size
from functrain.quant import FORMATS, Grid, format_names
from functrain.quant._grid_bytes import row_bytes
from functrain.quant._table import family_of_grid, quantizers_named
from functrain.sparse._pattern import is_sparse

log = logging.getLogger("functrain")

_MARLIN_TILE = 128
_SMALLEST_GROUP = 32


def choose_server_types(bundle: Bundle, format: str, keep_precision: Mapping[str, str], dtype: str) -> ChosenTypes:
    """Give each matrix of the blocks `format`, unless `keep_precision` names another type for it."""
    types = types_by_matrix(bundle.model, format, keep_precision)
    padded = padded_for_servers(replace(bundle, carried={}), types.values())
    if not is_own(bundle):  # functrain's own folder holds any matrix in any type.
        types = _loadable(padded, types)
    require_grids(padded, types)
    carried_bytes = sum(tensor.nbytes for tensor in bundle.carried.values())
    return ChosenTypes(types, dtype, folder_bytes(padded, types, dtype) + carried_bytes)


def padded_for_servers(bundle: Bundle, formats: Collection[str | Grid]) -> Bundle:
    """Return the model in the shapes of its folder, so that no later padding shifts a group."""
    if is_own(bundle):
        return as_stored(bundle)
    model = bundle.model
    exported = to_hf(model, bundle.params, bundle.masks)
    unpadded_sizes = axes.sizes(exported.model.axes, exported.params) | exported.widths
    live = exported.masks
    # In vLLM only the Marlin kernel runs experts with per-row scales, and it needs multiples of its tile size.
    needs_tiles = bool(_experts(model)) and "w8a16" in formats
    quantizers = [FORMATS[format].quantizers[0] if isinstance(format, str) else format for format in set(formats)]
    grid_multiple = math.lcm(*(quantizer.group for quantizer in quantizers if isinstance(quantizer, Grid)))
    if isinstance(model, Decoder):
        exported = with_mlps_padded(_in_tiles(exported) if needs_tiles else exported, grid_multiple)
        padded_model: Model = replace(model, config=exported.model.config)
    else:
        has_groups = any(quantizer.group for quantizer in quantizers)
        multiple = _MARLIN_TILE if needs_tiles else _SMALLEST_GROUP if has_groups else 1
        exported = with_mlps_padded(exported, math.lcm(multiple, grid_multiple))
        padded_model = exported.model
    live = padded_masks(exported.model, live, unpadded_sizes, axes.sizes(exported.model.axes, exported.params))
    carried = fitting_carried(bundle, exported)
    return replace(bundle, model=padded_model, params=exported.params, masks=live, carried=carried)


def _in_tiles(exported: HFModel) -> HFModel:
    wider = {
        axis: size + -size % _MARLIN_TILE
        for axis, size in fresh_sizes(exported.model.config).items()
        if kind_of(axis) in ("residual", "mlp")
    }
    return to_hf(exported.model, axes.pad(exported.model.axes, exported.params, wider), {})


def _experts(model: Model) -> list[str]:
    """Return the matrices that stack experts."""
    branches = {name: model.branch_of(name) for name in model.in_blocks}
    return [name for name, branch in branches.items() if branch and branch.router]


def types_by_matrix(
    model: Model, format: str, keep_precision: Mapping[str, str], with_tables: bool = False
) -> dict[str, str]:
    # vLLM fuses the matrices that share an input, so they share a type.
    tables = [(name,) for name in model.tables]
    groups = [*model.matrices, *tables]
    types: dict[str, str] = {}
    for names, kept in zip(groups, kept_types(groups, keep_precision), strict=True):
        if kept in DTYPE_OF_FLOAT_TYPE:
            continue
        if with_tables or names not in tables:
            types |= dict.fromkeys(names, kept or format)
        elif kept:
            raise InputError(f"The server formats do not quantize {names[0]}. Use a GGUF format for that.")
    return types


def _loadable(bundle: Bundle, types: dict[str, str]) -> dict[str, str]:
    """Return the types of those matrices that transformers loads packed, and say which stay as they are.

    A family of the decoder is packed whole or refused, since GGUF serves each of those.
    """
    model = bundle.model
    writer = writer_of(model, Source.of(bundle.files))
    stacks = {name: quantizers_named(type, _SMALLEST_GROUP) for name, type in types.items()}
    reasons = unpackable(writer, stacks)
    if isinstance(model, Decoder) and (reasons or writer.refusal):
        raise InputError(f"compressed-tensors cannot hold a {model.config.family} model. Use a GGUF format.")
    if writer.refusal:
        raise InputError(f"compressed-tensors cannot hold a {model_type(bundle)} model: {writer.refusal}.")

    experts = _experts(model)
    if any(types.get(name) == "w8a8-dynamic" and name not in reasons for name in experts):
        raise InputError("transformers does not load experts in w8a8-dynamic. Use fp8-dynamic, or w8a16.")
    if any(types.get(name) == "nvfp4" and name not in reasons for name in experts):
        raise InputError("transformers loads experts in nvfp4 without their global scales. Use mxfp4, or w4a16.")
    if len({types.get(name) for name in experts}) > 1:
        raise InputError("transformers needs one format for all matrices of the experts. Change `keep_precision`.")

    for name, type in types.items():
        width = bundle.params[f"{name}.weight"].shape[1]
        group = stacks[name][0].group
        if not group or width % group == 0:
            continue
        if isinstance(model, Decoder):
            raise _cannot_take(bundle, name, f"has rows of {width}, and {type} needs a multiple of {group}")
        reasons.setdefault(name, f"{type} needs rows of a multiple of {group}")

    for names in [*model.matrices, experts]:  # Each of these must share a type.
        if reason := next((reasons[name] for name in names if name in reasons), None):
            reasons |= {name: reason for name in names if name in types and name not in reasons}
    _report(bundle, types, reasons)
    return {name: type for name, type in types.items() if name not in reasons}


def require_grids(bundle: Bundle, types: Mapping[str, str]) -> None:
    """Raise if a matrix of the padded model cannot be on the `Grid` that its type names."""
    for name, type in types.items():
        grid = quantizers_named(type, _SMALLEST_GROUP)[0]
        width = bundle.params[f"{name}.weight"].shape[1]
        if isinstance(grid, Grid) and (obstacle := grid.obstacle(width, is_sparse(bundle.masks, name))):
            raise _cannot_take(bundle, name, obstacle)


def _cannot_take(bundle: Bundle, name: str, obstacle: str) -> InputError:
    """Return the error for a matrix that its type cannot hold. It lists the server's formats that can."""
    width = bundle.params[f"{name}.weight"].shape[1]
    impossible = ("w8a8-dynamic", "nvfp4") if _experts(bundle.model) else ()
    groups = {type: quantizers_named(type, _SMALLEST_GROUP)[0].group or 1 for type in format_names("server")}
    others = ", ".join(type for type, group in groups.items() if width % group == 0 and type not in impossible)
    return InputError(f"{name} {obstacle}. It can take: {others}.")


def _report(bundle: Bundle, types: Mapping[str, str], reasons: Mapping[str, str]) -> None:
    """Say which matrices stay in full precision, and why. It raises if all of them would."""
    if reasons and reasons.keys() == types.keys():
        reason = next(iter(reasons.values()))
        raise InputError(f"compressed-tensors cannot hold a {model_type(bundle)} model: {reason}.")
    sizes = {name: bundle.params[f"{name}.weight"].numel() for name in bundle.model.in_blocks}
    for reason in dict.fromkeys(reasons.values()):
        names = [name for name in types if reasons.get(name) == reason]
        share = sum(sizes[name] for name in names) / sum(sizes.values())
        log.warning(
            f"{len(names)} of the model's matrices, such as {names[0]}, stay in full precision: {reason}. "
            f"They hold {share:.0%} of the weights in its blocks."
        )


def folder_bytes(bundle: Bundle, types: Mapping[str, str], dtype: str) -> int:
    """Return the size of the padded model's weights and scales."""
    group_size = usual_group_size(bundle.model, bundle.params)
    float_bytes = STORED_TYPES[dtype].itemsize
    scale_bytes = torch.float32.itemsize if is_own(bundle) else float_bytes
    size = tree.size(bundle.params) * float_bytes
    for name, type in types.items():
        rows, width = bundle.params[f"{name}.weight"].shape
        quantizer = quantizers_named(type, group_size)[0]
        scales_in_row = math.ceil(width / (quantizer.group or width))
        quantized_row = math.ceil(width * quantizer.bits / 8) + scales_in_row * scale_bytes
        if isinstance(quantizer, Grid):
            quantized_row = row_bytes(quantizer, width) if is_own(bundle) else _row_bytes(quantizer, width, float_bytes)
        size += rows * (quantized_row - width * float_bytes)
    return size


def _row_bytes(grid: Grid, width: int, float_bytes: int) -> int:
    """MLX has a scale and a bias in the model's type for each group, and compressed-tensors has one byte."""
    bytes_of_group = 2 * float_bytes if family_of_grid(grid) == "mlx" else 1
    return width * grid.bits // 8 + width // grid.group * bytes_of_group
