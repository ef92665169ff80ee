"""The named formats, which are presets of quantizers for all matrices of the blocks."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

from functrain import models
from functrain.errors import InputError, require_among
from functrain.models import Decoder, LanguageModel
from functrain.models._overlay import ByMatrix, Overlays, Stack
from functrain.quant._blocks import TYPES, BlockQuantizer
from functrain.quant._quantizer import Number, Quantizer, of_inputs, of_weights

_INT4, _INT8_INPUTS, _FP8_INPUTS = (
    Quantizer("int4", "group", 128, "awq"),
    *(Quantizer(n, "input") for n in ("int8", "fp8")),
)
_PRESETS = {
    "INT8_DEFAULT_CFG": (Quantizer("int8", "row"), _INT8_INPUTS),
    "INT8_SMOOTHQUANT_CFG": (Quantizer("int8", "row", scaling="smoothquant"), _INT8_INPUTS),
    "FP8_DEFAULT_CFG": (Quantizer("fp8", "tensor"), _FP8_INPUTS),
    "INT4_AWQ_CFG": (_INT4,),
    "W4A8_AWQ_BETA_CFG": (_INT4, Quantizer("fp8", "tensor"), _FP8_INPUTS),
}
SERVER_FORMATS = {
    "w4a16": (Quantizer("int4", "group", 128),),
    "w8a16": (Quantizer("int8", "row"),),
    "fp8-dynamic": (Quantizer("fp8", "row"), Quantizer("fp8", "token")),
    "w8a8-dynamic": (Quantizer("int8", "row"), Quantizer("int8", "token")),
}
"""The names are those of compressed-tensors. No scale serves two rows, so vLLM can fuse matrices as they are."""
FORMATS = tuple(_PRESETS)
"""The names are Model Optimizer's."""


@dataclass(frozen=True)
class Format(Overlays):
    """A decoder's `linear` that computes Q(x) Q(W)' + b. A quantizer whose scale is not in the params is off."""

    name: str
    group_size: int = 128
    """How many inputs of a row share an int4 scale."""

    def __post_init__(self) -> None:
        require_among("quantization format", self.name, FORMATS)
        if self.group_size < 1:
            raise InputError(f"The group size must be at least 1, not {self.group_size}.")
        vars(self)["_stack"] = tuple(replace(q, group=self.group_size) if q.group else q for q in _PRESETS[self.name])

    def of(self, name: str) -> Stack:
        stack: Stack = self._stack  # type: ignore[attr-defined]
        return stack

    @property
    def weights(self) -> tuple[Quantizer, ...]:
        """The quantizers of the weights, in the order in which they apply."""
        return tuple(of_weights(self.of("")))

    @property
    def inputs(self) -> Number | None:
        """The grid of the inputs."""
        return quantizer.number if (quantizer := of_inputs(self.of(""))) else None

    @property
    def balance(self) -> Literal["smoothquant", "awq"] | None:
        """The channel scaling before rounding."""
        return self.weights[0].scaling


def stack_named(name: str, group: int) -> Stack:
    """The quantizers of a preset, a server format or one of llama.cpp's types. `group` is the size of int4's groups."""
    if name in TYPES:
        return (BlockQuantizer(name),)
    if name in SERVER_FORMATS:
        return tuple(replace(q, group=group) if q.group else q for q in SERVER_FORMATS[name])
    require_among("quantization format", name, [*TYPES, *SERVER_FORMATS, *FORMATS])
    return Format(name, group).of("")


def format_of(model: LanguageModel) -> Format | None:
    """The named format that a model's quantizers make up, or None."""
    if not isinstance(model, Decoder) or not isinstance(model.linear, ByMatrix):
        return model.linear if isinstance(model, Decoder) and isinstance(model.linear, Format) else None
    found = {
        name: own for name, stack in model.linear.stacks.items() if (own := tuple(x for x in stack if x.quantizes))
    }
    group = max([getattr(quantizer, "group", 0) for own in found.values() for quantizer in own], default=0)
    formats, matrices = (Format(name, group or 128) for name in FORMATS), model.in_blocks
    return next((format for format in formats if found == dict.fromkeys(matrices, format.of(""))), None)


def with_overlays(model: Decoder, stacks: Mapping[str, Stack]) -> Decoder:
    """The model with these overlays and no others. Its `linear` is the simplest that computes them."""
    if model.linear is not models.linear and not isinstance(model.linear, Overlays):
        raise InputError("This model has a `linear` of its own, which overlays would replace. Write it as an overlay.")
    stacks = {name: stack for name, stack in stacks.items() if stack}
    model = replace(model, linear=ByMatrix(stacks) if stacks else models.linear)
    only_quantizers = all(overlay.quantizes for stack in stacks.values() for overlay in stack)
    format = format_of(model)
    return replace(model, linear=format) if format and only_quantizers else model
