"""Rematerialization saves memory: the backward pass recomputes activations, so they need not be stored."""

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
    """Make the backward pass recompute `fn`'s activations. Under a `torch.func` transform, `fn` runs unchanged."""

    def rematerialized(*args: Any) -> Result:
        if transforms_active() or not torch.is_grad_enabled():
            return fn(*args)
        result: Result = checkpoint(fn, *args, use_reentrant=False)
        return result

    return rematerialized


def lean_remat(fn: Callable[[Tree], Tensor], inputs: Tree) -> Tensor:
    """Return `remat(fn)(inputs)`, without building a graph in the forward pass.

    torch's `checkpoint` does build a graph. The graph's small nodes lie between the holes that freed activations leave
    in glibc's heap, and keep the holes from merging, which nearly doubles the peak memory.

    Call this only under `first_order_active`, with an `fn` that closes over no tensor that needs a gradient.
    """
    leaves, structure = optree.tree_flatten(inputs)

    def on_leaves(*leaves: Tensor) -> Tensor:
        return fn(structure.unflatten(leaves))

    output: Tensor = _Recomputed.apply(on_leaves, *leaves)  # type: ignore[no-untyped-call]
    return output


def reserve_gradients(leaves: list[Tensor]) -> None:
    """Allocate the leaves' gradients now. Allocated during the backward pass, they would fragment the heap.

    Call this only under `first_order_active`.
    """
    for leaf in leaves:
        if leaf.requires_grad and leaf.is_leaf and leaf.grad is None:
            leaf.grad = torch.zeros_like(leaf)


class _Recomputed(torch.autograd.Function):
    """This stores only the inputs of `fn`, and runs `fn` again in the backward pass."""

    @staticmethod
    def forward(ctx: Any, fn: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        ctx.fn = fn
        ctx.save_for_backward(*inputs)
        return fn(*inputs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        create_graph = torch.is_grad_enabled()
        needs_grad = ctx.needs_input_grad[1:]
        with torch.enable_grad():
            # With fresh views, the gradient of one input never flows on to another that it was computed from.
            inputs = [x.view_as(x) for x in ctx.saved_tensors]
            output = ctx.fn(*inputs)
        differentiated = list(compress(inputs, needs_grad))
        grads = iter(torch.autograd.grad(output, differentiated, grad, create_graph=create_graph, allow_unused=True))
        input_grads = [next(grads) if needed else None for needed in needs_grad]
        return None, *input_grads
