"""SOAP (Vyas et al., 2024) runs Adam in the eigenbasis of Shampoo's two factors."""

from typing import NamedTuple

import torch
from torch import Tensor

from functrain import autodiff, parallel, tree
from functrain.optim._moments import adam_denominator, zero_count
from functrain.optim._scaling import LeafChoice, add_decay, matrices, scale_by_lr
from functrain.optim._transform import Transform, chain
from functrain.random import Key
from functrain.schedules import Schedule
from functrain.tree import Params, Scalar, Tree


class SoapState(NamedTuple):
    updates: Tensor
    """This counts the gradients so far."""
    mu: Tree
    """This is Adam's first moment, in the parameters' own basis."""
    turned_nu: Params
    """This is Adam's second moment, in the eigenbasis."""
    left: Params
    """This is the average of G G', for each matrix that has at most `max_size` rows."""
    left_basis: Params
    """The columns are the eigenvectors of `left`."""
    right: Params
    """This is the average of G' G, for each matrix that has at most `max_size` columns."""
    right_basis: Params
    """The columns are the eigenvectors of `right`."""

    @staticmethod
    def axes() -> dict[str, tuple[object, ...]]:
        return {"turned_nu": (...,), "left": (0, 0), "left_basis": (0, 0), "right": (1, 1), "right_basis": (1, 1)}


def soap(
    lr: Scalar | Schedule,
    *,
    b1: Scalar = 0.95,
    b2: Scalar = 0.95,
    eps: Scalar = 1e-8,
    weight_decay: Scalar = 0.0,
    decay: LeafChoice = matrices,
    every: int = 10,
    max_size: int = 4096,
) -> Transform:
    """SOAP rotates each matrix's gradient G into an eigenbasis, runs Adam there, and rotates the result back.

        Q_L, Q_R = the eigenvectors of the averages of G G' and of G' G
        Delta = -lr (Q_L Adam(Q_L' G Q_R) Q_R' + weight_decay x)

    The first gradient only sets the bases, so Adam starts with the second.

    - `lr` is the learning rate.
    - `b1`, `b2` and `eps` are as in `adamw`. `b2` is also the decay of the averages of G G' and G' G.
    - `weight_decay` applies to the leaves that `decay(name, leaf)` chooses.
    - `every` is the number of steps between the power iterations that refresh the bases.
    - `max_size` is the longest side that is rotated, which by default leaves out a vocabulary. Vectors are not rotated.

    >>> step = ft.make_step(lambda x, batch, key: (x.square().sum(), 1), soap(0.1))
    >>> state, metrics = step(step.init(torch.tensor([[1.0, 0.0], [0.0, -2.0]])), {})
    >>> state, metrics = step(state, {})
    >>> state.params.diagonal()
    tensor([ 0.9000, -1.9000])
    """
    scaled = _scale_by_soap(b1, b2, eps, every, max_size)
    return chain(scaled, add_decay(weight_decay, decay), scale_by_lr(lr), name="soap")


def _scale_by_soap(b1: Scalar, b2: Scalar, eps: Scalar, every: int, max_size: int) -> Transform:
    def init(params: Tree) -> SoapState:
        by_name = tree.named(params)
        mu = tree.zeros_like(params)
        nu = tree.zeros_like(by_name)
        return SoapState(
            updates=zero_count(params),
            mu=mu,
            turned_nu=nu,
            left=_zero_factors(by_name, 0, max_size),
            left_basis=_zero_factors(by_name, 0, max_size),
            right=_zero_factors(by_name, 1, max_size),
            right_basis=_zero_factors(by_name, 1, max_size),
        )

    def update(grads: Tree, state: SoapState, params: Tree, *, step: Tensor, key: Key) -> tuple[Tree, Tree]:
        # The number of earlier gradients is also Adam's step number, because Adam skips the first gradient.
        count = state.updates
        adam_has_begun = count > 0
        new_state = SoapState(
            updates=count + 1,
            mu=tree.lerp(state.mu, grads, (1 - b1) * adam_has_begun.double()),
            turned_nu={},
            left={},
            left_basis={},
            right={},
            right_basis={},
        )

        def update_leaf(name: str, stored_grad: Tensor, stored_mu: Tensor) -> Tree:
            """Return the leaf's update, and put the rest of its state into `new_state`. Arguments may be sharded."""
            grad, mu, nu = parallel.whole((stored_grad, stored_mu, state.turned_nu[name]))

            bases_by_dim: dict[int, Tensor] = {}
            for dim in (0, 1):
                factors, bases = _side(state, dim)
                if name not in factors:
                    continue
                factor, basis = parallel.whole((factors[name], bases[name]))
                bases_by_dim[dim], nu = _refreshed(factor, basis, nu, dim, count, every)
                factor = tree.lerp(factor, grad @ grad.T if dim == 0 else grad.T @ grad, 1 - b2)
                new_factors, new_bases = _side(new_state, dim)
                new_factors[name], new_bases[name] = parallel.like((factor, bases_by_dim[dim]), stored_grad)

            nu = tree.lerp(nu, _rotated(grad, bases_by_dim).square(), (1 - b2) * adam_has_begun.double())
            new_state.turned_nu[name] = parallel.like(nu, stored_grad)

            t = count.clamp(min=1)
            rotated_direction = _rotated(mu, bases_by_dim) / adam_denominator(nu, t, b2, eps)
            inverse_bases = {dim: basis.T for dim, basis in bases_by_dim.items()}
            direction = _rotated(rotated_direction, inverse_bases)
            return parallel.like(tree.scale(1 / (1 - b1 ** t.double()), direction), stored_grad)

        return tree.map_named(update_leaf, grads, new_state.mu), new_state

    return Transform(init, update, "soap", leafwise=True)


def _zero_factors(params: Params, dim: int, max_size: int) -> Params:
    """Return a square of zeros for each matrix whose side `dim` is short enough to be rotated."""

    def zero_square(matrix: Tensor) -> Tensor:
        return matrix.new_zeros(matrix.shape[dim], matrix.shape[dim])

    return {
        name: parallel.on_whole(zero_square, leaf)
        for name, leaf in params.items()
        if leaf.ndim == 2 and leaf.shape[dim] <= max_size
    }


def _side(state: SoapState, dim: int) -> tuple[Params, Params]:
    """Return the factors and the bases that belong to the rows (dimension 0) or to the columns (dimension 1)."""
    return (state.left, state.left_basis) if dim == 0 else (state.right, state.right_basis)


def _rotated(x: Tensor, bases_by_dim: dict[int, Tensor]) -> Tensor:
    """Return Q_L' x Q_R. A side that has no basis stays as it is."""
    if 0 in bases_by_dim:
        x = bases_by_dim[0].T @ x
    if 1 in bases_by_dim:
        x = x @ bases_by_dim[1]
    return x


def _refreshed(factor: Tensor, basis: Tensor, nu: Tensor, dim: int, count: Tensor, every: int) -> tuple[Tensor, Tensor]:
    """Return this step's basis, which comes from the earlier gradients, and the second moment sorted to match it."""
    size = len(factor)
    is_first = count == 1
    # After pruning, the basis vectors are shorter than unit length, and may be linearly dependent. The basis is then
    # computed from scratch again.
    was_cut = (basis.square().sum() - size).abs() > 1e-3 * size**0.5
    from_scratch = is_first | was_cut
    is_due = (count > 0) & (((count - 1) % every == 0) | from_scratch)
    # Under `torch.func`, as in `vmap`, a Python `if` cannot depend on a tensor.
    may_branch = not autodiff.transforms_active()
    if may_branch and not is_due:
        return basis, nu

    factor = _with_unit_mean_diagonal(factor)
    # Adding a small, decreasing ramp to the diagonal fixes the eigenvectors in directions where all gradients have been
    # zero. Otherwise rounding errors would decide them.
    ramp = torch.linspace(2, 1, size, dtype=factor.dtype, device=factor.device)
    factor = factor + torch.diag(ramp * torch.finfo(factor.dtype).eps ** 0.5)

    start = basis
    if not may_branch or from_scratch:
        # Equal eigenvalues would make the derivative NaN, even at the steps that discard the eigenvectors.
        # Those steps therefore decompose the ramp, whose eigenvalues are distinct.
        decomposed = torch.where(from_scratch, factor, torch.diag(ramp))
        start = torch.where(from_scratch, torch.linalg.eigh(decomposed).eigenvectors.flip(1), basis)

    # This is one power iteration, with the vectors sorted by their estimated eigenvalues.
    product = factor @ start
    order = (start * product).sum(0).argsort(descending=True, stable=True)
    new_basis = torch.linalg.qr(product[:, order]).Q
    # Each vector is turned to face one fixed direction, since rounding would otherwise choose its sign.
    new_basis = torch.where(ramp.sqrt() @ new_basis < 0, -new_basis, new_basis)
    return torch.where(is_due, new_basis, basis), torch.where(is_due, nu.index_select(dim, order), nu)


def _with_unit_mean_diagonal(factor: Tensor) -> Tensor:
    """Scale a factor so that its diagonal has the mean 1. Entries that are not finite count as zero."""
    factor = factor.nan_to_num(0, 0, 0)
    mean = factor.diagonal().mean()
    return factor / torch.where(mean > torch.finfo(factor.dtype).tiny, mean, 1)
