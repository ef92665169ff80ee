"""An objective maps `(params, batch, key)` to `(loss_sum, weight)`. The step takes the mean, once, over the batch.

>>> base, batch = ft.load("tiny-llama"), token_batch(torch.arange(18).view(2, 9))
>>> loss_sum, weight = next_token(base.model)(base.params, batch, None)
>>> weight
tensor(16.)
>>> halved = distillation(base.model, base.model, base.params, weight=0.5)(base.params, batch, None)[0]
>>> torch.allclose(halved, loss_sum / 2)  # the KL from itself is zero
True
"""

from functrain.losses._distillation import distillation, kept_distillation
from functrain.losses._next_token import next_token
from functrain.losses._objectives import Aux, Batch, Composed, Objective, TokenObjective, token_batch

__all__ = [
    "Aux",
    "Batch",
    "Composed",
    "Objective",
    "TokenObjective",
    "distillation",
    "kept_distillation",
    "next_token",
    "token_batch",
]
