"""The Hessian and the Gauss-Newton matrix, as functions of a tree."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import cast

import torch
from torch import Tensor

from functrain import autodiff, parallel, random, tree
from functrain import masks as masking
from functrain.autodiff._derivatives import hvp_at, jacobian_at
from functrain.axes import Axes
from functrain.errors import InputError
from functrain.losses import Objective
from functrain.losses._objectives import composed_of
from functrain.masks import Masks
from functrain.random import Key
from functrain.train import View
from functrain.train._batch_loss import BatchLoss
from functrain.tree import Params, Tree


@dataclass(frozen=True, repr=False)
class Operator:
    """A symmetric matrix. Call it on a tree like `like` for its product with that."""

    product: Callable[[Tree], Tree]
    like: Tree
    mask: Callable[[Tree], Tree] = lambda vector: vector
    """Zeros the entries that are no part of it."""

    def __call__(self, vector: Tree) -> Tree:
        return self.product(vector)

    def preconditioned(self, preconditioner: Tree | Callable[[Tree], Tree]) -> "Operator":
        """P^-1/2 A P^-1/2, which has the eigenvalues of P^-1 A.

        Give P's diagonal as a tree, such as Adam's sqrt(v) + eps, or a function that multiplies by P^-1/2.
        """
        half = preconditioner if callable(preconditioner) else partial(tree.mul, tree.map(torch.rsqrt, preconditioner))
        return replace(self, product=lambda vector: half(self.product(half(vector))))

    def __repr__(self) -> str:
        return f"Operator({tree.size(self.like):,} entries in {len(tree.leaves(self.like))} leaves)"


def of_view(view: View) -> Operator:
    """In a probe, from its `view`: the Hessian of this step's batch. It returns an `Operator`."""
    return Operator(view.hvp, view.params, view.masked)


def hessian(
    objective: Objective,
    params: Tree,
    batch: Tree,
    *,
    key: Key | int | None = None,
    frozen: Collection[str] = (),
    buffers: Params | None = None,
    masks: Masks | None = None,
    axes: Axes | None = None,
    micro_batch_size: int | None = None,
) -> Operator:
    """Of the batch's mean loss, over the live weights that are not `frozen`. The arguments are as for a step.

    The objective gets `key`, so with None it has no dropout. Without micro-batches, one graph serves all products. It
    returns an `Operator`.
    """
    trainable, loss = _bound(objective, params, batch, key, frozen, buffers, masks, axes, micro_batch_size)

    def of_piece(batch: Tree, key: Key, weight: Tensor, tracked: bool) -> Callable[[Tree], Tree]:
        return hvp_at(lambda x: loss.call(x, batch, key)[0] / weight, trainable, tracked=tracked)

    return _summed(loss, trainable, of_piece)


def gauss_newton(
    objective: Objective,
    params: Tree,
    batch: Tree,
    *,
    key: Key | int | None = None,
    frozen: Collection[str] = (),
    buffers: Params | None = None,
    masks: Masks | None = None,
    axes: Axes | None = None,
    micro_batch_size: int | None = None,
) -> Operator:
    """J' H J, with J the Jacobian of the model's outputs and H the loss's Hessian in them. Otherwise like `hessian`.

    The objective must say where its outputs are: it is `losses.next_token`, or a `losses.Composed`. It returns an
    `Operator`.
    """
    if (parts := composed_of(objective)) is None:
        raise InputError("Gauss-Newton needs to know the model's outputs. Write the objective as a losses.Composed.")
    if parallel.is_sharded(params):
        raise InputError("Gauss-Newton products need whole parameters. Gather them with parallel.whole.")
    trainable, loss = _bound(objective, params, batch, key, frozen, buffers, masks, axes, micro_batch_size)
    fixed = loss.frozen | loss.buffers

    def of_piece(batch: Tree, key: Key, weight: Tensor, tracked: bool) -> Callable[[Tree], Tree]:
        outputs, forward, backward = jacobian_at(
            lambda x: parts.outputs(x | fixed if fixed else x, batch, key), trainable
        )
        bend = hvp_at(lambda own: parts.loss(own, batch)[0] / weight, outputs, tracked=tracked)
        return lambda vector: backward(bend(forward(vector)))

    return _summed(loss, trainable, of_piece)


def _bound(
    objective: Objective,
    params: Tree,
    batch: Tree,
    key: Key | int | None,
    frozen: Collection[str],
    buffers: Params | None,
    masks: Masks | None,
    axes: Axes | None,
    micro_batch_size: int | None,
) -> tuple[Tree, BatchLoss]:
    if unknown := [name for name in frozen if name not in params]:
        raise InputError(f"frozen names {unknown[0]!r}, which is not a key of the parameters.")
    params, own_key = (
        masking.apply(axes, masks or {}, params),
        None if key is None else random.key(key, tree.leaves(params)[0].device),
    )
    mask, fixed = partial(masking.apply, axes, masks or {}, params=params), {name: params[name] for name in frozen}
    trainable = {name: leaf for name, leaf in params.items() if name not in fixed} if fixed else params
    return trainable, BatchLoss(
        objective, fixed, buffers or {}, batch, cast(Key, own_key), micro_batch_size, mask, tree.scale, False
    )


def _summed(
    loss: BatchLoss, params: Tree, of_piece: Callable[[Tree, Key, Tensor, bool], Callable[[Tree], Tree]]
) -> Operator:
    """Over the micro-batches and the ranks. Each piece also gets the whole batch's weight, to divide its loss by,
    and whether autograd follows anything that the loss depends on.
    """
    pieces = list(loss.micro_batches())
    weights, tracked = [], False
    for batch, key in pieces:
        loss_sum, piece_weight = loss.call(params, batch, key)[:2]
        weights.append(piece_weight)
        tracked |= loss_sum.requires_grad
    weight: Tensor = parallel.total(sum(weights))
    if not autodiff.transforms_active() and not weight > 0:
        raise InputError("The batch has no weight, so its mean loss has no curvature. Check its labels.")

    # Several graphs at once would take the memory that micro-batches are meant to save.
    only = of_piece(*pieces[0], weight, tracked) if len(pieces) == 1 else None

    def product(vector: Tree) -> Tree:
        vector = loss.mask(vector)
        if only:
            total = only(vector)
        else:
            total = reduce(tree.add, (of_piece(*piece, weight, tracked)(vector) for piece in pieces))
        return loss.mask(parallel.total(total))

    return Operator(product, params, loss.mask)
