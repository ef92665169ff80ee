"""The activations that an MLP can have, by transformers' names for them."""

from collections.abc import Callable
from functools import partial
from typing import TypeAlias

import torch
from torch import Tensor
from torch.nn import functional

Activation: TypeAlias = Callable[[Tensor], Tensor]

ACTIVATIONS: dict[str, Activation] = {
    "silu": functional.silu,
    "swish": functional.silu,
    "relu": functional.relu,
    "gelu": functional.gelu,
    "gelu_new": partial(functional.gelu, approximate="tanh"),
    "gelu_fast": partial(functional.gelu, approximate="tanh"),
    "gelu_pytorch_tanh": partial(functional.gelu, approximate="tanh"),
}

_PROBES = (-20.0, -3.0, -0.7, 0.3, 1.1, 4.0, 20.0)


def activation_identity(activation: str | Activation) -> str:
    """Return text that tells activations apart. A function is known by its values, since a lambda has no name."""
    if isinstance(activation, str):
        return activation
    values = activation(torch.tensor(_PROBES, dtype=torch.float64, device="cpu")).tolist()
    # Few digits are kept, so that another processor's rounding gives the same text.
    pairs = ", ".join(f"f({x:g}) = {round(y, 6) + 0.0:.5g}" for x, y in zip(_PROBES, values, strict=True))
    return f"a function with {pairs}"
