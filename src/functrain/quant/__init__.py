"""Number formats: symmetric fake quantization with static ranges, and a straight-through gradient.

A `Quantizer` is an overlay whose scale is a frozen leaf of the params. A `Format` names a preset of them.

>>> base, batch = ft.load("tiny-llama"), ft.losses.token_batch(torch.arange(66).view(2, 33))
>>> model, params, _, _ = ft.compress(base.model, base.params, [batch], method="dense", format="INT4_AWQ_CFG")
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
from functrain.quant._format import FORMATS, Format, format_of
from functrain.quant._quantizer import Quantizer

__all__ = [
    "FORMATS",
    "BlockQuantizer",
    "Format",
    "Quantizer",
    "dithered",
    "format_of",
    "rounded",
    "step_names",
    "unquantized",
]
