"""Fast first derivatives that give way to their formula for any other."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from functrain._runtime.derivative_order import transforms_active

_WORTH_A_KERNEL = 1 << 15  # entries. Below, a backward pass in Python costs more than it saves.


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
