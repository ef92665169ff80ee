"""Transforms that keep averages of the gradient."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from functrain import tree
from functrain._runtime import compat
from functrain.optim._transform import Transform
from functrain.random import Key
from functrain.tree import Scalar, Tree


class MomentumState(NamedTuple):
    mu: Tree


class AdamState(NamedTuple):
    updates: Tensor
    """The number of updates so far, which a skipped step does not move."""
    mu: Tree
    nu: Tree


def momentum(beta: Scalar = 0.9) -> Transform:
    """m <- beta m + (1 - beta) g, from zero and with no bias correction; the output is m."""

    def update(grads: Tree, state: MomentumState, params: Tree, *, step: Tensor, key: Key) -> tuple[Tree, Tree]:
        mu = tree.lerp(state.mu, grads, 1 - beta)
        return mu, MomentumState(mu)

    return Transform(lambda params: MomentumState(tree.zeros_like(params)), update, "momentum", leafwise=True)


def nesterov(beta: Scalar = 0.95) -> Transform:
    """m <- beta m + (1 - beta) g as in `momentum`; the output looks ahead, to beta m + (1 - beta) g."""

    def update(grads: Tree, state: MomentumState, params: Tree, *, step: Tensor, key: Key) -> tuple[Tree, Tree]:
        mu = tree.lerp(state.mu, grads, 1 - beta)
        return tree.lerp(grads, mu, beta), MomentumState(mu)

    return Transform(lambda params: MomentumState(tree.zeros_like(params)), update, "momentum", leafwise=True)


def heavy_ball(beta: Scalar = 0.9) -> Transform:
    """m <- beta m + g, the sum that `torch.optim.SGD` keeps; the output is m."""

    def update(grads: Tree, state: MomentumState, params: Tree, *, step: Tensor, key: Key) -> tuple[Tree, Tree]:
        mu = tree.axpy(beta, state.mu, grads)
        return mu, MomentumState(mu)

    return Transform(lambda params: MomentumState(tree.zeros_like(params)), update, "momentum", leafwise=True)


def scale_by_lion(b1: Scalar = 0.9, b2: Scalar = 0.99) -> Transform:
    """sign(b1 m + (1 - b1) g), and then m <- b2 m + (1 - b2) g."""

    def update(grads: Tree, state: MomentumState, params: Tree, *, step: Tensor, key: Key) -> tuple[Tree, Tree]:
        signs = tree.entrywise("sign", tree.lerp(state.mu, grads, 1 - b1))
        return signs, MomentumState(tree.lerp(state.mu, grads, 1 - b2))

    return Transform(lambda params: MomentumState(tree.zeros_like(params)), update, "lion", leafwise=True)


def no_updates(params: Tree) -> Tensor:
    """The count to start a state with."""
    return tree.leaves(params)[0].new_zeros((), dtype=torch.int64)


def adam_denominator(nu: Tree, updates: Tensor, b2: Scalar, eps: Scalar) -> Tree:
    """sqrt(v_hat) + eps"""
    return _root_plus(tree.scale(1 / (1 - b2 ** updates.double()), nu), eps)


def _root_plus(nu: Tree, eps: Scalar) -> Tree:
    floor = tree.in_type_of(eps)

    def together(vs: list[Tensor]) -> Sequence[Tensor]:
        if isinstance(eps, Tensor) and eps.requires_grad:
            return list(map(apart, vs))
        # Without `alpha`, torch would read a tensor as a number.
        return compat.foreach(
            "add", compat.foreach("sqrt", vs), floor(vs[0]), **{"alpha": 1} if torch.is_tensor(eps) else {}
        )

    def apart(v: Tensor) -> Tensor:
        # The clamp keeps the root's derivative finite where a gradient has always been zero.
        return v.clamp(min=torch.finfo(v.dtype).tiny).sqrt() + floor(v)

    return tree.map_at_once(together, apart, nu)


def scale_by_adam(b1: Scalar = 0.9, b2: Scalar = 0.999, eps: Scalar = 1e-8) -> Transform:
    """m_hat / (sqrt(v_hat) + eps), with bias-corrected averages of g and of its square."""

    def init(params: Tree) -> AdamState:
        return AdamState(no_updates(params), tree.zeros_like(params), tree.zeros_like(params))

    def update(grads: Tree, state: AdamState, params: Tree, *, step: Tensor, key: Key) -> tuple[Tree, Tree]:
        count = state.updates + 1
        mu, nu = tree.lerp(state.mu, grads, 1 - b1), tree.lerp(state.nu, tree.mul(grads, grads), 1 - b2)
        first, second = 1 - b1 ** count.double(), (1 - b2 ** count.double()).sqrt()
        # The same as correcting m and v themselves, with one pass over the leaves less.
        ratio = tree.entrywise("div", mu, _root_plus(nu, eps * second))
        return tree.scale(second / first, ratio), AdamState(count, mu, nu)

    return Transform(init, update, "adam", leafwise=True)
