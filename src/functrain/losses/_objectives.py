"""The types of an objective, and next-token prediction."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar

import torch
from torch import Tensor

from functrain._runtime.device import sent
from functrain.autodiff import transforms_active
from functrain.autodiff._refusal import no_derivative
from functrain.errors import InputError
from functrain.losses._balance import balance_loss
from functrain.losses._cross_entropy import at_least_fp32, cross_entropy, head_cross_entropy
from functrain.models import Decoder, LanguageModel, linear
from functrain.random import Key
from functrain.tree import Params, Scalar, Tree

Batch: TypeAlias = dict[str, Tensor]
"""`inputs`, `targets` and `weights`, each (batch, time); also `segments` and `positions` where records share a row."""

_JUMPS_AT_PADDING = (
    "The load-balancing loss has no derivative by the weights of a padded batch: any weight makes a padding token "
    "count in full. Pass balance=0, or rows without padding."
)


class Aux(NamedTuple):
    """An objective's optional third result."""

    metrics: Mapping[str, Tensor] = {}
    """Sums over the batch, like the loss; the step divides them by the weight."""
    buffers: Mapping[str, Tensor] = {}
    """New values for the state's buffers, such as batch-norm statistics."""


Objective: TypeAlias = Callable[[Tree, Any, Any], tuple[Tensor, Scalar] | tuple[Tensor, Scalar, Aux]]


@dataclass(frozen=True)
class Composed:
    """The objective `loss(outputs(params, batch, key), batch)`. Gauss-Newton curvature needs to know the two parts."""

    outputs: Callable[[Tree, Any, Any], Tree]
    loss: Callable[[Tree, Any], tuple[Tensor, Scalar]]

    def __call__(self, params: Tree, batch: Any, key: Key | None = None) -> tuple[Tensor, Scalar]:
        return self.loss(self.outputs(params, batch, key), batch)


def composed_of(objective: Objective) -> Composed | None:
    found = objective.parts if isinstance(objective, TokenObjective) else objective
    return found if isinstance(found, Composed) else None


Result = TypeVar("Result")


@dataclass(frozen=True)
class TokenObjective(Generic[Result]):
    """An objective that takes its batch on the host, where finding the padding makes nobody wait, and sends it on."""

    compute: Callable[[Params, Batch, Key | None], Result]
    parts: Composed | None = None
    """The same function, by way of the logits."""

    def __call__(self, params: Params, batch: Batch, key: Key | None = None) -> Result:
        require_token_batch(batch)
        return self.compute(params, batch, key)


def token_batch(tokens: Tensor) -> Batch:
    """The batch in which each token of (batch, time + 1) `tokens` predicts the next."""
    tokens = tokens.long()
    return {"inputs": tokens[:, :-1], "targets": tokens[:, 1:], "weights": torch.ones_like(tokens[:, 1:]).float()}


def next_token(model: LanguageModel, *, balance: float = 0.0) -> TokenObjective[tuple[Tensor, Tensor]]:
    """Weighted cross-entropy of the targets. The key drives dropout; None turns it off.

    For a model with experts, `balance` times the load-balancing loss of each sequence is added.
    """

    def objective(params: Params, batch: Batch, key: Key | None) -> tuple[Tensor, Tensor]:
        features, head, penalty = balanced_factors(model, params, batch, key, balance)
        targets, weights = weighted_targets(batch, features.device, len(features.T if head is None else head))
        if head is None:
            loss = cross_entropy(features, targets, weights)
        else:
            loss = head_cross_entropy(features, head, targets, weights)
        return loss if penalty is None else loss + penalty, weights.sum()

    def logits(params: Params, batch: Batch, key: Key | None) -> Tensor:
        return logits_of(*head_factors(model, params, batch, key))

    def loss(logits: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        # A row for each target, or for each token if shapes had to be static when the logits were made.
        everywhere = len(logits) == batch["weights"].numel()
        weights, targets = (sent(batch[name], logits.device).flatten() for name in ("weights", "targets"))
        chosen = slice(None) if everywhere else weights != 0
        targets, weights = _without_placeholders(targets, weights, logits.shape[-1])
        return cross_entropy(logits, targets[chosen], weights[chosen]), weights.sum()

    return TokenObjective(objective, Composed(logits, loss))


def weighted_targets(batch: Batch, device: torch.device, vocab: int) -> tuple[Tensor, Tensor]:
    """Returns both flat. An unweighted target is left out, unless shapes must be static."""
    targets, weights = _without_placeholders(batch["targets"].flatten(), batch["weights"].flatten(), vocab)
    if is_readable(batch) and ((targets < 0) | (targets >= vocab)).any():
        raise InputError(f"A target with a weight lies outside the vocabulary of {vocab}.")
    return sent(on_targets(batch, targets), device), sent(on_targets(batch, weights), device)


def _without_placeholders(targets: Tensor, weights: Tensor, vocab: int) -> tuple[Tensor, Tensor]:
    """Replaces each unweighted target that is no token, such as -100, with 0. Nothing depends on its weight then.

    The other unweighted targets stay, since the derivative by a weight is the loss of its own target.
    """
    placeholder = (weights == 0) & ((targets < 0) | (targets >= vocab))
    return targets.masked_fill(placeholder, 0), weights.masked_fill(placeholder, 0)


def require_token_batch(batch: object) -> None:
    names = ("inputs", "targets", "weights")
    if not isinstance(batch, Mapping) or not all(isinstance(batch.get(name), Tensor) for name in names):
        raise InputError(
            "A batch of tokens is a dict with the tensors inputs, targets and weights. "
            "functrain.losses.token_batch(tokens) makes one."
        )
    shapes = [tuple(batch[name].shape) for name in names]
    if len(shapes[0]) != 2 or len(set(shapes)) != 1:
        raise InputError(f"A batch's inputs, targets and weights must have one shape, (rows, tokens), not {shapes}.")


def is_readable(batch: Batch) -> bool:
    """Whether the work may depend on the batch's values."""
    static = transforms_active() or torch.compiler.is_compiling() or batch["weights"].requires_grad
    return batch["weights"].is_cpu and not static


def _has_work_to_skip(batch: Batch) -> bool:
    return is_readable(batch) and 0 < int(batch["weights"].count_nonzero()) < batch["weights"].numel()


def on_targets(batch: Batch, flat: Tensor) -> Tensor:
    if not _has_work_to_skip(batch):
        return flat
    return flat.index_select(0, sent(batch["weights"].flatten().nonzero()[:, 0], flat.device))


def before_padding(batch: Batch) -> Tensor:
    """Flags for the tokens up to each row's last target. No loss depends on the others."""
    return (batch["weights"] != 0).flip(1).cumsum(1).flip(1) > 0


def packed(batch: Batch) -> Batch:
    """The rows end to end in one, each a segment, without their padding. The targets keep their order."""
    if layout(batch) or not _has_work_to_skip(batch) or (real := before_padding(batch)).all():
        return batch
    segments, positions = real.nonzero().T[:, None]
    flat = {name: batch[name][real][None] for name in ("inputs", "targets", "weights")}
    return flat | {"segments": segments, "positions": positions}


def layout(batch: Batch) -> Batch:
    """The arguments of the decoder that keep records in one row apart."""
    return {name: batch[name] for name in ("positions", "segments") if name in batch}


def head_factors(model: LanguageModel, params: Params, batch: Batch, key: Key | None) -> tuple[Tensor, Tensor | None]:
    """Features, a row for each of `weighted_targets`, and the head; or a model's own logits, and None."""
    return balanced_factors(model, params, batch, key, 0.0)[:2]


def routed(model: Decoder, params: Params, batch: Batch, key: Key | None) -> tuple[Tensor, Params, Tensor]:
    """The last stream, each router's probabilities, and the load-balancing loss."""
    device = params["embed.weight"].device
    tokens, real, weights = (sent(x, device) for x in (batch["inputs"], before_padding(batch), batch["weights"]))
    context = model.context(params, tokens, key=key, **layout(batch))  # type: ignore[arg-type]
    hidden, routes = model.through_blocks(params, tokens, context._replace(routing=True))
    segments = sent(batch["segments"], device) if "segments" in batch else None
    balance = balance_loss(model, routes, real, weights, segments)
    if transforms_active() or weights.requires_grad:
        balance = balance + no_derivative(weights, _JUMPS_AT_PADDING, where=~real.all())
    return hidden, routes, balance


def balanced_factors(
    model: LanguageModel, params: Params, batch: Batch, key: Key | None, balance: float
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """`head_factors`, and `balance` times the load-balancing loss if there is one."""
    device, penalty = next(iter(params.values())).device, None
    if isinstance(model, Decoder) and not model.overrides("apply"):
        # Dropout is keyed by a token's place in the batch, and a compiled block would attend over the whole row.
        if not (model.compile or (model.dropout and key is not None)) and batch["inputs"].shape[1] <= model.positions:
            batch = packed(batch)
        if model.routers and (isinstance(balance, Tensor) or balance):  # a tensor has a derivative at zero too
            hidden, _, penalty = routed(model, params, batch, key)
            penalty = balance * penalty
        else:
            hidden = model.hidden(params, sent(batch["inputs"], device), key=key, **layout(batch))
        hidden = on_targets(batch, hidden.flatten(0, 1))
        factors = (model.head(params, hidden), None) if model.overrides("head") else model.head_inputs(params, hidden)
        return factors[0], factors[1], penalty
    if layout(batch) and not isinstance(model, Decoder):
        raise InputError("A wrapped module cannot keep records in one row apart. Give it one record a row.")
    logits = model.apply(params, sent(batch["inputs"], device), key=key, **layout(batch))
    return on_targets(batch, logits.flatten(0, 1)), None, None


def logits_of(features: Tensor, head: Tensor | None) -> Tensor:
    return at_least_fp32(features if head is None else linear({"head.weight": head}, "head", features))
