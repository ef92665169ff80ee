"""Number formats: grids, their scales, and fake quantization with a straight-through gradient.

A `Quantizer` is an overlay whose scale is a frozen leaf of the params, and a `Grid` is one with any values. `FORMATS`
lists the quantizers of every named format, and a `Format` puts one of Model Optimizer's on all matrices of the blocks.

>>> FORMATS["w8a16"].family, format_names("server")
('server', ['w4a16', 'w8a16', 'fp8-dynamic', 'w8a8-dynamic', 'nvfp4', 'mxfp4'])
>>> base, batch = ft.load("tiny-llama"), ft.losses.token_batch(torch.arange(66).view(2, 33))
>>> small = ft.compress(base, [batch], method="dense", format="INT4_AWQ_CFG")
>>> model, params = small.model, small.params
>>> format_of(model).name, "blocks.0.up.int4_step" in step_names(params)
('INT4_AWQ_CFG', True)
>>> on_grid = rounded(model, params)["blocks.0.up.weight"]
>>> moved = dithered(model, params, ft.random.key(0))
>>> len(on_grid[0].unique()) <= 16, torch.equal(unquantized(model, moved)[1]["blocks.0.up.weight"], on_grid)
(True, True)
"""

from functrain.models._overlay import step_names
from functrain.quant._blocks import BlockQuantizer
from functrain.quant._folding import dithered, rounded, unquantized
from functrain.quant._format import Format, format_of
from functrain.quant._grid import Grid
from functrain.quant._quantizer import Quantizer
from functrain.quant._table import FORMATS, NumberFormat, format_names

__all__ = [
    "FORMATS",
    "BlockQuantizer",
    "Format",
    "Grid",
    "NumberFormat",
    "Quantizer",
    "dithered",
    "format_names",
    "format_of",
    "rounded",
    "step_names",
    "unquantized",
]
