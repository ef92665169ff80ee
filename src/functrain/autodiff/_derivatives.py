"""This module takes gradients, and products with the Hessian and the Jacobian."""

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
    """Return `(value, aux, gradient)` for a function `fn(params) -> (value, aux)`.

    If `onto` is given, the gradient is added to it.

    By default the result can itself be transformed by `torch.func`. With `first_order` it cannot, but `fn` may use the
    fast kernels, no graph outlives the call, and `onto` is overwritten. Sharded parameters are always first-order,
    since `torch.func` cannot gather them.
    """
    _refuse_inference_mode()
    if first_order or parallel.is_sharded(params):
        return _by_autograd(fn, params, onto)

    leaves, structure = optree.tree_flatten(params)
    grad_and_value = torch.func.grad_and_value(lambda leaves: fn(structure.unflatten(leaves)), has_aux=True)
    grads, (value, aux) = grad_and_value(leaves)
    gradient = structure.unflatten(grads)
    if onto is not None:
        gradient = tree.add(onto, gradient)
    return value, aux, gradient


def _by_autograd(fn: Callable[[Tree], tuple[Tensor, Any]], params: Tree, onto: Tree | None) -> tuple[Tensor, Any, Tree]:
    leaves, structure = _fresh_autograd_leaves(params)
    if onto is not None:
        for leaf, accumulated in zip(leaves, tree.leaves(onto), strict=True):
            leaf.grad = accumulated
    with differentiating(1):
        value, aux = fn(structure.unflatten(leaves))
    if value.requires_grad:
        # Unlike `autograd.grad`, this adds in place, and gives each leaf a buffer of its own in the leaf's layout.
        value.backward(inputs=leaves)
    grads = [torch.zeros_like(leaf) if leaf.grad is None else leaf.grad.to_dense() for leaf in leaves]
    return value.detach(), tree.map(Tensor.detach, aux), structure.unflatten(grads)


def hvp(fn: Callable[[Tree], Tensor], params: Tree, vector: Tree) -> Tree:
    """Return the Hessian of `fn` at `params`, times `vector`.

    It uses reverse mode twice, since some operations have no forward-mode derivative.
    """
    if parallel.is_sharded(params):
        return _sharded_hvp(fn, params, vector)

    def slope_along_vector(point: Tree) -> tuple[Tensor, tuple[()]]:
        _, _, gradient = value_and_grad(lambda x: (fn(x), ()), point)
        return tree.inner(gradient, vector), ()

    _, _, product = value_and_grad(slope_along_vector, params)
    return product


def hvp_at(fn: Callable[[Tree], Tensor], params: Tree, *, tracked: bool) -> Callable[[Tree], Tree]:
    """Return `hvp` as a function of the vector. It keeps the gradient's graph, so a product costs one backward pass.

    `tracked` says whether autograd follows `params` or anything else that `fn` reads, and so must follow the products.
    """
    if parallel.is_sharded(params):
        return partial(_sharded_hvp, fn, params)
    _refuse_inference_mode()
    if not (compat.functorch_active() or tracked):
        return _untracked_hvp_at(fn, params)

    leaves, structure = optree.tree_flatten(params)
    gradient = torch.func.grad(lambda leaves: fn(structure.unflatten(leaves)))
    pullback = torch.func.vjp(gradient, leaves)[1]

    def product(vector: Tree) -> Tree:
        (product_leaves,) = pullback(tree.leaves(vector))
        return structure.unflatten(product_leaves)

    return product


def _untracked_hvp_at(fn: Callable[[Tree], Tensor], params: Tree) -> Callable[[Tree], Tree]:
    """Do the job of `hvp_at` with plain autograd, which need not keep the gradient's values."""
    leaves, structure = _fresh_autograd_leaves(params)
    with differentiating(2):
        grads = torch.autograd.grad(fn(structure.unflatten(leaves)), leaves, create_graph=True, allow_unused=True)
    # An edge holds the graph without the gradient itself, which is as large as the parameters.
    edges = {
        index: torch.autograd.graph.get_gradient_edge(grad)
        for index, grad in enumerate(grads)
        if grad is not None and grad.requires_grad
    }

    def product(vector: Tree) -> Tree:
        vector_leaves = tree.leaves(vector)
        if compat.functorch_active() or not edges or any(leaf.requires_grad for leaf in vector_leaves):
            return hvp(fn, params, vector)
        cotangents = [vector_leaves[index] for index in edges]
        product_leaves = torch.autograd.grad(
            list(edges.values()), leaves, cotangents, retain_graph=True, materialize_grads=True
        )
        return structure.unflatten(product_leaves)

    return product


def _sharded_hvp(fn: Callable[[Tree], Tensor], params: Tree, vector: Tree) -> Tree:
    leaves, structure = _fresh_autograd_leaves(params)
    with differentiating(2):
        grads = torch.autograd.grad(fn(structure.unflatten(leaves)), leaves, create_graph=True, materialize_grads=True)
    return structure.unflatten(torch.autograd.grad(grads, leaves, tree.leaves(vector), materialize_grads=True))


def jacobian_at(
    fn: Callable[[Tree], Tree], params: Tree
) -> tuple[Tree, Callable[[Tree], Tree], Callable[[Tree], Tree]]:
    """Return `fn(params)`, a function that multiplies by its Jacobian J, and one that multiplies by J's transpose."""
    _refuse_inference_mode()
    leaves, structure = optree.tree_flatten(params)
    output_structure: Any = None

    def on_leaves(leaves: list[Tensor]) -> list[Tensor]:
        nonlocal output_structure
        output_leaves, output_structure = optree.tree_flatten(fn(structure.unflatten(leaves)))
        return list(output_leaves)

    outputs, pullback = torch.func.vjp(on_leaves, leaves)[:2]
    # The pullback is linear, so its own pullback multiplies by J. That needs no forward-mode derivative.
    pushforward = torch.func.vjp(pullback, [torch.zeros_like(output) for output in outputs])[1]

    def times_jacobian(vector: Tree) -> Tree:
        (product_leaves,) = pushforward((tree.leaves(vector),))
        return output_structure.unflatten(product_leaves)

    def times_transpose(cotangent: Tree) -> Tree:
        (product_leaves,) = pullback(tree.leaves(cotangent))
        return structure.unflatten(product_leaves)

    return output_structure.unflatten(outputs), times_jacobian, times_transpose


def _fresh_autograd_leaves(params: Tree) -> tuple[list[Tensor], optree.PyTreeSpec]:
    """Flatten `params` into tensors that share their memory, and at which a new graph starts."""
    leaves, structure = optree.tree_flatten(params)
    return [leaf.detach().requires_grad_() for leaf in leaves], structure


def _refuse_inference_mode() -> None:
    if torch.is_inference_mode_enabled():
        raise InputError("Derivatives are zero under torch.inference_mode(). Call this outside it; no_grad() is fine.")
