"""Each optimizer here is a chain of three transforms. AdamW and SGDM also have a fused kernel for the donated step."""

import torch
from torch import Tensor

from functrain import schedules, tree
from functrain._runtime import compat, foreach
from functrain.optim._moments import heavy_ball, momentum, scale_by_adam, scale_by_lion
from functrain.optim._scaling import LeafChoice, add_decay, matrices, scale_by_lr
from functrain.optim._transform import Transform, attach_kernel, chain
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
    """AdamW is Adam with a weight decay that stays out of the moments.

        m <- b1 m + (1 - b1) g,      m_hat = m / (1 - b1^t)
        v <- b2 v + (1 - b2) g^2,    v_hat = v / (1 - b2^t)
        Delta = -lr (m_hat / (sqrt(v_hat) + eps) + weight_decay x)

    - `lr` is the learning rate.
    - `b1` and `b2` are the decays of the first and the second moment.
    - `eps` keeps the denominator above zero.
    - `weight_decay` applies to the leaves that `decay(name, leaf)` chooses, which by default are the matrices.

    >>> step = ft.make_step(lambda x, batch, key: (x.square().sum(), 1), adamw(0.1))
    >>> state, metrics = step(step.init(torch.tensor([1.0, -2.0])), {})
    >>> state.params
    tensor([ 0.9000, -1.9000])
    """

    def fused(grads: Tree, state: Tree, params: Tree, onto: Tree, *, step: Tensor, key: Key, ok: Tensor) -> None:
        rate = _record_lr_(state, lr, step, ok)
        # torch's kernel decays the tensor that it writes into. If that is not the parameter, the decay is added here.
        if onto is params:
            kernel_decay = float(weight_decay)
        else:
            kernel_decay = 0.0
            _add_decay_(onto, params, rate, float(weight_decay), decay)

        moments = state["adam"]
        count = moments.updates.add_(ok).float()
        skipped = (~ok).float()
        operands = [tree.leaves(operand) for operand in (onto, grads, moments.mu, moments.nu)]

        # One call takes one weight decay, so the leaves with and without it go separately.
        decayed = _chosen_indices(params, decay) if kernel_decay else []
        undecayed = sorted(set(range(len(operands[0]))) - set(decayed))
        for indices, group_decay in ((undecayed, 0.0), (decayed, kernel_decay)):
            if not indices:
                continue
            compat.fused_adamw_(
                *(_at(leaves, indices) for leaves in operands),
                [],  # This list is for AMSGrad's maxima.
                [count] * len(indices),
                lr=rate if rate.is_cpu else rate.float(),
                beta1=float(b1),
                beta2=float(b2),
                eps=float(eps),
                weight_decay=group_decay,
                amsgrad=False,
                maximize=False,
                found_inf=skipped,
            )  # type: ignore[call-overload]

    formula = chain(scale_by_adam(b1, b2, eps), add_decay(weight_decay, decay), scale_by_lr(lr), name="adamw")
    return attach_kernel(formula, fused)


def sgdm(
    lr: Scalar | Schedule, *, beta: Scalar = 0.9, weight_decay: Scalar = 0.0, decay: LeafChoice = matrices
) -> Transform:
    """SGDM steps along an exponential average of the gradient. For the sum that `torch.optim.SGD` keeps, see `sgd`.

        m <- beta m + (1 - beta) g
        Delta = -lr (m + weight_decay x)

    - `lr` is the learning rate.
    - `beta` is the average's decay. The average starts from zero, and has no bias correction.
    - `weight_decay` applies to the leaves that `decay(name, leaf)` chooses.

    >>> step = ft.make_step(lambda x, batch, key: (x.square().sum(), 1), sgdm(0.1))
    >>> state, metrics = step(step.init(torch.tensor([1.0, -2.0])), {})
    >>> state.params
    tensor([ 0.9800, -1.9600])
    """

    def fused(grads: Tree, state: Tree, params: Tree, onto: Tree, *, step: Tensor, key: Key, ok: Tensor) -> None:
        rate = _record_lr_(state, lr, step, ok)
        share_of_new = ok.double() * (1 - beta)
        _add_decay_(onto, params, rate, float(weight_decay), decay)

        grad_leaves = tree.leaves(grads)
        mu_leaves = tree.leaves(state["momentum"].mu)
        # A skipped step's gradient may hold a NaN, which a share of zero would not cancel. Only a CPU can be asked
        # whether the step counts without making the host wait.
        if not (ok.is_cpu and ok):
            foreach.zero_unless_(ok, grad_leaves)
        foreach.lerp_(mu_leaves, grad_leaves, share_of_new)
        foreach.add_scaled_(tree.leaves(onto), mu_leaves, rate, alpha=-1)

    formula = chain(momentum(beta), add_decay(weight_decay, decay), scale_by_lr(lr), name="sgdm")
    return attach_kernel(formula, fused)


def adam(
    lr: Scalar | Schedule,
    *,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    weight_decay: Scalar = 0.0,
    decay: LeafChoice = matrices,
) -> Transform:
    """Adam adds the weight decay to the gradient, so that it enters the moments, as `torch.optim.Adam` does.

        g <- g + weight_decay x
        Delta = -lr m_hat / (sqrt(v_hat) + eps), with the moments of `adamw`

    - `lr` is the learning rate.
    - `b1`, `b2` and `eps` are as in `adamw`.
    - `weight_decay` applies to the leaves that `decay(name, leaf)` chooses.

    >>> step = ft.make_step(lambda x, batch, key: (x.square().sum(), 1), adam(0.1))
    >>> state, metrics = step(step.init(torch.tensor([1.0, -2.0])), {})
    >>> state.params
    tensor([ 0.9000, -1.9000])
    """
    return chain(add_decay(weight_decay, decay), scale_by_adam(b1, b2, eps), scale_by_lr(lr), name="adam")


def sgd(
    lr: Scalar | Schedule, *, beta: Scalar = 0.9, weight_decay: Scalar = 0.0, decay: LeafChoice = matrices
) -> Transform:
    """SGD steps along a decaying sum of the gradients, as `torch.optim.SGD` does.

        m <- beta m + g + weight_decay x
        Delta = -lr m

    - `lr` is the learning rate.
    - `beta` is the momentum. With 0 this is plain gradient descent.
    - `weight_decay` applies to the leaves that `decay(name, leaf)` chooses.

    >>> step = ft.make_step(lambda x, batch, key: (x.square().sum(), 1), sgd(0.1))
    >>> state, metrics = step(step.init(torch.tensor([1.0, -2.0])), {})
    >>> state.params
    tensor([ 0.8000, -1.6000])
    """
    return chain(add_decay(weight_decay, decay), heavy_ball(beta), scale_by_lr(lr), name="sgd")


def lion(
    lr: Scalar | Schedule,
    *,
    b1: Scalar = 0.9,
    b2: Scalar = 0.99,
    weight_decay: Scalar = 0.0,
    decay: LeafChoice = matrices,
) -> Transform:
    """Lion (Chen et al., 2023) moves every weight by the same distance, and takes only a sign from the momentum.

        Delta = -lr (sign(b1 m + (1 - b1) g) + weight_decay x)
        m <- b2 m + (1 - b2) g

    - `lr` is the learning rate.
    - `b1` is the momentum's share in the update, and `b2` is the momentum's decay.
    - `weight_decay` applies to the leaves that `decay(name, leaf)` chooses.

    >>> step = ft.make_step(lambda x, batch, key: (x.square().sum(), 1), lion(0.1))
    >>> state, metrics = step(step.init(torch.tensor([1.0, -2.0])), {})
    >>> state.params
    tensor([ 0.9000, -1.9000])
    """
    return chain(scale_by_lion(b1, b2), add_decay(weight_decay, decay), scale_by_lr(lr), name="lion")


def _record_lr_(state: Tree, lr: Scalar | Schedule, step: Tensor, ok: Tensor) -> Tensor:
    """Write this step's learning rate into the state, and return it. A skipped step writes nothing, and gets zero."""
    recorded: Tensor = state["rate"].lr
    recorded.copy_(torch.where(ok, schedules.value_at(lr, step), recorded))
    return recorded * ok


def _add_decay_(onto: Tree, params: Tree, rate: Tensor, weight_decay: float, decay: LeafChoice) -> None:
    """Add the weight decay to `onto`. This must precede the rest of the update, since `onto` may be `params` itself."""
    if weight_decay:
        indices = _chosen_indices(params, decay)
        targets = _at(tree.leaves(onto), indices)
        foreach.add_scaled_(targets, _at(tree.leaves(params), indices), rate, alpha=-weight_decay)


def _chosen_indices(params: Tree, choose: LeafChoice) -> list[int]:
    return [index for index, (name, leaf) in enumerate(tree.named(params).items()) if choose(name, leaf)]


def _at(leaves: list[Tensor], indices: list[int]) -> list[Tensor]:
    return [leaves[index] for index in indices]
