"""One-shot changes to a model. A method is a list of passes, and one driver takes it through the model.

A pass is a function from a `Site` to a `Site`. The driver owns calibration, ranks, memory, progress and resuming.

>>> base, windows = ft.load("tiny-llama"), [ft.losses.token_batch(torch.arange(66).view(2, 33))]
>>> method = [narrow({"mlp": 32}), refit(), sparsify("2:4"), quantize("INT4_AWQ_CFG")]
>>> small = run(base, windows, method, progress=False)
>>> small.params["blocks.1.down.weight"].shape, small.masks["blocks.1.down.weight"].float().mean()
(torch.Size([32, 32]), tensor(0.5000))
"""

from functrain.passes._calibration import Calibration
from functrain.passes._driver import BlockDone, Variant, by_block, run
from functrain.passes._narrow import narrow
from functrain.passes._quantize import quantize
from functrain.passes._refit import refit
from functrain.passes._site import Pass, Site
from functrain.passes._sparsify import sparsify
from functrain.passes._statistics import Statistics
from functrain.passes._variants import Results, run_each

__all__ = [
    "BlockDone",
    "Calibration",
    "Pass",
    "Results",
    "Site",
    "Statistics",
    "Variant",
    "by_block",
    "narrow",
    "quantize",
    "refit",
    "run",
    "run_each",
    "sparsify",
]
