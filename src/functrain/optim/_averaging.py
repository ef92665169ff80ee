"""Optimizers whose result is an average of the parameters. `state.averaged()` gives it.

Their states hold the way from the parameters to the average, and not the average, so an edit of the weights moves both.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from functrain import schedules, tree
from functrain.optim._moments import adam_denominator, no_updates
from functrain.optim._scaling import LeafChoice, add_decay, matrices
from functrain.optim._transform import Transform, require_transform, updated
from functrain.random import Key
from functrain.schedules import Schedule
from functrain.tree import Scalar, Tree


class AverageState(NamedTuple):
    inner: Tree
    averaged: Tensor
    """The number of updates so far."""
    to_average: Tree


class ScheduleFreeState(NamedTuple):
    updates: Tensor
    lr: Tensor
    peak: Tensor
    weights: Tensor
    """The sum of the weights in the average."""
    nu: Tree
    to_average: Tree


def average(inner: Transform, decay: Scalar = 0.99) -> Transform:
    """`inner` unchanged, with an average of the parameters: a <- a + max(1 - decay, 1 / t) (x - a) after update t.

    So it starts as their plain mean, and with a `decay` of 1 it stays that. Make it the outermost transform.
    """
    require_transform(inner, "`inner`")

    def update(grads: Tree, state: AverageState, params: Tree, *, step: Tensor, key: Key) -> tuple[Tree, Tree]:
        updates, inner_state = updated(inner, grads, state.inner, params, step, key)
        kept = (1 - 1 / (state.averaged + 1).double()).clamp(max=decay)
        return updates, AverageState(
            inner_state, state.averaged + 1, tree.scale(kept, tree.sub(state.to_average, updates))
        )

    def init(params: Tree) -> AverageState:
        return AverageState(inner.init(params), no_updates(params), tree.zeros_like(params))

    return Transform(init, update, "average", inner.leafwise)


def schedule_free_adamw(
    lr: Scalar | Schedule,
    *,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    weight_decay: Scalar = 0.0,
    decay: LeafChoice = matrices,
) -> Transform:
    """Schedule-free AdamW (Defazio et al., 2024). Give it a constant `lr`, with a warm-up.

    z <- z - lr (g / (sqrt(v_hat) + eps) + weight_decay y), and x is the average of z, weighted by the squared peak of
    `lr` so far. The parameters, at which the gradient is taken, are y = (1 - b1) z + b1 x. The result is x.
    """

    def init(params: Tree) -> ScheduleFreeState:
        count = no_updates(params)
        return ScheduleFreeState(
            count, *(count.double() for _ in range(3)), *(tree.zeros_like(params) for _ in range(2))
        )

    def update(grads: Tree, state: ScheduleFreeState, params: Tree, *, step: Tensor, key: Key) -> tuple[Tree, Tree]:
        count, rate = state.updates + 1, schedules.value_at(lr, step)
        peak, nu = state.peak.maximum(rate), tree.lerp(state.nu, tree.mul(grads, grads), 1 - b2)
        weights = state.weights + peak.square()
        kept = state.weights / torch.where(weights > 0, weights, 1)
        direction = tree.entrywise("div", grads, adam_denominator(nu, count, b2, eps))
        z_moves = tree.scale(-rate, add_decay(weight_decay, decay).update(direction, {}, params, step=step, key=key)[0])
        # x - y is (1 - b1) (x - z), so z needs no leaves of its own.
        to_average = tree.scale(kept, tree.axpy(b1 - 1, z_moves, state.to_average))
        updates = tree.axpy(b1 / (1 - b1), tree.sub(to_average, state.to_average), z_moves)
        return updates, ScheduleFreeState(count, rate, peak, weights, nu, to_average)

    return Transform(init, update, "schedule_free", leafwise=True)
