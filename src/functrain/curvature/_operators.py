"""The Hessian and the Gauss-Newton matrix are never formed. An `Operator` computes their products with vectors."""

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
    """An operator stands for a symmetric matrix. Call it on a tree shaped like `like` to get their product."""

    product: Callable[[Tree], Tree]
    like: Tree
    mask: Callable[[Tree], Tree] = lambda vector: vector
    """This zeros the entries of a vector that the matrix leaves out, such as pruned weights."""

    def __call__(self, vector: Tree) -> Tree:
        return self.product(vector)

    def preconditioned(self, preconditioner: Tree | Callable[[Tree], Tree]) -> "Operator":
        """Return P^-1/2 A P^-1/2 for this operator A, which has the eigenvalues of P^-1 A.

        Give P's diagonal as a tree, such as Adam's sqrt(v) + eps, or a function that multiplies by P^-1/2.
        """
        if callable(preconditioner):
            times_inverse_root = preconditioner
        else:
            times_inverse_root = partial(tree.mul, tree.map(torch.rsqrt, preconditioner))

        def product(vector: Tree) -> Tree:
            return times_inverse_root(self.product(times_inverse_root(vector)))

        return replace(self, product=product)

    def __repr__(self) -> str:
        return f"Operator({tree.size(self.like):,} entries in {len(tree.leaves(self.like))} leaves)"


def of_view(view: View) -> Operator:
    """Return the Hessian of this step's batch as an `Operator`, from a probe's `view`."""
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
    """Return the Hessian of the batch's mean loss as an `Operator`, over the live weights that are not `frozen`.

    The arguments are as for a step. The objective gets `key`, so with None it has no dropout. Without micro-batches,
    one graph serves all products.
    """
    trainable, loss = _batch_loss(objective, params, batch, key, frozen, buffers, masks, axes, micro_batch_size)

    def of_micro_batch(batch: Tree, key: Key, total_weight: Tensor, tracked: bool) -> Callable[[Tree], Tree]:
        def share_of_loss(params: Tree) -> Tensor:
            return loss.call(params, batch, key)[0] / total_weight

        return hvp_at(share_of_loss, trainable, tracked=tracked)

    return _summed_operator(loss, trainable, of_micro_batch)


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
    """Return the Gauss-Newton matrix J' H J as an `Operator`. The arguments are as for `hessian`.

    J is the Jacobian of the model's outputs, and H is the loss's Hessian with respect to those outputs. So the
    objective must say where its outputs are: it is `losses.next_token`, or a `losses.Composed`.
    """
    composed = composed_of(objective)
    if composed is None:
        raise InputError("Gauss-Newton needs to know the model's outputs. Write the objective as a losses.Composed.")
    if parallel.is_sharded(params):
        raise InputError("Gauss-Newton products need whole parameters. Gather them with parallel.whole.")
    trainable, loss = _batch_loss(objective, params, batch, key, frozen, buffers, masks, axes, micro_batch_size)
    constants = loss.frozen | loss.buffers

    def of_micro_batch(batch: Tree, key: Key, total_weight: Tensor, tracked: bool) -> Callable[[Tree], Tree]:
        def model_outputs(params: Tree) -> Tree:
            return composed.outputs(params | constants if constants else params, batch, key)

        def share_of_loss(outputs: Tree) -> Tensor:
            return composed.loss(outputs, batch)[0] / total_weight

        outputs, times_jacobian, times_transpose = jacobian_at(model_outputs, trainable)
        times_hessian = hvp_at(share_of_loss, outputs, tracked=tracked)
        return lambda vector: times_transpose(times_hessian(times_jacobian(vector)))

    return _summed_operator(loss, trainable, of_micro_batch)


def _batch_loss(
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
    """Return the masked trainable parameters, and the batch's loss as a function of them."""
    if unknown := [name for name in frozen if name not in params]:
        raise InputError(f"frozen names {unknown[0]!r}, which is not a key of the parameters.")
    masks = masks or {}
    params = masking.apply(axes, masks, params)
    if key is not None:
        key = random.key(key, tree.leaves(params)[0].device)

    frozen_params = {name: params[name] for name in frozen}
    trainable = {name: leaf for name, leaf in params.items() if name not in frozen_params} if frozen_params else params
    loss = BatchLoss(
        objective=objective,
        frozen=frozen_params,
        buffers=buffers or {},
        batch=batch,
        key=cast(Key, key),
        micro_batch_size=micro_batch_size,
        mask=partial(masking.apply, axes, masks, params=params),
        scale=tree.scale,
        first_order=False,
    )
    return trainable, loss


def _summed_operator(
    loss: BatchLoss, params: Tree, of_micro_batch: Callable[[Tree, Key, Tensor, bool], Callable[[Tree], Tree]]
) -> Operator:
    """Return the sum of the micro-batches' operators, over all ranks.

    `of_micro_batch(batch, key, total_weight, tracked)` gives one micro-batch's product. It divides its loss by the
    whole batch's `total_weight`. `tracked` says whether autograd follows anything that the loss depends on.
    """
    micro_batches = list(loss.micro_batches())
    weights = []
    tracked = False
    for batch, key in micro_batches:
        loss_sum, weight, _ = loss.call(params, batch, key)
        weights.append(weight)
        tracked |= loss_sum.requires_grad
    total_weight: Tensor = parallel.total(sum(weights))
    if not autodiff.transforms_active() and not total_weight > 0:
        raise InputError("The batch has no weight, so its mean loss has no curvature. Check its labels.")

    # A single micro-batch keeps its graph. Several graphs would take the memory that micro-batches are meant to save.
    kept_product = of_micro_batch(*micro_batches[0], total_weight, tracked) if len(micro_batches) == 1 else None

    def product(vector: Tree) -> Tree:
        vector = loss.mask(vector)
        if kept_product is not None:
            total = kept_product(vector)
        else:
            products = (of_micro_batch(batch, key, total_weight, tracked)(vector) for batch, key in micro_batches)
            total = reduce(tree.add, products)
        return loss.mask(parallel.total(total))

    return Operator(product, params, loss.mask)
