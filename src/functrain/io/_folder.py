"""The weights of a model folder, with what its side files or its zeros say about them."""

import logging
from collections import Counter
from collections.abc import Mapping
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
from functrain.io import _quantized as quantized
from functrain.io import _state_dict as state_dict
from functrain.io._bits import unpack
from functrain.io._dequantize import Dequantized, require_readable, tell_of
from functrain.io._described import overlays_from_json
from functrain.io._save import FORMAT, MASKS_FILE, SIDE_FILE
from functrain.models import Decoder
from functrain.models._bundle import STORED_TYPES, Bundle, Placer
from functrain.models._decoder.config import fresh_sizes
from functrain.models._decoder.families.gemma3 import text_config, text_weights
from functrain.models._decoder.weights import leaves_from_hf, stored_by_leaf, stored_tensors, tied_as_stored
from functrain.sparse import find_pattern
from functrain.tree import Params

log = logging.getLogger("functrain")


def plain_config(config: dict[str, Any], folder: Path | None) -> dict[str, Any]:
    """Without a `quantization_config` that loading undoes, and of a Gemma 3 that also sees, the text model's."""
    if config.get("model_type") == "gemma3":
        log.info("This Gemma 3 also has a vision tower. Its text model is taken, and the tower and projector are left.")
        config = text_config(config)
    if config.get("quantization_config"):
        require_readable(
            config["quantization_config"], ours=any(map(_side_file(folder).get, ("quantization", "overlays")))
        )
    return {name: value for name, value in config.items() if name != "quantization_config"}


def _side_file(folder: Path | None) -> dict[str, Any]:
    if folder is None or not (folder / SIDE_FILE).exists():
        return {"widths": {}, "masks": False, "frozen": ()}
    side = {"masks": False, "frozen": []} | read_json(folder / SIDE_FILE)
    require_format(folder / SIDE_FILE, side, FORMAT)
    match side, side.get("quantization") or {"name": "", "group_size": 1}:
        case {"widths": dict(widths), "masks": bool(), "frozen": list(frozen)}, {
            "name": str(),
            "group_size": int(),
            **others,
        } if not others:
            sizes = (type(width) is int and 0 < width <= limits.DIMENSION for width in widths.values())
            if all(sizes) and all(isinstance(name, str) for name in frozen):
                return side
    raise InputError(f"{folder / SIDE_FILE} is damaged. Delete it to load the weights whole.")


def shapes(decoder: Decoder, config: Mapping[str, Any], folder: Path | None) -> Bundle:
    with torch.device("meta"):
        kept = {axis: torch.arange(width) for axis, width in _side_file(folder)["widths"].items()}
        params = axes.take(decoder.axes, decoder.init(0), kept)
    stored, decoder = config.get("dtype") or config.get("torch_dtype"), overlays_from_json(decoder, _side_file(folder))
    sparse = [f"{name}.weight" for name in decoder.in_blocks] if _side_file(folder)["masks"] else []
    masks = {name: params[name] != 0 for name in sparse}
    return Bundle(decoder, params, config, masks=masks, stored_dtype=stored if stored in STORED_TYPES else "float32")


def read(
    decoder: Decoder, config: Mapping[str, Any], folder: Path, files: list[Path], place: Placer, paged: bool
) -> Bundle:
    """A leaf at a time, so that a rank can keep its own rows and drop the rest."""
    weights = {name: tensor for file in files for name, tensor in state_dict.read_state_dict(file).weights.items()}
    known = {tensor.dtype for tensor in weights.values()} <= {*TYPES.values()}
    if paged := paged and {file.suffix for file in files} == {".safetensors"} and known:
        weights = {name: tensor for file in files for name, tensor in paged_file(file).items()}
    weights = text_weights(weights) if decoder.config.family == "gemma3_text" else weights
    scheme = read_json(folder / "config.json").get("quantization_config") or {}
    side, plain = _side_file(folder), Dequantized(weights, scheme, any(x.transposed for x in stored_tensors(decoder)))
    was_tied = decoder.config.tied
    decoder = tied_as_stored(decoder, plain)
    if was_tied and not decoder.config.tied:
        log.info("The model's config ties its head to its embedding, but its weights have another head. That is used.")
        config = {**config, "tie_word_embeddings": False}
    padded = state_dict.fitted(folder, decoder, plain)
    stale = InputError(f"{folder / SIDE_FILE} no longer describes the weights beside it. Delete it to load them whole.")
    model, packed = overlays_from_json(decoder, side), _packed_masks(folder) if side["masks"] else {}
    scales = quantized.stored_scales(folder) if model.linear is model.overlays else {}
    size_of, in_blocks = fresh_sizes(decoder.config), {f"{name}.weight" for name in decoder.in_blocks}
    if any(width > size_of.get(axis, 0) for axis, width in side["widths"].items()):
        raise stale
    take = axes.taker(Axes(decoder.axes.patterns, size_of), {}, {a: torch.arange(n) for a, n in side["widths"].items()})

    holders = stored_by_leaf(decoder, plain) if paged else {}

    def again(name: str) -> Tensor:
        return take(name, dict(leaves_from_hf(decoder, plain, False, only=holders[name]))[name])

    params, masks, patterns = Params(), Params(), Counter[str]()
    for name, stored in padded:
        leaf = take(name, stored)
        live = _mask(folder, packed[name], leaf) if name in packed else None
        if (leaf is not stored and leaf.count_nonzero() != stored.count_nonzero()) or (
            live is not None and leaf[~live].any()
        ):
            raise stale
        if scales and not quantized.fits_scales(model, name, leaf, scales):
            raise stale
        # So that training does not turn another tool's sparse model dense.
        if not (scales or packed) and name in in_blocks and (pattern := find_pattern(leaf)):
            live, patterns[str(pattern)] = leaf != 0, patterns[str(pattern)] + 1
        params[name] = place(
            Paged(partial(again, name), leaf.shape, leaf.dtype, "cpu") if paged and leaf.ndim > 1 else leaf
        )
        masks |= {} if live is None else {name: place(live)}

    if patterns:
        usual = patterns.most_common(1)[0][0]
        log.info(
            f"The zeros of {len(masks)} of the model's {len(in_blocks)} matrices form a {usual} pattern. It is held."
        )
    if scheme and not scales:
        tell_of(scheme)
    return Bundle(
        model,
        {name: params[name] for name in decoder.axes.patterns} | place(scales),
        config,
        masks=masks,
        frozen=tuple(side["frozen"]),
        stored_dtype=state_dict.stored_dtype(weights),
    )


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
