"""The usual optimizers, each a chain of three links. AdamW and SGDM also have a kernel for the donated step."""

from itertools import compress

import torch
from torch import Tensor

from functrain import schedules, tree
from functrain._runtime import compat, foreach
from functrain.optim._moments import heavy_ball, momentum, scale_by_adam, scale_by_lion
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

    def fused(grads: Tree, state: Tree, params: Tree, onto: Tree, *, step: Tensor, key: Key, ok: Tensor) -> None:
        rate, adam = _recorded_lr(state, lr, step, ok), state["adam"]
        # The kernel can only decay its own target.
        in_kernel = float(weight_decay) if onto is params else 0.0
        _add_decay(onto, params, rate, float(weight_decay) - in_kernel, decay)
        count, skipped = adam.updates.add_(ok).float(), (~ok).float()
        decays = [bool(in_kernel) and decay(name, x) for name, x in tree.named(params).items()]
        every = [tree.leaves(part) for part in (onto, grads, adam.mu, adam.nu)]
        for chosen in set(decays):
            flags = [own == chosen for own in decays]
            group = [list(compress(leaves, flags)) for leaves in every]
            compat.fused_adamw_(
                *group,
                [],
                [count] * sum(flags),
                lr=rate if rate.is_cpu else rate.float(),
                beta1=float(b1),
                beta2=float(b2),
                eps=float(eps),
                weight_decay=in_kernel * chosen,
                amsgrad=False,
                maximize=False,
                found_inf=skipped,
            )  # type: ignore[call-overload]

    formula = chain(scale_by_adam(b1, b2, eps), add_decay(weight_decay, decay), scale_by_lr(lr), name="adamw")
    return with_kernel(formula, fused)


def sgdm(
    lr: Scalar | Schedule, *, beta: Scalar = 0.9, weight_decay: Scalar = 0.0, decay: LeafChoice = matrices
) -> Transform:
    """m <- beta m + (1 - beta) g, and Delta = -lr (m + weight_decay x). m is an average, unlike `torch.optim.SGD`'s."""

    def fused(grads: Tree, state: Tree, params: Tree, onto: Tree, *, step: Tensor, key: Key, ok: Tensor) -> None:
        rate, share = _recorded_lr(state, lr, step, ok), ok.double() * (1 - beta)
        _add_decay(onto, params, rate, float(weight_decay), decay)
        targets, gs, mus = map(tree.leaves, (onto, grads, state["momentum"].mu))
        if not (ok.is_cpu and ok):
            foreach.zero_unless_(ok, gs)
        foreach.lerp_(mus, gs, share)
        foreach.add_scaled_(targets, mus, rate, -1)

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


def lion(
    lr: Scalar | Schedule,
    *,
    b1: Scalar = 0.9,
    b2: Scalar = 0.99,
    weight_decay: Scalar = 0.0,
    decay: LeafChoice = matrices,
) -> Transform:
    """Lion (Chen et al., 2023): Delta = -lr (sign(b1 m + (1 - b1) g) + weight_decay x)."""
    return chain(scale_by_lion(b1, b2), add_decay(weight_decay, decay), scale_by_lr(lr), name="lion")


def _recorded_lr(state: Tree, lr: Scalar | Schedule, step: Tensor, ok: Tensor) -> Tensor:
    """This step's learning rate, which is zero if it is skipped."""
    recorded: Tensor = state["rate"].lr
    return recorded.copy_(torch.where(ok, schedules.value_at(lr, step), recorded)) * ok


def _add_decay(onto: Tree, params: Tree, rate: Tensor, weight_decay: float, decay: LeafChoice) -> None:
    """Before the rest of the update, while `params` are still the old ones."""
    if weight_decay:
        flags = [decay(name, x) for name, x in tree.named(params).items()]
        targets, xs = (list(compress(tree.leaves(each), flags)) for each in (onto, params))
        foreach.add_scaled_(targets, xs, rate, -weight_decay)
