"""Rounding to int4, int8 and FP8. A scale is what the code 1 stands for: the range over the largest code."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import ClassVar, Literal, TypeAlias

import torch
from torch import Tensor

from functrain.errors import InputError
from functrain.models._overlay import Overlay
from functrain.random import Key
from functrain.tree import Params

Number: TypeAlias = Literal["int4", "int8", "fp8"]

_LARGEST_CODE = {"int4": 7, "int8": 127, "fp8": 448}
INPUT_SCALE = "input_step"  # stored models call a scale a step
BLOCK_SCALES = "block_step"


def scale_for(number: Number, largest: Tensor) -> Tensor:
    """The scale that makes `largest` the largest code. All zeros fit any scale."""
    scale = largest / _LARGEST_CODE[number]
    return torch.where(scale >= torch.finfo(torch.float32).tiny, scale, 1)


def in_bfloat16(scale: Tensor) -> Tensor:
    """Servers cast scales to the model's type. These lose nothing by it."""
    return scale.bfloat16().to(scale.dtype)


def codes(number: Number, x: Tensor, scale: Tensor) -> Tensor:
    """The nearest codes, as floats of the scale's type."""
    top = _LARGEST_CODE[number]
    scaled: Tensor = x.to(scale.dtype) / scale
    if number == "fp8":
        return scaled.clamp(-top, top).to(torch.float8_e4m3fn).to(scale.dtype)
    return scaled.round_().clamp(-top - 1, top)


def nearest(number: Number, x: Tensor, scale: Tensor) -> Tensor:
    return codes(number, x, scale).mul_(scale).to(x.dtype)


def in_groups(weight: Tensor, size: int) -> Tensor:
    """(rows, groups, size), the last group padded with zeros."""
    short = -weight.shape[1] % size
    padded = torch.nn.functional.pad(weight, (0, short)) if short else weight
    return padded.reshape(len(weight), -1, size)


@dataclass(frozen=True)
class Quantizer(Overlay):
    """The overlay that rounds a matrix to the grid `number`, with a straight-through gradient.

    One scale serves the whole `"tensor"`, each `"row"`, or each `"group"` of `group` inputs of a row. `per="input"`
    rounds the matrix's inputs instead, within a calibrated range, and `per="token"` within each token's own; its leaf
    is then the share of that range to use. `scaling` is how the `quantize` pass scales the input channels first. It is
    `smoothquant`, `awq` or None, and `number` is `int4`, `int8` or `fp8`.
    """

    number: Number
    per: Literal["tensor", "row", "group", "input", "token"]
    group: int = 0
    scaling: Literal["smoothquant", "awq"] | None = None
    quantizes: ClassVar[bool] = True
    keeps_zeros: ClassVar[bool] = False  # it does so by itself

    def __post_init__(self) -> None:
        known = (
            self.number in _LARGEST_CODE and self.scaling in (None, "smoothquant", "awq") and type(self.group) is int
        )
        if not known or not (self.group > 0 if self.per == "group" else self.per in _AXES and not self.group):
            raise InputError(f"{self} is not possible. Its number is int4, int8 or fp8, and only groups have a size.")

    @property
    def bits(self) -> int:
        """Of one code."""
        return 4 if self.number == "int4" else 8

    @property
    def leaf(self) -> str:
        """The name of its scale, after that of the matrix."""
        return INPUT_SCALE if self.per in _OF_INPUTS else f"{self.number}_step"

    @property
    def axes(self) -> Mapping[str, str]:
        return {self.leaf: _AXES[self.per]}

    @property
    def frozen(self) -> tuple[str, ...]:
        return (self.leaf,)

    def init(self, weight: Tensor, key: Key) -> Params:
        if self.per == "input":
            raise InputError("The scale of a matrix's inputs needs calibration. Use the pass `passes.quantize`.")
        return {self.leaf: self.fit(weight)}

    def weight(self, weight: Tensor, own: Params) -> Tensor:
        return weight if self.per in _OF_INPUTS else self._straight_through(weight, own[self.leaf])

    def inputs(self, x: Tensor, own: Params) -> Tensor:
        if self.per == "token":  # compressed-tensors spreads this range over all codes, the lowest too
            largest = x.detach().abs().amax(-1, keepdim=True).to(own[self.leaf].dtype) * own[self.leaf]
            top = _LARGEST_CODE[self.number] + 0.5 * (self.number != "fp8")
            return self._straight_through(x, torch.where(largest > 0, largest / top, 1))
        return self._straight_through(x, own[self.leaf]) if self.per == "input" else x

    def fit(self, weight: Tensor) -> Tensor:
        """The scale from the largest magnitudes: a scalar, (rows, 1) or (rows, groups)."""
        if self.per == "token":
            return weight.new_ones(())
        if self.per in ("tensor", "input"):
            return scale_for(self.number, weight.abs().max())
        return scale_for(self.number, in_groups(weight, self.group or weight.shape[1]).abs().amax(2))

    def round(self, weight: Tensor, step: Tensor) -> Tensor:
        """The nearest values on the grid with the scale `step`."""
        if self.per != "group":
            return nearest(self.number, weight, step)
        return nearest(self.number, in_groups(weight, self.group), step[..., None]).flatten(1)[:, : weight.shape[1]]

    def spread(self, step: Tensor, width: int) -> Tensor:
        """The scale `step`, to broadcast against a matrix of this width."""
        return step.repeat_interleave(self.group, 1)[:, :width] if self.per == "group" else step

    def units(self, weight: Tensor) -> Tensor:
        """What `candidates` must know of the whole matrix, as (..., rows, groups)."""
        return weight.new_empty(0, len(weight), weight.shape[1] // self.group)

    def candidates(self, groups: Tensor, units: Tensor) -> tuple[Tensor, Tensor]:
        """Scales and offsets to try, along a new first axis, for groups along the last."""
        top = _LARGEST_CODE[self.number]
        factors = (top / (top + torch.linspace(-0.6, 1.8, 16))).to(groups).view(-1, *[1] * (groups.ndim - 1))
        scale = in_bfloat16(scale_for(self.number, groups.abs().amax(-1)) * factors)
        return scale, torch.zeros_like(scale)

    def rounder(self, scale: Tensor, offset: Tensor) -> Callable[[Tensor], Tensor]:
        """What gives the nearest values under one of the `candidates`."""
        return partial(nearest, self.number, scale=scale)

    def assembled(self, scale: Tensor, offset: Tensor, units: Tensor) -> Tensor:
        """The leaf, from each group's choice among the `candidates`."""
        return scale

    def _straight_through(self, x: Tensor, scale: Tensor) -> Tensor:
        # In this order the value is exactly the rounded one, so a pruned weight is exactly zero.
        rounded = self.round(x.detach(), scale.detach())
        return (x - x.detach()).add_(rounded) if torch.is_grad_enabled() else rounded


_OF_INPUTS = ("input", "token")
_AXES = {"tensor": "", "input": "", "token": "", "row": "out groups", "group": "out groups"}


def of_weights(stack: tuple[Overlay, ...]) -> list[Quantizer]:
    """The quantizers of a matrix's weights, among its overlays."""
    return [each for each in stack if isinstance(each, Quantizer) and each.per not in _OF_INPUTS]


def of_inputs(stack: tuple[Overlay, ...]) -> Quantizer | None:
    return next((each for each in stack if isinstance(each, Quantizer) and each.per in _OF_INPUTS), None)
