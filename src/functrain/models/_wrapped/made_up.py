"""Made-up weights let a module run in a moment, whatever its size, and before any real weight is read."""

import math

import torch
from torch import Tensor

from functrain.models._wrapped.skeleton import Skeleton
from functrain.tree import Params

_LARGEST_DRAWN = 1 << 16  # entries
_COLUMNS_READ = 16


def made_up_leaves(skeleton: Skeleton) -> Params:
    """Return a random leaf for each slot. Tied slots get the same one."""
    generator = torch.Generator().manual_seed(0)
    by_key: Params = {}
    for slot in skeleton.slots.values():
        if skeleton.tied_to[slot.key] != slot.key:
            continue
        shape = slot.to_leaf(torch.empty(slot.shape, device="meta")).shape
        buffer = skeleton.buffers.get(slot.key)
        if buffer is None:
            by_key[slot.key] = _drawn(shape, generator)
        elif buffer.is_floating_point():  # It may be a mask, so its zeros stay.
            by_key[slot.key] = buffer.cpu().float().nan_to_num() * (1 + torch.rand((), generator=generator) / 4)
        else:
            by_key[slot.key] = buffer.cpu()
    return {path: by_key[skeleton.tied_to[slot.key]] for path, slot in skeleton.slots.items()}


def _drawn(shape: torch.Size, generator: torch.Generator) -> Tensor:
    if len(shape) < 2:
        return 0.5 + torch.rand(shape, generator=generator)
    if shape.numel() <= _LARGEST_DRAWN:
        return torch.randn(shape, generator=generator) / math.sqrt(shape[-1])
    # Each row is the one before it, shifted by one. That takes no more memory than a row and a column do.
    entries = torch.randn(sum(shape), generator=generator) / math.sqrt(shape[-1])
    return entries.as_strided(shape, [1] * len(shape))


def cheap_linear(params: Params, name: str, x: Tensor) -> Tensor:
    """Return a linear function of `x` with the matrix's shape, which reads only one row and two columns of it.

    Each output depends on every input, and on no other output's row.
    """
    weight = params[f"{name}.weight"]
    outputs, inputs = weight.shape
    x = x.float()
    own_input = x[..., torch.arange(outputs) % inputs]
    all_inputs = (x @ weight[0])[..., None]
    y = (own_input * weight[:, 0] + all_inputs * weight[:, -1]) * math.sqrt(inputs / 2)
    return y + params.get(f"{name}.bias", 0)


def linear_by_row(params: Params, name: str, x: Tensor) -> Tensor:
    """Return a cheap product with a made-up matrix. Unlike in `cheap_linear`, no output depends on its row's place."""
    columns = params[f"{name}.weight"][:, :_COLUMNS_READ]
    return torch.nn.functional.linear(x[..., :_COLUMNS_READ].float(), columns, params.get(f"{name}.bias"))


def are_close(one: object, other: object, tolerance: float = 1e-4) -> bool:
    """Tell whether two tensors have the same entries in the same order, up to rounding. Their shapes may differ."""
    if not (isinstance(one, Tensor) and isinstance(other, Tensor)) or one.numel() != other.numel():
        return False
    return bool((one.flatten() - other.flatten()).norm() <= tolerance * other.norm())
