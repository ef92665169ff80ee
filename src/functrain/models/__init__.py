"""Models as frozen configs with pure `init` and `apply`: one decoder for every family, and a wrapper for the rest."""

from functrain.models._cache import Cache
from functrain.models._config import Config, Rotary
from functrain.models._decoder import Context, Decoder, LanguageModel
from functrain.models._families import SIZES, decoder, from_stock_weights, to_stock_weights
from functrain.models._kernels import matmul_kernel
from functrain.models._layers import linear
from functrain.models._module import ModuleLM, ModuleModel, from_module

__all__ = [
    "SIZES", "Cache", "Config", "Context", "Decoder", "LanguageModel", "ModuleLM", "ModuleModel", "Rotary",
    "decoder", "from_module", "from_stock_weights", "linear", "matmul_kernel", "to_stock_weights",
]  # fmt: skip
