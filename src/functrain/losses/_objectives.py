"""The objectives share what is here: their types, the reading of a batch of tokens, and the model's forward pass."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar

import torch
from torch import Tensor

from functrain._runtime.device import sent
from functrain.autodiff import transforms_active
from functrain.autodiff._refusal import no_derivative
from functrain.errors import InputError
from functrain.losses._balance import balance_loss
from functrain.models import Decoder, LanguageModel, Model, ModuleLM
from functrain.models._head import Head
from functrain.random import Key
from functrain.tree import Params, Scalar, Tree

# The types of an objective

Batch: TypeAlias = dict[str, Tensor]
"""A batch has `inputs`, `targets` and `weights`, each of shape (batch, time).

Where several records share a row, it also has `segments` and `positions`.
"""


class Aux(NamedTuple):
    """An objective may return this as its third result."""

    metrics: Mapping[str, Tensor] = {}
    """These are sums over the batch, like the loss. The step divides them by the weight."""
    buffers: Mapping[str, Tensor] = {}
    """These are new values for the state's buffers, such as batch-norm statistics."""


Objective: TypeAlias = Callable[[Tree, Any, Any], tuple[Tensor, Scalar] | tuple[Tensor, Scalar, Aux]]
Result = TypeVar("Result")


@dataclass(frozen=True)
class Composed:
    """This is the objective `loss(outputs(params, batch, key), batch)`. Gauss-Newton curvature needs the two parts."""

    outputs: Callable[[Tree, Any, Any], Tree]
    loss: Callable[[Tree, Any], tuple[Tensor, Scalar]]

    def __call__(self, params: Tree, batch: Any, key: Key | None = None) -> tuple[Tensor, Scalar]:
        return self.loss(self.outputs(params, batch, key), batch)


@dataclass(frozen=True)
class TokenObjective(Generic[Result]):
    """This objective takes a batch of tokens on the CPU, and itself sends it to the model's device.

    That way it can find the padding without waiting for a GPU.
    """

    compute: Callable[[Params, Batch, Key | None], Result]
    parts: Composed | None = None
    """This is the same function in two parts: the logits, and the loss of the logits."""

    def __call__(self, params: Params, batch: Batch, key: Key | None = None) -> Result:
        _require_token_batch(batch)
        return self.compute(params, batch, key)


def composed_of(objective: Objective) -> Composed | None:
    """Return the objective as outputs and a loss of them, or None if these parts are not known."""
    if isinstance(objective, TokenObjective):
        return objective.parts
    return objective if isinstance(objective, Composed) else None


# Batches of tokens

_TOKEN_FIELDS = ("inputs", "targets", "weights")


def token_batch(tokens: Tensor) -> Batch:
    """Return the batch in which each of the (batch, time + 1) `tokens` predicts the next."""
    tokens = tokens.long()
    targets = tokens[:, 1:]
    return {"inputs": tokens[:, :-1], "targets": targets, "weights": torch.ones_like(targets).float()}


def _require_token_batch(batch: object) -> None:
    if not isinstance(batch, Mapping) or not all(isinstance(batch.get(name), Tensor) for name in _TOKEN_FIELDS):
        raise InputError(
            "A batch of tokens is a dict with the tensors inputs, targets and weights. "
            "functrain.losses.token_batch(tokens) makes one."
        )
    shapes = [tuple(batch[name].shape) for name in _TOKEN_FIELDS]
    if len(shapes[0]) != 2 or len(set(shapes)) != 1:
        raise InputError(f"A batch's inputs, targets and weights must have one shape, (rows, tokens), not {shapes}.")


def layout(batch: Batch) -> Batch:
    """Return the batch's `positions` and `segments`, if it has them. They keep the records in one row apart."""
    return {name: batch[name] for name in ("positions", "segments") if name in batch}


def can_branch_on(batch: Batch) -> bool:
    """Tell whether shapes and control flow may depend on the batch's values.

    They may not under a `torch.func` transform or `torch.compile`, or when a derivative with respect to
    `batch["weights"]` needs every token's loss. Nor may they if the batch is on a GPU, since reading its values would
    make the host wait.
    """
    needs_static_shapes = transforms_active() or torch.compiler.is_compiling() or batch["weights"].requires_grad
    return batch["weights"].is_cpu and not needs_static_shapes


def _can_skip_tokens(batch: Batch) -> bool:
    """Tell whether some tokens, but not all, have a weight of zero and may be left out."""
    weights = batch["weights"]
    return can_branch_on(batch) and 0 < int(weights.count_nonzero()) < weights.numel()


def at_targets(batch: Batch, per_token: Tensor) -> Tensor:
    """From a tensor with a row for each token, keep the rows of weighted targets, or all if shapes must be static."""
    if not _can_skip_tokens(batch):
        return per_token
    weighted_rows = batch["weights"].flatten().nonzero()[:, 0]
    return per_token.index_select(0, sent(weighted_rows, per_token.device))


def weighted_targets(batch: Batch, device: torch.device, vocab: int) -> tuple[Tensor, Tensor]:
    """Return the targets that `at_targets` keeps and their weights, both flat and on `device`."""
    targets, weights = without_placeholders(batch["targets"].flatten(), batch["weights"].flatten(), vocab)
    if can_branch_on(batch) and _is_no_token(targets, vocab).any():
        raise InputError(f"A target with a weight lies outside the vocabulary of {vocab}.")
    return sent(at_targets(batch, targets), device), sent(at_targets(batch, weights), device)


def without_placeholders(targets: Tensor, weights: Tensor, vocab: int) -> tuple[Tensor, Tensor]:
    """Replace each unweighted target that is no token, such as -100, with 0, and make its weight a constant.

    Other targets of weight zero are kept, since the derivative with respect to a target's weight is that target's loss.
    """
    is_placeholder = (weights == 0) & _is_no_token(targets, vocab)
    return targets.masked_fill(is_placeholder, 0), weights.masked_fill(is_placeholder, 0)


def _is_no_token(targets: Tensor, vocab: int) -> Tensor:
    return (targets < 0) | (targets >= vocab)


def before_padding(batch: Batch) -> Tensor:
    """Return a mask of the tokens up to each row's last weighted target. No loss depends on the others."""
    targets_from_here_on = (batch["weights"] != 0).flip(1).cumsum(1).flip(1)
    return targets_from_here_on > 0


def packed(batch: Batch) -> Batch:
    """Drop the padding, and lay the rows end to end as the segments of one row. The targets keep their order.

    A batch comes back as it is if it is packed already, has no padding, or must keep its shape.
    """
    if layout(batch) or not _can_skip_tokens(batch):
        return batch
    is_real = before_padding(batch)
    if is_real.all():
        return batch
    rows, columns = is_real.nonzero().T
    one_row = {name: batch[name][is_real][None] for name in _TOKEN_FIELDS}
    return one_row | {"segments": rows[None], "positions": columns[None]}


# The forward pass

_NO_DERIVATIVE_BY_PADDED_WEIGHTS = (
    "The load-balancing loss has no derivative by the weights of a padded batch: any weight makes a padding token "
    "count in full. Pass balance=0, or rows without padding."
)


def head_factors(model: LanguageModel, params: Params, batch: Batch, key: Key | None) -> tuple[Tensor, Head]:
    """Return `(features, head)`, where `logits_of(features, head)` has a row of logits for each of `weighted_targets`.

    The two stay apart so that a loss need not hold all logits at once. Where the model gives only its logits, those
    are the features, and the head is None.
    """
    features, head, _ = factors_and_penalty(model, params, batch, key, balance=0.0)
    return features, head


def factors_and_penalty(
    model: LanguageModel, params: Params, batch: Batch, key: Key | None, balance: float
) -> tuple[Tensor, Head, Tensor | None]:
    """Return `(features, head, penalty)`. The first two are as in `head_factors`.

    The penalty is `balance` times the load-balancing loss, or None if there is no such loss.

    This is the one place that chooses the decoder's fast path. Any other model gives its `logit_factors`.
    """
    if isinstance(model, Decoder):
        if not model.overrides("apply"):
            return _through_decoder(model, params, batch, key, balance)
    elif layout(batch) and not (isinstance(model, Model) and model.packs_records):
        raise InputError("This model cannot keep records in one row apart. Give it one record a row.")
    tokens = sent(batch["inputs"], _device_of(params))
    if isinstance(model, ModuleLM) and _wants_balance(model, balance):
        routes: Params = {}
        features, head = model.with_routes(params, tokens, key, partial(at_targets, batch), routes)
        return features, head, balance * _imbalance(model, routes, batch, tokens.device)
    if isinstance(model, Model) and not layout(batch):
        return *model.logit_factors(params, tokens, key, partial(at_targets, batch)), None
    logits = model.apply(params, tokens, key=key, **layout(batch))
    return at_targets(batch, logits.flatten(0, 1)), None, None


def _through_decoder(
    model: Decoder, params: Params, batch: Batch, key: Key | None, balance: float
) -> tuple[Tensor, Head, Tensor | None]:
    """This is the fast path. The blocks skip the padding, and the head sees only the weighted targets."""
    if _may_pack(model, batch, key):
        batch = packed(batch)

    if _wants_balance(model, balance):
        hidden, _, imbalance = routed(model, params, batch, key)
        penalty = balance * imbalance
    else:
        hidden = model.hidden(params, sent(batch["inputs"], _device_of(params)), key=key, **layout(batch))
        penalty = None

    hidden = at_targets(batch, hidden.flatten(0, 1))
    if model.overrides("head"):
        return model.head(params, hidden), None, penalty
    features, head = model.head_inputs(params, hidden)
    return features, head, penalty


def _wants_balance(model: Model, balance: float) -> bool:
    # A tensor has a derivative even where it is zero.
    return bool(model.routers) and (isinstance(balance, Tensor) or balance != 0)


def _may_pack(model: Decoder, batch: Batch, key: Key | None) -> bool:
    if not model.packs_records:
        return False
    if model.compile:  # A compiled block would attend over the whole packed row.
        return False
    if model.dropout and key is not None:  # Dropout is keyed by a token's place in the batch.
        return False
    return batch["inputs"].shape[1] <= model.positions


def routed(model: Model, params: Params, batch: Batch, key: Key | None) -> tuple[Tensor, Params, Tensor]:
    """Run a mixture of experts. Return the last hidden states, each router's probabilities, and the balancing loss."""
    tokens = sent(batch["inputs"], _device_of(params))
    if isinstance(model, Decoder):
        context = model.context(params, tokens, key=key, **layout(batch))  # type: ignore[arg-type]
        hidden, routes = model.through_blocks(params, tokens, context._replace(routing=True))
    else:
        assert isinstance(model, ModuleLM)
        routes = {}
        hidden, _ = model.with_routes(params, tokens, key, lambda rows: rows[:1], routes)
    return hidden, routes, _imbalance(model, routes, batch, tokens.device)


def _imbalance(model: Model, routes: Params, batch: Batch, device: torch.device) -> Tensor:
    is_real = sent(before_padding(batch), device)
    weights = sent(batch["weights"], device)
    segments = sent(batch["segments"], device) if "segments" in batch else None
    imbalance = balance_loss(model, routes, is_real, weights, segments)
    if transforms_active() or weights.requires_grad:
        imbalance = imbalance + no_derivative(weights, _NO_DERIVATIVE_BY_PADDED_WEIGHTS, where=~is_real.all())
    return imbalance


def _device_of(params: Params) -> torch.device:
    return next(iter(params.values())).device
