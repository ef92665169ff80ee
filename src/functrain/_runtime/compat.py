"""Every private name of torch that the library uses is here, so that a new version of torch is checked in one place."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, distributed

functorch_active = torch._C._are_functorch_transforms_active
fused_adamw_ = torch._fused_adamw_
no_torch_function = torch._C._disabled_torch_function_impl
wrapper_subclass = Tensor._make_wrapper_subclass


def writes_in_place(operator: Any) -> bool:
    """Return whether an ATen operator changes one of its arguments."""
    return bool(operator._schema.is_mutable)


def foreach(name: str, *arguments: Any, **options: Any) -> Sequence[Tensor]:
    """Call `torch._foreach_NAME`, which applies one operation to whole lists of tensors."""
    results: Sequence[Tensor] = getattr(torch, f"_foreach_{name}")(*arguments, **options)
    return results


def flash_attention_by_span(q: Tensor, k: Tensor, v: Tensor, bounds: Tensor, longest: int, window: int | None) -> Any:
    """Run causal attention within each span of tokens, on tensors of shape (tokens, heads, head_dim).

    torch 2.11's `varlen_attn` wraps the same operator, but does not take grouped queries.
    """
    window_options = {} if window is None else {"window_size_left": window - 1, "window_size_right": 0}
    attend = torch.ops.aten._flash_attention_forward
    # The last three positional arguments are the dropout rate, `is_causal` and `return_debug_mask`.
    return attend(q, k, v, bounds, bounds, longest, longest, 0.0, True, False, **window_options)[0]


def onednn_linear(x: Tensor, weight: Tensor) -> Any:
    """Return `x @ weight.T`, computed by oneDNN."""
    return torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")


def mark_static(tensor: Tensor, dim: int) -> None:
    """Tell the compiler to treat the size of this dimension as a constant."""
    torch._dynamo.mark_static(tensor, dim)


def with_recompile_limit(compiled: Callable[..., Tensor], limit: int) -> Any:
    """Allow a compiled function up to `limit` compilations."""
    return torch._dynamo.config.patch(recompile_limit=limit)(compiled)


def default_store() -> Any:
    """Return the key-value store of the default process group."""
    return distributed.distributed_c10d._get_default_store()


def has_aliases(tensor: Tensor) -> bool:
    """Return whether another tensor or array uses this tensor's memory."""
    uses = torch._C._storage_Use_Count(tensor.untyped_storage()._cdata)
    return bool(uses > 2)  # The tensor itself and the storage object make two uses.


def has_forward_hooks(module: torch.nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)
