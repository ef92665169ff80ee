"""compressed-tensors, GPTQ and AWQ all pack codes into 32-bit words, and give each group of inputs a scale."""

import math
from typing import Any

import torch
from torch import Tensor


def shifts(bits: int) -> Tensor:
    """Return the position of each code in a word. The first code is in the lowest bits."""
    return torch.arange(0, 32, bits, dtype=torch.int32)


def unpacked(words: Tensor, bits: int) -> Tensor:
    """Return the unsigned codes of a matrix whose rows are packed."""
    return torch.flatten((words[..., None] >> shifts(bits)) & (2**bits - 1), 1)


def is_plain_float(tensor: Tensor) -> bool:
    """Tell whether the tensor holds floats of 16 bits or more. An fp8 tensor holds quantized codes instead."""
    return tensor.is_floating_point() and tensor.itemsize > 1


def group_of_each_input(stored: Tensor | None, inputs: int, groups: int, group_sizes: list[Any]) -> Tensor:
    """Return the index of each input's group, which a file may have `stored`.

    Otherwise the groups are runs of inputs. The last run may be short, so their size is taken from the config's
    `group_sizes`, if one of those fits.
    """
    if stored is not None and (stored >= 0).all():  # -1 stands for no order.
        return stored.long()
    sizes = [size for size in group_sizes if isinstance(size, int) and size > 0]
    fitting = [size for size in sizes if math.ceil(inputs / size) == groups]
    size = fitting[0] if fitting else math.ceil(inputs / groups)
    return torch.floor_divide(torch.arange(inputs), size)
