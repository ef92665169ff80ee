"""Gradients and Hessian-vector products."""

from collections.abc import Callable
from functools import partial
from typing import Any

import optree
import torch
from torch import Tensor

from functrain import parallel, tree
from functrain._runtime import compat
from functrain._runtime.derivative_order import differentiating
from functrain.errors import InputError
from functrain.tree import Tree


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
    with differentiating(1):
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


def hvp_at(fn: Callable[[Tree], Tensor], params: Tree, *, tracked: bool) -> Callable[[Tree], Tree]:
    """`hvp` as a function of the vector. It keeps the gradient's graph, so a product costs only a backward pass.

    `tracked` says whether autograd follows `params` or anything else that `fn` reads, and so must follow the products.
    """
    if parallel.is_sharded(params):
        return partial(_sharded_hvp, fn, params)
    _refuse_inference_mode()
    leaves, structure = optree.tree_flatten(params)
    if compat.functorch_active() or tracked:
        pull = torch.func.vjp(torch.func.grad(lambda own: fn(structure.unflatten(own))), leaves)[1]
        return lambda vector: structure.unflatten(pull(tree.leaves(vector))[0])
    return _pullback_of_gradient(fn, params)


def _pullback_of_gradient(fn: Callable[[Tree], Tensor], params: Tree) -> Callable[[Tree], Tree]:
    leaves, structure = optree.tree_flatten(params)
    leaves = [leaf.detach().requires_grad_() for leaf in leaves]
    with differentiating(2):
        grads = torch.autograd.grad(fn(structure.unflatten(leaves)), leaves, create_graph=True, allow_unused=True)
    # An edge holds the graph without the gradient itself, which is as large as the parameters.
    edges = {
        n: torch.autograd.graph.get_gradient_edge(g) for n, g in enumerate(grads) if g is not None and g.requires_grad
    }

    def product(vector: Tree) -> Tree:
        if compat.functorch_active() or not edges or any(leaf.requires_grad for leaf in tree.leaves(vector)):
            return hvp(fn, params, vector)
        own = [leaf for place, leaf in enumerate(tree.leaves(vector)) if place in edges]
        return structure.unflatten(torch.autograd.grad(list(edges.values()), leaves, own, True, materialize_grads=True))

    return product


def jacobian_at(
    fn: Callable[[Tree], Tree], params: Tree
) -> tuple[Tree, Callable[[Tree], Tree], Callable[[Tree], Tree]]:
    """`fn(params)`, and the products with its Jacobian J and with J'. The first is the second's own transpose."""
    _refuse_inference_mode()
    (leaves, structure), layouts = optree.tree_flatten(params), []

    def flat(own: list[Tensor]) -> list[Tensor]:
        outputs, layout = optree.tree_flatten(fn(structure.unflatten(own)))
        layouts.append(layout)
        return list(outputs)

    outputs, pull = torch.func.vjp(flat, leaves)[:2]
    push = torch.func.vjp(pull, [torch.zeros_like(x) for x in outputs])[1]
    return (
        layouts[0].unflatten(outputs),
        lambda vector: layouts[0].unflatten(push((tree.leaves(vector),))[0]),
        lambda cotangent: structure.unflatten(pull(tree.leaves(cotangent))[0]),
    )


def _sharded_hvp(fn: Callable[[Tree], Tensor], params: Tree, vector: Tree) -> Tree:
    leaves, structure = optree.tree_flatten(params)
    leaves = [leaf.detach().requires_grad_() for leaf in leaves]
    with differentiating(2):
        grads = torch.autograd.grad(fn(structure.unflatten(leaves)), leaves, create_graph=True, materialize_grads=True)
    return structure.unflatten(torch.autograd.grad(grads, leaves, tree.leaves(vector), materialize_grads=True))


def _refuse_inference_mode() -> None:
    if torch.is_inference_mode_enabled():
        raise InputError("Derivatives are zero under torch.inference_mode(). Call this outside it; no_grad() is fine.")
