"""Rounding to int4, int8 and FP8. A quantized value is a code, which is a number of that type, times a scale.

The scale is the largest magnitude to represent, divided by the largest code.

Stored models call a scale a step. That is why the leaves have names such as `int4_step`, and why the argument that
takes such a leaf is called `step`.
"""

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

INPUT_SCALE = "input_step"
BLOCK_SCALES = "block_step"

_LARGEST_CODE = {"int4": 7, "int8": 127, "fp8": 448}
# For each value of `per`, these are the axes of the scale.
_SCALE_AXES = {"tensor": "", "input": "", "token": "", "row": "out groups", "group": "out groups"}
# With these values of `per`, a quantizer rounds a matrix's inputs and not its weights.
_ROUNDS_INPUTS = ("input", "token")


def scale_for(number: Number, largest: Tensor) -> Tensor:
    """Return the scale that makes `largest` the largest code. Zeros fit any scale, and get 1."""
    scale = largest / _LARGEST_CODE[number]
    return torch.where(scale >= torch.finfo(torch.float32).tiny, scale, 1)


def in_bfloat16(scale: Tensor) -> Tensor:
    """Round scales to bfloat16, so that they lose nothing when a server casts them to the model's type."""
    return scale.bfloat16().to(scale.dtype)


def codes(number: Number, x: Tensor, scale: Tensor) -> Tensor:
    """Return the nearest codes, as floats of the scale's type."""
    largest = _LARGEST_CODE[number]
    scaled: Tensor = x.to(scale.dtype) / scale
    if number == "fp8":
        return scaled.clamp(-largest, largest).to(torch.float8_e4m3fn).to(scale.dtype)
    return scaled.round_().clamp(-largest - 1, largest)


def nearest(number: Number, x: Tensor, scale: Tensor) -> Tensor:
    """Return the nearest values on the grid."""
    return codes(number, x, scale).mul_(scale).to(x.dtype)


def in_groups(weight: Tensor, size: int) -> Tensor:
    """Return the matrix as (rows, groups, size). Zeros pad the last group."""
    missing = -weight.shape[1] % size
    padded = torch.nn.functional.pad(weight, (0, missing)) if missing else weight
    return padded.reshape(len(weight), -1, size)


@dataclass(frozen=True)
class Quantizer(Overlay):
    """This overlay rounds a matrix to the grid `number`, with a straight-through gradient.

    `number` is `int4`, `int8` or `fp8`. `per` says what one scale serves: the whole `"tensor"`, each `"row"`, or each
    `"group"` of `group` inputs of a row.

    Two more values of `per` round the matrix's inputs instead. `"input"` does so within a calibrated range. `"token"`
    does so within the range of each token, and its leaf is the share of that range to use.

    `scaling` is how the `quantize` pass first scales the input channels: `smoothquant`, `awq` or None.
    """

    number: Number
    per: Literal["tensor", "row", "group", "input", "token"]
    group: int = 0
    scaling: Literal["smoothquant", "awq"] | None = None
    quantizes: ClassVar[bool] = True
    keeps_zeros: ClassVar[bool] = False  # a zero rounds to zero, so nothing has to hold it there

    def __post_init__(self) -> None:
        is_known = (
            self.number in _LARGEST_CODE and self.per in _SCALE_AXES and self.scaling in (None, "smoothquant", "awq")
        )
        group_fits = type(self.group) is int and (self.group > 0 if self.per == "group" else self.group == 0)
        if not (is_known and group_fits):
            raise InputError(f"{self} is not possible. Its number is int4, int8 or fp8, and only groups have a size.")

    @property
    def bits(self) -> int:
        """One code takes so many bits."""
        return 4 if self.number == "int4" else 8

    @property
    def leaf(self) -> str:
        """The leaf with the scale has this name, after that of the matrix."""
        return INPUT_SCALE if self.per in _ROUNDS_INPUTS else f"{self.number}_step"

    @property
    def axes(self) -> Mapping[str, str]:
        return {self.leaf: _SCALE_AXES[self.per]}

    @property
    def frozen(self) -> tuple[str, ...]:
        return (self.leaf,)

    def init(self, weight: Tensor, key: Key) -> Params:
        if self.per == "input":
            raise InputError("The scale of a matrix's inputs needs calibration. Use the pass `passes.quantize`.")
        return {self.leaf: self.fit(weight)}

    def weight(self, weight: Tensor, own: Params) -> Tensor:
        return weight if self.per in _ROUNDS_INPUTS else self._straight_through(weight, own[self.leaf])

    def inputs(self, x: Tensor, own: Params) -> Tensor:
        if self.per == "token":
            return self._straight_through(x, self._token_scales(x, share=own[self.leaf]))
        if self.per == "input":
            return self._straight_through(x, own[self.leaf])
        return x

    def fit(self, weight: Tensor) -> Tensor:
        """Return the scale that covers the largest magnitudes. It is a scalar, (rows, 1) or (rows, groups)."""
        if self.per == "token":
            return weight.new_ones(())
        if self.per in ("tensor", "input"):
            return scale_for(self.number, weight.abs().max())
        groups = in_groups(weight, self.group or weight.shape[1])
        return scale_for(self.number, groups.abs().amax(2))

    def round(self, weight: Tensor, step: Tensor) -> Tensor:
        """Return the nearest values on the grid with the scale `step`."""
        if self.per != "group":
            return nearest(self.number, weight, step)
        groups = nearest(self.number, in_groups(weight, self.group), step[..., None])
        return groups.flatten(1)[:, : weight.shape[1]]

    def spread(self, step: Tensor, width: int) -> Tensor:
        """Return the scale `step` in a shape that broadcasts against a matrix of this width."""
        return step.repeat_interleave(self.group, 1)[:, :width] if self.per == "group" else step

    # GPTQ searches for each group's scale through the next four methods.

    def units(self, weight: Tensor) -> Tensor:
        """Return the values of the whole matrix that `candidates` needs, as (..., rows, groups).

        This class needs none, and returns an empty tensor. `BlockQuantizer` returns its super-blocks' scales.
        """
        return weight.new_empty(0, len(weight), weight.shape[1] // self.group)

    def candidates(self, groups: Tensor, units: Tensor) -> tuple[Tensor, Tensor]:
        """Return the scales and the offsets to try, along a new first axis. Each group lies along the last axis."""
        largest = _LARGEST_CODE[self.number]
        # In each candidate, the largest weight divided by the scale exceeds the largest code by this amount.
        overshoots = torch.linspace(-0.6, 1.8, 16)
        factors = (largest / (largest + overshoots)).to(groups).view(-1, *[1] * (groups.ndim - 1))
        scales = in_bfloat16(scale_for(self.number, groups.abs().amax(-1)) * factors)
        return scales, torch.zeros_like(scales)

    def rounder(self, scale: Tensor, offset: Tensor) -> Callable[[Tensor], Tensor]:
        """Return the function that gives the nearest values under one of the `candidates`."""
        return partial(nearest, self.number, scale=scale)

    def assembled(self, scale: Tensor, offset: Tensor, units: Tensor) -> Tensor:
        """Return the leaf that stores each group's choice among the `candidates`."""
        return scale

    def _token_scales(self, x: Tensor, share: Tensor) -> Tensor:
        ranges = x.detach().abs().amax(-1, keepdim=True).to(share.dtype) * share
        # As in compressed-tensors, the range is spread over all codes. An integer type has one more negative code than
        # positive ones, so half of its range is the largest code plus 0.5.
        half_of_codes = _LARGEST_CODE[self.number] + (0.0 if self.number == "fp8" else 0.5)
        return torch.where(ranges > 0, ranges / half_of_codes, 1)

    def _straight_through(self, x: Tensor, scale: Tensor) -> Tensor:
        rounded = self.round(x.detach(), scale.detach())
        # `x - x.detach()` is exactly zero, so the result is exactly the rounded value, and a pruned weight stays zero.
        return (x - x.detach()).add_(rounded) if torch.is_grad_enabled() else rounded


def of_weights(stack: tuple[Overlay, ...]) -> list[Quantizer]:
    """Return those of a matrix's overlays that round its weights."""
    return [overlay for overlay in stack if isinstance(overlay, Quantizer) and overlay.per not in _ROUNDS_INPUTS]


def of_inputs(stack: tuple[Overlay, ...]) -> Quantizer | None:
    """Return the one of a matrix's overlays that rounds its inputs, if it has one."""
    for overlay in stack:
        if isinstance(overlay, Quantizer) and overlay.per in _ROUNDS_INPUTS:
            return overlay
    return None
