"""A Hugging Face folder is read as a decoder, or as transformers' own model.

A folder that functrain wrote has side files, which give its true widths, its masks and its quantizers. In any other
folder, only the zeros can tell that a matrix is sparse.
"""

import logging
from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from functrain import axes, limits
from functrain._files import read_json, require_format
from functrain._runtime.paged import TYPES, Paged, page, paged_file
from functrain.axes import Axes
from functrain.errors import InputError
from functrain.io import _state_dict as state_dict
from functrain.io._bits import unpack
from functrain.io._described import overlays_from_json
from functrain.io._layouts import Reader, reader_of
from functrain.io._quantized.mlx_read import is_mlx, require_readable_mlx
from functrain.io._quantized.packing import PlainWeights
from functrain.io._quantized.read import log_dequantizing, plain_weights, require_readable
from functrain.io._quantized.scales import fits_scales, stored_scales
from functrain.io._save import FORMAT, MASKS_FILE
from functrain.io._sharing import SIDE_FILE, without_paths
from functrain.models import Decoder, Model, ModuleLM
from functrain.models._bundle import STORED_TYPES, Bundle, Placer
from functrain.models._decoder.families import is_implemented
from functrain.models._decoder.families.gemma3 import text_config
from functrain.models._decoder.weights import stored_tensors
from functrain.sparse import find_pattern
from functrain.tree import Params

log = logging.getLogger("functrain")


def plain_config(config: dict[str, Any], folder: Path | None, wrap: bool) -> dict[str, Any]:
    """Return the config of the model as it will be loaded: dequantized, and for the decoder without a vision tower."""
    if is_mlx(config):
        require_readable_mlx(config)
        config = _without_quantization(config)
    if config.get("model_type") == "gemma3" and not wrap and is_implemented(text_config(config)):
        log.info("This Gemma 3 also has a vision tower. Only its text model is run.")
        config = text_config(config)
    if config.get("quantization_config"):
        side = _side_file(folder)
        was_quantized_by_functrain = side.get("quantization") or side.get("overlays")
        if not was_quantized_by_functrain:
            require_readable(config["quantization_config"])
    return _without_quantization(config)


def _without_quantization(config: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in config.items() if name not in ("quantization", "quantization_config")}


def needs_wrapping(folder: Path | None) -> bool:
    """Tell whether the side file says more of a wrapped model's leaves than their zeros do, so that it must stay so."""
    side = _side_file(folder)
    return bool(side.get("wrapped")) and _says_more_than_zeros(side)


def _says_more_than_zeros(side: Mapping[str, Any]) -> bool:
    return any(side.get(name) for name in ("widths", "frozen", "quantization", "overlays"))


def _side_file_for(model: Model, folder: Path | None) -> dict[str, Any]:
    """Return the side file. The decoder and its wrapped twin cannot read each other's, which names other leaves."""
    side = _side_file(folder)
    if isinstance(model, ModuleLM) == bool(side.get("wrapped")):
        return side
    return _side_file(None) | {"is_set_aside": _says_more_than_zeros(side), "zeros_are_masked": side["masks"]}


def _side_file(folder: Path | None) -> dict[str, Any]:
    if folder is None or not (folder / SIDE_FILE).exists():
        return {"widths": {}, "masks": False, "frozen": ()}
    side = {"masks": False, "frozen": []} | read_json(folder / SIDE_FILE)
    require_format(folder / SIDE_FILE, side, FORMAT)
    if not _is_sound(side):
        raise InputError(f"{folder / SIDE_FILE} is damaged. Delete it to load the weights whole.")
    return side


def _is_sound(side: Mapping[str, Any]) -> bool:
    match side:
        case {"widths": dict(widths), "masks": bool(), "frozen": list(frozen)}:
            are_sizes = all(type(width) is int and 0 < width <= limits.DIMENSION for width in widths.values())
            are_names = all(isinstance(name, str) for name in frozen)
            return are_sizes and are_names and _is_format_or_absent(side.get("quantization"))
    return False


def _is_format_or_absent(quantization: Any) -> bool:
    match quantization:
        case {"name": str(), "group_size": int(), **other_keys}:
            return not other_keys
    return not quantization


def shapes(model: Model, config: Mapping[str, Any], folder: Path | None) -> Bundle:
    """Return the model with its leaves on the meta device. No weights are read."""
    side = _side_file_for(model, folder)
    with torch.device("meta"):
        kept = {axis: torch.arange(width) for axis, width in side["widths"].items()}
        leaves = model.init(0) if isinstance(model, Decoder) else dict(model.meta_leaves)  # type: ignore[attr-defined]
        params = axes.take(model.axes, leaves, kept)
    masks = {}
    if side["masks"]:
        masks = {f"{name}.weight": params[f"{name}.weight"] != 0 for name in model.in_blocks}
    dtype = config.get("dtype") or config.get("torch_dtype") or (config.get("text_config") or {}).get("dtype")
    stored_dtype = dtype if dtype in STORED_TYPES else "float32"
    return Bundle(overlays_from_json(model, side), params, config, masks=masks, stored_dtype=stored_dtype)


def read(
    model: Model, config: Mapping[str, Any], folder: Path, files: list[Path], place: Placer, paged: bool
) -> Bundle:
    """Read the weights in `files` one leaf at a time, so that a rank can keep its own rows and drop the rest."""
    stored = Params()
    for file in files:
        stored |= state_dict.read_state_dict(file).weights
    paged = paged and _can_page(files, stored)
    stored = _paged_weights(files) if paged else stored
    stored_config = read_json(folder / "config.json")
    scheme = stored_config["quantization"] if is_mlx(stored_config) else stored_config.get("quantization_config")
    side = _side_file_for(model, folder)
    if side.get("is_set_aside"):
        log.info(
            "This model was saved by the decoder. Wrapped, it has its padding, and no quantizers or frozen leaves."
        )
    weights = plain_weights(stored, stored_config, transposed=_has_conv1d_layers(model))

    reader = reader_of(model, weights)
    if reader.model is not model:
        log.info("The model's config ties its head to its embedding, but its weights have another head. That is used.")
    model = overlays_from_json(reader.model, side)
    packed_masks = _packed_masks(folder) if side["masks"] else {}
    unpadded = _unpadding(folder, reader, side["widths"])
    scales = stored_scales(folder, model, weights, unpadded) if model.linear is model.overlays else {}

    def read_again(name: str) -> Tensor:
        return unpadded(name, reader.leaf(name))

    # Another tool's sparse model is known by its zeros. It gets masks, so that training does not turn it dense.
    may_have_pattern = set() if scales or packed_masks else {f"{name}.weight" for name in model.in_blocks}
    patterns = Counter[str]()
    params = Params()
    masks = Params()
    for name, padded in state_dict.fitted(folder, reader.leaves()):
        leaf = unpadded(name, padded)
        mask = _mask(folder, packed_masks[name], leaf) if name in packed_masks else None
        _require_only_zeros_dropped(folder, padded, leaf, mask)
        if scales and not fits_scales(model, name, leaf, scales):
            raise _stale_side_file(folder)
        pattern = find_pattern(leaf) if name in may_have_pattern else None
        if pattern:
            mask = leaf != 0
            patterns[str(pattern)] += 1
        elif side.get("zeros_are_masked") and name in may_have_pattern and not leaf.all():
            mask = leaf != 0
        if paged and leaf.ndim > 1:
            leaf = Paged(partial(read_again, name), leaf.shape, leaf.dtype, "cpu")
            leaf.rows = getattr(reader.table(name), "rows", None)
        params[name] = place(leaf)
        if mask is not None:
            masks[name] = place(mask)

    if patterns:
        commonest, _ = patterns.most_common(1)[0]
        log.info(
            f"The zeros of {len(masks)} of the model's {len(may_have_pattern)} matrices form a {commonest} pattern. "
            "It is held."
        )
    if scheme and not scales and not side.get("is_set_aside"):
        log_dequantizing(scheme)

    stored_dtype = state_dict.stored_dtype(stored)
    in_float32 = {name for name, tensor in stored.items() if tensor.dtype == torch.float32}
    source = reader.source(None if stored_dtype == "float32" else in_float32)
    if reader.carried and stored_config.get("model_type") != config.get("model_type"):
        source = source._replace(config=without_paths(_without_quantization(stored_config)))
    if reader.carried and not paged and _can_page(files, stored):
        weights = plain_weights(_paged_weights(files), stored_config)
    return Bundle(
        model,
        {name: params[name] for name in reader.leaf_names} | place(scales),
        reader.config(config),
        masks=masks,
        frozen=tuple(side["frozen"]),
        stored_dtype=stored_dtype,
        files=source.as_files(),
        carried={name: _carried(weights, name, stored_dtype) for name in reader.carried},
    )


def _can_page(files: list[Path], stored: Params) -> bool:
    """Tell whether these tensors can be paged from their files. Only safetensors of the usual types can be."""
    are_safetensors = all(file.suffix == ".safetensors" for file in files)
    return are_safetensors and all(tensor.dtype in TYPES.values() for tensor in stored.values())


def _paged_weights(files: list[Path]) -> Params:
    return {name: tensor for file in files for name, tensor in paged_file(file).items()}


def _has_conv1d_layers(model: Model) -> bool:
    if isinstance(model, ModuleLM):
        return any(slot.transposed and not slot.by_expert for slot in model.slots.values())
    return isinstance(model, Decoder) and any(tensor.transposed for tensor in stored_tensors(model))


def _carried(weights: PlainWeights, name: str, stored_dtype: str) -> Tensor:
    """Return a tensor that stays on disk. An export has not the source's quantization_config, so it holds no codes."""
    tensor = weights[name]
    carried: Tensor = page(tensor.to(STORED_TYPES[stored_dtype]) if weights.methods(name) else tensor)
    return carried


def _unpadding(folder: Path, reader: Reader, widths: Mapping[str, int]) -> Callable[[str, Tensor], Tensor]:
    """Return the function that cuts a leaf down to these true `widths`. The folder has it padded to the config's."""
    size_of = reader.sizes
    if any(width > size_of.get(axis, 0) for axis, width in widths.items()):
        raise _stale_side_file(folder)
    kept = {axis: torch.arange(width) for axis, width in widths.items()}
    return axes.taker(Axes(reader.model.axes.patterns, size_of), {}, kept)


def _require_only_zeros_dropped(folder: Path, padded: Tensor, leaf: Tensor, mask: Tensor | None) -> None:
    """Raise if the padding or a masked entry is not zero, as happens when another tool has trained the weights."""
    if leaf is not padded and leaf.count_nonzero() != padded.count_nonzero():
        raise _stale_side_file(folder)
    if mask is not None and leaf[~mask].any():
        raise _stale_side_file(folder)


def _stale_side_file(folder: Path) -> InputError:
    return InputError(f"{folder / SIDE_FILE} no longer describes the weights beside it. Delete it to load them whole.")


def _packed_masks(folder: Path) -> Params:
    try:
        return load_file(folder / MASKS_FILE)
    except (OSError, SafetensorError) as error:
        raise _damaged_masks(folder) from error


def _mask(folder: Path, bits: Tensor, leaf: Tensor) -> Tensor:
    try:
        return unpack(bits, leaf.shape)
    except (ValueError, TypeError) as error:
        raise _damaged_masks(folder) from error


def _damaged_masks(folder: Path) -> InputError:
    return InputError(f"{folder / MASKS_FILE} is missing or damaged. To do without, delete {SIDE_FILE}.")
