"""Objectives: `(params, batch, key) -> (loss_sum, weight)`. The step takes the mean, once, over the whole batch."""

from functrain.losses._distillation import distillation
from functrain.losses._objectives import Aux, Batch, Objective, next_token, token_batch

__all__ = ["Aux", "Batch", "Objective", "distillation", "next_token", "token_batch"]
