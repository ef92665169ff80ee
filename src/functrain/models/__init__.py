"""A model is a frozen description with pure functions of its params. One decoder computes every built-in family.

A subclass of `Model` is a model of your own, and `wrap` makes one of any `nn.Module`.

>>> model = decoder("tiny-gpt2")
>>> params = model.init(key=0)
>>> model.apply(params, torch.arange(5)[None]).shape
torch.Size([1, 5, 256])
>>> model.layout[1].branches[0].readers
('blocks.1.q', 'blocks.1.k', 'blocks.1.v')
>>> from_stock_weights(model, to_stock_weights(model, params)).keys() == params.keys()
True
"""

from functrain.models._bundle import Bundle
from functrain.models._decoder.cache import Cache
from functrain.models._decoder.config import Config, Layer, Mixture, Rotary
from functrain.models._decoder.families import SIZES, decoder
from functrain.models._decoder.layers import linear
from functrain.models._decoder.layout import Block, Branch, Context
from functrain.models._decoder.model import Decoder
from functrain.models._decoder.weights import from_stock_weights, to_stock_weights
from functrain.models._module import ModuleModel, from_module
from functrain.models._protocol import Group, LanguageModel, Linear, Model, Tap
from functrain.models._wrap import wrap
from functrain.models._wrapped.model import ModuleLM

__all__ = [
    "SIZES",
    "Block",
    "Branch",
    "Bundle",
    "Cache",
    "Config",
    "Context",
    "Decoder",
    "Group",
    "LanguageModel",
    "Layer",
    "Linear",
    "Mixture",
    "Model",
    "ModuleLM",
    "ModuleModel",
    "Rotary",
    "Tap",
    "decoder",
    "from_module",
    "from_stock_weights",
    "linear",
    "to_stock_weights",
    "wrap",
]
