"""A connectome in one safetensors file: a bit for each weight's place, and one more for each live weight's sign."""

import json
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file

from functrain import axes, models, sparse
from functrain.errors import InputError, first_line
from functrain.io._bits import pack, unpack
from functrain.io._bundle import Bundle
from functrain.io._files import require_format
from functrain.models._config import fresh_sizes
from functrain.models._export import to_stock
from functrain.models._families import stock_config

FORMAT = 1
_HEADER = "functrain.connectome"


def save_connectome(file: str | Path, bundle: Bundle) -> None:
    """Write the masked model with its config, in at most 2 bits for each weight of a matrix. `load` reads it.

    Vectors, and live weights that are not +-0.02, as in a lottery ticket, are stored whole.
    """
    file, stock, tensors = Path(file), to_stock(bundle.decoder, bundle.params, bundle.masks), {}
    live = axes.pad(stock.model.axes, stock.masks, fresh_sizes(stock.model.config))
    for name, leaf in stock.params.items():
        values = leaf[live[name]] if name in live else leaf.flatten()
        if name in live:
            tensors[f"mask/{name}"] = pack(live[name])
        if (values.abs() == sparse.MAGNITUDE).all():
            tensors[f"negative/{name}"] = pack(values < 0)
        else:
            tensors[f"values/{name}"] = values.cpu()
    header = {"format": FORMAT, "config": stock_config(stock.model, bundle.config)}
    partial = file.with_name(f".{file.name}.partial")
    save_file(tensors, partial, {_HEADER: json.dumps(header)})
    partial.replace(file)


def read_connectome(file: Path) -> Bundle | None:
    """None for a safetensors file of another kind."""
    try:
        with safe_open(file, "pt") as opened:
            if not (header := json.loads((opened.metadata() or {}).get(_HEADER, "{}"))):
                return None
        require_format(file, header, FORMAT)
        model, tensors = models.decoder(header["config"]), load_file(file)
        params, live, size_of = {}, {}, fresh_sizes(model.config)
        for name in model.axes.patterns:
            shape = axes.shape(model.axes, name, size_of)
            places = torch.ones(shape, dtype=torch.bool)
            if f"mask/{name}" in tensors:
                places = live[name] = unpack(tensors[f"mask/{name}"], shape)
            values = tensors.get(f"values/{name}")
            if values is None:
                negative = unpack(tensors[f"negative/{name}"], (int(places.sum()),))
                values = torch.where(negative, -sparse.MAGNITUDE, sparse.MAGNITUDE)
            params[name] = torch.zeros(shape).masked_scatter_(places, values.float())
    except InputError:
        raise
    except (SafetensorError, KeyError, ValueError, RuntimeError) as error:
        raise InputError(f"{file} is cut short or damaged: {first_line(error)}.") from error
    return Bundle(model, params, header["config"], masks=live)
