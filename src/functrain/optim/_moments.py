"""These transforms keep running averages of the gradient and of its square."""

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
    """This counts the updates so far. A skipped step does not count."""
    mu: Tree
    """This is the first moment: the average of the gradient."""
    nu: Tree
    """This is the second moment: the average of the gradient's square."""


def _zero_momentum(params: Tree) -> MomentumState:
    return MomentumState(tree.zeros_like(params))


def zero_count(params: Tree) -> Tensor:
    """Return a count of zero, on the parameters' device."""
    return tree.leaves(params)[0].new_zeros((), dtype=torch.int64)


def momentum(beta: Scalar = 0.9) -> Transform:
    """Replace the gradient by its exponential average, which starts from zero and has no bias correction.

        m <- beta m + (1 - beta) g
        output = m

    `beta` is the average's decay.
    """

    def update(grads: Tree, state: MomentumState, params: Tree, *, step: Tensor, key: Key) -> tuple[Tree, Tree]:
        mu = tree.lerp(state.mu, grads, 1 - beta)
        return mu, MomentumState(mu)

    return Transform(_zero_momentum, update, "momentum", leafwise=True)


def nesterov(beta: Scalar = 0.95) -> Transform:
    """Keep the same average as `momentum`, but look one update ahead.

        m <- beta m + (1 - beta) g
        output = beta m + (1 - beta) g

    `beta` is the average's decay.
    """

    def update(grads: Tree, state: MomentumState, params: Tree, *, step: Tensor, key: Key) -> tuple[Tree, Tree]:
        mu = tree.lerp(state.mu, grads, 1 - beta)
        return tree.lerp(grads, mu, beta), MomentumState(mu)

    return Transform(_zero_momentum, update, "momentum", leafwise=True)


def heavy_ball(beta: Scalar = 0.9) -> Transform:
    """Replace the gradient by the decaying sum that `torch.optim.SGD` keeps.

        m <- beta m + g
        output = m

    `beta` is the sum's decay.
    """

    def update(grads: Tree, state: MomentumState, params: Tree, *, step: Tensor, key: Key) -> tuple[Tree, Tree]:
        mu = tree.axpy(beta, state.mu, grads)
        return mu, MomentumState(mu)

    return Transform(_zero_momentum, update, "momentum", leafwise=True)


def scale_by_lion(b1: Scalar = 0.9, b2: Scalar = 0.99) -> Transform:
    """Output sign(b1 m + (1 - b1) g), and then move the average: m <- b2 m + (1 - b2) g."""

    def update(grads: Tree, state: MomentumState, params: Tree, *, step: Tensor, key: Key) -> tuple[Tree, Tree]:
        signs = tree.entrywise("sign", tree.lerp(state.mu, grads, 1 - b1))
        mu = tree.lerp(state.mu, grads, 1 - b2)
        return signs, MomentumState(mu)

    return Transform(_zero_momentum, update, "lion", leafwise=True)


def scale_by_adam(b1: Scalar = 0.9, b2: Scalar = 0.999, eps: Scalar = 1e-8) -> Transform:
    """Divide the gradient's average by the root of its square's average, both with bias correction.

        m <- b1 m + (1 - b1) g,      m_hat = m / (1 - b1^t)
        v <- b2 v + (1 - b2) g^2,    v_hat = v / (1 - b2^t)
        output = m_hat / (sqrt(v_hat) + eps)

    `b1` and `b2` are the decays of the two averages, and `eps` keeps the denominator above zero.
    """

    def init(params: Tree) -> AdamState:
        return AdamState(zero_count(params), tree.zeros_like(params), tree.zeros_like(params))

    def update(grads: Tree, state: AdamState, params: Tree, *, step: Tensor, key: Key) -> tuple[Tree, Tree]:
        count = state.updates + 1
        mu = tree.lerp(state.mu, grads, 1 - b1)
        nu = tree.lerp(state.nu, tree.mul(grads, grads), 1 - b2)
        mu_correction = 1 - b1 ** count.double()
        root_nu_correction = (1 - b2 ** count.double()).sqrt()
        # Correcting the ratio is the same as correcting m and v, and saves one pass over the leaves.
        ratio = tree.entrywise("div", mu, _sqrt_plus(nu, eps * root_nu_correction))
        return tree.scale(root_nu_correction / mu_correction, ratio), AdamState(count, mu, nu)

    return Transform(init, update, "adam", leafwise=True)


def adam_denominator(nu: Tree, updates: Tensor, b2: Scalar, eps: Scalar) -> Tree:
    """Return sqrt(v_hat) + eps, for the second moment `nu` after this many `updates`."""
    nu_hat = tree.scale(1 / (1 - b2 ** updates.double()), nu)
    return _sqrt_plus(nu_hat, eps)


def _sqrt_plus(nu: Tree, eps: Scalar) -> Tree:
    """Return sqrt(nu) + eps."""
    eps_for = tree.in_type_of(eps)

    def on_leaves(leaf: Tensor) -> Tensor:
        # The clamp keeps the root's derivative finite where a gradient has always been zero.
        return leaf.clamp(min=torch.finfo(leaf.dtype).tiny).sqrt() + eps_for(leaf)

    def on_lists(leaves: list[Tensor]) -> Sequence[Tensor]:
        if isinstance(eps, Tensor) and eps.requires_grad:
            return [on_leaves(leaf) for leaf in leaves]
        roots = compat.foreach("sqrt", leaves)
        if isinstance(eps, Tensor):
            # Without `alpha`, torch would read the tensor as a number, which makes the host wait for the device.
            return compat.foreach("add", roots, eps_for(leaves[0]), alpha=1)
        return compat.foreach("add", roots, eps)

    return tree.map_at_once(on_lists, on_leaves, nu)
