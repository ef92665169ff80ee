"""A connectome is one safetensors file. A bit says whether each weight is live, and another gives its sign."""

import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import Tensor

from functrain import axes, limits, models, parallel, sparse
from functrain._files import replacing_file, require_format
from functrain.errors import InputError, first_line
from functrain.io._bits import pack, unpack
from functrain.io._described import checked_config
from functrain.io._tensors import write_tensors
from functrain.models._bundle import Bundle
from functrain.models._decoder.config import fresh_sizes
from functrain.models._decoder.export import to_hf

FORMAT = 1
_HEADER = "functrain.connectome"


def save_connectome(file: str | Path, bundle: Bundle) -> None:
    """Write the masked model with its config, in at most 2 bits for each weight of a matrix. `load` reads it.

    Vectors, and live weights that are not +-0.02, as in a lottery ticket, are stored whole.
    """
    checked_config(bundle.decoder, bundle.config)
    if overlaid := bundle.decoder.overlaid(bundle.params):
        raise InputError(
            f"A connectome's file holds no overlays, and {min(overlaid)} has one. Use `quant.unquantized`."
        )
    hf = to_hf(bundle.decoder, bundle.params, bundle.masks)
    masks = axes.pad(hf.model.axes, hf.masks, fresh_sizes(hf.model.config))
    tensors = {}
    for name in hf.params:
        leaf, mask = parallel.whole((hf.params[name], masks.get(name)))
        values = leaf.flatten() if mask is None else leaf[mask]
        if mask is not None:
            tensors[f"mask/{name}"] = pack(mask)
        if (values.abs() == sparse.MAGNITUDE).all():
            tensors[f"negative/{name}"] = pack(values < 0)
        elif parallel.rank() == 0:
            tensors[f"values/{name}"] = values.cpu()
    header = {"format": FORMAT, "config": checked_config(hf.model, bundle.config)}
    _write(Path(file), tensors, {_HEADER: json.dumps(header)})


@parallel.once
def _write(file: Path, tensors: dict[str, Tensor], metadata: dict[str, str]) -> None:
    with replacing_file(file) as scratch:
        write_tensors(scratch, tensors, metadata)


def read_connectome(file: Path) -> Bundle | None:
    """Return the connectome in this file, or None if it is a safetensors file of another kind."""
    try:
        with safe_open(file, "pt") as opened:
            metadata = opened.metadata() or {}
        return _bundle(file, _config(file, metadata[_HEADER])) if _HEADER in metadata else None
    except InputError:
        raise
    except (SafetensorError, ValueError) as error:
        raise InputError(f"{file} is cut short or damaged: {first_line(error)}.") from error


def _bundle(file: Path, config: dict[str, Any]) -> Bundle:
    try:
        model = models.decoder(config)
    except InputError as error:
        raise InputError(f"{file}: {error}") from None
    size_of = fresh_sizes(model.config)
    unread = load_file(file)
    params = {}
    masks = {}
    for name in model.axes.patterns:
        params[name], mask = _leaf(unread, name, axes.shape(model.axes, name, size_of))
        if mask is not None:
            masks[name] = mask
    if unread:
        raise ValueError(f"its config has no place for {min(unread)}")
    return Bundle(model, params, config, masks=masks)


def _config(file: Path, written: str) -> dict[str, Any]:
    header = limits.parse_json(file, written.encode())
    require_format(file, header if isinstance(header, dict) else {}, FORMAT)
    config = header.get("config")
    if not isinstance(config, dict) or not isinstance(config.get("model_type"), str):
        raise ValueError("its header holds no model's config")
    return config


def _leaf(unread: dict[str, Tensor], name: str, shape: tuple[int, ...]) -> tuple[Tensor, Tensor | None]:
    """Take a leaf and its mask out of the `unread` tensors.

    The config may claim any shape, so nothing is allocated that the file has no bits for.
    """

    def taken(kind: str, count: int, dtype_fits: Callable[[torch.dtype], bool]) -> Tensor:
        tensor = unread.pop(f"{kind}/{name}", None)
        if tensor is None or tensor.shape != (count,) or not dtype_fits(tensor.dtype):
            raise ValueError(f"its config gives {name} the shape {shape}, which the file's tensors do not fill")
        return tensor

    def flags(kind: str, shape: tuple[int, ...]) -> Tensor:
        return unpack(taken(kind, (math.prod(shape) + 7) // 8, lambda dtype: dtype == torch.uint8), shape)

    mask = flags("mask", shape) if f"mask/{name}" in unread else None
    count = math.prod(shape) if mask is None else int(mask.count_nonzero())
    if f"values/{name}" in unread:
        values = taken("values", count, lambda dtype: dtype.is_floating_point).to(torch.float32, copy=True)
    else:
        values = torch.where(flags("negative", (count,)), -sparse.MAGNITUDE, sparse.MAGNITUDE).float()
    if mask is None:
        return values.view(shape), None
    return values.new_zeros(shape).masked_scatter_(mask, values), mask
