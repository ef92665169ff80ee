"""The five formats, and the `linear` that computes with them."""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from functrain import models, parallel, random
from functrain.errors import InputError
from functrain.models import Decoder, LanguageModel
from functrain.quant._numbers import Number, Quantizer, nearest
from functrain.random import Key
from functrain.tree import Params

INPUT_STEP = "input_step"


class _Recipe(NamedTuple):
    weights: tuple[Quantizer, ...]
    inputs: Number | None
    balance: Literal["smoothquant", "awq"] | None


_INT8, _INT4, _FP8 = Quantizer("int8", "row"), Quantizer("int4", "group"), Quantizer("fp8", "tensor")
_RECIPES = {
    "INT8_DEFAULT_CFG": _Recipe((_INT8,), "int8", None),
    "INT8_SMOOTHQUANT_CFG": _Recipe((_INT8,), "int8", "smoothquant"),
    "FP8_DEFAULT_CFG": _Recipe((_FP8,), "fp8", None),
    "INT4_AWQ_CFG": _Recipe((_INT4,), None, "awq"),
    "W4A8_AWQ_BETA_CFG": _Recipe((_INT4, _FP8), "fp8", "awq"),
}
FORMATS = tuple(_RECIPES)
"""The names are Model Optimizer's."""


@dataclass(frozen=True)
class Format:
    """A decoder's `linear` that computes Q(x) Q(W)' + b. A quantizer whose step is not in the params is off."""

    name: str
    group_size: int = 128
    """How many inputs of a row share an int4 step."""

    def __post_init__(self) -> None:
        if self.name not in FORMATS:
            raise InputError(f"No quantization format is called {self.name!r}. There are: {', '.join(FORMATS)}.")
        if self.group_size < 1:
            raise InputError(f"The group size must be at least 1, not {self.group_size}.")

    @property
    def weights(self) -> tuple[Quantizer, ...]:
        """In the order in which they apply."""
        return tuple(q._replace(group=self.group_size) if q.per == "group" else q for q in _RECIPES[self.name].weights)

    @property
    def inputs(self) -> Number | None:
        return _RECIPES[self.name].inputs

    @property
    def balance(self) -> Literal["smoothquant", "awq"] | None:
        """How input channels are scaled before rounding."""
        return _RECIPES[self.name].balance

    def __call__(self, params: Params, name: str, x: Tensor) -> Tensor:
        if self.inputs and (step := params.get(f"{name}.{INPUT_STEP}")) is not None:
            x = _straight_through(x, nearest(self.inputs, x.detach(), step.detach()))
        own = {leaf: params[leaf] for leaf in (f"{name}.weight", f"{name}.bias") if leaf in params}
        if f"{name}.{self.weights[0].leaf}" in params:
            own[f"{name}.weight"] = _straight_through(own[f"{name}.weight"], self.weight(params, name))
        return models.linear(own, name, x)

    def weight(self, params: Params, name: str) -> Tensor:
        """Q(W), with no gradient."""
        weight = params[f"{name}.weight"].detach()
        for quantizer in self.weights:
            if (step := params.get(f"{name}.{quantizer.leaf}")) is not None:
                weight = parallel.on_whole(quantizer.round, weight, step.detach())
        return weight


def _straight_through(x: Tensor, rounded: Tensor) -> Tensor:
    # In this order the value is exactly `rounded`, so a pruned weight is exactly zero.
    return (x - x.detach()).add_(rounded) if torch.is_grad_enabled() else rounded


def format_of(model: LanguageModel) -> Format | None:
    """A quantized model's format, or None."""
    return model.linear if isinstance(model, Decoder) and isinstance(model.linear, Format) else None


def step_names(params: Params) -> tuple[str, ...]:
    """The leaves that belong to quantizers. Pass them to `make_step` as `frozen`; a bundle's `frozen` has them."""
    return tuple(name for name in params if name.startswith("blocks.") and name.endswith("_step"))


def _quantized_matrices(format: Format, params: Params) -> list[str]:
    return [name.rpartition(".")[0] for name in params if name.endswith(f".{format.weights[0].leaf}")]


def rounded(model: LanguageModel, params: Params) -> Params:
    """The same function with its weights rounded once and for all, and their quantizers off."""
    if not (format := format_of(model)):
        return params
    spent = {name for name in step_names(params) if not name.endswith(INPUT_STEP)}
    weights = {f"{name}.weight": format.weight(params, name) for name in _quantized_matrices(format, params)}
    return {name: weights.get(name, leaf) for name, leaf in params.items() if name not in spent}


def unquantized(model: Decoder, params: Params) -> tuple[Decoder, Params]:
    """A plain model with the rounded weights. Its inputs are no longer rounded."""
    if not format_of(model):
        return model, params
    steps, plain = set(step_names(params)), replace(model, linear=models.linear)
    return plain, {name: leaf for name, leaf in rounded(model, params).items() if name not in steps}


def dithered(model: LanguageModel, params: Params, key: Key) -> Params:
    """The same function, with each matrix that lies on its grid moved to random places that round back to it.

    From the grid, no code changes until its updates add up to half a step, which a short run never reaches. From a
    uniform place, the expected change of a rounded weight is its update.
    """
    if not (format := format_of(model)):
        return params
    moved, first = dict(params), format.weights[0]
    for name in _quantized_matrices(format, params):
        own = parallel.whole({key: leaf for key, leaf in params.items() if key.startswith(f"{name}.")})
        weight, target = own[f"{name}.weight"], format.weight(own, name)
        if not on_grid(weight, target):
            continue
        step = own[f"{name}.{first.leaf}"]
        centre = first.round(weight, step)
        # FP8 has 8 values to each doubling, so their spacing is at least a sixteenth of their size.
        spacing = centre.abs() / 16 if first.number == "fp8" else first.spread(step, weight.shape[1])
        noisy = centre + spacing * (random.uniform(random.fold_in(key.to(weight.device), name), weight.shape) - 0.5)
        same = format.weight(own | {f"{name}.weight": noisy}, name) == target
        moved[f"{name}.weight"] = parallel.like(
            torch.where(same, noisy, weight).to(weight.dtype), params[f"{name}.weight"]
        )
    return moved


def on_grid(weight: Tensor, rounded: Tensor) -> bool:
    """Up to what storing in bfloat16 adds, which is well below the error of any of the formats."""
    return bool((weight - rounded).norm() <= 0.003 * weight.norm())
