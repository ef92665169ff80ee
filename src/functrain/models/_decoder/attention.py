"""Causal attention with grouped queries."""

from collections.abc import Callable
from itertools import accumulate
from typing import NamedTuple

import torch
from einops import rearrange
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from functrain._runtime import compat
from functrain._runtime.device import sent
from functrain.autodiff import transforms_active

# The CPU's flash kernel skips masked keys only in runs of 512, so up to that length causal attention does twice the
# work it needs. `_in_blocks` avoids that by splitting the queries into blocks.
_QUERY_BLOCK = 128
_BLOCKS_PAY_UP_TO = 768


def visibility(queries: int, keys: int, window: int | None, segments: Tensor | None, device: torch.device) -> Tensor:
    """Flag the keys that each query sees, to broadcast against (batch, heads, queries, keys).

    The queries are the last positions of the sequence of keys.
    """
    behind = torch.arange(keys - queries, keys, device=device)[:, None] - torch.arange(keys, device=device)
    visible = behind >= 0 if window is None else (behind >= 0) & (behind < window)
    if segments is None:
        return visible
    return visible & (segments[:, None, -queries:, None] == segments[:, None, None, :])


class Spans(NamedTuple):
    """These describe the contiguous segments of a batch, with its rows laid end to end."""

    lengths: tuple[int, ...]
    bounds: Tensor | None
    """These are the offsets at which the segments start, followed by the end of the last segment.

    They are None unless the GPU's flash kernel can process all segments in one call.
    """


def spans_of(segments: Tensor, window: int | None, queries: Tensor) -> Spans | None:
    """Return the spans of the `segments`, or None if attention needs a mask instead.

    Only the type, the device and the head size of `queries` are read.
    """
    readable = segments.is_cpu and not (transforms_active() or torch.compiler.is_compiling())
    if not readable or (segments[:, 1:] < segments[:, :-1]).any():
        return None
    lengths = tuple(n for row in segments for n in row.unique_consecutive(return_counts=True)[1].tolist())
    if _has_flash(queries):
        return Spans(lengths, sent(torch.tensor([0, *accumulate(lengths)], dtype=torch.int32), queries.device))
    return Spans(lengths, None) if window is None or max(lengths) <= window else None


def _has_flash(queries: Tensor) -> bool:
    fits = queries.is_cuda and queries.itemsize == 2 and queries.shape[-1] % 8 == 0 and queries.shape[-1] <= 128
    return fits and torch.cuda.get_device_capability(queries.device) >= (8, 0)


def attend_by_span(q: Tensor, k: Tensor, v: Tensor, spans: Spans, window: int | None) -> Tensor:
    """Run `attend` within each span, so that no work goes to the pairs between them."""
    shape = q.shape
    q, k, v = (x.flatten(0, 1) for x in (q, k, v))
    if spans.bounds is not None:
        mixed: Tensor = compat.flash_attention_by_span(q, k, v, spans.bounds, max(spans.lengths), window)
        return mixed.view(shape)
    by_span = zip(*(x[None].split(list(spans.lengths), 1) for x in (q, k, v)), strict=True)
    return torch.cat([attend(queries, keys, values, None, None) for queries, keys, values in by_span], 1).view(shape)


def attend(q: Tensor, k: Tensor, v: Tensor, visible: Tensor | None, drop: Callable[[Tensor], Tensor] | None) -> Tensor:
    """Return `softmax(q @ k.T / sqrt(head_dim)) @ v`, with all tensors as (batch, time, heads, head_dim).

    `visible` flags the keys that each query may attend to. If it is None, attention is causal.
    """
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    batch, heads, queries, head_dim = q.shape
    _, kv_heads, keys, _ = k.shape

    # Flash attention has no second derivative, no `jvp`, no batching rule and no keyed dropout.
    if drop is not None or transforms_active():
        if visible is None:
            visible = visibility(queries, keys, None, None, q.device)
        return _formula(q, k, v, visible, drop).transpose(1, 2)
    # With a single query position, the query heads that share a KV head are reshaped into several query positions of
    # one head. The kernel then reads each KV head's keys only once.
    if queries == 1:
        grouped = q.reshape(batch, kv_heads, -1, head_dim)
        return scaled_dot_product_attention(grouped, k, v, visible).reshape(batch, 1, -1, head_dim)
    if q.is_cpu and queries == keys and _QUERY_BLOCK < queries <= _BLOCKS_PAY_UP_TO:
        return _in_blocks(q, k, v, _causal(queries, q.dtype) if visible is None else visible)
    if not q.is_cpu and kv_heads < heads and (visible is not None or q.itemsize > 2):
        # The GPU kernel that handles masks and fp32 does not support grouped-query attention, and torch would fall back
        # to its unfused implementation. So the KV heads are repeated for each query head.
        k, v = (x[:, :, None].expand(-1, -1, heads // kv_heads, -1, -1).flatten(1, 2) for x in (k, v))
    return scaled_dot_product_attention(q, k, v, visible, is_causal=visible is None, enable_gqa=True).transpose(1, 2)


def _causal(time: int, dtype: torch.dtype) -> Tensor:
    """Return the causal mask in additive form. The kernel would convert a boolean mask to this at every call."""
    return torch.full((time, time), -torch.inf, dtype=dtype).triu_(1)


def _formula(q: Tensor, k: Tensor, v: Tensor, visible: Tensor, drop: Callable[[Tensor], Tensor] | None) -> Tensor:
    def by_group(x: Tensor) -> Tensor:
        return rearrange(x, "b (kv group) t d -> b kv (group t) d", kv=k.shape[1])

    def by_head(x: Tensor) -> Tensor:
        return rearrange(x, "b kv (group t) d -> b (kv group) t d", t=q.shape[2])

    scores = by_head(by_group(q * q.shape[-1] ** -0.5) @ k.mT).masked_fill(~visible, -torch.inf)
    weights = scores.softmax(-1, dtype=torch.promote_types(q.dtype, torch.float32)).to(q.dtype)
    return by_head(by_group(drop(weights) if drop else weights) @ v)


def _in_blocks(q: Tensor, k: Tensor, v: Tensor, visible: Tensor) -> Tensor:
    """Run each block of queries against only the keys up to its end."""
    outputs = []
    end = 0
    for block in q.split(_QUERY_BLOCK, 2):
        start = end
        end = start + block.shape[2]
        mask = visible[..., start:end, :end]
        output = scaled_dot_product_attention(block, k[:, :, :end], v[:, :, :end], mask, enable_gqa=True)
        outputs.append(output.transpose(1, 2))
    return torch.cat(outputs, 1)
