"""This module tracks which kind of differentiation is under way, since fast kernels give only first derivatives."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from functrain._runtime import compat

_order = 0
"""This is the order of the derivative that `autodiff` is about to take with plain autograd, or 0 at other times."""


def transforms_active() -> bool:
    """Return whether this call runs under `hvp`, `torch.func.grad`, `vmap` or `jvp`.

    A fast kernel must then give way to its plain formula.
    """
    return _order == 2 or compat.functorch_active()


def first_order_active() -> bool:
    """Return whether this call runs under `value_and_grad(first_order=True)`, which also accepts sparse gradients."""
    return _order == 1 and torch.is_grad_enabled() and not transforms_active()


@contextmanager
def differentiating(order: int) -> Iterator[None]:
    """Turn gradients on, and announce that the forward pass inside will be differentiated `order` times."""
    global _order
    outer_order = _order
    _order = order
    try:
        with torch.enable_grad():
            yield
    finally:
        _order = outer_order
