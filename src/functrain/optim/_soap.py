"""SOAP (Vyas et al., 2024): Adam in the eigenbasis of Shampoo's two factors."""

from typing import NamedTuple

import torch
from torch import Tensor

from functrain import autodiff, parallel, tree
from functrain.optim._moments import adam_denominator, no_updates
from functrain.optim._scaling import LeafChoice, add_decay, matrices, scale_by_lr
from functrain.optim._transform import Transform, chain
from functrain.random import Key
from functrain.schedules import Schedule
from functrain.tree import Params, Scalar, Tree


class SoapState(NamedTuple):
    updates: Tensor
    mu: Tree
    turned_nu: Params
    """Adam's second moment, in the eigenbasis."""
    left: Params
    """The average of G G', and its eigenvectors, for each matrix whose rows are few enough."""
    left_basis: Params
    right: Params
    right_basis: Params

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
    """Delta = -lr (Q_L Adam(Q_L' G Q_R) Q_R' + weight_decay x), with Q the eigenvectors of the averaged G G' and G' G.

    The first gradient only sets Q. After that, a power iteration refreshes it once in `every` steps. A side above
    `max_size`, such as a vocabulary, is not turned, and nor is a leaf that is no matrix.
    """

    def init(params: Tree) -> SoapState:
        named = tree.named(params)

        def squares(dim: int) -> Params:
            own = {name: x for name, x in named.items() if x.ndim == 2 and x.shape[dim] <= max_size}
            return {k: parallel.on_whole(lambda x: x.new_zeros(x.shape[dim], x.shape[dim]), x) for k, x in own.items()}

        mu, nu = tree.zeros_like(params), tree.zeros_like(named)
        return SoapState(no_updates(params), mu, nu, squares(0), squares(0), squares(1), squares(1))

    def update(grads: Tree, state: SoapState, params: Tree, *, step: Tensor, key: Key) -> tuple[Tree, Tree]:
        count, begun = state.updates, state.updates > 0  # Adam's own count, which leaves out the first gradient
        new = SoapState(count + 1, tree.lerp(state.mu, grads, (1 - b1) * begun.double()), {}, {}, {}, {}, {})
        sides = (
            (state.left, state.left_basis, new.left, new.left_basis),
            (state.right, state.right_basis, new.right, new.right_basis),
        )

        def one(name: str, sharded: Tensor, mu: Tensor) -> Tree:
            g, mu, nu = parallel.whole((sharded, mu, state.turned_nu[name]))
            bases = dict[int, Tensor]()
            for dim, (factors, old, new_factors, new_bases) in enumerate(sides):
                if name in factors:
                    factor, basis = parallel.whole((factors[name], old[name]))
                    bases[dim], nu = _refreshed(factor, basis, nu, dim, count, every)
                    factor = tree.lerp(factor, g @ g.T if dim == 0 else g.T @ g, 1 - b2)
                    new_factors[name], new_bases[name] = parallel.like((factor, bases[dim]), sharded)
            nu = tree.lerp(nu, _turned(g, bases).square(), (1 - b2) * begun.double())
            new.turned_nu[name], t = parallel.like(nu, sharded), count.clamp(min=1)
            ratio = _turned(mu, bases) / adam_denominator(nu, t, b2, eps)
            back = _turned(ratio, {dim: basis.T for dim, basis in bases.items()})
            return parallel.like(tree.scale(1 / (1 - b1 ** t.double()), back), sharded)

        return tree.map_named(one, grads, new.mu), new

    return chain(
        Transform(init, update, "soap", leafwise=True), add_decay(weight_decay, decay), scale_by_lr(lr), name="soap"
    )


def _turned(x: Tensor, bases: dict[int, Tensor]) -> Tensor:
    x = bases[0].T @ x if 0 in bases else x
    return x @ bases[1] if 1 in bases else x


def _refreshed(factor: Tensor, basis: Tensor, nu: Tensor, dim: int, count: Tensor, every: int) -> tuple[Tensor, Tensor]:
    """The basis for this step, from the gradients before it, and the second moment in its order."""
    # A cut leaves the basis short of unit length, and perhaps of rank, so it is then found anew as at first.
    size = len(factor)
    first = (count == 1) | ((basis.square().sum() - size).abs() > 1e-3 * size**0.5)
    due = (count > 0) & (((count - 1) % every == 0) | first)
    must_not_branch = autodiff.transforms_active()
    if not must_not_branch and not due:
        return basis, nu
    # A slope on the diagonal settles the directions that no gradient has had, where rounding would otherwise decide.
    factor = factor.nan_to_num(0, 0, 0)
    mean = factor.diagonal().mean()
    factor = factor / torch.where(mean > torch.finfo(factor.dtype).tiny, mean, 1)
    slope = torch.linspace(2, 1, size, dtype=factor.dtype, device=factor.device)
    factor = factor + torch.diag(slope * torch.finfo(factor.dtype).eps ** 0.5)
    start = basis
    if must_not_branch or first:
        # Equal eigenvalues would make the derivative NaN, even at the steps that discard the eigenvectors.
        decomposed = torch.where(first, factor, torch.diag(slope))
        start = torch.where(first, torch.linalg.eigh(decomposed).eigenvectors.flip(1), basis)
    image = factor @ start
    order = (start * image).sum(0).argsort(descending=True, stable=True)
    found = torch.linalg.qr(image[:, order]).Q
    found = torch.where(slope.sqrt() @ found < 0, -found, found)  # rounding would choose the signs too
    return torch.where(due, found, basis), torch.where(due, nu.index_select(dim, order), nu)
