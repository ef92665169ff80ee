"""A Hugging Face folder is read as a decoder.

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
from functrain._runtime.paged import TYPES, Paged, paged_file
from functrain.axes import Axes
from functrain.errors import InputError
from functrain.io import _state_dict as state_dict
from functrain.io._bits import unpack
from functrain.io._described import overlays_from_json
from functrain.io._quantized.read import Dequantized, log_dequantizing, require_readable
from functrain.io._quantized.scales import fits_scales, stored_scales
from functrain.io._save import FORMAT, MASKS_FILE
from functrain.io._sharing import SIDE_FILE
from functrain.models import Decoder
from functrain.models._bundle import STORED_TYPES, Bundle, Placer
from functrain.models._decoder.config import fresh_sizes
from functrain.models._decoder.families.gemma3 import text_config, text_weights
from functrain.models._decoder.weights import leaves_from_hf, stored_by_leaf, stored_tensors, tied_as_stored
from functrain.sparse import find_pattern
from functrain.tree import Params

log = logging.getLogger("functrain")


def plain_config(config: dict[str, Any], folder: Path | None) -> dict[str, Any]:
    """Return the config of the model as it will be loaded: dequantized, and without a vision tower."""
    if config.get("model_type") == "gemma3":
        log.info("This Gemma 3 also has a vision tower. Its text model is taken, and the tower and projector are left.")
        config = text_config(config)
    if config.get("quantization_config"):
        side = _side_file(folder)
        was_quantized_by_functrain = side.get("quantization") or side.get("overlays")
        if not was_quantized_by_functrain:
            require_readable(config["quantization_config"])
    return {name: value for name, value in config.items() if name != "quantization_config"}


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


def shapes(decoder: Decoder, config: Mapping[str, Any], folder: Path | None) -> Bundle:
    """Return the model with its leaves on the meta device. No weights are read."""
    side = _side_file(folder)
    with torch.device("meta"):
        kept = {axis: torch.arange(width) for axis, width in side["widths"].items()}
        params = axes.take(decoder.axes, decoder.init(0), kept)
    masks = {}
    if side["masks"]:
        masks = {f"{name}.weight": params[f"{name}.weight"] != 0 for name in decoder.in_blocks}
    dtype = config.get("dtype") or config.get("torch_dtype")
    stored_dtype = dtype if dtype in STORED_TYPES else "float32"
    return Bundle(overlays_from_json(decoder, side), params, config, masks=masks, stored_dtype=stored_dtype)


def read(
    decoder: Decoder, config: Mapping[str, Any], folder: Path, files: list[Path], place: Placer, paged: bool
) -> Bundle:
    """Read the weights in `files` one leaf at a time, so that a rank can keep its own rows and drop the rest."""
    stored, paged = _stored_weights(decoder, files, paged)
    scheme = read_json(folder / "config.json").get("quantization_config") or {}
    side = _side_file(folder)
    weights = Dequantized(stored, scheme, transposed=any(tensor.transposed for tensor in stored_tensors(decoder)))

    was_tied = decoder.config.tied
    decoder = tied_as_stored(decoder, weights)
    if was_tied and not decoder.config.tied:
        log.info("The model's config ties its head to its embedding, but its weights have another head. That is used.")
        config = {**config, "tie_word_embeddings": False}

    model = overlays_from_json(decoder, side)
    packed_masks = _packed_masks(folder) if side["masks"] else {}
    scales = stored_scales(folder) if model.linear is model.overlays else {}
    unpadded = _unpadding(folder, decoder, side["widths"])
    tensors_of = stored_by_leaf(decoder, weights) if paged else {}

    def read_again(name: str) -> Tensor:
        leaves = dict(leaves_from_hf(decoder, weights, False, only=tensors_of[name]))
        return unpadded(name, leaves[name])

    # Another tool's sparse model is known by its zeros. It gets masks, so that training does not turn it dense.
    may_have_pattern = set() if scales or packed_masks else {f"{name}.weight" for name in decoder.in_blocks}
    patterns = Counter[str]()
    params = Params()
    masks = Params()
    for name, padded in state_dict.fitted(folder, decoder, weights):
        leaf = unpadded(name, padded)
        mask = _mask(folder, packed_masks[name], leaf) if name in packed_masks else None
        _require_only_zeros_dropped(folder, padded, leaf, mask)
        if scales and not fits_scales(model, name, leaf, scales):
            raise _stale_side_file(folder)
        pattern = find_pattern(leaf) if name in may_have_pattern else None
        if pattern:
            mask = leaf != 0
            patterns[str(pattern)] += 1
        if paged and leaf.ndim > 1:
            leaf = Paged(partial(read_again, name), leaf.shape, leaf.dtype, "cpu")
        params[name] = place(leaf)
        if mask is not None:
            masks[name] = place(mask)

    if patterns:
        commonest, _ = patterns.most_common(1)[0]
        log.info(
            f"The zeros of {len(masks)} of the model's {len(may_have_pattern)} matrices form a {commonest} pattern. "
            "It is held."
        )
    if scheme and not scales:
        log_dequantizing(scheme)
    return Bundle(
        model,
        {name: params[name] for name in decoder.axes.patterns} | place(scales),
        config,
        masks=masks,
        frozen=tuple(side["frozen"]),
        stored_dtype=state_dict.stored_dtype(stored),
    )


def _stored_weights(decoder: Decoder, files: list[Path], paged: bool) -> tuple[Params, bool]:
    """Return the tensors of the files, and whether they are paged. Only safetensors of the usual types can be."""
    weights = Params()
    for file in files:
        weights |= state_dict.read_state_dict(file).weights
    are_safetensors = all(file.suffix == ".safetensors" for file in files)
    paged = paged and are_safetensors and all(tensor.dtype in TYPES.values() for tensor in weights.values())
    if paged:
        weights = {name: tensor for file in files for name, tensor in paged_file(file).items()}
    if decoder.config.family == "gemma3_text":
        weights = text_weights(weights)
    return weights, paged


def _unpadding(folder: Path, decoder: Decoder, widths: Mapping[str, int]) -> Callable[[str, Tensor], Tensor]:
    """Return the function that cuts a leaf down to these true `widths`. The folder has it padded to the config's."""
    size_of = fresh_sizes(decoder.config)
    if any(width > size_of.get(axis, 0) for axis, width in widths.items()):
        raise _stale_side_file(folder)
    kept = {axis: torch.arange(width) for axis, width in widths.items()}
    return axes.taker(Axes(decoder.axes.patterns, size_of), {}, kept)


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
