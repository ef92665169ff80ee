"""The goal of a cut, and the count of parameters by which it is judged."""

import math
from collections.abc import Mapping
from dataclasses import replace
from fractions import Fraction
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from functrain import axes
from functrain.errors import InputError
from functrain.methods._widths import Widths
from functrain.models import Decoder, Model, ModuleLM
from functrain.models._decoder.export import hf_sized_config
from functrain.models._wrapped import cuts, settings
from functrain.tree import Params

Cuttable: TypeAlias = Decoder | ModuleLM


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


def cuttable(model: Model) -> Cuttable:
    """Return the model if it is of a kind that can be cut."""
    if not isinstance(model, Decoder | ModuleLM):
        raise InputError(
            f"A cut needs functrain's decoder or a wrapped module, and this model is a {type(model).__name__}."
        )
    return model


def mlp_shares(model: Cuttable) -> dict[str, Fraction]:
    """Return the axes that follow a goal's MLP width, each with its share of that width.

    In a MoE model that width is the experts', and dense layers stay.
    """
    if isinstance(model, ModuleLM):
        return {} if "mlp" in model.axes.uncuttable else cuts.mlp_shares(model)
    config = model.config
    layers = [index for index in range(config.layers) if config.layer(index).routed or not model.routers]
    return {f"mlp.{index}": Fraction(1) for index in layers}


def share_of(width: int, share: Fraction) -> int:
    return max(1, math.floor(width * share))


class ParameterCounts(NamedTuple):
    """Each count has an entry for each of some shapes."""

    outside_blocks: Tensor
    of_blocks: Tensor
    """This is (blocks, shapes)."""

    @property
    def total(self) -> Tensor:
        return self.outside_blocks + self.of_blocks.sum(0)

    def least(self, layers: int) -> int:
        """Return the size of the smallest shape with so many blocks. Any may stay, so this assumes the largest."""
        return int((self.outside_blocks + self.of_blocks.topk(layers, dim=0).values.sum(0)).min())


def count_parameters(model: Model, params: Params, *, padded: bool) -> int:
    """Count the model's parameters, or with `padded` those of its Hugging Face folder, whose layers are all alike."""
    model = cuttable(model.fitted_to(params))
    size_of = axes.sizes(model.axes, params)
    if padded:
        model, size_of = as_stored(model, size_of)
    return int(parameter_counts(model, size_of).total)


def as_stored(model: Cuttable, size_of: Mapping[str, int]) -> tuple[Cuttable, dict[str, int]]:
    """Return the model and the sizes of its axes, once it has been padded for a Hugging Face folder."""
    if isinstance(model, Decoder):
        stored = replace(model, config=hf_sized_config(model.config, size_of))
        return stored, stored.fresh_sizes
    padded = settings.for_widths(model, size_of)[1] if model.is_stock else {}
    return model, {**size_of, **padded}


def parameter_counts(
    model: Cuttable, size_of: Mapping[str, int], mlp: Tensor | None = None, experts: Tensor | None = None
) -> ParameterCounts:
    """Count the parameters of a model whose axes have these sizes.

    `mlp` and `experts` have the MLP width and the number of experts of several smaller shapes, to count all at once.
    """
    sizes: dict[str, Any] = dict(size_of)
    if mlp is not None:
        for axis, share in mlp_shares(model).items():
            sizes[axis] = (mlp * share.numerator // share.denominator).clamp(1, size_of[axis])
    if experts is not None:
        sizes |= dict.fromkeys(model.axes.of_kind("experts"), experts)
    plain_leaves = model.plain_leaves(dict.fromkeys(model.axes.patterns))  # type: ignore[arg-type]
    ones = torch.ones(1 if mlp is None else len(mlp), dtype=torch.int64)
    of_leaves = {name: ones * math.prod(axes.shape(model.axes, name, sizes)) for name in plain_leaves}

    def total(leaves: Params) -> Tensor:
        return torch.stack([0 * ones, *leaves.values()]).sum(0)  # A block of the user's may have no leaves.

    of_blocks = torch.stack([total(model.block_leaves(of_leaves, index)) for index in range(len(model.blocks))])
    return ParameterCounts(total(of_leaves) - of_blocks.sum(0), of_blocks)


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
