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

# The CPU's flash kernel skips masked keys only in runs of 512, so up to that length it does twice the work it needs.
_QUERY_BLOCK, _BLOCKS_PAY_UP_TO = 128, 768


def visibility(queries: int, keys: int, window: int | None, segments: Tensor | None, device: torch.device) -> Tensor:
    """Which keys each query sees, to broadcast against (batch, heads, queries, keys). The queries are the last keys."""
    behind = torch.arange(keys - queries, keys, device=device)[:, None] - torch.arange(keys, device=device)
    visible = behind >= 0 if window is None else (behind >= 0) & (behind < window)
    if segments is None:
        return visible
    return visible & (segments[:, None, -queries:, None] == segments[:, None, None, :])


class Spans(NamedTuple):
    """Segments that each are one run of tokens, row after row."""

    lengths: tuple[int, ...]
    bounds: Tensor | None
    """Where each starts and the last ends, on the device, if one call of its flash kernel takes them all."""


def spans_of(segments: Tensor, window: int | None, queries: Tensor) -> Spans | None:
    """None where attention needs a mask. `queries` has their type, device and head size."""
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
    """`attend` within each span, so that no work goes to the pairs between them."""
    flat = [x.flatten(0, 1) for x in (q, k, v)]
    if spans.bounds is not None:
        mixed: Tensor = compat.flash_attention_by_span(
            flat[0], flat[1], flat[2], spans.bounds, max(spans.lengths), window
        )
        return mixed.view(q.shape)
    pieces = zip(*(x[None].split(list(spans.lengths), 1) for x in flat), strict=True)
    return torch.cat([attend(q, k, v, None, None) for q, k, v in pieces], 1).view(q.shape)


def attend(q: Tensor, k: Tensor, v: Tensor, visible: Tensor | None, drop: Callable[[Tensor], Tensor] | None) -> Tensor:
    """softmax(q k' / sqrt(d)) v on (batch, time, heads, head_dim). `visible` None is plain causal attention."""
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    # Flash attention has no second derivative, no `jvp`, no batching rule and no keyed dropout.
    plain = drop is not None or transforms_active()
    if q.shape[2] == 1 and not plain:  # a group's heads pass for the queries of one, so its keys are read once
        grouped = q.reshape(len(q), k.shape[1], -1, q.shape[3])
        return scaled_dot_product_attention(grouped, k, v, visible).reshape(len(q), 1, -1, q.shape[3])
    in_blocks = q.is_cpu and q.shape[2] == k.shape[2] and _QUERY_BLOCK < q.shape[2] <= _BLOCKS_PAY_UP_TO
    if visible is None and (plain or in_blocks):
        visible = visibility(q.shape[2], k.shape[2], None, None, q.device) if plain else _causal(q.shape[2], q.dtype)
    if visible is not None and plain:
        return _formula(q, k, v, visible, drop).transpose(1, 2)
    if visible is not None and in_blocks:
        return _in_blocks(q, k, v, visible)
    if not q.is_cpu and k.shape[1] < q.shape[1] and (visible is not None or q.itemsize > 2):
        # The kernel for masks and for fp32 takes no grouped queries, and torch would fall back on the formula.
        k, v = (x[:, :, None].expand(-1, -1, q.shape[1] // k.shape[1], -1, -1).flatten(1, 2) for x in (k, v))
    return scaled_dot_product_attention(q, k, v, visible, is_causal=visible is None, enable_gqa=True).transpose(1, 2)


def _causal(time: int, dtype: torch.dtype) -> Tensor:
    """As the kernel takes a mask: to add to the scores. It would make one of these from flags at every call."""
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
    """Each block of queries against the keys up to its end alone."""
    outputs, end = [], 0
    for block in q.split(_QUERY_BLOCK, 2):
        start, end = end, end + block.shape[2]
        mask = visible[..., start:end, :end]
        output = scaled_dot_product_attention(block, k[:, :, :end], v[:, :, :end], mask, enable_gqa=True)
        outputs.append(output.transpose(1, 2))
    return torch.cat(outputs, 1)
