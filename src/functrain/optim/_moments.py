"""Transforms that keep averages of the gradient."""

from typing import NamedTuple

import torch
from torch import Tensor

from functrain import tree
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


def _average(decay: Scalar, old: Tree, new: Tree) -> Tree:
    return tree.axpy(1 - decay, tree.sub(new, old), old)


def momentum(beta: Scalar = 0.9) -> Transform:
    """m <- beta m + (1 - beta) g, from zero and with no bias correction; the output is m."""

    def update(grads: Tree, state: MomentumState, params: Tree, *, step: Tensor, key: Key) -> tuple[Tree, Tree]:
        mu = _average(beta, state.mu, grads)
        return mu, MomentumState(mu)

    return Transform(lambda params: MomentumState(tree.zeros_like(params)), update, "momentum", leafwise=True)


def adam_denominator(nu: Tree, updates: Tensor, b2: Scalar, eps: Scalar) -> Tree:
    """sqrt(v_hat) + eps"""
    corrected = tree.scale(1 / (1 - b2 ** updates.double()), nu)
    return tree.map(lambda v: tree.safe_sqrt(v) + tree.like(eps, v), corrected)


def scale_by_adam(b1: Scalar = 0.9, b2: Scalar = 0.999, eps: Scalar = 1e-8) -> Transform:
    """m_hat / (sqrt(v_hat) + eps), with bias-corrected averages of g and of its square."""

    def init(params: Tree) -> AdamState:
        count = tree.leaves(params)[0].new_zeros((), dtype=torch.int64)
        return AdamState(count, tree.zeros_like(params), tree.zeros_like(params))

    def update(grads: Tree, state: AdamState, params: Tree, *, step: Tensor, key: Key) -> tuple[Tree, Tree]:
        count = state.updates + 1
        mu, nu = _average(b1, state.mu, grads), _average(b2, state.nu, tree.mul(grads, grads))
        mu_hat = tree.scale(1 / (1 - b1 ** count.double()), mu)
        return tree.map(torch.div, mu_hat, adam_denominator(nu, count, b2, eps)), AdamState(count, mu, nu)

    return Transform(init, update, "adam", leafwise=True)
