"""The one-shot methods. Each chooses a list of passes, takes a `Bundle`, and runs on the one driver.

>>> base, windows = ft.load("mini-llama"), [ft.losses.token_batch(torch.arange(66).view(2, 33))]
>>> chosen = plan(base, "q4_0", keep_precision={"*.v": "q8_0"})
>>> ft.save("small.gguf", quantize(base, windows, chosen))
>>> chosen.types["blocks.0.v"], Path("small.gguf").stat().st_size == chosen.bytes
('q8_0', True)
"""

from functrain.methods._compress import Compressed, compress
from functrain.methods._quantize import prepared, quantize
from functrain.methods._types import FORMATS, Plan, plan
from functrain.passes._quantize import usual_group_size

__all__ = ["FORMATS", "Compressed", "Plan", "compress", "plan", "prepared", "quantize", "usual_group_size"]
