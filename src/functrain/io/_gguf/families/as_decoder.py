"""A wrapped model that the decoder could compute gets the decoder's file. The two share transformers' names."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from functrain import axes, models
from functrain.io._gguf.architecture import require_computable
from functrain.io._gguf.decoder_layout import decoder_layout
from functrain.io._gguf.layout import Entry, Layout
from functrain.models import Decoder, ModuleLM
from functrain.models._decoder.config import fresh_sizes
from functrain.models._decoder.weights import hf_tensor, stored_tensors
from functrain.tree import Params


class _Source(NamedTuple):
    """One of the decoder's leaves is these `rows` of this `leaf` of the wrapped model, plus `shift`."""

    leaf: str
    rows: Tensor
    shift: float


def layout_as_decoder(model: ModuleLM, params: Params) -> Layout:
    decoder = models.decoder(model.config or {})
    require_computable(decoder.config)
    size_of = fresh_sizes(decoder.config)
    shapes = {
        name: torch.empty(axes.shape(decoder.axes, name, size_of), device="meta") for name in decoder.axes.patterns
    }
    sources = _sources(decoder, shapes, model)
    layout = decoder_layout(decoder, shapes)
    return layout._replace(entries=[_renamed(entry, sources, params) for entry in layout.entries])


def _sources(decoder: Decoder, shapes: Params, model: ModuleLM) -> dict[str, _Source]:
    leaf_of = {slot.key.replace("language_model.", ""): leaf for leaf, slot in model.slots.items()}
    sources = {}
    for stored in stored_tensors(decoder, in_memory=True):
        is_table = stored.parts[0] in ("embed.weight", "head.weight")
        leaf = stored.parts[0] if is_table else leaf_of[stored.name.replace("language_model.", "")]
        # Storing the rows' numbers as transformers stores the rows shows where each one goes.
        heights = [len(shapes[part]) for part in stored.parts]
        numbers = dict(zip(stored.parts, torch.arange(sum(heights)).split(heights), strict=True))
        places = hf_tensor(decoder, stored._replace(transposed=False), numbers).flatten().argsort()
        for part, rows in zip(stored.parts, places.split(heights), strict=True):
            sources[part] = _Source(leaf, rows, float(stored.less_one))
    return sources


def _renamed(entry: Entry, sources: Mapping[str, _Source], params: Params) -> Entry:
    if entry.data:
        return entry
    parts = [sources[leaf] for leaf in entry.leaves]
    starts: dict[str, int] = {}
    height = 0
    for part in parts:
        if part.leaf not in starts:
            starts[part.leaf] = height
            height += len(params[part.leaf])
    rows = torch.cat([starts[part.leaf] + part.rows for part in parts])
    rows = rows if entry.rows is None else rows[entry.rows]
    return entry._replace(
        leaves=tuple(starts),
        rows=None if torch.equal(rows, torch.arange(height)) else rows,
        conversion=entry.conversion._replace(shift=float(entry.conversion.apply(torch.tensor(parts[0].shift)))),
    )
