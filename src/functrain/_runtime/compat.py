"""Every private name of torch that the library uses, so that a new version of torch is checked in one place."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, distributed

functorch_active = torch._C._are_functorch_transforms_active
fused_adamw_ = torch._fused_adamw_
no_torch_function = torch._C._disabled_torch_function_impl
wrapper_subclass = Tensor._make_wrapper_subclass


def writes_in_place(operator: Any) -> bool:
    return bool(operator._schema.is_mutable)


def foreach(name: str, *arguments: Any, **options: Any) -> Sequence[Tensor]:
    found: Sequence[Tensor] = getattr(torch, f"_foreach_{name}")(*arguments, **options)
    return found


def flash_attention_by_span(q: Tensor, k: Tensor, v: Tensor, bounds: Tensor, longest: int, window: int | None) -> Any:
    """Causal, on (tokens, heads, head_dim). torch 2.11's `varlen_attn` wraps this, but not for grouped queries."""
    reach = {} if window is None else {"window_size_left": window - 1, "window_size_right": 0}
    attend = torch.ops.aten._flash_attention_forward
    return attend(q, k, v, bounds, bounds, longest, longest, 0.0, True, False, **reach)[0]


def onednn_linear(x: Tensor, weight: Tensor) -> Any:
    return torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")


def mark_static(tensor: Tensor, dim: int) -> None:
    torch._dynamo.mark_static(tensor, dim)


def with_recompile_limit(compiled: Callable[..., Tensor], limit: int) -> Any:
    return torch._dynamo.config.patch(recompile_limit=limit)(compiled)


def default_store() -> Any:
    return distributed.distributed_c10d._get_default_store()


def has_aliases(tensor: Tensor) -> bool:
    """Whether another tensor or array uses its memory. Two of the uses are itself and the storage object."""
    return bool(torch._C._storage_Use_Count(tensor.untyped_storage()._cdata) > 2)
