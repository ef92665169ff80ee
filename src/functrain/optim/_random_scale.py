"""Random scaling (Zhang and Cutkosky, 2024), and the record of the last update that diagnostics read."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from functrain import random, schedules, tree
from functrain._runtime import compat, foreach
from functrain.optim._transform import Transform, require_transform, updated, with_kernel
from functrain.random import Key
from functrain.tree import Scalar, Tree


class ScaleState(NamedTuple):
    inner: Tree
    delta: Tree
    """The latest update, unscaled; zero at first."""
    scalar: Tensor
    """What it was scaled by; 1 at first."""


def _exponential(step: Tensor, key: Key) -> Tensor:
    return random.exponential(key)


def random_scale(inner: Transform, draw: Callable[[Tensor, Key], Scalar] = _exponential) -> Transform:
    """x <- x + s Delta, where Delta is `inner`'s update and s is one Exponential(1) draw for the whole tree.

    s scales the decay too, and never enters `inner`'s state. Pass `draw(step, key)` to choose s another way.
    """
    require_transform(inner, "`inner`")

    def scalar_at(step: Tensor, key: Key) -> Tensor:
        return schedules.value_at(draw(step, random.fold_in(key, "random_scale")), step)

    def init(params: Tree) -> ScaleState:
        one = tree.leaves(params)[0].new_ones((), dtype=torch.float64)
        return ScaleState(inner.init(params), tree.zeros_like(params), one)

    def update(grads: Tree, state: ScaleState, params: Tree, *, step: Tensor, key: Key) -> tuple[Tree, Tree]:
        delta, inner_state = updated(inner, grads, state.inner, params, step, key)
        scalar = scalar_at(step, key)
        return tree.scale(scalar, delta), ScaleState(inner_state, delta, scalar)

    def fused(grads: Tree, state: ScaleState, params: Tree, onto: Tree, *, step: Tensor, key: Key, ok: Tensor) -> None:
        assert inner.fused
        compat.foreach("mul_", tree.leaves(state.delta), (~ok).float())  # a skipped step keeps the last Delta
        inner.fused(grads, state.inner, params, state.delta, step=step, key=key, ok=ok)
        scalar = state.scalar.copy_(torch.where(ok, scalar_at(step, key), state.scalar)) * ok
        foreach.add_scaled_(tree.leaves(onto), tree.leaves(state.delta), scalar)

    formula = Transform(init, update, "random_scale", inner.leafwise)
    return with_kernel(formula, fused) if inner.fused else formula


def record_update(inner: Transform) -> Transform:
    """`inner` unchanged, with its latest Delta kept in the state as `random_scale` keeps it, and s = 1."""
    return random_scale(inner, lambda step, key: 1.0)
