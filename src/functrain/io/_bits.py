"""A boolean tensor, such as a mask, is stored with one bit for each entry."""

import numpy as np
import torch
from torch import Tensor


def pack(flags: Tensor) -> Tensor:
    """Pack the flags in row-major order, with the first in the highest bit of a byte."""
    return torch.from_numpy(np.packbits(flags.cpu().numpy()))


def unpack(packed: Tensor, shape: tuple[int, ...]) -> Tensor:
    count = int(np.prod(shape))
    if len(packed) != (count + 7) // 8:
        raise ValueError(f"{len(packed)} bytes do not hold the flags of shape {tuple(shape)}")
    return torch.from_numpy(np.unpackbits(packed.numpy(), count=count).astype(bool)).view(shape)
