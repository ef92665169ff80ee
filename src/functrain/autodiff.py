"""All differentiation: gradients, Hessian-vector products and rematerialization."""

from collections.abc import Callable
from itertools import compress
from typing import Any, TypeVar

import optree
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from functrain import parallel, tree
from functrain.errors import InputError
from functrain.tree import Tree

__all__ = ["hvp", "remat", "transforms_active", "value_and_grad"]

Result = TypeVar("Result")

_WORTH_RECOMPUTING = 1 << 19  # entries

_differentiating_twice = False


def transforms_active() -> bool:
    """Whether this call runs under `hvp`, `torch.func.grad`, `vmap` or `jvp`, where kernels give way to formulas."""
    return _differentiating_twice or torch._C._are_functorch_transforms_active()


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
    with torch.enable_grad():
        value, aux = fn(structure.unflatten(leaves))
    if value.requires_grad:
        # Unlike `autograd.grad`, this adds in place, and gives each leaf a buffer of its own in the leaf's layout.
        value.backward(inputs=leaves)
    grads = [torch.zeros_like(leaf) if leaf.grad is None else leaf.grad for leaf in leaves]
    return value.detach(), tree.map(Tensor.detach, aux), structure.unflatten(grads)


def hvp(fn: Callable[[Tree], Tensor], params: Tree, vector: Tree) -> Tree:
    """The Hessian of `fn` at `params`, times `vector`. Reverse over reverse, since some operations lack `jvp`."""
    if parallel.is_sharded(params):
        return _sharded_hvp(fn, params, vector)

    def slope(x: Tree) -> tuple[Tensor, tuple[()]]:
        return tree.inner(value_and_grad(lambda y: (fn(y), ()), x)[2], vector), ()

    return value_and_grad(slope, params)[2]


def _sharded_hvp(fn: Callable[[Tree], Tensor], params: Tree, vector: Tree) -> Tree:
    global _differentiating_twice
    leaves, structure = optree.tree_flatten(params)
    leaves, _differentiating_twice = [leaf.detach().requires_grad_() for leaf in leaves], True
    try:
        with torch.enable_grad():
            value = fn(structure.unflatten(leaves))
            grads = torch.autograd.grad(value, leaves, create_graph=True, materialize_grads=True)
    finally:
        _differentiating_twice = False
    return structure.unflatten(torch.autograd.grad(grads, leaves, tree.leaves(vector), materialize_grads=True))


def remat(fn: Callable[..., Result]) -> Callable[..., Result]:
    """`fn`, recomputed in the backward pass instead of stored. Under a `torch.func` transform it is plain `fn`."""

    def rematerialized(*args: Any) -> Result:
        if transforms_active() or not torch.is_grad_enabled():
            return fn(*args)
        result: Result = checkpoint(fn, *args, use_reentrant=False)
        return result

    return rematerialized


def recompute(formula: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """`formula(*inputs)`, storing only its inputs: `remat` for a few cheap operations, without its overhead.

    `formula` must close over no tensor, whose gradient would be lost.
    """
    plain = transforms_active() or torch.compiler.is_compiling() or not torch.is_grad_enabled()
    if plain or inputs[0].numel() < _WORTH_RECOMPUTING:
        return formula(*inputs)
    output: Tensor = _Recompute.apply(formula, *inputs)  # type: ignore[no-untyped-call]
    return output


class _Recompute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, formula: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        ctx.formula = formula
        ctx.save_for_backward(*inputs)
        return formula(*inputs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        higher_order, needed = torch.is_grad_enabled(), ctx.needs_input_grad[1:]
        with torch.enable_grad():
            # Views, so that the gradient for one input never flows on to another that it was computed from.
            inputs = [x.view_as(x) for x in ctx.saved_tensors]
            output = ctx.formula(*inputs)
        found = iter(torch.autograd.grad(output, list(compress(inputs, needed)), grad, create_graph=higher_order))
        return None, *(next(found) if wanted else None for wanted in needed)


def _refuse_inference_mode() -> None:
    if torch.is_inference_mode_enabled():
        raise InputError("Derivatives are zero under torch.inference_mode(). Call this outside it; no_grad() is fine.")
