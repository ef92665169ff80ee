"""This module checks a user's transform quickly, before a long run."""

import torch
from torch import Tensor

from functrain import random, tree
from functrain.errors import InputError
from functrain.optim._transform import Transform
from functrain.tree import Tree


def require_pure(transform: Transform, params: Tree) -> None:
    """Raise if `transform` returns trees of another structure, or keeps state in Python.

    It runs on small random leaves that have the names and ranks of `params`.
    """
    small_params = tree.map(_small_random_leaf, params)
    state = tree.map(torch.as_tensor, transform.init(small_params))
    first_run = _results_of_two_steps(transform, state, small_params)
    second_run = _results_of_two_steps(transform, state, small_params)
    for first, second in zip(first_run, second_run, strict=True):
        if not torch.allclose(first, second, rtol=0, atol=0, equal_nan=True):
            raise InputError(
                f"The optimizer {transform.name!r} gives another result for the same arguments. Keep what it "
                "remembers in its state and not in Python, and draw from its key."
            )


def _small_random_leaf(leaf: Tensor) -> Tensor:
    shape = [min(size, 8) for size in leaf.shape]
    return random.normal(random.key(leaf.ndim), shape).to(leaf.dtype)


def _results_of_two_steps(transform: Transform, state: Tree, params: Tree) -> list[Tensor]:
    """Return all leaves of both steps' updates and states. The transform gets copies, in case it writes into them."""
    results = []
    for step in (1, 2):
        grads = tree.scale(1 / step, params)
        arguments = tree.map(torch.clone, (grads, state, params))
        result = transform.update(*arguments, step=torch.tensor(step), key=random.key(step))
        if not isinstance(result, tuple) or len(result) != 2:
            raise InputError(f"The optimizer {transform.name!r} must return (updates, state).")
        updates, new_state = result
        _require_same_shapes(transform, "updates", updates, expected=params)
        _require_same_shapes(transform, "state", new_state, expected=state)
        results.append(tree.map(torch.clone, result))
        state = new_state
    return tree.leaves(results)


def _require_same_shapes(transform: Transform, what: str, actual: Tree, expected: Tree) -> None:
    actual_shapes = _shapes(actual)
    expected_shapes = _shapes(expected)
    for name in expected_shapes | actual_shapes:
        actual_shape = actual_shapes.get(name, "absent")
        expected_shape = expected_shapes.get(name, "absent")
        if actual_shape != expected_shape:
            raise InputError(
                f"The optimizer {transform.name!r} returns {what} of another structure: "
                f"{name or 'the leaf'} is {actual_shape}, and should be {expected_shape}."
            )


def _shapes(any_tree: Tree) -> dict[str, object]:
    """Return each leaf's shape by name. A leaf that is not a tensor gives the name of its type."""
    return {
        name: tuple(leaf.shape) if isinstance(leaf, Tensor) else type(leaf).__name__
        for name, leaf in tree.named(any_tree).items()
    }
