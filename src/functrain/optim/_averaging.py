"""The result of these optimizers is an average of the parameters, which `state.averaged()` returns.

The optimizers' states hold the average minus the parameters, so an edit of the weights moves the average too.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from functrain import schedules, tree
from functrain.optim._moments import adam_denominator, zero_count
from functrain.optim._scaling import LeafChoice, add_decay, matrices
from functrain.optim._transform import Transform, checked_update, require_transform
from functrain.random import Key
from functrain.schedules import Schedule
from functrain.tree import Scalar, Tree


class AverageState(NamedTuple):
    inner: Tree
    averaged: Tensor
    """This counts the updates so far."""
    to_average: Tree
    """This is the average minus the parameters."""


class ScheduleFreeState(NamedTuple):
    updates: Tensor
    """This counts the updates so far."""
    lr: Tensor
    peak: Tensor
    """This is the highest learning rate so far."""
    weights: Tensor
    """This is the sum of the weights that the average has given to the updates so far."""
    nu: Tree
    """This is Adam's second moment."""
    to_average: Tree
    """This is the average minus the parameters."""


def average(inner: Transform, decay: Scalar = 0.99) -> Transform:
    """Keep an average of the parameters, while `inner` trains them as it would alone. Make it the outermost transform.

        a <- a + max(1 - decay, 1 / t) (x - a), after each update

    - `inner` is the optimizer.
    - `decay` is that of the exponential average. The average starts as a plain mean, and with 1 it stays one.

    >>> step = ft.make_step(lambda x, batch, key: (x.sum(), 1), average(ft.optim.sgd(1.0, beta=0.0)))
    >>> state, metrics = step(step.init(torch.zeros(1)), {})
    >>> state, metrics = step(state, {})
    >>> state.params, state.averaged().params
    (tensor([-2.]), tensor([-1.5000]))
    """
    require_transform(inner, "`inner`")

    def init(params: Tree) -> AverageState:
        return AverageState(inner.init(params), zero_count(params), tree.zeros_like(params))

    def update(grads: Tree, state: AverageState, params: Tree, *, step: Tensor, key: Key) -> tuple[Tree, Tree]:
        updates, inner_state = checked_update(inner, grads, state.inner, params, step, key)
        share_of_old = (1 - 1 / (state.averaged + 1).double()).clamp(max=decay)
        new_state = AverageState(
            inner=inner_state,
            averaged=state.averaged + 1,
            to_average=tree.scale(share_of_old, tree.sub(state.to_average, updates)),
        )
        return updates, new_state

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
    """Schedule-free AdamW (Defazio et al., 2024) averages its iterates in place of momentum and of a decaying `lr`.

        z <- z - lr (g / (sqrt(v_hat) + eps) + weight_decay y)
        x = the average of z so far, weighted by the square of the highest lr up to each update
        y = (1 - b1) z + b1 x

    The gradient is taken at y, which is `state.params`. The result is x, which is `state.averaged().params`.

    - `lr` is the learning rate. It should be constant, after a warm-up.
    - `b1` places y between z and x.
    - `b2` and `eps` are as in `adamw`.
    - `weight_decay` applies to the leaves that `decay(name, leaf)` chooses.

    >>> step = ft.make_step(lambda x, batch, key: (x.sum(), 1), schedule_free_adamw(0.1))
    >>> state, metrics = step(step.init(torch.zeros(1)), {})
    >>> state, metrics = step(state, {})
    >>> state.params, state.averaged().params
    (tensor([-0.1550]), tensor([-0.1500]))
    """
    decay_link = add_decay(weight_decay, decay)

    def init(params: Tree) -> ScheduleFreeState:
        zero = zero_count(params)
        return ScheduleFreeState(
            updates=zero,
            lr=zero.double(),
            peak=zero.double(),
            weights=zero.double(),
            nu=tree.zeros_like(params),
            to_average=tree.zeros_like(params),
        )

    def update(grads: Tree, state: ScheduleFreeState, params: Tree, *, step: Tensor, key: Key) -> tuple[Tree, Tree]:
        count = state.updates + 1
        rate = schedules.value_at(lr, step)
        peak = state.peak.maximum(rate)
        nu = tree.lerp(state.nu, tree.mul(grads, grads), 1 - b2)
        weights = state.weights + peak.square()
        share_of_old = state.weights / torch.where(weights > 0, weights, 1)

        direction = tree.entrywise("div", grads, adam_denominator(nu, count, b2, eps))
        z_update = tree.scale(-rate, decay_link.update(direction, {}, params, step=step, key=key)[0])
        # `to_average` is x - y, which equals (1 - b1) (x - z). So the state need not store z.
        to_average = tree.scale(share_of_old, tree.axpy(b1 - 1, z_update, state.to_average))
        y_update = tree.axpy(b1 / (1 - b1), tree.sub(to_average, state.to_average), z_update)
        return y_update, ScheduleFreeState(count, rate, peak, weights, nu, to_average)

    return Transform(init, update, "schedule_free", leafwise=True)
