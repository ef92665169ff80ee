"""How far one model's predictions are from another's."""

from collections.abc import Sequence

import torch
from torch import Tensor

from functrain import parallel, quant
from functrain.errors import InputError
from functrain.losses import Batch
from functrain.losses.internal import head_factors, logits_of, weighted_targets
from functrain.models import Decoder, LanguageModel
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

    @torch.no_grad()
    def compared(self, model: LanguageModel, params: Params, *, progress: bool = False) -> dict[str, float]:
        """The other model's `loss` and `perplexity`, `kl` = KL(reference || model) in nats a target, and the share of
        targets at which both find the same token likeliest, `top1_agreement`. The last two are over the shared ids.
        """
        itself, sums = model is self._model and params is self._given, torch.zeros(4, dtype=torch.float64)
        params = self._params if itself else quant.rounded(model, params)
        turns = list(in_turns(enumerate(self._batches), in_step=parallel.is_sharded((params, self._params))))
        rows, their_head = max(1, COMPARED_LOGITS // model.vocab), None
        with kept_heap(params), bar("Comparing", len(turns), visible=progress) as advance:
            for (place, batch), counts in turns:
                theirs, their_head = self._factors(place, batch, their_head)
                ours, head = (theirs, their_head) if itself else head_factors(model, params, batch, None)
                columns = (theirs, ours, *weighted_targets(batch, ours.device, model.vocab))
                for a, b, targets, weights in zip(*(x.split(rows) for x in columns), strict=True):
                    logits = None if itself else logits_of(a, their_head)
                    sums += _terms(logits, logits_of(b, head), targets, weights).cpu() * counts
                del head
                advance()
        sums = parallel.total(sums)
        if not sums[3]:
            raise InputError("The evaluation data has no targets. Check its labels.")
        loss, kl, agreement, _ = sums / sums[3]
        found = {"perplexity": loss.exp(), "loss": loss, "kl": kl.clamp(min=0), "top1_agreement": agreement}
        return {name: float(value) for name, value in found.items()}

    def _factors(self, place: int, batch: Batch, head: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """The head is not kept between calls, since that of a paged model belongs on disk."""
        if (features := self._kept.get(place)) is not None and isinstance(self._model, Decoder):
            return features, self._model.head_inputs(self._params, features[:0])[1] if head is None else head
        features, head = head_factors(self._model, self._params, batch, None)
        held = sum(x.nbytes for x in self._kept.values()) + features.nbytes
        # Ranks that gather must all run the same batches anew, so only an unsharded model's are kept.
        if head is not None and held <= _MOST_KEPT and not parallel.is_sharded(self._params):
            self._kept[place] = features
        return features, head


def _terms(theirs: Tensor | None, ours: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
    """The weighted sums of the loss, the KL, the agreements and 1. `theirs` is None if it is `ours`."""
    own = ours.log_softmax(1)
    loss = -own.gather(1, targets[:, None])[:, 0]
    kl, agree = torch.zeros_like(loss), torch.ones_like(loss)
    if theirs is not None:
        shared = min(theirs.shape[1], ours.shape[1])
        p, q = theirs[:, :shared].log_softmax(1), own if shared == ours.shape[1] else ours[:, :shared].log_softmax(1)
        agree = p.max(1).indices == q.max(1).indices  # which is faster than `argmax`
        kl = torch.sub(p, q, out=q).mul_(p.exp_()).sum(1)
    return torch.stack([loss, kl, agree, torch.ones_like(loss)]).double() @ weights.double()
