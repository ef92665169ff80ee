"""The goal of a cut, and the count of parameters by which it is judged."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from functrain import axes
from functrain.errors import InputError
from functrain.methods._widths import Widths
from functrain.models import Config, Decoder
from functrain.models._decoder.config import fresh_sizes
from functrain.models._decoder.export import hf_sized_config
from functrain.tree import Params


class Goal(NamedTuple):
    """A goal says what to shrink a model to."""

    widths: Widths | None = None
    """Every layer gets these widths."""
    layers: int | None = None
    """So many blocks stay."""
    parameters: int | None = None
    """With this limit, the scores choose the widths, and also the depth unless `layers` is given."""
    by_layer: bool = False
    """This lets the widths differ by layer. `parameters` then leaves out the padding of a Hugging Face folder."""
    nearest: bool = False
    """If `parameters` cannot be reached, this takes the nearest possible size instead of raising an error."""
    experts: int | None = None
    """Each MoE layer keeps so many. Without it, `parameters` chooses between fewer experts and narrower ones."""


class ParameterCounts(NamedTuple):
    outside_blocks: int
    of_blocks: list[int]

    @property
    def total(self) -> int:
        return self.outside_blocks + sum(self.of_blocks)


def count_parameters(model: Decoder, params: Params, *, padded: bool) -> int:
    """Count the model's parameters, or with `padded` those of its Hugging Face folder, whose layers are all alike."""
    return parameter_counts(model.config, axes.sizes(model.axes, params), padded=padded).total


def parameter_counts(config: Config, size_of: Mapping[str, int], *, padded: bool) -> ParameterCounts:
    """Count the parameters of a model whose axes have these sizes."""
    if padded:
        config = hf_sized_config(config, size_of)
        size_of = fresh_sizes(config)
    model = Decoder(config)
    of_leaves = {name: math.prod(axes.shape(model.axes, name, size_of)) for name in model.axes.patterns}
    of_blocks = [sum(block.leaves(of_leaves).values()) for block in model.layout]
    return ParameterCounts(sum(of_leaves.values()) - sum(of_blocks), of_blocks)


def parameter_limit(goal: Goal, least: int, most: int, smallest_blocks: str | None = None) -> int:
    """Return the goal's limit, which must lie between `least` and `most` unless the goal takes the nearest.

    `smallest_blocks` describes the blocks of the smallest model, for the message.
    """
    assert goal.parameters is not None
    if least <= goal.parameters <= most or goal.nearest:
        return min(max(least, goal.parameters), most)
    if smallest_blocks is None:
        smallest_blocks = f"{goal.layers} of the narrowest blocks" if goal.layers else "one block at its narrowest"
    raise InputError(
        f"`max_parameters` is {goal.parameters:,}. It can be from {least:,}, which the embedding and {smallest_blocks} "
        f"need, to the {most:,} that the model has."
    )
