"""Which kind of differentiation is under way. Fast kernels give only first derivatives."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from functrain._runtime import compat

_order = 0
"""How often plain autograd is about to differentiate, where `autodiff` drives it."""


def transforms_active() -> bool:
    """Whether this call runs under `hvp`, `torch.func.grad`, `vmap` or `jvp`, where kernels give way to formulas."""
    return _order == 2 or compat.functorch_active()


def first_order_active() -> bool:
    """Whether this call runs under `value_and_grad(first_order=True)`, which also takes sparse gradients."""
    return _order == 1 and torch.is_grad_enabled() and not transforms_active()


@contextmanager
def differentiating(order: int) -> Iterator[None]:
    global _order
    before, _order = _order, order
    try:
        with torch.enable_grad():
            yield
    finally:
        _order = before
