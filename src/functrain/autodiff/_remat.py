"""Recomputing in the backward pass instead of storing."""

from collections.abc import Callable
from itertools import compress
from typing import Any, TypeVar

import optree
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from functrain._runtime.derivative_order import transforms_active
from functrain.tree import Tree

Result = TypeVar("Result")


def remat(fn: Callable[..., Result]) -> Callable[..., Result]:
    """`fn`, recomputed in the backward pass instead of stored. Under a `torch.func` transform it is plain `fn`."""

    def rematerialized(*args: Any) -> Result:
        if transforms_active() or not torch.is_grad_enabled():
            return fn(*args)
        result: Result = checkpoint(fn, *args, use_reentrant=False)
        return result

    return rematerialized


def lean_remat(fn: Callable[[Tree], Tensor], inputs: Tree) -> Tensor:
    """`remat(fn)(inputs)` under `first_order_active`, for an `fn` that closes over no tensor with a gradient.

    `checkpoint` builds the graph in the forward pass. Its small nodes pin down the holes that the activations leave in
    glibc's heap, which nearly doubles the peak. This builds none.
    """
    leaves, structure = optree.tree_flatten(inputs)
    output: Tensor = _Recomputed.apply(lambda *found: fn(structure.unflatten(found)), *leaves)  # type: ignore[no-untyped-call]
    return output


def reserve_gradients(leaves: list[Tensor]) -> None:
    """Under `first_order_active`, allocate their gradients now. Made on the way back, they would pin such holes too."""
    for leaf in leaves:
        if leaf.requires_grad and leaf.is_leaf and leaf.grad is None:
            leaf.grad = torch.zeros_like(leaf)


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, fn: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        ctx.fn = fn
        ctx.save_for_backward(*inputs)
        return fn(*inputs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        higher_order, needed = torch.is_grad_enabled(), ctx.needs_input_grad[1:]
        with torch.enable_grad():
            # Views, so that the gradient for one input never flows on to another that it was computed from.
            inputs = [x.view_as(x) for x in ctx.saved_tensors]
            output = ctx.fn(*inputs)
        wanted = list(compress(inputs, needed))
        found = iter(torch.autograd.grad(output, wanted, grad, create_graph=higher_order, allow_unused=True))
        return None, *(next(found) if need else None for need in needed)
