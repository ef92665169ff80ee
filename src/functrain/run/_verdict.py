"""The one verdict at the end of a run: whether its model is sound, and if not, what became of it."""

import math
from collections.abc import Mapping
from statistics import fmean
from typing import Any, Literal, NamedTuple, TypeAlias

Kind: TypeAlias = Literal["sound", "nothing learnt", "narrowed", "damaged", "diverged"]

LAST_STEPS = 5
"""Divergence is judged on this many final steps. With fewer, a few bad batches could look like divergence."""
_LARGE_RISE = 0.5  # nats a token, which multiplies the perplexity by 1.6
_LEAST_RISE = 0.05  # a loss near zero may double by chance
_LOST_ANSWERS = 0.1  # of those that were right before


class Verdict(NamedTuple):
    kind: Kind
    message: str = ""

    def as_figures(self) -> dict[str, str]:
        if not self.message:
            return {"verdict": self.kind}
        return {"verdict": self.kind, "verdict_message": self.message}


class Training(NamedTuple):
    """How a stage's training went."""

    steps: int
    unsound_steps: int
    """This many consecutive steps at the end had a loss that was not finite, or had no gradient."""
    first_loss: float | None
    last_losses: list[float]
    edited: bool
    """Whether edits between the steps, such as cuts, may have raised the loss."""


def divergence(
    start: Mapping[str, Any], end: Mapping[str, Any], training: Training | None, vocab: int | None
) -> Verdict | None:
    """Return the verdict `diverged` if the stage's weights are unusable, and otherwise None.

    `start` and `end` are its evaluations. `training` is None unless the weights are those of its last step. Losses have
    a known scale only in a language model, which has a `vocab`.
    """
    cause = _not_finite(end, training)
    if not cause and training and vocab:
        cause = _blown_up(start.get("eval/loss"), end.get("eval/loss"), training, vocab)
    if not cause:
        return None
    return Verdict("diverged", f"The run has diverged: {cause}, so no model is written.")


def _not_finite(end: Mapping[str, Any], training: Training | None) -> str | None:
    for name, loss in end.items():
        if name.endswith("/loss") and (loss is None or not math.isfinite(loss)):
            return f"its {name} is not finite"
    if training and training.unsound_steps >= min(LAST_STEPS, max(1, math.ceil(training.steps / 2))):
        return f"its last {training.unsound_steps} steps were not finite, or had no gradient"
    return None


def _blown_up(before: float | None, after: float | None, training: Training, vocab: int) -> str | None:
    """Say how the loss has blown up, or return None if it has not.

    `before` and `after` are the held-out losses, if there is an evaluation.
    """
    if training.first_loss is None:
        return None
    first = training.first_loss
    last = fmean(training.last_losses)
    guessing = math.log(vocab) + _LARGE_RISE
    if before is None or after is None:
        is_blown_up = last > max(first + _LARGE_RISE, guessing)
        return f"its training loss rose from {first:.2f} to {last:.2f}" if is_blown_up else None
    # A model that overfits gets worse on held-out rows too, but its training loss falls.
    if after < before + _LARGE_RISE or last < first - _LARGE_RISE:
        return None
    if after > guessing or (last > first + _LARGE_RISE and not training.edited):
        return f"its held-out loss rose from {before:.2f} to {after:.2f}"
    return None


def verdict_on(summary: Mapping[str, Any], *, learnt_nothing: bool, judged_loss: str) -> Verdict:
    """Return the verdict on a model that was written. `judged_loss` is the `summary`'s key for its held-out loss."""
    on_its_data = _lost_answers(summary) or _risen_loss(summary["before"].get("eval/loss"), summary.get(judged_loss))
    on_general_text = _lost_general_text(summary)
    kind: Kind = "nothing learnt" if learnt_nothing else "sound"
    sentences = []
    if on_its_data:
        kind = "damaged"
        sentences.append(f"This model is badly damaged: {' and '.join(filter(None, (on_its_data, on_general_text)))}.")
    elif on_general_text:
        kind = "narrowed"
        sentences.append(f"This model is badly damaged: {on_general_text}. It may serve only on text like its data.")
    if learnt_nothing:
        sentences.append(
            "Nothing was learnt: no step lowered the loss on the evaluation rows, "
            "so training has left the weights as they were."
        )
    return Verdict(kind, " ".join(sentences))


def _lost_answers(summary: Mapping[str, Any]) -> str | None:
    """Describe the drop in exactly right answers, or return None if it is small.

    This is checked apart from the loss, since a model can predict nearly all tokens well and still get one wrong in
    every answer.
    """
    if "exact_answers" not in summary or "exact_answers" not in summary["before"]:
        return None
    before = summary["before"]["exact_answers"]
    after = summary["exact_answers"]
    asked = summary["eval/windows"]
    lost_by_chance = 1 if asked > 2 else 0
    if before - after > max(_LOST_ANSWERS * before, lost_by_chance):
        return f"it gets {after} of {asked} answers exactly right, where the original got {before}"
    return None


def _risen_loss(before: float | None, after: float | None) -> str | None:
    if before is None or after is None:
        return None
    if after - before > min(_LARGE_RISE, max(before, _LEAST_RISE)):
        return f"its loss on the evaluation data rose from {before:.3f} to {after:.3f}"
    return None


def _lost_general_text(summary: Mapping[str, Any]) -> str | None:
    if summary.get("general_kl", 0) <= _LARGE_RISE:
        return None
    # Training may have moved the model away from its original for the better, on its data and on general text.
    before = summary["before"]
    losses = [(summary.get(name, math.inf), before.get(name, 0)) for name in ("eval/loss", "general_loss")]
    if summary["steps"] and all(after < original for after, original in losses):
        return None
    return f"on general text it picks the original's next token {summary['general_top1_agreement']:.0%} of the time"
