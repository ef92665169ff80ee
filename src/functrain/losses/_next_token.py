"""Next-token prediction is the usual objective of a language model."""

from torch import Tensor

from functrain._runtime.device import sent
from functrain.losses._cross_entropy import cross_entropy, head_cross_entropy
from functrain.losses._objectives import (
    Batch,
    Composed,
    TokenObjective,
    factors_and_penalty,
    head_factors,
    weighted_targets,
    without_placeholders,
)
from functrain.models import LanguageModel
from functrain.models._head import CurvedHead, logits_of
from functrain.random import Key
from functrain.tree import Params


def next_token(model: LanguageModel, *, balance: float = 0.0) -> TokenObjective[tuple[Tensor, Tensor]]:
    """Return the objective that is the weighted cross-entropy of the targets.

    Its key drives dropout, and a key of None turns dropout off. For a model with experts, `balance` times the
    load-balancing loss of each sequence is added.
    """

    def objective(params: Params, batch: Batch, key: Key | None) -> tuple[Tensor, Tensor]:
        features, head, penalty = factors_and_penalty(model, params, batch, key, balance)
        vocab = features.shape[-1] if head is None else len(head.weight if isinstance(head, CurvedHead) else head)
        targets, weights = weighted_targets(batch, features.device, vocab)
        loss = head_cross_entropy(features, head, targets, weights)
        if penalty is not None:
            loss = loss + penalty
        return loss, weights.sum()

    def logits(params: Params, batch: Batch, key: Key | None) -> Tensor:
        features, head = head_factors(model, params, batch, key)
        return logits_of(features, head)

    return TokenObjective(objective, Composed(logits, _loss_from_logits))


def _loss_from_logits(logits: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
    weights = sent(batch["weights"], logits.device).flatten()
    targets = sent(batch["targets"], logits.device).flatten()
    # There is a row of logits for each weighted target, or for every token if shapes had to be static when they were
    # computed.
    has_every_token = len(logits) == len(weights)
    has_logits = slice(None) if has_every_token else weights != 0
    targets, weights = without_placeholders(targets, weights, logits.shape[-1])
    return cross_entropy(logits, targets[has_logits], weights[has_logits]), weights.sum()
