"""This module chooses the matmul kernel on a CPU.

PyTorch's default fp32 matmul is MKL's, which leaves AVX-512 unused on AMD processors. oneDNN, which is also built in,
uses it. On Intel processors, and on AMD's without AVX-512, MKL is the faster one. The choice changes the last bits of a
result. So it depends on the kind of processor alone, never on a timing, and a resumed run makes the same choice.
"""

import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from functrain._runtime import compat
from functrain._runtime.derivative_order import transforms_active
from functrain.errors import InputError

_WORTHWHILE = 1 << 23
"""Below this many multiplications, oneDNN's call overhead outweighs its speed."""
_LARGE_WEIGHT = 1 << 16
"""A weight needs this many entries for the fast path that multiplies it by a few rows."""
_MOST_ROWS_IN_BANDS = 4
"""With more rows than this, that fast path uses oneDNN wherever oneDNN is the chosen kernel."""


def _is_amd() -> bool:
    return hasattr(torch.cpu, "get_capabilities") and "AMD" in torch.cpu.get_capabilities().get("cpu_name", "")


def matmul_kernel() -> str:
    """Return `"onednn"` or `"default"`. The environment variable `FUNCTRAIN_MATMUL` overrides the choice."""
    if choice := os.environ.get("FUNCTRAIN_MATMUL"):
        if choice not in ("onednn", "default"):
            raise InputError(f"FUNCTRAIN_MATMUL is {choice!r}. Set it to onednn or default, or unset it.")
        return choice
    both_built_in = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    onednn_is_faster = both_built_in and _is_amd() and torch.backends.cpu.get_cpu_capability() == "AVX512"
    return "onednn" if onednn_is_faster else "default"


def _row_counts_with_idle_threads() -> range:
    """Return the numbers of input rows at which MKL leaves threads idle on this processor."""
    if not torch.backends.mkl.is_available():
        return range(0)
    return range(1, 17) if _is_amd() else range(16, 33)


_ONEDNN_CHOSEN = matmul_kernel() == "onednn"
_FEW_ROWS = _row_counts_with_idle_threads()


def at_least_fp32(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """Return `a @ b` for two matrices, on the faster kernel."""
    if not _suits_onednn(a, b.shape[1]):
        return a @ b
    product: Tensor = _OneDnnMatmul.apply(a, b)  # type: ignore[no-untyped-call]
    return product


def matmul_into(out: Tensor, a: Tensor, b: Tensor, *, add: bool) -> None:
    """Write `a @ b` into `out`, or with `add` add it to `out`. Where it can, it makes no temporary product."""
    if a.dtype == out.dtype and not _suits_onednn(a, b.shape[1]):
        out.addmm_(a, b, beta=add)
    elif a.is_cuda:
        torch.addmm(out, a, b, beta=add, out_dtype=out.dtype, out=out)
    elif add:
        out.add_(matmul(a, b))
    else:
        out.copy_(matmul(a, b))


def affine(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Return `torch.nn.functional.linear(x, weight, bias)`, on the faster kernel."""
    if _is_few_rows(x, weight):
        y = _weight_first(x, weight)
    elif _suits_onednn(x, weight.shape[0]):
        y = matmul(x.flatten(0, -2), weight.T).unflatten(0, x.shape[:-1])
    else:
        return torch.nn.functional.linear(x, weight, bias)
    return y if bias is None else y + bias


def _suits_onednn(x: Tensor, outputs: int) -> bool:
    large_fp32 = x.is_cpu and x.dtype == torch.float32 and x.numel() * outputs >= _WORTHWHILE
    return large_fp32 and _ONEDNN_CHOSEN and not transforms_active()


def _onednn(a: Tensor, b: Tensor) -> Tensor:
    """Return `a @ b` by oneDNN, without a derivative."""
    # oneDNN copies a left side that is transposed, so the smaller matrix goes there.
    if not a.is_contiguous() and a.shape[0] > 2 * b.shape[1]:
        return _onednn(b.T, a.T).T
    is_dense = b.is_contiguous() or b.T.is_contiguous()
    weight = b.T if is_dense else b.T.contiguous()
    product: Tensor = compat.onednn_linear(a, weight)
    return product


@torch.library.custom_op("functrain::onednn_matmul", mutates_args=())
def _opaque_onednn(a: Tensor, b: Tensor) -> Tensor:
    """Hide oneDNN's operator from the compiler, which would assume that its weight is a packed constant."""
    return _onednn(a, b).contiguous()


_opaque_onednn.register_fake(lambda a, b: a.new_empty(a.shape[0], b.shape[1]))


class _OneDnnMatmul(torch.autograd.Function):
    """This is `a @ b` with oneDNN in both the forward and the backward pass."""

    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor) -> Tensor:
        ctx.save_for_backward(a, b)
        return _opaque_onednn(a, b) if torch.compiler.is_compiling() else _onednn(a, b)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        a, b = ctx.saved_tensors
        multiply: Callable[[Tensor, Tensor], Tensor]
        if torch.is_grad_enabled():
            # Gradients are on only under `create_graph`, which needs a product that autograd can see through.
            multiply = torch.mm
        elif torch.compiler.is_compiling():
            multiply = _opaque_onednn
        else:
            multiply = _onednn
        a_needs_grad, b_needs_grad = ctx.needs_input_grad
        grad_a = multiply(grad, b.T) if a_needs_grad else None
        grad_b = multiply(grad.T, a).T if b_needs_grad else None
        return grad_a, grad_b


def _is_few_rows(x: Tensor, weight: Tensor) -> bool:
    """Return whether a few rows meet a large weight outside training, as they do in generation."""
    if torch.is_grad_enabled() or torch.compiler.is_compiling() or not x.is_cpu or weight.numel() < _LARGE_WEIGHT:
        return False
    rows = x.numel() // x.shape[-1]
    return rows in _FEW_ROWS and x.dtype == torch.float32


def _weight_first(x: Tensor, weight: Tensor) -> Tensor:
    """Compute x W' as the transpose of W x'. Given x W', MKL would read W with one thread, or first copy it."""
    columns = x.reshape(-1, x.shape[-1]).T
    if _ONEDNN_CHOSEN and columns.shape[1] > _MOST_ROWS_IN_BANDS and not transforms_active():
        product = _onednn(weight, columns)
    else:
        product = _in_bands(weight, columns)
    return product.T.contiguous().view(*x.shape[:-1], -1)


def _in_bands(weight: Tensor, columns: Tensor) -> Tensor:
    """Return `weight @ columns` as a batched product, in which each thread gets one band of the weight's rows."""
    band_count = min(torch.get_num_threads(), len(weight))
    banded_rows = len(weight) - len(weight) % band_count
    bands = weight[:banded_rows].unflatten(0, (band_count, -1))
    product = torch.bmm(bands, columns.expand(band_count, -1, -1)).flatten(0, 1)
    if banded_rows == len(weight):
        return product
    return torch.cat([product, weight[banded_rows:] @ columns])
