"""The one-shot methods. Each chooses a list of passes, and runs it on the one driver.

`quantize`, `compress` and `prune.shrink` all take a `Bundle` and windows, and return a `Bundle`. They end with the same
arguments, which `passes.run` explains: `on_block`, `folder`, `donate` and `progress`.

>>> base, windows = ft.load("mini-llama"), [ft.losses.token_batch(torch.arange(66).view(2, 33))]
>>> chosen = choose_types(base, "q4_0", keep_precision={"*.v": "q8_0"})
>>> ft.save("small.gguf", quantize(base, windows, chosen))
>>> chosen.types["blocks.0.v"], Path("small.gguf").stat().st_size == chosen.bytes
('q8_0', True)
"""

from functrain.methods._choose_types import choose_each, choose_types
from functrain.methods._compress import compress
from functrain.methods._quantize import prepared, quantize, quantize_each
from functrain.methods._types import ChosenTypes
from functrain.passes._quantize import usual_group_size

__all__ = [
    "ChosenTypes",
    "choose_each",
    "choose_types",
    "compress",
    "prepared",
    "quantize",
    "quantize_each",
    "usual_group_size",
]
