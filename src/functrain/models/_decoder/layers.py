"""The small pure functions that a block is made of."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from functrain._runtime.derivative_order import first_order_active
from functrain._runtime.device import sent
from functrain._runtime.kernels import affine
from functrain.autodiff import transforms_active
from functrain.autodiff._kernel import Kernel
from functrain.models._decoder.config import Config, Rotary, Yarn
from functrain.tree import Params

_LARGE_TABLE = 1 << 22  # entries


def linear(params: Params, name: str, x: Tensor) -> Tensor:
    """Return `x @ W.T + b`, with `name.weight` and `name.bias` cast to the type of `x`, the compute type."""
    weight = params[f"{name}.weight"]
    bias = params.get(f"{name}.bias")
    if weight.itemsize < x.itemsize and not (weight.requires_grad or transforms_active()):
        product = _WIDENED(weight, x)
        return product if bias is None else product + bias.to(x.dtype)
    if weight.dtype != x.dtype:
        weight = weight.to(x.dtype)
    return affine(x, weight, None if bias is None else bias.to(x.dtype))


def _widened(weight: Tensor, x: Tensor) -> Tensor:
    return affine(x, weight.to(x.dtype), None)


# This kernel casts a frozen 16-bit matrix again in the backward pass. Plain autograd would save the upcast copy.
_WIDENED = Kernel(_widened, _widened, lambda weight, grad, x: (_widened(weight.T, grad),))


def embedding(table: Tensor, ids: Tensor) -> Tensor:
    # A dense gradient would allocate a whole table of zeros, which on a CPU takes longer than accumulating the
    # gradient.
    sparse = first_order_active() and table.is_cpu and table.is_leaf and table.numel() >= _LARGE_TABLE
    return functional.embedding(ids, table, sparse=sparse)


def norm(config: Config, params: Params, name: str, x: Tensor) -> Tensor:
    weights = [params[f"{name}.weight"]] if config.gains else []
    if config.norm == "rms":
        return _fused_rms_norm(config, x, *weights) if _has_fused_norm(x) else _RMS_NORM(config, x, *weights)
    bias = params[f"{name}.bias"]
    if transforms_active():  # the kernel's second derivative is wrong under `torch.func.hessian`
        return _rms_norm(config, x - x.mean(-1, keepdim=True), *weights) + bias
    return functional.layer_norm(x, x.shape[-1:], weights[0], bias, config.eps)


def _rms_norm(config: Config, x: Tensor, weight: Tensor | None = None) -> Tensor:
    # Dividing by the config's width, not by x's, makes a sliced dimension the same as a zero one.
    x = x * torch.rsqrt(x.square().sum(-1, keepdim=True) / config.width + config.eps)
    return x if weight is None else x * weight


def _has_fused_norm(x: Tensor) -> bool:
    return not (x.is_cpu or transforms_active() or torch.compiler.is_compiling())


def _fused_rms_norm(config: Config, x: Tensor, weight: Tensor | None = None) -> Tensor:
    widening = config.width / x.shape[-1]
    x = functional.rms_norm(x, x.shape[-1:], weight, config.eps * widening)
    return x if widening == 1 else x * math.sqrt(widening)


def _inverse_rms(config: Config, x: Tensor) -> Tensor:
    length: Tensor = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
    return torch.full_like(length, config.eps).addcmul_(length, length, value=1 / config.width).rsqrt_()


def _rms_forward(config: Config, x: Tensor, weight: Tensor | None = None) -> Tensor:
    unit = x * _inverse_rms(config, x)
    return unit if weight is None else unit.mul_(weight)


def _rms_backward(config: Config, grad: Tensor, x: Tensor, weight: Tensor | None = None) -> tuple[Tensor, ...]:
    """With r = 1 / rms and u = weight * grad, the gradient of x is r u - r^3 x <u, x> / width."""
    inverse = _inverse_rms(config, x)
    product = grad * x
    if weight is None:
        return ((grad * inverse).addcmul_(x, product.sum(-1, keepdim=True) * inverse**3, value=-1 / config.width),)
    along_x = (product @ weight)[..., None]
    weight_grad = inverse.flatten() @ product.flatten(0, -2)
    x_grad = torch.mul(grad, weight, out=product).mul_(inverse)
    return x_grad.addcmul_(x, along_x * inverse**3, value=-1 / config.width), weight_grad


_RMS_NORM = Kernel(_rms_norm, _rms_forward, _rms_backward)


def head_norm(config: Config, x: Tensor, weight: Tensor) -> Tensor:
    """Apply RMSNorm to each head's channels, or to those of all heads together, in the type of its `weight`."""
    exact = x.to(weight.dtype).flatten(-2 if config.qk_norm_spans_heads else -1)
    if _has_fused_norm(x):
        normed = functional.rms_norm(exact, weight.shape, weight, config.eps)
    else:
        normed = exact * torch.rsqrt(exact.square().mean(-1, keepdim=True) + config.eps) * weight
    return normed.to(x.dtype).view(x.shape)


def gated(activation: Callable[[Tensor], Tensor], gate: Tensor, up: Tensor) -> Tensor:
    return _SWIGLU(None, gate, up) if activation is functional.silu else activation(gate) * up


def _swiglu(_: None, gate: Tensor, up: Tensor) -> Tensor:
    return functional.silu(gate) * up


def _swiglu_forward(_: None, gate: Tensor, up: Tensor) -> Tensor:
    return functional.silu(gate).mul_(up)


def _swiglu_backward(_: None, grad: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    silu_grad = grad * up
    gate_grad = torch.ops.aten.silu_backward.grad_input(silu_grad, gate, grad_input=silu_grad)
    return gate_grad, functional.silu(gate).mul_(grad)


_SWIGLU = Kernel(_swiglu, _swiglu_forward, _swiglu_backward)


def frequencies(rotary: Rotary, head_dim: int, dtype: torch.dtype, device: torch.device | str = "cpu") -> Tensor:
    """Return RoPE's angular frequency for each pair of a head's channels, in radians per position."""
    turning = int(head_dim * rotary.share)
    plain: Tensor = 1 / rotary.base ** (torch.arange(0, turning, 2, dtype=dtype, device=device) / turning)
    unscaled_share: Tensor | float = 0.0
    if rotary.band:
        short, long = rotary.band
        unscaled_share = ((plain / (2 * math.pi) - 1 / long) / (1 / short - 1 / long)).clamp(0, 1)
    if rotary.yarn:
        first, last = _yarn_ramp(rotary.yarn, rotary.base, turning)
        pairs = torch.arange(len(plain), dtype=dtype, device=device)
        unscaled_share = 1 - ((pairs - first) / (last - first or 0.001)).clamp(0, 1)
    return plain * (unscaled_share + (1 - unscaled_share) / rotary.factor)


def _yarn_ramp(yarn: Yarn, base: float, turning: int) -> tuple[float, float]:
    """Return the first and last index of the channel pairs over which YaRN blends from plain to scaled frequencies."""

    def pair_that_turns(times: float) -> float:
        return turning * math.log(yarn.context / (2 * math.pi * times), base) / 2

    first = pair_that_turns(yarn.fast)
    last = pair_that_turns(yarn.slow)
    if yarn.truncate:
        first = math.floor(first)
        last = math.ceil(last)
    return max(first, 0), min(last, turning - 1)


def rotation(
    rotary: Rotary, head_dim: int, positions: Tensor, dtype: torch.dtype, reach: int = 0
) -> tuple[Tensor, Tensor]:
    """Return the cosines and signed sines that `rotate` needs, as (..., time, 1, turning channels), from fp32 angles.

    `reach` is the length that the sequence may grow to. LongRoPE uses its long factors if `reach` or these positions go
    beyond the original context.
    """
    exact = torch.promote_types(dtype, torch.float32)
    speeds = frequencies(rotary, head_dim, exact, positions.device)
    if long := rotary.long:
        near, far = sent(torch.tensor([long.short, long.long], dtype=exact), positions.device)
        speeds = speeds / torch.where((positions.max() >= long.context) | (reach > long.context), far, near)
    angles = positions[..., None, None] * speeds
    cos = angles.cos()
    sin = -angles.sin() if rotary.backwards else angles.sin()
    if rotary.amplitude != 1:
        cos = cos * rotary.amplitude
        sin = sin * rotary.amplitude
    return torch.cat([cos, cos], -1).to(dtype), torch.cat([-sin, sin], -1).to(dtype)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Apply RoPE to the first n channels of `x`, where n is the width of `cos`. Channel i pairs with i + n / 2."""
    if cos.shape[-1] < x.shape[-1]:
        return torch.cat([rotate(x[..., : cos.shape[-1]], cos, sin), x[..., cos.shape[-1] :]], -1)
    return torch.addcmul(x * cos, x.roll(x.shape[-1] // 2, -1), sin)
