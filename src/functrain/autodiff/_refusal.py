"""These functions refuse a derivative that would otherwise be wrong without any warning.

Reverse mode raises an `InputError`. Forward mode gives NaN instead. It computes the derivatives of all outputs, so
raising would also stop a caller who uses only the derivatives that are valid.
"""

from typing import Any

import torch
from torch import Tensor

from functrain.errors import InputError


def no_derivative(x: Tensor, reason: str, where: Tensor | None = None) -> Tensor:
    """Return a zero. Adding it to a result refuses that result's derivative with respect to `x`.

    `reason` is the error message. If the scalar `where` is given, the derivative is refused only when it is true.
    """
    refused = x.new_ones((), dtype=torch.bool) if where is None else where
    zero: Tensor = _Refused.apply(x, refused, reason)  # type: ignore[no-untyped-call]
    return zero


def no_second_derivative(x: Tensor, reason: str) -> Tensor:
    """Return `x`, with its first derivatives as they are and its second ones refused."""
    same: Tensor = _FirstOrder.apply(x, reason)  # type: ignore[no-untyped-call]
    # Forward mode does not nest through a Function. This term's first derivative is zero, and its second is NaN.
    cusp: Tensor = (x - x.detach()).abs() ** 1.5
    return same + cusp


class _Refused(torch.autograd.Function):
    """This returns zero, and refuses to be differentiated."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, refused: Tensor, reason: str) -> Tensor:
        return x.new_zeros(())

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor, str], output: Tensor) -> None:
        _, refused, reason = inputs
        ctx.reason = reason
        ctx.save_for_backward(refused)
        ctx.save_for_forward(refused)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[None, None, None]:
        (refused,) = ctx.saved_tensors
        if refused:
            raise InputError(ctx.reason)
        return None, None, None

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> Tensor:
        (refused,) = ctx.saved_tensors
        tangent = tangents[0]
        gives_nan = refused & (tangent != 0).any()
        return tangent.new_zeros(()).masked_fill(gives_nan, torch.nan)


class _FirstOrder(torch.autograd.Function):
    """This is the identity, with a backward pass that refuses to be differentiated in its turn."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, reason: str) -> Tensor:
        return x.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, str], output: Tensor) -> None:
        x, reason = inputs
        ctx.reason = reason
        ctx.save_for_backward(x)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        (x,) = ctx.saved_tensors
        return grads[0] * (1 + no_derivative(x, ctx.reason)), None

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> Tensor:
        return tangents[0]
