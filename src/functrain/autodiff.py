"""All differentiation: gradients, Hessian-vector products and rematerialization."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import compress
from typing import Any, NamedTuple, TypeVar

import optree
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from functrain import parallel, tree
from functrain.errors import InputError
from functrain.tree import Tree

__all__ = ["hvp", "remat", "transforms_active", "value_and_grad"]

Result = TypeVar("Result")

_WORTH_A_KERNEL = 1 << 15  # entries. Below, a backward pass in Python costs more than it saves.

_order = 0
"""How often plain autograd is about to differentiate, where this module drives it."""


def transforms_active() -> bool:
    """Whether this call runs under `hvp`, `torch.func.grad`, `vmap` or `jvp`, where kernels give way to formulas."""
    return _order == 2 or torch._C._are_functorch_transforms_active()


def first_order_active() -> bool:
    """Whether this call runs under `value_and_grad(first_order=True)`, which also takes sparse gradients."""
    return _order == 1 and torch.is_grad_enabled() and not transforms_active()


@contextmanager
def _differentiating(order: int) -> Iterator[None]:
    global _order
    before, _order = _order, order
    try:
        with torch.enable_grad():
            yield
    finally:
        _order = before


def value_and_grad(
    fn: Callable[[Tree], tuple[Tensor, Any]], params: Tree, *, first_order: bool = False, onto: Tree | None = None
) -> tuple[Tensor, Any, Tree]:
    """`(value, aux, gradient)` of `fn(params) -> (value, aux)`; the gradient is added to `onto` if that is given.

    By default the result can itself be transformed. With `first_order` it cannot, but `fn` may use the fast kernels,
    no graph outlives the call, and `onto` is overwritten. Sharded parameters, which `torch.func` cannot gather, are
    always first-order.
    """
    _refuse_inference_mode()
    leaves, structure = optree.tree_flatten(params)
    if not (first_order or parallel.is_sharded(params)):
        grads, (value, aux) = torch.func.grad_and_value(lambda x: fn(structure.unflatten(x)), has_aux=True)(leaves)
        gradient = structure.unflatten(grads)
        return value, aux, gradient if onto is None else tree.add(onto, gradient)

    leaves = [leaf.detach().requires_grad_() for leaf in leaves]
    if onto is not None:
        for leaf, so_far in zip(leaves, tree.leaves(onto), strict=True):
            leaf.grad = so_far
    with _differentiating(1):
        value, aux = fn(structure.unflatten(leaves))
    if value.requires_grad:
        # Unlike `autograd.grad`, this adds in place, and gives each leaf a buffer of its own in the leaf's layout.
        value.backward(inputs=leaves)
    grads = [torch.zeros_like(leaf) if leaf.grad is None else leaf.grad.to_dense() for leaf in leaves]
    return value.detach(), tree.map(Tensor.detach, aux), structure.unflatten(grads)


def hvp(fn: Callable[[Tree], Tensor], params: Tree, vector: Tree) -> Tree:
    """The Hessian of `fn` at `params`, times `vector`. Reverse over reverse, since some operations lack `jvp`."""
    if parallel.is_sharded(params):
        return _sharded_hvp(fn, params, vector)

    def slope(x: Tree) -> tuple[Tensor, tuple[()]]:
        return tree.inner(value_and_grad(lambda y: (fn(y), ()), x)[2], vector), ()

    return value_and_grad(slope, params)[2]


def _sharded_hvp(fn: Callable[[Tree], Tensor], params: Tree, vector: Tree) -> Tree:
    leaves, structure = optree.tree_flatten(params)
    leaves = [leaf.detach().requires_grad_() for leaf in leaves]
    with _differentiating(2):
        grads = torch.autograd.grad(fn(structure.unflatten(leaves)), leaves, create_graph=True, materialize_grads=True)
    return structure.unflatten(torch.autograd.grad(grads, leaves, tree.leaves(vector), materialize_grads=True))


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


class Kernel(NamedTuple):
    """A formula of a few cheap operations, with a faster way there and back that stores only the inputs.

    Each function takes `settings` and then the inputs; `backward` takes the output's gradient between them.
    """

    formula: Callable[..., Tensor]
    forward: Callable[..., Tensor]
    backward: Callable[..., tuple[Tensor, ...]]

    def __call__(self, settings: Any, *inputs: Tensor) -> Tensor:
        if transforms_active() or torch.compiler.is_compiling():
            return self.formula(settings, *inputs)
        if not torch.is_grad_enabled():
            return self.forward(settings, *inputs)
        if inputs[0].numel() < _WORTH_A_KERNEL:
            return self.formula(settings, *inputs)
        output: Tensor = _ByKernel.apply(self, settings, *inputs)  # type: ignore[no-untyped-call]
        return output


class _ByKernel(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernel: Kernel, settings: Any, *inputs: Tensor) -> Tensor:
        ctx.kernel, ctx.settings = kernel, settings
        ctx.save_for_backward(*inputs)
        return kernel.forward(settings, *inputs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if not torch.is_grad_enabled():
            return None, None, *ctx.kernel.backward(ctx.settings, grad, *ctx.saved_tensors)
        # Under `create_graph`, autograd must see through the result.
        return None, None, *torch.func.vjp(partial(ctx.kernel.formula, ctx.settings), *ctx.saved_tensors)[1](grad)


def _refuse_inference_mode() -> None:
    if torch.is_inference_mode_enabled():
        raise InputError("Derivatives are zero under torch.inference_mode(). Call this outside it; no_grad() is fine.")
