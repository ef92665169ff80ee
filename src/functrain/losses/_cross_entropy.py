"""This module computes summed cross-entropy: plainly, or fused with the output head to avoid holding all logits."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from functrain._runtime.kernels import at_least_fp32, matmul, matmul_into
from functrain.autodiff import remat, transforms_active
from functrain.models._head import CurvedHead, Head

LOGITS_AT_ONCE = 1 << 26
# A tile of this many logits is small enough to stay in cache, and for the allocator to reuse without page faults.
_CPU_TILE = 1 << 21
_GPU_BYTES_PER_LOGIT = 10


def logits_at_once(device: torch.device) -> int:
    """Return how many logits may be held at a time. On a GPU they take at most a twenty-fifth of its memory."""
    if device.type != "cuda":
        return LOGITS_AT_ONCE
    budget = torch.cuda.get_device_properties(device).total_memory // 25
    logits = int(budget // _GPU_BYTES_PER_LOGIT)
    return 1 << (logits.bit_length() - 1)  # rounded down to a power of two


def cross_entropy(logits: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
    """Return the weighted sum of -log p(target) over the rows of (rows, vocab) `logits`."""
    target_log_probs = at_least_fp32(logits).log_softmax(-1).gather(-1, targets[:, None])[:, 0]
    return -(target_log_probs * weights).sum()


def head_cross_entropy(features: Tensor, head: Head, targets: Tensor, weights: Tensor) -> Tensor:
    """Return the `cross_entropy` of `logits_of(features, head)`, fused where that is possible and saves memory."""
    if head is None:
        return cross_entropy(features, targets, weights)
    if isinstance(head, CurvedHead):
        return summed_in_chunks(
            lambda x, *rest: cross_entropy(head.logits(x), *rest), len(head.weight), features, targets, weights
        )
    is_small = len(features) * len(head) <= _CPU_TILE
    # The fused version works under no `torch.func` transform, and has no derivative by the weights.
    if transforms_active() or weights.requires_grad or is_small:
        return _unfused(features, head, targets, weights)
    grad_enabled = torch.is_grad_enabled()  # Inside `forward` it is always off.
    loss: Tensor = _ChunkedHead.apply(features, head, targets, weights, grad_enabled)  # type: ignore[no-untyped-call]
    return loss


def summed_in_chunks(loss: Callable[..., Tensor], logits_in_row: int, *rows: Tensor) -> Tensor:
    """Return the sum of `loss` over chunks of the `rows`, of which it holds the logits of only one at a time."""
    chunk_rows = max(1, logits_at_once(rows[0].device) // logits_in_row)
    loss_of_chunk = remat(loss) if len(rows[0]) > chunk_rows else loss
    chunks = zip(*(x.split(chunk_rows) for x in rows), strict=True)
    return torch.stack([loss_of_chunk(*chunk) for chunk in chunks]).sum(0)


def _unfused(features: Tensor, head: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
    return cross_entropy(features @ head.to(features.dtype).T, targets, weights)


class _ChunkedHead(torch.autograd.Function):
    """This computes the loss a chunk of rows at a time.

    Each chunk's gradients are computed in the forward pass, while that chunk's logits are still in memory.
    """

    @staticmethod
    def forward(
        ctx: Any, features: Tensor, head: Tensor, targets: Tensor, weights: Tensor, grad_enabled: bool
    ) -> Tensor:
        features_grad = torch.zeros_like(at_least_fp32(features)) if grad_enabled and ctx.needs_input_grad[0] else None
        head_grad = torch.empty_like(head) if grad_enabled and ctx.needs_input_grad[1] else None
        cast_head = head.to(features.dtype)
        chunk_rows = max(1, logits_at_once(head.device) // len(head))
        chunk_loss = _chunk_loss_on_cpu if features.is_cpu else _chunk_loss_on_gpu

        losses = []
        for start in range(0, len(features), chunk_rows):
            rows = slice(start, start + chunk_rows)
            grads = _Grads(None if features_grad is None else features_grad[rows], head_grad, add_to_head=start > 0)
            losses.append(chunk_loss(features[rows], cast_head, targets[rows], weights[rows], grads))

        ctx.save_for_backward(features, head, targets, weights)
        ctx.grads = features_grad, head_grad
        return torch.stack(losses).sum()

    @staticmethod
    def backward(ctx: Any, loss_grad: Tensor) -> tuple[Tensor | None, ...]:
        # The stored gradients are scaled in place, so they serve only once.
        stored = ctx.grads
        ctx.grads = None
        # They are also constants, so under `create_graph` they would give second derivatives of zero.
        if stored is None or torch.is_grad_enabled():
            recomputed = torch.func.grad(_unfused, argnums=(0, 1))(*ctx.saved_tensors)
            features_grad, head_grad = (grad * loss_grad for grad in recomputed)
        else:
            features_grad, head_grad = (None if grad is None else grad.mul_(loss_grad) for grad in stored)
        return features_grad, head_grad, None, None, None


class _Grads(NamedTuple):
    """A chunk writes its gradients into these buffers. One that is not needed is None."""

    features: Tensor | None
    """This has the chunk's rows alone, and starts as zeros."""
    head: Tensor | None
    """All chunks share this one."""
    add_to_head: bool
    """This is false for the first chunk, which finds `head` uninitialized and must overwrite it."""

    @property
    def are_needed(self) -> bool:
        return self.features is not None or self.head is not None


def _chunk_loss_on_gpu(features: Tensor, head: Tensor, targets: Tensor, weights: Tensor, grads: _Grads) -> Tensor:
    """Return a chunk's loss and fill in `grads`, in as few passes over the logits as possible."""
    logits = features.new_empty(len(features), len(head), dtype=torch.promote_types(features.dtype, torch.float32))
    matmul_into(logits, features, head.T, add=False)
    log_probs = logits.log_softmax(1)
    del logits
    targets = targets[:, None]
    weights = weights[:, None].to(log_probs.dtype)
    target_log_probs = log_probs.gather(1, targets)

    if grads.are_needed:
        # d loss / d logits = weight (softmax - one-hot). The weights go onto smaller tensors, which saves a pass.
        logits_grad = torch.exp(log_probs, out=torch.empty_like(log_probs, dtype=features.dtype))
        logits_grad.scatter_(1, targets, target_log_probs.expm1().to(logits_grad.dtype))
        if grads.features is not None:
            matmul_into(grads.features, logits_grad, head, add=False)
            grads.features.mul_(weights)
        if grads.head is not None:
            matmul_into(grads.head, logits_grad.T, (features * weights).to(logits_grad.dtype), add=grads.add_to_head)
    return -(weights * target_log_probs).sum()


class _Tile(NamedTuple):
    """A `_Tile` holds what the gradients need of a chunk's logits, for one range of the vocabulary."""

    token_ids: slice
    exponentials: Tensor
    """These are exp(logits - row_max)."""
    row_max: Tensor
    target_column: Tensor
    """Where `has_target` is false, this is just some valid column."""
    has_target: Tensor


def _chunk_loss_on_cpu(features: Tensor, head: Tensor, targets: Tensor, weights: Tensor, grads: _Grads) -> Tensor:
    """Return a chunk's loss and fill in `grads`, a tile of the vocabulary at a time."""
    tile_width = max(256, _CPU_TILE // len(features))
    tiles, tile_log_sums, target_logits = [], [], []
    for start in range(0, len(head), tile_width):
        token_ids = slice(start, start + tile_width)
        logits = at_least_fp32(matmul(features, head[token_ids].T))
        target_column = (targets - start).clamp(0, logits.shape[1] - 1)[:, None]
        has_target = target_column + start == targets[:, None]
        target_logits.append(torch.where(has_target, logits.gather(1, target_column), 0))

        row_max = logits.amax(1, keepdim=True)
        exponentials = logits.sub_(row_max).exp_()
        tile_log_sums.append(exponentials.sum(1, keepdim=True).log() + row_max)
        if grads.are_needed:
            tiles.append(_Tile(token_ids, exponentials, row_max, target_column, has_target))

    log_normalizer = torch.cat(tile_log_sums, 1).logsumexp(1, keepdim=True)
    weights = weights[:, None].to(log_normalizer.dtype)

    while tiles:  # Popping frees each tile once it has been used.
        tile = tiles.pop()
        # d loss / d logits = weight (softmax - one-hot)
        logits_grad = tile.exponentials.mul_(weights * (tile.row_max - log_normalizer).exp())
        logits_grad.scatter_add_(1, tile.target_column, -weights * tile.has_target)
        logits_grad = logits_grad.to(features.dtype)
        if grads.features is not None:
            matmul_into(grads.features, logits_grad, head[tile.token_ids], add=True)
        if grads.head is not None:
            matmul_into(grads.head[tile.token_ids], logits_grad.T, features, add=grads.add_to_head)
    return (weights * (log_normalizer - torch.stack(target_logits).sum(0))).sum()
