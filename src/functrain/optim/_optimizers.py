"""The usual optimizers, each a chain of three links. AdamW and SGDM also have a kernel for the donated step."""

import torch
from torch import Tensor

from functrain import schedules, tree
from functrain.optim._moments import heavy_ball, momentum, scale_by_adam
from functrain.optim._scaling import LeafChoice, add_decay, matrices, scale_by_lr
from functrain.optim._transform import Transform, chain, with_kernel
from functrain.random import Key
from functrain.schedules import Schedule
from functrain.tree import Scalar, Tree


def adamw(
    lr: Scalar | Schedule,
    *,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    weight_decay: Scalar = 0.0,
    decay: LeafChoice = matrices,
) -> Transform:
    """Delta = -lr (m_hat / (sqrt(v_hat) + eps) + weight_decay x), with decay on the leaves that `decay` chooses."""

    def fused(grads: Tree, state: Tree, params: Tree, onto: Tree, *, step: Tensor, key: Key) -> None:
        rate, adam = _start_update(state, params, onto, lr, step, weight_decay, decay), state["adam"]
        count, targets = adam.updates.add_(1).float(), tree.leaves(onto)
        torch._fused_adam_(
            targets, tree.leaves(grads), tree.leaves(adam.mu), tree.leaves(adam.nu), [], [count] * len(targets),
            lr=rate, beta1=float(b1), beta2=float(b2), eps=float(eps), weight_decay=0.0, amsgrad=False, maximize=False,
        )  # fmt: skip

    formula = chain(scale_by_adam(b1, b2, eps), add_decay(weight_decay, decay), scale_by_lr(lr), name="adamw")
    return with_kernel(formula, fused)


def sgdm(
    lr: Scalar | Schedule, *, beta: Scalar = 0.9, weight_decay: Scalar = 0.0, decay: LeafChoice = matrices
) -> Transform:
    """m <- beta m + (1 - beta) g, and Delta = -lr (m + weight_decay x). m is an average, unlike `torch.optim.SGD`'s."""

    def fused(grads: Tree, state: Tree, params: Tree, onto: Tree, *, step: Tensor, key: Key) -> None:
        rate, mu = _start_update(state, params, onto, lr, step, weight_decay, decay), tree.leaves(state["momentum"].mu)
        torch._foreach_lerp_(mu, tree.leaves(grads), 1 - float(beta))
        torch._foreach_add_(tree.leaves(onto), mu, alpha=-rate)

    return with_kernel(chain(momentum(beta), add_decay(weight_decay, decay), scale_by_lr(lr), name="sgdm"), fused)


def adam(
    lr: Scalar | Schedule,
    *,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    weight_decay: Scalar = 0.0,
    decay: LeafChoice = matrices,
) -> Transform:
    """`torch.optim.Adam`: weight_decay x joins the gradient, and so enters the moments."""
    return chain(add_decay(weight_decay, decay), scale_by_adam(b1, b2, eps), scale_by_lr(lr), name="adam")


def sgd(
    lr: Scalar | Schedule, *, beta: Scalar = 0.9, weight_decay: Scalar = 0.0, decay: LeafChoice = matrices
) -> Transform:
    """`torch.optim.SGD`: m <- beta m + g + weight_decay x, and Delta = -lr m."""
    return chain(add_decay(weight_decay, decay), heavy_ball(beta), scale_by_lr(lr), name="sgd")


def _start_update(
    state: Tree, params: Tree, onto: Tree, lr: Scalar | Schedule, step: Tensor, weight_decay: Scalar, decay: LeafChoice
) -> float:
    """Record this step's rate and return it. Add the decay now, while `params` are still those before the update."""
    rate = float(state["rate"].lr.copy_(schedules.value_at(lr, step)))
    if float(weight_decay):
        for (name, x), target in zip(tree.named(params).items(), tree.leaves(onto), strict=True):
            if decay(name, x):
                target.add_(x, alpha=-rate * float(weight_decay))
    return rate
