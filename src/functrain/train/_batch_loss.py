"""This module computes one batch's mean loss and its derivatives, a micro-batch at a time and over all ranks."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial, reduce
from numbers import Real
from typing import NamedTuple

import torch
from torch import Tensor

from functrain import autodiff, parallel, random, tree
from functrain.errors import InputError
from functrain.losses import Aux, Objective
from functrain.random import Key
from functrain.train._state import Metrics
from functrain.tree import Params, Tree


class Gradient(NamedTuple):
    """This is the result of a forward and a backward pass over a whole batch."""

    loss: Tensor
    """The loss, the gradient and the metrics are means: their sums divided by `weight`."""
    weight: Tensor
    grads: Tree
    metrics: Metrics
    buffers: Params


@dataclass(frozen=True)
class BatchLoss:
    """A `BatchLoss` is an objective bound to one batch, so that only the trainable parameters are left to vary."""

    objective: Objective
    frozen: Params
    buffers: Params
    batch: Tree
    key: Key
    micro_batch_size: int | None
    mask: Callable[[Tree], Tree]
    """This zeros a tree's pruned entries. In a donated step, both `mask` and `scale` work in place."""
    scale: Callable[[Tensor, Tree], Tree]
    first_order: bool
    split_over_ranks: bool = True
    """If this is true, each rank processes only its own rows.

    Otherwise every rank processes all rows, which gives the same means.
    """

    def call(self, params: Tree, batch: Tree, key: Key, buffers: Params | None = None) -> tuple[Tensor, Tensor, Aux]:
        """Call the objective with the frozen leaves and the buffers added, and return `(loss_sum, weight, aux)`."""
        if buffers is None:
            buffers = self.buffers
        if self.frozen or buffers:
            params = {**params, **self.frozen, **buffers}
        loss_sum, weight, aux = _unpack_result(self.objective(params, batch, key))
        if unknown := aux.buffers.keys() - self.buffers.keys():
            raise InputError(f"The objective returned a buffer {min(unknown)}, which step.init was not given.")

        dtype = torch.promote_types(loss_sum.dtype, torch.float32)
        weight = weight.to(dtype) if isinstance(weight, Tensor) else loss_sum.new_full((), weight, dtype=dtype)
        metrics = as_metrics(aux.metrics, "The objective", like=weight)
        return loss_sum, weight, Aux(metrics, dict(aux.buffers))

    def rows(self) -> int:
        """Return the number of rows in the batch."""
        leaves = tree.leaves(self.batch)
        if any(leaf.ndim == 0 for leaf in leaves) or len({len(leaf) for leaf in leaves}) != 1:
            raise InputError("To be split, a batch needs the same first axis in all of its leaves.")
        return len(leaves[0])

    def pieces(self, rows: range, size: int) -> Iterator[tuple[Tree, Key]]:
        """Yield these rows of the batch, `size` at a time. Each piece has a key whose draws start at its first row."""
        for start in rows[::size]:
            piece = _slice_rows(self.batch, start, min(start + size, rows.stop))
            key = None if self.key is None else random.skip_rows(self.key, start)
            yield piece, key

    def micro_batches(self) -> Iterable[tuple[Tree, Key]]:
        """Return this rank's rows in micro-batches, each with its key."""
        rank_count = parallel.size() if self.split_over_ranks else 1
        rank = parallel.rank() if self.split_over_ranks else 0
        if self.micro_batch_size is None and rank_count == 1:
            return [(self.batch, self.key)]
        rows = self.rows()
        parallel.require_divisible(rows, rank_count)
        rows_per_rank = rows // rank_count
        start = rank * rows_per_rank
        return self.pieces(range(start, start + rows_per_rank), self.micro_batch_size or rows_per_rank)

    def means(self, params: Tree) -> tuple[Tensor, Metrics]:
        """Return the mean loss and the mean metrics, without a backward pass."""
        sums = []
        for batch, key in self.micro_batches():
            loss_sum, weight, aux = self.call(params, batch, key)
            sums.append((loss_sum, weight, aux.metrics))
        loss_sum, weight, metric_sums = parallel.total(reduce(tree.add, sums))
        loss = torch.div(loss_sum, _divisor(weight))
        return loss, {name: value / _divisor(weight) for name, value in metric_sums.items()}

    def gradient(self, params: Tree) -> Gradient:
        """Return the mean loss with its masked gradient."""
        # Sharded gradients are allocated first. Allocated between the gathered blocks, they would fragment the heap.
        grads = tree.zeros_like(params) if parallel.is_sharded(params) else None
        buffers = self.buffers
        sums = []
        for batch, key in self.micro_batches():
            micro_batch_loss = partial(self._loss_sum_and_aux, batch=batch, key=key, buffers=buffers)
            loss_sum, (weight, aux), grads = autodiff.value_and_grad(
                micro_batch_loss, params, first_order=self.first_order, onto=grads
            )
            buffers = {**buffers, **aux.buffers}
            sums.append((loss_sum, weight, aux.metrics))

        loss_sum, weight, metric_sums = parallel.total(reduce(tree.add, sums))
        per_weight = 1 / _divisor(weight)
        grads = parallel.total(grads, donate=self.first_order)
        grads = self.mask(self.scale(per_weight, grads))
        if not self.split_over_ranks:
            weight = weight / parallel.size()  # Every rank has counted every row.
        metrics = {name: value * per_weight for name, value in metric_sums.items()}
        return Gradient(loss_sum * per_weight, weight, grads, metrics, self._averaged_over_ranks(buffers))

    def hvp(self, params: Tree, vector: Tree, weight: Tensor) -> Tree:
        """Return the mean loss's Hessian over the live weights, times `vector`. `weight` is the whole batch's."""
        vector = self.mask(tree.map(torch.clone, vector))
        total = None
        for batch, key in self.micro_batches():
            product = autodiff.hvp(partial(self._loss_sum, batch=batch, key=key), params, vector)
            total = product if total is None else tree.add(total, product)
        return self.mask(tree.scale(1 / _divisor(weight), parallel.total(total)))

    def _averaged_over_ranks(self, buffers: Params) -> Params:
        """Average the buffers that have changed, since each rank has updated them from its own rows alone."""
        if parallel.size() == 1:
            return buffers
        changed = {
            name: buffer
            for name, buffer in buffers.items()
            if buffer is not self.buffers[name] and buffer.is_floating_point()
        }
        averages: Params = tree.scale(1 / parallel.size(), parallel.total(changed))
        return buffers | averages

    def _loss_sum_and_aux(
        self, params: Tree, batch: Tree, key: Key, buffers: Params
    ) -> tuple[Tensor, tuple[Tensor, Aux]]:
        loss_sum, weight, aux = self.call(params, batch, key, buffers)
        return loss_sum, (weight, aux)

    def _loss_sum(self, params: Tree, batch: Tree, key: Key) -> Tensor:
        return self.call(params, batch, key)[0]


def as_metrics(reported: object, source: str, like: Tensor) -> Metrics:
    """Return the metrics that an objective or a probe `reported`, with each number turned into a tensor like `like`.

    `source` is what an error message calls that objective or probe.
    """
    if not isinstance(reported, Mapping):
        raise InputError(f"{source} must report its metrics as a dict by name, not as a {type(reported).__name__}.")
    metrics = {}
    for name, value in reported.items():
        if not isinstance(value, Tensor | Real):
            raise InputError(
                f"{source} reports a {type(value).__name__} as {name!r}, but a metric is a tensor or a number. "
                f"To report each leaf of a tree, return functrain.tree.named({{{name!r}: tree}})."
            )
        metrics[name] = value if isinstance(value, Tensor) else torch.full_like(like, float(value))
    return metrics


def _unpack_result(result: object) -> tuple[Tensor, Tensor | float, Aux]:
    """Check the form of an objective's result, and add an empty `Aux` if it has none."""
    if not isinstance(result, tuple) or len(result) not in (2, 3) or not _are_scalars(result[0], result[1]):
        raise InputError("An objective returns (loss_sum, weight), two scalars, such as (losses.sum(), len(losses)).")
    aux = result[2] if len(result) == 3 else Aux()
    if not isinstance(aux, Aux):
        raise InputError("An objective's third result is functrain.Aux(metrics=..., buffers=...).")
    return result[0], result[1], aux


def _are_scalars(loss_sum: object, weight: object) -> bool:
    return _is_scalar_tensor(loss_sum) and (isinstance(weight, Real) or _is_scalar_tensor(weight))


def _is_scalar_tensor(value: object) -> bool:
    return isinstance(value, Tensor) and value.ndim == 0


def _slice_rows(batch: Tree, start: int, stop: int) -> Tree:
    return tree.map(lambda leaf: leaf[start:stop], batch)


def _divisor(weight: Tensor) -> Tensor:
    """Return `weight`, or 1 if the batch's weight is zero, so that dividing by the result is safe."""
    return torch.where(weight > 0, weight, 1.0)
