"""How much a run has changed a model: on its held-out data, and on general text."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

from functrain import data, quant
from functrain.errors import InputError
from functrain.evaluate import Reference, perplexity
from functrain.losses import Batch
from functrain.models import Bundle, LanguageModel
from functrain.tree import Params


def held_out_figures(
    model: LanguageModel, params: Params, held_out: Sequence[Batch], *, on_records: bool = False
) -> dict[str, float]:
    """Return `perplexity` on the `held_out` batches. `on_records` adds `exact_match`, the share of right answers."""
    if not on_records:
        return perplexity(model, params, held_out)
    return _evaluation(Reference(model, params, held_out).compared(model, params), held_out, on_records)


class _Scored(NamedTuple):
    params: Params
    rounded: Bundle
    figures: dict[str, float]


class Judge:
    """A judge compares models with the `original`, on the `held_out` batches and on general text.

    `evaluate` and `assess` are for `one_shot`, and `assess` also for `fit`. Each model reads the held-out rows once.
    `on_records` is as in `held_out_figures`.
    """

    def __init__(self, original: Bundle, held_out: Sequence[Batch], *, on_records: bool = False) -> None:
        self.original = original
        self._on_records = on_records
        self._held_out = [_readable(batch, original.model.vocab) for batch in held_out]
        self._reference = Reference(original.model, _weights(original), self._held_out)
        self._latest: _Scored | None = None

    def evaluate(self, bundle: Bundle) -> dict[str, float]:
        """Return the model's `held_out_figures`."""
        if not _has_targets(self._held_out):
            raise InputError("The evaluation data has no targets. Check its labels.")
        return _evaluation(self._scored(bundle).figures, self._held_out, self._on_records)

    def assess(self, bundle: Bundle) -> dict[str, Any]:
        """Return the model's `kl` and `top1_agreement` against the original, on the held-out batches.

        The same two figures and the loss are also measured on general text, under keys that start with `general_`.
        """
        scored = self._scored(bundle)
        figures: dict[str, Any] = {name: scored.figures[name] for name in ("kl", "top1_agreement") if scored.figures}
        if self._on_general_text is None:
            return figures
        reference, original_loss = self._on_general_text
        changed = reference.compared(scored.rounded.model, _weights(scored.rounded))
        figures |= {f"general_{name}": changed[name] for name in ("kl", "top1_agreement", "loss")}
        return figures | {"before": {"general_loss": original_loss}}

    @cached_property
    def _on_general_text(self) -> tuple[Reference, float] | None:
        """These are the original's predictions on general text and its loss, or None if it cannot read that text."""
        general = data.general_windows(self.original, batch_size=16)
        if not _has_targets(general):
            return None
        weights = _weights(self.original)
        reference = Reference(self.original.model, weights, general)
        return reference, reference.compared(self.original.model, weights)["loss"]

    def _scored(self, bundle: Bundle) -> _Scored:
        if self._latest and _same_leaves(bundle.params, self._latest.params):
            return self._latest
        if _same_leaves(bundle.params, self.original.params):
            rounded = self.original
        else:
            rounded = replace(bundle, params=quant.rounded(bundle.model, bundle.params))
        figures = self._reference.compared(rounded.model, _weights(rounded)) if _has_targets(self._held_out) else {}
        self._latest = _Scored(bundle.params, rounded, figures)
        return self._latest


def _evaluation(compared: dict[str, float], held_out: Sequence[Batch], on_records: bool) -> dict[str, float]:
    names = ("perplexity", "loss", "exact_match") if on_records else ("perplexity", "loss")
    return {name: compared[name] for name in names} | {
        "tokens": round(sum(float(batch["weights"].sum()) for batch in held_out)),
        "windows": sum(len(batch["inputs"]) for batch in held_out),
    }


def _weights(bundle: Bundle) -> Params:
    return bundle.params | bundle.buffers if bundle.buffers else bundle.params


def _same_leaves(one: Params, other: Params) -> bool:
    return one.keys() == other.keys() and all(one[name] is other[name] for name in one)


def _has_targets(batches: Sequence[Batch]) -> bool:
    return any(batch["weights"].any() for batch in batches)


def _readable(batch: Batch, vocab: int) -> Batch:
    """Return the batch with no loss on any row from its first added token on, which the original model cannot read."""
    before_new_token = (batch["inputs"] >= vocab).cumsum(1) == 0
    weights = batch["weights"] * before_new_token
    return batch | {"inputs": batch["inputs"].clamp(max=vocab - 1), "weights": weights}
