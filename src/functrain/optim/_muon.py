"""Muon (Jordan et al., 2024) pushes the singular values of each matrix's momentum toward 1."""

import math
from functools import partial

import torch
from torch import Tensor

from functrain import parallel, tree
from functrain.errors import InputError
from functrain.optim._moments import nesterov
from functrain.optim._scaling import add_decay, scale_by_lr
from functrain.optim._transform import Transform, chain, no_state
from functrain.random import Key
from functrain.schedules import Schedule
from functrain.tree import Scalar, Tree

_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
"""These are a, b and c. An iteration maps each singular value s to a s + b s^3 + c s^5."""


def muon(
    lr: Scalar | Schedule, *, beta: Scalar = 0.95, weight_decay: Scalar = 0.0, dtype: torch.dtype | None = None
) -> Transform:
    """Muon steps along the orthogonalized momentum. It takes only matrices, so use it in a `partition`.

        m <- beta m + (1 - beta) g
        Delta = -lr (orthogonalize(beta m + (1 - beta) g) + weight_decay x)

    - `lr` is the learning rate.
    - `beta` is the momentum's decay.
    - `weight_decay` applies to every matrix.
    - `dtype` is the type in which `orthogonalize` iterates. With bfloat16 this is `torch.optim.Muon`.

    In this example, two directions take steps of similar length, though one's gradient is ten times the other's.

    >>> step = ft.make_step(lambda x, batch, key: (10 * x[0, 0] + x[1, 1], 1), muon(1.0))
    >>> state, metrics = step(step.init(torch.zeros(2, 2)), {})
    >>> state.params.diagonal().round(decimals=1)
    tensor([-0.7000, -0.7000])
    """
    return chain(nesterov(beta), orthogonalize(dtype=dtype), add_decay(weight_decay), scale_by_lr(lr), name="muon")


def orthogonalize(iterations: int = 5, *, dtype: torch.dtype | None = None) -> Transform:
    """Push each matrix's singular values toward 1, by Newton-Schulz iterations.

        U S V' -> about sqrt(max(1, rows / columns)) U V'

    The `iterations` run in `dtype`. By default that is bfloat16 on a GPU. On a CPU, where bfloat16 is slow, it is the
    matrix's own type.
    """

    def update_leaf(name: str, grad: Tensor) -> Tree:
        if grad.ndim != 2:
            raise InputError(f"Muon takes matrices, and {name} has shape {tuple(grad.shape)}. Use optim.partition.")
        return parallel.on_whole(partial(_newton_schulz, iterations=iterations, dtype=dtype), grad)

    def update(grads: Tree, state: Tree, params: Tree, *, step: Tensor, key: Key) -> tuple[Tree, Tree]:
        return tree.map_named(update_leaf, grads), state

    return Transform(no_state, update, "orthogonalize", leafwise=True)


def _newton_schulz(matrix: Tensor, iterations: int, dtype: torch.dtype | None) -> Tensor:
    if dtype is None:
        dtype = torch.bfloat16 if matrix.is_cuda else matrix.dtype
    rows, columns = matrix.shape
    is_tall = rows > columns

    # A wide matrix has the smaller Gram matrix.
    x = (matrix.T if is_tall else matrix).to(dtype)
    x = x / tree.norm(x).to(dtype).clamp(min=1e-7)
    a, b, c = _NEWTON_SCHULZ_COEFFICIENTS
    for _ in range(iterations):
        gram = x @ x.T
        # This is a x + (b gram + c gram^2) x.
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)

    orthogonal = x.T if is_tall else x
    return orthogonal.to(matrix.dtype) * math.sqrt(max(1, rows / columns))
