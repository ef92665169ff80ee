"""This module copies tensors from the host to a GPU without waiting for it."""

import torch
from torch import Tensor


def sent(tensor: Tensor, device: torch.device) -> Tensor:
    """Return `tensor` on `device`."""
    if tensor.is_cpu and device.type == "cuda":
        # Only a copy from pinned memory can queue behind the work that a GPU already has.
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    return tensor.to(device)
