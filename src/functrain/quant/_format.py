"""A `Format` gives all matrices of the blocks the quantizers of one of Model Optimizer's presets."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from functrain import models
from functrain.errors import InputError, require_among
from functrain.models import LanguageModel, Model
from functrain.models._overlay import ByMatrix, Overlays, Stack
from functrain.models._protocol import SomeModel
from functrain.quant._quantizer import Number, Quantizer, of_inputs, of_weights
from functrain.quant._table import DEFAULT_GROUP_SIZE, format_names, quantizers_named


@dataclass(frozen=True)
class Format(Overlays):
    """This is a model's `linear` that computes `Q(x) @ Q(W).T + b`, where Q rounds as a Model Optimizer preset does.

    A quantizer whose scale is not in the params is off.
    """

    name: str
    group_size: int = DEFAULT_GROUP_SIZE
    """So many inputs of a row share an int4 scale."""

    def __post_init__(self) -> None:
        require_among("quantization format", self.name, format_names("modelopt"))
        if self.group_size < 1:
            raise InputError(f"The group size must be at least 1, not {self.group_size}.")
        # The forward pass reads the quantizers for every matrix, so they are built only once.
        object.__setattr__(self, "_stack", quantizers_named(self.name, self.group_size))

    def of(self, name: str) -> Stack:
        return self.quantizers

    @property
    def quantizers(self) -> Stack:
        """Every matrix has these quantizers, which apply in this order."""
        stack: Stack = self._stack  # type: ignore[attr-defined]
        return stack

    @property
    def weights(self) -> tuple[Quantizer, ...]:
        """These are the quantizers of the weights, in the order in which they apply."""
        return tuple(of_weights(self.quantizers))

    @property
    def inputs(self) -> Number | None:
        """The inputs are rounded to this grid, if to any."""
        quantizer = of_inputs(self.quantizers)
        return quantizer.number if quantizer else None

    @property
    def balance(self) -> Literal["smoothquant", "awq"] | None:
        """The input channels are scaled by this method before the weights are rounded."""
        return self.weights[0].scaling


def format_of(model: LanguageModel) -> Format | None:
    """Return the `Format` that a model's quantizers make up, or None if they make up none."""
    if not isinstance(model, Model):
        return None
    if isinstance(model.linear, Format):
        return model.linear
    if not isinstance(model.linear, ByMatrix):
        return None

    quantizers: dict[str, Stack] = {}
    for name, stack in model.linear.stacks.items():
        if quantizing := tuple(overlay for overlay in stack if overlay.quantizes):
            quantizers[name] = quantizing
    group_sizes = [getattr(quantizer, "group", 0) for stack in quantizers.values() for quantizer in stack]
    group_size = max(group_sizes, default=0) or DEFAULT_GROUP_SIZE
    matrices = model.in_blocks
    for name in format_names("modelopt"):
        format = Format(name, group_size)
        if quantizers == dict.fromkeys(matrices, format.quantizers):
            return format
    return None


def with_overlays(model: SomeModel, stacks: Mapping[str, Stack]) -> SomeModel:
    """Return the model with these overlays and no others. Its `linear` is the simplest that computes them."""
    if model.linear is not models.linear and not isinstance(model.linear, Overlays):
        raise InputError("This model has a `linear` of its own, which overlays would replace. Write it as an overlay.")
    stacks = {name: stack for name, stack in stacks.items() if stack}
    model = model.with_linear(ByMatrix(stacks) if stacks else models.linear)
    only_quantizers = all(overlay.quantizes for stack in stacks.values() for overlay in stack)
    format = format_of(model)
    return model.with_linear(format) if format and only_quantizers else model
