"""A file whose layout is not the decoder's says in its metadata how to turn it back into the model.

It has the model's `config.json`. If its layout was taken from a converter's file, it has that layout too.
"""

import base64
import json
import zlib
from collections.abc import Mapping
from typing import Any

import gguf
import numpy
import torch
from torch import Tensor

from functrain.io._gguf.header import StoredTensor
from functrain.io._gguf.layout import Conversion, Entry, Layout

CONFIG_KEY = "functrain.config"
LAYOUT_KEY = "functrain.layout"
_MOST_UNPACKED_BYTES = 1 << 30


def packed_layout(layout: Layout, is_wrapped: bool) -> str:
    """Return the text for `LAYOUT_KEY`. `is_wrapped` says that the leaves have the names that a `ModuleLM` gives."""
    entries = {
        entry.name: {
            "leaves": entry.leaves,
            "rows": None if entry.rows is None else _packed_places(entry.rows),
            "columns": _packed_places(torch.tensor(entry.columns)),
            "conversion": entry.conversion,
            "transposed": entry.transposed,
            "is_f32": entry.is_f32,
        }
        for entry in layout.entries
        if entry.leaves
    }
    return _packed(json.dumps({"is_wrapped": is_wrapped, "entries": entries}).encode())


def unpacked_layout(fields: Mapping[str, gguf.GGUFValue], tensors: Mapping[str, StoredTensor]) -> tuple[Layout, bool]:
    """Return the layout that a file stores, and `is_wrapped`. A tensor that it does not list is not the model's."""
    stored = json.loads(_unpacked(fields[LAYOUT_KEY].value))
    entries = [_entry(name, tensor, stored["entries"].get(name)) for name, tensor in tensors.items()]
    return Layout(fields[gguf.Keys.General.ARCHITECTURE].value, entries, fields), bool(stored["is_wrapped"])


def _entry(name: str, tensor: StoredTensor, stored: Mapping[str, Any] | None) -> Entry:
    if stored is None:
        return Entry(name, tensor.shape, data=tensor)
    factor, shift, exponential = stored["conversion"]
    factor = tuple(map(float, factor)) if isinstance(factor, list) else float(factor)
    return Entry(
        name,
        tensor.shape,
        leaves=tuple(map(str, stored["leaves"])),
        rows=None if stored["rows"] is None else _unpacked_places(stored["rows"]),
        columns=tuple(_unpacked_places(stored["columns"]).tolist()),
        conversion=Conversion(factor, float(shift), bool(exponential)),
        transposed=bool(stored["transposed"]),
        is_f32=bool(stored["is_f32"]),
    )


def _packed_places(places: Tensor) -> str:
    """The steps from each place to the next repeat, so they compress to almost nothing."""
    return _packed(numpy.diff(places.cpu().numpy(), prepend=0).astype("<i4").tobytes())


def _unpacked_places(text: str) -> Tensor:
    return torch.from_numpy(numpy.frombuffer(_unpacked(text), "<i4").cumsum(dtype=numpy.int64))


def _packed(content: bytes) -> str:
    return base64.b64encode(zlib.compress(content, 9)).decode()


def _unpacked(text: str) -> bytes:
    try:
        return zlib.decompressobj().decompress(base64.b64decode(text), _MOST_UNPACKED_BYTES)
    except zlib.error as error:
        raise ValueError(str(error)) from error
