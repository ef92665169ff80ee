"""Rounding to int4, int8 and FP8. A step is what the code 1 stands for: the range over the largest code."""

from typing import Literal, NamedTuple, TypeAlias

import torch
from torch import Tensor

Number: TypeAlias = Literal["int4", "int8", "fp8"]

_LARGEST_CODE = {"int4": 7, "int8": 127, "fp8": 448}


def step_for(number: Number, largest: Tensor) -> Tensor:
    """The step that makes `largest` the largest code. All zeros fit any step."""
    step = largest / _LARGEST_CODE[number]
    return torch.where(step >= torch.finfo(torch.float32).tiny, step, 1)


def codes(number: Number, x: Tensor, step: Tensor) -> Tensor:
    """The nearest codes, as floats of the step's type."""
    top = _LARGEST_CODE[number]
    scaled: Tensor = x.to(step.dtype) / step
    if number == "fp8":
        return scaled.clamp(-top, top).to(torch.float8_e4m3fn).to(step.dtype)
    return scaled.round_().clamp(-top - 1, top)


def nearest(number: Number, x: Tensor, step: Tensor) -> Tensor:
    return codes(number, x, step).mul_(step).to(x.dtype)


def in_groups(weight: Tensor, size: int) -> Tensor:
    """(rows, groups, size), the last group padded with zeros."""
    short = -weight.shape[1] % size
    padded = torch.nn.functional.pad(weight, (0, short)) if short else weight
    return padded.reshape(len(weight), -1, size)


class Quantizer(NamedTuple):
    """Of a matrix. Its step is a scalar, (rows, 1) or (rows, groups)."""

    number: Number
    per: Literal["tensor", "row", "group"]
    group: int = 0

    @property
    def leaf(self) -> str:
        """The name of its step, after that of the matrix."""
        return f"{self.number}_step"

    def fit(self, weight: Tensor) -> Tensor:
        """The step from the largest magnitudes."""
        if self.per == "tensor":
            return step_for(self.number, weight.abs().max())
        return step_for(self.number, in_groups(weight, self.group or weight.shape[1]).abs().amax(2))

    def round(self, weight: Tensor, step: Tensor) -> Tensor:
        if self.per != "group":
            return nearest(self.number, weight, step)
        return nearest(self.number, in_groups(weight, self.group), step[..., None]).flatten(1)[:, : weight.shape[1]]

    def spread(self, step: Tensor, width: int) -> Tensor:
        """The step, to broadcast against a matrix of this width."""
        return step.repeat_interleave(self.group, 1)[:, :width] if self.per == "group" else step
