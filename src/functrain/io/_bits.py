"""Flags at one bit each."""

import numpy as np
import torch
from torch import Tensor


def pack(flags: Tensor) -> Tensor:
    """In row-major order, the first flag in the highest bit."""
    return torch.from_numpy(np.packbits(flags.cpu().numpy()))


def unpack(packed: Tensor, shape: tuple[int, ...]) -> Tensor:
    count = int(np.prod(shape))
    if len(packed) != (count + 7) // 8:
        raise ValueError(f"{len(packed)} bytes do not hold the flags of shape {tuple(shape)}")
    return torch.from_numpy(np.unpackbits(packed.numpy(), count=count).astype(bool)).view(shape)
