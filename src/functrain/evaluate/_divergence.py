"""How far one model's predictions are from another's."""

from collections.abc import Sequence
from typing import TypeAlias

import torch
from torch import Tensor

from functrain import parallel, quant
from functrain._runtime.heap import kept_heap
from functrain.errors import InputError
from functrain.losses import Batch
from functrain.losses._objectives import head_factors, weighted_targets
from functrain.models import LanguageModel, Model
from functrain.models._head import Head, logits_of
from functrain.parallel._together import in_turns
from functrain.progress import bar
from functrain.tree import Params

COMPARED_LOGITS = 1 << 23  # entries
_MOST_KEPT = 1 << 30  # bytes

_Factors: TypeAlias = tuple[Tensor, Head]
"""These are the head's inputs and the head, or else the logits and None."""


class Reference:
    """A reference is a model's predictions on `batches`, with which other models are compared.

    It keeps up to 1 GB of the head's inputs, and never more than a chunk of any model's logits.

    >>> base, batch = ft.load("tiny-llama"), ft.losses.token_batch(torch.arange(18).view(2, 9))
    >>> figures = Reference(base.model, base.params, [batch]).compared(base.model, base.params)
    >>> figures["kl"], figures["top1_agreement"]
    (0.0, 1.0)
    """

    def __init__(self, model: LanguageModel, params: Params, batches: Sequence[Batch]) -> None:
        self._model = model
        self._given = params
        self._params = quant.rounded(model, params)
        self._batches = batches
        self._kept: dict[int, Tensor] = {}

    @torch.no_grad()
    def compared(self, model: LanguageModel, params: Params, *, progress: bool = False) -> dict[str, float]:
        """Return the other model's figures on the batches.

        The figures are the model's `loss` and `perplexity`; `kl`, which is KL(reference || model) in nats per target;
        `top1_agreement`, the share of targets at which both models have the same likeliest token; and `exact_match`,
        the share of rows in which every target is the model's likeliest token. Greedy decoding reproduces exactly those
        rows. The KL and the agreement use only the token ids that both vocabularies have.
        """
        is_itself = model is self._model and params is self._given
        params = self._params if is_itself else quant.rounded(model, params)
        turns = list(in_turns(enumerate(self._batches), in_step=parallel.is_sharded((params, self._params))))
        sums = torch.zeros(6, dtype=torch.float64)
        reference_head = None
        with kept_heap(params), bar("Comparing", len(turns), visible=progress) as advance:
            for (place, batch), counts in turns:
                reference = self._factors(place, batch, reference_head)
                reference_head = reference[1]
                if is_itself:
                    sums += _batch_sums(batch, None, reference, model.vocab) * counts
                else:
                    sums += (
                        _batch_sums(batch, reference, head_factors(model, params, batch, None), model.vocab) * counts
                    )
                advance()
        loss, kl, agreement, targets, exact_rows, all_rows = parallel.total(sums)
        if not targets:
            raise InputError("The evaluation data has no targets. Check its labels.")
        figures = {
            "perplexity": (loss / targets).exp(),
            "loss": loss / targets,
            "kl": (kl / targets).clamp(min=0),
            "top1_agreement": agreement / targets,
            "exact_match": exact_rows / all_rows,
        }
        return {name: float(value) for name, value in figures.items()}

    def _factors(self, place: int, batch: Batch, head: Head) -> _Factors:
        """Return the reference's factors on one batch. `head` is that of the batch before, if there was one.

        The head is not kept between comparisons, since that of a paged model belongs on disk.
        """
        if place in self._kept and isinstance(self._model, Model):
            features = self._kept[place]
            if head is None:
                head = self._model.overlays.computed(self._params, self._model.head_name)
            return features, head
        features, head = head_factors(self._model, self._params, batch, None)
        kept_bytes = sum(kept.nbytes for kept in self._kept.values()) + features.nbytes
        # Features are cached only for an unsharded model. With sharded params the ranks gather weights together, so no
        # rank may skip a batch that another runs.
        if isinstance(head, Tensor) and kept_bytes <= _MOST_KEPT and not parallel.is_sharded(self._params):
            self._kept[place] = features
        return features, head


def _batch_sums(batch: Batch, reference: _Factors | None, factors: _Factors, vocab: int) -> Tensor:
    """Return the four sums of `_terms` and the two counts of `_exact_rows`, as one tensor.

    If `reference` is None, the model is compared with itself.
    """
    features, head = factors
    targets, weights = weighted_targets(batch, features.device, vocab)
    rows_at_once = max(1, COMPARED_LOGITS // vocab)
    sums = torch.zeros(4, dtype=torch.float64)
    missed = []
    for start in range(0, len(features), rows_at_once):
        rows = slice(start, start + rows_at_once)
        reference_logits = None if reference is None else logits_of(reference[0][rows], reference[1])
        terms, likeliest = _terms(reference_logits, logits_of(features[rows], head), targets[rows], weights[rows])
        sums += terms.cpu()
        missed.append(((likeliest != targets[rows]) & (weights[rows] != 0)).cpu())
    return torch.cat([sums, _exact_rows(batch, torch.cat(missed))])


def _terms(reference: Tensor | None, logits: Tensor, targets: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Return the weighted sums of the loss, the KL and the top-1 agreement, stacked with the total weight.

    The second result is the likeliest token for each target.

    The `reference` logits are None if the model is the reference itself.
    """
    log_q = logits.log_softmax(1)
    loss = -log_q.gather(1, targets[:, None])[:, 0]
    likeliest = log_q.max(1).indices  # which is faster than `argmax`
    kl = torch.zeros_like(loss)
    agree = torch.ones_like(loss)
    if reference is not None:
        shared = min(reference.shape[1], logits.shape[1])
        log_p = reference[:, :shared].log_softmax(1)
        likeliest_shared = likeliest
        if shared < logits.shape[1]:
            log_q = logits[:, :shared].log_softmax(1)
            likeliest_shared = log_q.max(1).indices
        agree = log_p.max(1).indices == likeliest_shared
        kl = torch.sub(log_p, log_q, out=log_q).mul_(log_p.exp_()).sum(1)
    return torch.stack([loss, kl, agree, torch.ones_like(loss)]).double() @ weights.double(), likeliest


def _exact_rows(batch: Batch, missed: Tensor) -> Tensor:
    """Return how many rows have targets and miss none, and how many have targets."""
    weights = batch["weights"].cpu()
    row_of_target = torch.arange(len(weights)).repeat_interleave(weights.shape[1])
    if len(missed) < len(row_of_target):  # the positions with no weight were left out
        row_of_target = row_of_target[weights.flatten() != 0]
    answered = int(weights.any(1).sum())
    return torch.tensor([answered - len(row_of_target[missed].unique()), answered])
