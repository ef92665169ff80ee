"""Muon (Jordan et al., 2024): momentum, with each matrix's singular values pushed toward 1."""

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

_QUINTIC = 3.4445, -4.7750, 2.0315


def muon(
    lr: Scalar | Schedule, *, beta: Scalar = 0.95, weight_decay: Scalar = 0.0, dtype: torch.dtype | None = None
) -> Transform:
    """Delta = -lr (orthogonalized Nesterov momentum + weight_decay x), for matrices only: see `partition`.

    `dtype` is that of `orthogonalize`. With bfloat16 this is `torch.optim.Muon`. `beta` is the momentum.
    """
    return chain(nesterov(beta), orthogonalize(dtype=dtype), add_decay(weight_decay), scale_by_lr(lr), name="muon")


def orthogonalize(iterations: int = 5, *, dtype: torch.dtype | None = None) -> Transform:
    """U S V' -> about sqrt(max(1, rows / columns)) U V' for each matrix, by Newton-Schulz iterations.

    They run in `dtype`: by default bfloat16 on a GPU, and on a CPU, where that is slow, the matrix's own type.
    """

    def one(name: str, g: Tensor) -> Tensor:
        if g.ndim != 2:
            raise InputError(f"Muon takes matrices, and {name} has shape {tuple(g.shape)}. Use optim.partition.")
        rows, columns = g.shape
        x = (g.T if rows > columns else g).to(dtype or (torch.bfloat16 if g.is_cuda else g.dtype))
        x = x / tree.norm(x).to(x.dtype).clamp(min=1e-7)
        a, b, c = _QUINTIC
        for _ in range(iterations):
            gram = x @ x.T
            x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
        return (x.T if rows > columns else x).to(g.dtype) * math.sqrt(max(1, rows / columns))

    def update(grads: Tree, state: Tree, params: Tree, *, step: Tensor, key: Key) -> tuple[Tree, Tree]:
        return tree.map_named(lambda name, g: parallel.on_whole(partial(one, name), g), grads), state

    return Transform(no_state, update, "orthogonalize", leafwise=True)
