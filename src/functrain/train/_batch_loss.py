"""One step's mean loss as a function of the trainable parameters, and its derivatives, a micro-batch at a time."""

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
from functrain.parallel import require_divisible
from functrain.random import Key
from functrain.train._state import Metrics
from functrain.tree import Params, Tree


class Gradient(NamedTuple):
    loss: Tensor
    weight: Tensor
    grads: Tree
    metrics: Metrics
    buffers: Params


@dataclass(frozen=True)
class BatchLoss:
    objective: Objective
    frozen: Params
    buffers: Params
    batch: Tree
    key: Key
    micro_batch_size: int | None
    mask: Callable[[Tree], Tree]
    scale: Callable[[Tensor, Tree], Tree]
    first_order: bool
    dealt: bool = True
    """Whether each rank takes its own rows. If not, all of them take the whole batch, which gives the same means."""

    def call(self, params: Tree, batch: Tree, key: Key, buffers: Params | None = None) -> tuple[Tensor, Tensor, Aux]:
        """The objective with the frozen leaves and buffers filled in, and its result in full form."""
        fixed = {**self.frozen, **(self.buffers if buffers is None else buffers)}
        result = self.objective({**params, **fixed} if fixed else params, batch, key)
        if not isinstance(result, tuple) or len(result) not in (2, 3) or not _are_scalars(*result[:2]):
            raise InputError(
                "An objective returns (loss_sum, weight), two scalars, such as (losses.sum(), len(losses))."
            )
        loss, weight, aux = result if len(result) == 3 else (*result, Aux())
        if not isinstance(aux, Aux):
            raise InputError("An objective's third result is functrain.Aux(metrics=..., buffers=...).")
        if unknown := aux.buffers.keys() - self.buffers.keys():
            raise InputError(f"The objective returned a buffer {min(unknown)}, which step.init was not given.")
        dtype = torch.promote_types(loss.dtype, torch.float32)
        weight = weight.to(dtype) if isinstance(weight, Tensor) else loss.new_full((), weight, dtype=dtype)
        return loss, weight, Aux(as_metrics(aux.metrics, "The objective", like=weight), dict(aux.buffers))

    def rows(self) -> int:
        sizes = {len(leaf) if leaf.ndim else None for leaf in tree.leaves(self.batch)}
        if len(sizes) != 1 or None in sizes:
            raise InputError("To be split, a batch needs the same first axis in all of its leaves.")
        return sizes.pop() or 0

    def pieces(self, rows: range, size: int) -> Iterator[tuple[Tree, Key]]:
        """These rows, `size` at a time, each piece with the key that knows its place."""
        for start in rows[::size]:
            piece = tree.map(partial(_rows, span=slice(start, min(start + size, rows.stop))), self.batch)
            yield piece, self.key if self.key is None else random.skip_rows(self.key, start)

    def micro_batches(self) -> Iterable[tuple[Tree, Key]]:
        """Of this rank's rows."""
        ranks, rank = (parallel.size(), parallel.rank()) if self.dealt else (1, 0)
        if self.micro_batch_size is None and ranks == 1:
            return [(self.batch, self.key)]
        require_divisible(self.rows(), ranks)
        each = self.rows() // ranks
        return self.pieces(range(rank * each, (rank + 1) * each), self.micro_batch_size or each)

    def means(self, params: Tree) -> tuple[Tensor, Metrics]:
        results = (self.call(params, batch, key) for batch, key in self.micro_batches())
        loss, weight, metrics = parallel.total(reduce(tree.add, [(*sums, aux.metrics) for *sums, aux in results]))
        return torch.div(loss, _safe(weight)), {name: value / _safe(weight) for name, value in metrics.items()}

    def gradient(self, params: Tree) -> Gradient:
        # Made one by one between the gathered blocks, a rank's gradients would pin down the heap that those leave.
        grads, buffers, sums = tree.zeros_like(params) if parallel.is_sharded(params) else None, self.buffers, []
        for batch, key in self.micro_batches():
            piece = partial(self._with_aux, batch=batch, key=key, buffers=buffers)
            loss, (weight, aux), grads = autodiff.value_and_grad(
                piece, params, first_order=self.first_order, onto=grads
            )
            buffers = {**buffers, **aux.buffers}
            sums.append((loss, weight, aux.metrics))
        loss, weight, metrics = parallel.total(reduce(tree.add, sums))
        share = 1 / _safe(weight)
        grads = self.mask(self.scale(share, parallel.total(grads, donate=self.first_order)))
        weight = weight if self.dealt else weight / parallel.size()
        metrics = {name: value * share for name, value in metrics.items()}
        return Gradient(loss * share, weight, grads, metrics, self._averaged(buffers))

    def hvp(self, params: Tree, vector: Tree, weight: Tensor) -> Tree:
        vector, total = self.mask(tree.map(torch.clone, vector)), None
        for batch, key in self.micro_batches():
            product = autodiff.hvp(partial(self._loss_sum, batch=batch, key=key), params, vector)
            total = product if total is None else tree.add(total, product)
        return self.mask(tree.scale(1 / _safe(weight), parallel.total(total)))

    def _averaged(self, buffers: Params) -> Params:
        """Statistics that each rank took of its own rows."""
        moved = {k: v for k, v in buffers.items() if v is not self.buffers[k] and v.is_floating_point()}
        return buffers | tree.scale(1 / parallel.size(), parallel.total(moved)) if parallel.size() > 1 else buffers

    def _with_aux(self, params: Tree, batch: Tree, key: Key, buffers: Params) -> tuple[Tensor, tuple[Tensor, Aux]]:
        loss, weight, aux = self.call(params, batch, key, buffers)
        return loss, (weight, aux)

    def _loss_sum(self, params: Tree, batch: Tree, key: Key) -> Tensor:
        return self.call(params, batch, key)[0]


def as_metrics(reported: object, source: str, like: Tensor) -> Metrics:
    """Returns what an objective or probe `reported`, as tensors by name. A number becomes a tensor like `like`."""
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


def _are_scalars(loss: object, weight: object) -> bool:
    if not isinstance(loss, Tensor) or loss.ndim:
        return False
    return isinstance(weight, Real) or (isinstance(weight, Tensor) and not weight.ndim)


def _rows(leaf: Tensor, span: slice) -> Tensor:
    return leaf[span]


def _safe(weight: Tensor) -> Tensor:
    return torch.where(weight > 0, weight, 1.0)
