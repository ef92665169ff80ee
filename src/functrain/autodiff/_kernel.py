"""A kernel gives a formula's first derivative quickly, and falls back on the formula for any other derivative."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from functrain._runtime.derivative_order import transforms_active

_WORTH_A_KERNEL = 1 << 15
"""Below this many entries, a backward pass that is written in Python costs more than it saves."""


class Kernel(NamedTuple):
    """A `Kernel` pairs a formula of a few cheap operations with faster passes that store only the inputs.

    `formula` and `forward` take `(settings, *inputs)`, and `backward` takes `(settings, grad_of_output, *inputs)`.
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
        ctx.kernel = kernel
        ctx.settings = settings
        ctx.save_for_backward(*inputs)
        return kernel.forward(settings, *inputs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            # Gradients are on only under `create_graph`, where autograd must see through the result.
            pullback = torch.func.vjp(partial(ctx.kernel.formula, ctx.settings), *ctx.saved_tensors)[1]
            input_grads = pullback(grad)
        else:
            input_grads = ctx.kernel.backward(ctx.settings, grad, *ctx.saved_tensors)
        return None, None, *input_grads
