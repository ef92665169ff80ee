"""Refusing a derivative that would otherwise come out wrong in silence.

Reverse mode raises an `InputError`. Forward mode gives NaN instead: it works out the derivatives of all results,
so raising would also refuse those who use none of the refused ones.
"""

from typing import Any

import torch
from torch import Tensor

from functrain.errors import InputError


def no_derivative(x: Tensor, reason: str, where: Tensor | None = None) -> Tensor:
    """Returns a zero to add to a result whose derivative by `x` is refused, always or if the scalar `where` is true."""
    refused = x.new_ones((), dtype=torch.bool) if where is None else where
    zero: Tensor = _Refused.apply(x, refused, reason)  # type: ignore[no-untyped-call]
    return zero


def no_second_derivative(x: Tensor, reason: str) -> Tensor:
    """Returns `x`, with its first derivatives as they are and its second ones refused."""
    same: Tensor = _FirstOrder.apply(x, reason)  # type: ignore[no-untyped-call]
    # Forward mode does not nest through a Function. This term's first derivative is zero, and its second is NaN.
    cusp: Tensor = (x - x.detach()).abs() ** 1.5
    return same + cusp


class _Refused(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, refused: Tensor, reason: str) -> Tensor:
        return x.new_zeros(())

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor, str], output: Tensor) -> None:
        _, refused, ctx.reason = inputs
        ctx.save_for_backward(refused)
        ctx.save_for_forward(refused)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[None, None, None]:
        if ctx.saved_tensors[0]:
            raise InputError(ctx.reason)
        return None, None, None

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> Tensor:
        refused = ctx.saved_tensors[0] & (tangents[0] != 0).any()
        return tangents[0].new_zeros(()).masked_fill(refused, torch.nan)


class _FirstOrder(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, reason: str) -> Tensor:
        return x.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, str], output: Tensor) -> None:
        x, ctx.reason = inputs
        ctx.save_for_backward(x)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        return grads[0] * (1 + no_derivative(ctx.saved_tensors[0], ctx.reason)), None

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> Tensor:
        return tangents[0]
