"""Removing single weights. Everything here maps parameters and masks to new ones, with exact counts.

>>> wiring = keep_largest({"w": torch.tensor([[3.0, -1.0, 0.5, -4.0]])}, 0.5)
>>> wiring.params
{'w': tensor([[ 0.0200,  0.0000,  0.0000, -0.0200]])}
>>> controls = [control(wiring, ft.random.key(0)) for control in (random_wiring, shuffled_signs)]
>>> [ft.tree.nonzeros(each.masks) for each in (from_values(wiring.params), *controls)]
[2, 2, 2]
>>> Pattern.parse("1:2").choose(torch.tensor([[3.0, 1.0, 0.5, 4.0]]))
tensor([[ True, False, False,  True]])
"""

from functrain.sparse._connectome import (
    MAGNITUDE,
    Wiring,
    dense_embeddings,
    from_values,
    keep_largest,
    random_wiring,
    shuffled_signs,
    to_signs,
)
from functrain.sparse._moving import gradual_magnitude, random_masks, rigl, with_masks
from functrain.sparse._pattern import Pattern, find_pattern
from functrain.sparse._select import prune_smallest

__all__ = [
    "MAGNITUDE",
    "Pattern",
    "Wiring",
    "dense_embeddings",
    "find_pattern",
    "from_values",
    "gradual_magnitude",
    "keep_largest",
    "prune_smallest",
    "random_masks",
    "random_wiring",
    "rigl",
    "shuffled_signs",
    "to_signs",
    "with_masks",
]
