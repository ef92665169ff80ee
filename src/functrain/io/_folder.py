"""The weights of a model folder, with what its side files or its zeros say about them."""

import logging
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from functrain import axes
from functrain.errors import InputError
from functrain.io import _quantized as quantized
from functrain.io import _state_dict as state_dict
from functrain.io._bits import unpack
from functrain.io._bundle import STORED_TYPES, Bundle
from functrain.io._files import read_json, require_format
from functrain.io._save import FORMAT, MASKS_FILE, SIDE_FILE
from functrain.models import Decoder
from functrain.quant import Format
from functrain.sparse import find_pattern
from functrain.tree import Params

log = logging.getLogger("functrain")


def plain_config(config: dict[str, Any], folder: Path | None) -> dict[str, Any]:
    """Without a `quantization_config` that loading undoes."""
    if config.get("quantization_config"):
        quantized.require_readable(config, ours=bool(_side_file(folder).get("quantization")))
    return {name: value for name, value in config.items() if name != "quantization_config"}


def _side_file(folder: Path | None) -> dict[str, Any]:
    if folder is None or not (folder / SIDE_FILE).exists():
        return {"widths": {}, "masks": False, "frozen": ()}
    side = read_json(folder / SIDE_FILE)
    require_format(folder / SIDE_FILE, side, FORMAT)
    return side


def shapes(decoder: Decoder, config: Mapping[str, Any], folder: Path | None) -> Bundle:
    with torch.device("meta"):
        kept = {axis: torch.arange(width) for axis, width in _side_file(folder)["widths"].items()}
        params = axes.take(decoder.axes, decoder.init(0), kept)
    stored, format = config.get("dtype") or config.get("torch_dtype"), _side_file(folder).get("quantization")
    decoder = replace(decoder, linear=Format(**format)) if format else decoder
    sparse = [f"{name}.weight" for names in decoder.matrices for name in names] if _side_file(folder)["masks"] else []
    masks = {name: params[name] != 0 for name in sparse}
    return Bundle(decoder, params, config, masks=masks, stored_dtype=stored if stored in STORED_TYPES else "float32")


def read(decoder: Decoder, config: Mapping[str, Any], folder: Path, files: list[Path]) -> Bundle:
    weights = {name: tensor for file in files for name, tensor in state_dict.read_state_dict(file).weights.items()}
    dtype = state_dict.stored_dtype(weights)
    padded, side = state_dict.fitted(folder, decoder, quantized.dequantized(weights)), _side_file(folder)
    kept = {axis: torch.arange(width) for axis, width in side["widths"].items()}
    size_of = axes.sizes(decoder.axes, padded)
    fits = all(len(indices) <= size_of.get(axis, 0) for axis, indices in kept.items())
    params = axes.take(decoder.axes, padded, kept) if fits else {}
    stale = InputError(f"{folder / SIDE_FILE} no longer describes the weights beside it. Delete it to load them whole.")
    if not fits or any(
        x is not params[k] and x.count_nonzero() != params[k].count_nonzero() for k, x in padded.items()
    ):
        raise stale
    try:
        packed = load_file(folder / MASKS_FILE) if side["masks"] else {}
        masks = {name: unpack(bits, params[name].shape) for name, bits in packed.items()}
    except Exception as error:
        raise InputError(f"{folder / MASKS_FILE} is missing or damaged. To do without, delete {SIDE_FILE}.") from error
    if any(params[name][~live].any() for name, live in masks.items()):
        raise stale
    if side.get("quantization"):
        format = Format(**side["quantization"])
        if (steps := quantized.stored_steps(folder, format, decoder, params)) is None:
            raise stale
        decoder, params = replace(decoder, linear=format), params | steps
    elif not masks:
        masks = _masks_from_zeros(decoder, params)
        if any(name.endswith(".weight_scale") for name in weights):
            log.info("The model's weights were quantized by another tool, and are dequantized here.")
    return Bundle(decoder, params, config, masks=masks, frozen=tuple(side["frozen"]), stored_dtype=dtype)


def _masks_from_zeros(decoder: Decoder, params: Params) -> Params:
    """So that training does not turn another tool's sparse model dense."""
    leaves = [f"{name}.weight" for names in decoder.matrices for name in names]
    found = {leaf: pattern for leaf in leaves if (pattern := find_pattern(params[leaf]))}
    if found:
        usual = Counter(map(str, found.values())).most_common(1)[0][0]
        log.info(f"The zeros of {len(found)} of the model's {len(leaves)} matrices form a {usual} pattern. It is held.")
    return {leaf: params[leaf] != 0 for leaf in found}
