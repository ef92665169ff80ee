"""How far one model's predictions are from another's."""

from collections.abc import Sequence

import torch
from torch import Tensor

from functrain import parallel, quant
from functrain.errors import InputError
from functrain.losses import Batch
from functrain.losses.internal import head_factors, logits_of, weighted_targets
from functrain.models import LanguageModel
from functrain.parallel.internal import in_turns, kept_heap
from functrain.progress import bar
from functrain.tree import Params

COMPARED_LOGITS, _MOST_KEPT = 1 << 23, 1 << 30  # entries; bytes


class Reference:
    """A model's predictions on `batches`, to hold other models against.

    It keeps up to 1 GB of the head's inputs, and never more than a chunk of any model's logits.

    >>> base, batch = ft.load("tiny-llama"), ft.losses.token_batch(torch.arange(18).view(2, 9))
    >>> found = Reference(base.model, base.params, [batch]).compared(base.model, base.params)
    >>> found["kl"], found["top1_agreement"]
    (0.0, 1.0)
    """

    def __init__(self, model: LanguageModel, params: Params, batches: Sequence[Batch]) -> None:
        self._model, self._given, self._params, self._batches = model, params, quant.rounded(model, params), batches
        self._kept: dict[int, Tensor] = {}
        self._head: Tensor | None = None

    @torch.no_grad()
    def compared(self, model: LanguageModel, params: Params, *, progress: bool = False) -> dict[str, float]:
        """The other model's `loss` and `perplexity`, `kl` = KL(reference || model) in nats a target, and the share of
        targets at which both find the same token likeliest, `top1_agreement`. The last two are over the shared ids.
        """
        itself, sums = model is self._model and params is self._given, torch.zeros(4, dtype=torch.float64)
        params = self._params if itself else quant.rounded(model, params)
        turns = list(in_turns(enumerate(self._batches), in_step=parallel.is_sharded((params, self._params))))
        with kept_heap(params), bar("Comparing", len(turns), visible=progress) as advance:
            for (place, batch), counts in turns:
                theirs = self._features(place, batch)
                ours, head = (theirs, self._head) if itself else head_factors(model, params, batch, None)
                rows = max(1, COMPARED_LOGITS // model.vocab)
                columns = (theirs, ours, *weighted_targets(batch, ours.device, model.vocab))
                for a, b, targets, weights in zip(*(x.split(rows) for x in columns), strict=True):
                    logits = logits_of(b, head)
                    sums += (
                        _terms(logits if itself else logits_of(a, self._head), logits, targets, weights).cpu() * counts
                    )
                advance()
        sums = parallel.total(sums)
        if not sums[3]:
            raise InputError("The evaluation data has no targets. Check its labels.")
        loss, kl, agreement, _ = sums / sums[3]
        found = {"perplexity": loss.exp(), "loss": loss, "kl": kl.clamp(min=0), "top1_agreement": agreement}
        return {name: float(value) for name, value in found.items()}

    def _features(self, place: int, batch: Batch) -> Tensor:
        if place in self._kept:
            return self._kept[place]
        # Ranks that gather must all run the same batches anew, so only an unsharded model's are kept.
        features, self._head = head_factors(self._model, self._params, batch, None)
        held = sum(x.nbytes for x in self._kept.values()) + features.nbytes
        if self._head is not None and held <= _MOST_KEPT and not parallel.is_sharded(self._params):
            self._kept[place] = features
        return features


def _terms(theirs: Tensor, ours: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
    shared, own = min(theirs.shape[1], ours.shape[1]), ours.log_softmax(1)
    p, q = theirs[:, :shared].log_softmax(1), own if shared == ours.shape[1] else ours[:, :shared].log_softmax(1)
    agree, loss = p.argmax(1) == q.argmax(1), -own.gather(1, targets[:, None])[:, 0]
    terms = torch.stack([loss, p.exp().mul_(p - q).sum(1), agree, torch.ones_like(loss)])
    return terms.double() @ weights.double()
