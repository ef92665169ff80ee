"""A layout says how a model's leaves map to the tensors and the config of a Hugging Face folder.

That is all in which the folders of the decoder and of transformers' own models differ.
"""

from collections.abc import Mapping

from torch import Tensor

from functrain.io._layouts import decoder, stock
from functrain.io._layouts.base import Reader as Reader
from functrain.io._layouts.base import Writer as Writer
from functrain.io._source import Source
from functrain.masks import Masks
from functrain.models import Decoder, Model, ModuleLM
from functrain.models._decoder import export
from functrain.models._decoder.export import HFModel as HFModel
from functrain.models._wrapped.export import to_hf as stock_to_hf
from functrain.tree import Params


def reader_of(model: Model, weights: Mapping[str, Tensor]) -> Reader:
    """Return the reader that takes the model's leaves from the plain `weights` of a folder."""
    if isinstance(model, Decoder):
        return decoder.DecoderReader(model, weights)
    assert isinstance(model, ModuleLM)
    return stock.StockReader(model, weights)


def writer_of(model: Model, source: Source | None = None, carried: Params | None = None) -> Writer:
    """Return the writer of a model that `to_hf` has made, with the source and the carried tensors of its bundle."""
    if isinstance(model, Decoder):
        return decoder.DecoderWriter(model, source or Source(), carried or {})
    assert isinstance(model, ModuleLM)
    return stock.StockWriter(model, source or Source(), carried or {})


def to_hf(model: Model, params: Params, masks: Masks) -> HFModel:
    """Return the model in shapes that a config can describe: without dead units, and padded to one width."""
    if isinstance(model, Decoder):
        return export.to_hf(model, params, masks)
    assert isinstance(model, ModuleLM)
    return stock_to_hf(model, params, masks)


def with_mlps_padded(hf: HFModel, multiple: int) -> HFModel:
    """Pad each MLP's width to a multiple. The zeros go last, so no group of a quantizer moves."""
    if multiple == 1:
        return hf
    if isinstance(hf.model, Decoder):
        return decoder.with_mlps_padded(hf, multiple)
    padded = stock_to_hf(hf.model, hf.params, {}, multiple)
    return padded._replace(widths=padded.widths | hf.widths, masks=hf.masks)
