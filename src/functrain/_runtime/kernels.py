"""The choice of matmul kernel on a CPU.

PyTorch's default fp32 matmul is MKL's, which leaves AVX-512 unused on AMD processors; oneDNN, also built in, uses it.
On Intel processors, and on AMD's without AVX-512, MKL is the faster. The choice changes the last bits, so it depends on
the kind of processor alone, never on a timing, and a resumed run makes the same one.
"""

import os
from typing import Any

import torch
from torch import Tensor

from functrain._runtime import compat
from functrain._runtime.derivative_order import transforms_active
from functrain.errors import InputError

# Below this many multiplications, oneDNN's call overhead outweighs its speed.
_WORTHWHILE = 1 << 23
_MOST_IN_BANDS, _LARGE_WEIGHT = 4, 1 << 16


def _is_amd() -> bool:
    return hasattr(torch.cpu, "get_capabilities") and "AMD" in torch.cpu.get_capabilities().get("cpu_name", "")


def matmul_kernel() -> str:
    """`"onednn"` or `"default"`. The environment variable `FUNCTRAIN_MATMUL` overrides the choice."""
    both_built_in = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    suited = both_built_in and _is_amd() and torch.backends.cpu.get_cpu_capability() == "AVX512"
    choice = os.environ.get("FUNCTRAIN_MATMUL") or ("onednn" if suited else "default")
    if choice not in ("onednn", "default"):
        raise InputError(f"FUNCTRAIN_MATMUL is {choice!r}. Set it to onednn or default, or unset it.")
    return choice


_ONEDNN_CHOSEN = matmul_kernel() == "onednn"
# The numbers of rows at which MKL leaves threads idle.
_FEW_ROWS = range(0) if not torch.backends.mkl.is_available() else range(1, 17) if _is_amd() else range(16, 33)


def _suits_onednn(x: Tensor, outputs: int) -> bool:
    large_fp32 = x.is_cpu and x.dtype == torch.float32 and x.numel() * outputs >= _WORTHWHILE
    return large_fp32 and _ONEDNN_CHOSEN and not transforms_active()


def _onednn(a: Tensor, b: Tensor) -> Tensor:
    # oneDNN copies a transposed left side, so put the smaller matrix there.
    if not a.is_contiguous() and a.shape[0] > 2 * b.shape[1]:
        return _onednn(b.T, a.T).T
    weight = b.T if b.is_contiguous() or b.T.is_contiguous() else b.T.contiguous()
    product: Tensor = compat.onednn_linear(a, weight)
    return product


@torch.library.custom_op("functrain::onednn_matmul", mutates_args=())
def _opaque_onednn(a: Tensor, b: Tensor) -> Tensor:
    """The compiler would lower oneDNN's operator on the assumption that its weight is a packed constant."""
    return _onednn(a, b).contiguous()


_opaque_onednn.register_fake(lambda a, b: a.new_empty(a.shape[0], b.shape[1]))


class _OneDnnMatmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor) -> Tensor:
        ctx.save_for_backward(a, b)
        return _opaque_onednn(a, b) if torch.compiler.is_compiling() else _onednn(a, b)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        a, b = ctx.saved_tensors
        # Gradients are on only under `create_graph`, which needs a product that autograd can see through.
        product = torch.mm if torch.is_grad_enabled() else _opaque_onednn if torch.compiler.is_compiling() else _onednn
        for_a, for_b = ctx.needs_input_grad
        return product(grad, b.T) if for_a else None, product(grad.T, a).T if for_b else None


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b` for two matrices, on the faster kernel."""
    if not _suits_onednn(a, b.shape[1]):
        return a @ b
    product: Tensor = _OneDnnMatmul.apply(a, b)  # type: ignore[no-untyped-call]
    return product


def matmul_into(out: Tensor, a: Tensor, b: Tensor, *, add: bool) -> None:
    """Write or add `a @ b` to `out`, if possible with no copy between."""
    if a.dtype == out.dtype and not _suits_onednn(a, b.shape[1]):
        out.addmm_(a, b, beta=add)
    elif a.is_cuda:
        torch.addmm(out, a, b, beta=add, out_dtype=out.dtype, out=out)
    else:
        (out.add_ if add else out.copy_)(matmul(a, b))


def _is_few_rows(x: Tensor, weight: Tensor) -> bool:
    if torch.is_grad_enabled() or torch.compiler.is_compiling() or not x.is_cpu or weight.numel() < _LARGE_WEIGHT:
        return False
    return x.numel() // x.shape[-1] in _FEW_ROWS and x.dtype == torch.float32


def _weight_first(x: Tensor, weight: Tensor) -> Tensor:
    """x W' for a few rows, as W x'. Left to itself, MKL reads W with one thread, or first copies it."""
    columns = x.reshape(-1, x.shape[-1]).T
    onednn = _ONEDNN_CHOSEN and columns.shape[1] > _MOST_IN_BANDS and not transforms_active()
    return (_onednn if onednn else _in_bands)(weight, columns).T.contiguous().view(*x.shape[:-1], -1)


def _in_bands(weight: Tensor, columns: Tensor) -> Tensor:
    """With a band of the weight's rows for each thread."""
    bands = min(torch.get_num_threads(), len(weight))
    even = len(weight) - len(weight) % bands
    y = torch.bmm(weight[:even].unflatten(0, (bands, -1)), columns.expand(bands, -1, -1)).flatten(0, 1)
    return y if even == len(weight) else torch.cat([y, weight[even:] @ columns])


def affine(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`torch.nn.functional.linear`, on the faster kernel."""
    if _is_few_rows(x, weight):
        y = _weight_first(x, weight)
    elif _suits_onednn(x, weight.shape[0]):
        y = matmul(x.flatten(0, -2), weight.T).unflatten(0, x.shape[:-1])
    else:
        return torch.nn.functional.linear(x, weight, bias)
    return y if bias is None else y + bias
