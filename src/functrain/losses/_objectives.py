"""The types of an objective, and next-token prediction."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from functrain.errors import InputError
from functrain.losses._cross_entropy import cross_entropy, head_cross_entropy
from functrain.models import Decoder, LanguageModel
from functrain.random import Key
from functrain.tree import Params, Scalar, Tree

Batch: TypeAlias = dict[str, Tensor]
"""`inputs`, `targets` and `weights`, each (batch, time); also `segments` and `positions` where records share a row."""


class Aux(NamedTuple):
    """An objective's optional third result."""

    metrics: Mapping[str, Tensor] = {}
    """Sums over the batch, like the loss; the step divides them by the weight."""
    buffers: Mapping[str, Tensor] = {}
    """New values for the state's buffers, such as batch-norm statistics."""


Objective: TypeAlias = Callable[[Tree, Any, Any], tuple[Tensor, Scalar] | tuple[Tensor, Scalar, Aux]]


def token_batch(tokens: Tensor) -> Batch:
    """The batch in which each token of (batch, time + 1) `tokens` predicts the next."""
    tokens = tokens.long()
    return {"inputs": tokens[:, :-1], "targets": tokens[:, 1:], "weights": torch.ones_like(tokens[:, 1:]).float()}


def next_token(model: LanguageModel) -> Callable[[Params, Batch, Key | None], tuple[Tensor, Tensor]]:
    """Weighted cross-entropy of the targets. The key drives dropout; None turns it off."""

    def objective(params: Params, batch: Batch, key: Key | None = None) -> tuple[Tensor, Tensor]:
        targets, weights = weighted_targets(batch)
        features, head = head_factors(model, params, batch, key)
        if head is None:
            return cross_entropy(features, targets, weights), weights.sum()
        return head_cross_entropy(features, head, targets, weights), weights.sum()

    return objective


def weighted_targets(batch: Batch) -> tuple[Tensor, Tensor]:
    """Both flat. An unweighted target, which may be -100, becomes 0."""
    weights = batch["weights"].flatten()
    return torch.where(weights != 0, batch["targets"].flatten(), 0), weights


def layout(batch: Batch) -> Batch:
    """The arguments of the decoder that keep records in one row apart."""
    return {name: batch[name] for name in ("positions", "segments") if name in batch}


def head_factors(model: LanguageModel, params: Params, batch: Batch, key: Key | None) -> tuple[Tensor, Tensor | None]:
    """Features, a row for each token, and the head that makes logits of them; or a wrapped model's logits, and None."""
    if isinstance(model, Decoder):
        features, head = model.head_inputs(params, model.hidden(params, batch["inputs"], key=key, **layout(batch)))
        return features.flatten(0, 1), head
    if layout(batch):
        raise InputError("A wrapped module cannot keep records in one row apart. Give it one record a row.")
    return model.apply(params, batch["inputs"], key=key).flatten(0, 1), None
