"""Removing whole units. Score, selection, schedule and surgery are separate choices, and none of them names a layer.

>>> base, batch = ft.load("tiny-llama"), ft.losses.token_batch(torch.arange(18).view(2, 9))
>>> state = ft.make_step(ft.losses.next_token(base.model), ft.optim.adamw(1e-3)).init(base.params)
>>> weakest = lowest(magnitude(base.axes, "residual", state.params), 8)
>>> slice_dead(base.axes, cut(base.axes, state, weakest)).params["embed.weight"].shape
torch.Size([256, 24])
>>> first, last = shots(Widths.of(base.axes, base.params), Widths(kv_heads=2, group=1, mlp=24), 8, count=2)
>>> shrink(base, [batch], Goal(first.widths), score="taylor").params["blocks.0.up.weight"].shape
torch.Size([36, 32])
"""

from functrain.methods._goal import Goal, count_parameters
from functrain.methods._shrink import preview, shrink
from functrain.methods._widths import Shot, Widths, shots, target_widths
from functrain.passes._fisher import fisher
from functrain.passes._narrow import require_sliceable
from functrain.passes._taylor import taylor
from functrain.passes._weight_scores import attribution, magnitude, random_scores
from functrain.prune._gradual import gradual, progress
from functrain.prune._plan import Plan, plan
from functrain.prune._select import lowest
from functrain.prune._surgery import cut, slice_dead

__all__ = [
    "Goal",
    "Plan",
    "Shot",
    "Widths",
    "attribution",
    "count_parameters",
    "cut",
    "fisher",
    "gradual",
    "lowest",
    "magnitude",
    "plan",
    "preview",
    "progress",
    "random_scores",
    "require_sliceable",
    "shots",
    "shrink",
    "slice_dead",
    "target_widths",
    "taylor",
]
