"""Summed cross-entropy: the formula, and a version fused with the output head that never holds all the logits."""

from typing import Any

import torch
from torch import Tensor

from functrain._runtime.kernels import matmul, matmul_into
from functrain.autodiff import transforms_active

LOGITS_AT_ONCE = 1 << 26
_CPU_TILE = 1 << 21  # entries: small enough to stay in cache, and for the allocator to reuse without page faults


def logits_at_once(device: torch.device) -> int:
    """On a GPU, what takes at most a twenty-fifth of its memory, at 10 bytes for each."""
    if device.type != "cuda":
        return LOGITS_AT_ONCE
    return 1 << int(torch.cuda.get_device_properties(device).total_memory // 250).bit_length() - 1


def at_least_fp32(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def cross_entropy(logits: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
    return -(at_least_fp32(logits).log_softmax(-1).gather(-1, targets[:, None])[:, 0] * weights).sum()


def _formula(features: Tensor, head: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
    return cross_entropy(features @ head.to(features.dtype).T, targets, weights)


def head_cross_entropy(features: Tensor, head: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
    """`cross_entropy(features @ head.T, targets, weights)`."""
    if transforms_active() or weights.requires_grad or len(features) * len(head) <= _CPU_TILE:
        return _formula(features, head, targets, weights)
    wanted = torch.is_grad_enabled()
    loss: Tensor = _ChunkedHead.apply(features, head, targets, weights, wanted)  # type: ignore[no-untyped-call]
    return loss


class _ChunkedHead(torch.autograd.Function):
    """Computes the gradient in the forward pass, while each chunk's logits are at hand."""

    @staticmethod
    def forward(ctx: Any, features: Tensor, head: Tensor, targets: Tensor, weights: Tensor, wanted: bool) -> Tensor:
        to_features = torch.zeros_like(at_least_fp32(features)) if wanted and ctx.needs_input_grad[0] else None
        to_head = torch.empty_like(head) if wanted and ctx.needs_input_grad[1] else None
        rows, cast_head, losses = max(1, logits_at_once(head.device) // len(head)), head.to(features.dtype), []
        chunk = _by_tile if features.is_cpu else _at_once
        for start in range(0, len(features), rows):
            part = slice(start, start + rows)
            into = None if to_features is None else to_features[part]
            losses.append(
                chunk(features[part], cast_head, targets[part], weights[part], into, to_head, first=not start)
            )
        ctx.save_for_backward(features, head, targets, weights)
        ctx.grads = to_features, to_head
        return torch.stack(losses).sum()

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        grads, ctx.grads = ctx.grads, None
        # The stored gradients serve once. Under `create_graph` they would give second derivatives of zero.
        if grads is None or torch.is_grad_enabled():
            grads = torch.func.grad(_formula, argnums=(0, 1))(*ctx.saved_tensors)
            return *(grad * scale for grad in grads), None, None, None
        return *(None if grad is None else grad.mul_(scale) for grad in grads), None, None, None


def _at_once(
    features: Tensor,
    head: Tensor,
    targets: Tensor,
    weights: Tensor,
    to_features: Tensor | None,
    to_head: Tensor | None,
    first: bool,
) -> Tensor:
    """`_by_tile` for a GPU, in as few passes over the logits as can be."""
    logits = features.new_empty(len(features), len(head), dtype=torch.promote_types(features.dtype, torch.float32))
    matmul_into(logits, features, head.T, add=False)
    logits, targets, weights = logits.log_softmax(1), targets[:, None], weights[:, None].to(logits.dtype)
    of_targets = logits.gather(1, targets)
    if to_features is not None or to_head is not None:
        slope = torch.exp(logits, out=torch.empty_like(logits, dtype=features.dtype))
        slope.scatter_(1, targets, of_targets.expm1().to(slope.dtype))  # softmax - one-hot
        if to_features is not None:
            matmul_into(to_features, slope, head, add=False)
            to_features.mul_(weights)
        if to_head is not None:
            matmul_into(to_head, slope.T, (features * weights).to(slope.dtype), add=not first)
    return -(weights * of_targets).sum()


def _by_tile(
    features: Tensor,
    head: Tensor,
    targets: Tensor,
    weights: Tensor,
    to_features: Tensor | None,
    to_head: Tensor | None,
    first: bool,
) -> Tensor:
    """The loss of some rows, a tile of the vocabulary at a time. Adds gradients to `to_features` and `to_head`."""
    width = max(256, _CPU_TILE // len(features))
    differentiate = to_features is not None or to_head is not None
    tiles, log_sums, target_logits = [], [], []
    for start in range(0, len(head), width):
        logits = at_least_fp32(matmul(features, head[start : start + width].T))
        column = (targets - start).clamp(0, logits.shape[1] - 1)[:, None]
        here = column + start == targets[:, None]
        target_logits.append(torch.where(here, logits.gather(1, column), 0))
        peak = logits.amax(1, keepdim=True)
        exponentials = logits.sub_(peak).exp_()
        log_sums.append(exponentials.sum(1, keepdim=True).log() + peak)
        if differentiate:
            tiles.append((slice(start, start + width), exponentials, peak, column, here))
    log_total = torch.cat(log_sums, 1).logsumexp(1, keepdim=True)
    weights = weights[:, None].to(log_total.dtype)

    while tiles:
        span, exponentials, peak, column, here = tiles.pop()
        # d loss / d logits = weight (softmax - one-hot)
        slope = exponentials.mul_(weights * (peak - log_total).exp()).scatter_add_(1, column, -weights * here)
        slope = slope.to(features.dtype)
        if to_features is not None:
            matmul_into(to_features, slope, head[span], add=True)
        if to_head is not None:
            matmul_into(to_head[span], slope.T, features, add=not first)
    return (weights * (log_total - torch.stack(target_logits).sum(0))).sum()
