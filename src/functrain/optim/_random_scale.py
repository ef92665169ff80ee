"""Random scaling (Zhang and Cutkosky, 2024) multiplies each update by a random number.

Its state records the latest update, which the diagnostics read.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from functrain import random, schedules, tree
from functrain._runtime import compat, foreach
from functrain.optim._transform import Transform, attach_kernel, checked_update, require_transform
from functrain.random import Key
from functrain.tree import Scalar, Tree


class ScaleState(NamedTuple):
    inner: Tree
    delta: Tree
    """This is the latest update before scaling. It starts as zero."""
    scalar: Tensor
    """This is the number that the latest update was scaled by. It starts as 1."""


def _exponential(step: Tensor, key: Key) -> Tensor:
    return random.exponential(key)


def random_scale(inner: Transform, draw: Callable[[Tensor, Key], Scalar] = _exponential) -> Transform:
    """Multiply each update by a random number s, which is the same for the whole tree.

        x <- x + s Delta

    - `inner` is the optimizer that gives Delta. s scales its weight decay too, and never enters its state.
    - `draw(step, key)` returns s. By default it draws from the exponential distribution with mean 1.

    >>> step = ft.make_step(lambda x, batch, key: (x.sum(), 1), random_scale(ft.optim.sgd(1.0)))
    >>> state, metrics = step(step.init(torch.zeros(2)), {})
    >>> state.opt.delta, torch.allclose(state.params, state.opt.scalar * state.opt.delta)
    (tensor([-1., -1.]), True)
    """
    require_transform(inner, "`inner`")

    def scalar_at(step: Tensor, key: Key) -> Tensor:
        return schedules.value_at(draw(step, random.fold_in(key, "random_scale")), step)

    def init(params: Tree) -> ScaleState:
        one = tree.leaves(params)[0].new_ones((), dtype=torch.float64)
        return ScaleState(inner.init(params), tree.zeros_like(params), one)

    def update(grads: Tree, state: ScaleState, params: Tree, *, step: Tensor, key: Key) -> tuple[Tree, Tree]:
        delta, inner_state = checked_update(inner, grads, state.inner, params, step, key)
        scalar = scalar_at(step, key)
        return tree.scale(scalar, delta), ScaleState(inner_state, delta, scalar)

    def fused(grads: Tree, state: ScaleState, params: Tree, onto: Tree, *, step: Tensor, key: Key, ok: Tensor) -> None:
        assert inner.fused
        # The inner kernel adds its update to Delta, so Delta is cleared first. A skipped step keeps the last one.
        compat.foreach("mul_", tree.leaves(state.delta), (~ok).float())
        inner.fused(grads, state.inner, params, state.delta, step=step, key=key, ok=ok)
        state.scalar.copy_(torch.where(ok, scalar_at(step, key), state.scalar))
        foreach.add_scaled_(tree.leaves(onto), tree.leaves(state.delta), state.scalar * ok)

    formula = Transform(init, update, "random_scale", inner.leafwise)
    return attach_kernel(formula, fused) if inner.fused else formula


def record_update(inner: Transform) -> Transform:
    """Keep the latest update of `inner` in the state, for probes to read. This is `random_scale` with s = 1."""
    return random_scale(inner, lambda step, key: 1.0)
