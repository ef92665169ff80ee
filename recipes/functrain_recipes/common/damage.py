"""How much a run that makes a model smaller has changed it."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import functrain as ft
from functrain_recipes.common import loading
from functrain_recipes.common.options import RunOptions

GENERAL = _GENERAL_WINDOWS, _GENERAL_LENGTH = 32, 64  # many short rows, since each token written reads all weights
_WITH_OPENING = 192  # tokens
_LARGE_KL = 0.5  # nats a token, at which perplexity is about 1.6 times the source's


Figures = dict[str, float]


class _Scored(NamedTuple):
    params: ft.tree.Params
    rounded: ft.Bundle
    figures: Figures


def assessment(options: RunOptions, held_out: list[ft.losses.Batch]) -> Callable[[ft.Bundle], Figures]:
    """For `fit`: KL and top-token agreement against the source, on the held-out data and on text that it writes."""
    return lambda result: Judge(options, held_out).assess(result)


class Judge:
    """Holds models against the source, which it loads anew, since the run uses up its own copy."""

    def __init__(self, options: RunOptions, held_out: list[ft.losses.Batch]) -> None:
        self._options, self._source = options, loading.load_paged(options)
        self._held_out = [_known(batch, self._source.model.vocab) for batch in held_out]
        self._reference = ft.evaluate.Reference(self._source.model, self._source.params, self._held_out)
        self._latest: _Scored | None = None

    def evaluation(self, start: ft.Bundle) -> Callable[[ft.TrainState], Figures]:
        """For `fit`, in a run that begins with `start` and overwrites no weights. `assess` then repeats none of it."""
        if not (tokens := round(sum(float(batch["weights"].sum()) for batch in self._held_out))):
            raise ft.InputError("The evaluation data has no targets. Check its labels.")
        counts = {"tokens": tokens, "windows": sum(len(batch["inputs"]) for batch in self._held_out)}
        is_source = start.params.keys() == self._source.params.keys()  # not so if a new format took off its quantizers

        def evaluate(state: ft.TrainState) -> Figures:
            untouched = is_source and _same(state.params, start.params)
            found = self._scored(self._source if untouched else start.at(state)).figures
            return {name: found[name] for name in ("perplexity", "loss")} | counts

        return evaluate

    def assess(self, result: ft.Bundle) -> Figures:
        scored = self._scored(result)
        shared = scored.figures and loading.evaluates_on_own_text(self._options)
        named = (("", scored.figures), ("general_", scored.figures if shared else self._on_own_text(scored.rounded)))
        return {kind + name: found[name] for kind, found in named if found for name in ("kl", "top1_agreement")}

    def _scored(self, bundle: ft.Bundle) -> _Scored:
        if not (self._latest and _same(bundle.params, self._latest.params)):
            own = (
                bundle
                if bundle is self._source
                else replace(bundle, params=ft.quant.rounded(bundle.model, bundle.params))
            )
            found = self._reference.compared(own.model, own.params) if _has_targets(self._held_out) else {}
            self._latest = _Scored(bundle.params, own, found)
        return self._latest

    def _on_own_text(self, result: ft.Bundle) -> Figures:
        source, length = self._source, min(_WITH_OPENING, self._source.decoder.positions)
        room = room_to_write(source) if loading.stays_paged(self._options, source) else math.inf
        windows = ft.data.own_windows(
            source, _GENERAL_WINDOWS, length, batch_size=16, most_written=_GENERAL_LENGTH, room=room
        )
        # The first target follows the same opening in every row, and would count that one prediction many times.
        windows = [batch | {"weights": batch["weights"] * (batch["weights"].cumsum(1) > 1)} for batch in windows]
        if not _has_targets(windows):
            return {}
        return ft.evaluate.Reference(source.model, source.params, windows).compared(result.model, result.params)


def room_to_write(source: ft.Bundle) -> int:
    """In bytes, so that the check needs no more than the run did. That held several copies of the embedding."""
    return ft.tree.size(source.params) // 2 + 3 * source.params["embed.weight"].nbytes


def _same(one: ft.tree.Params, other: ft.tree.Params) -> bool:
    return one.keys() == other.keys() and all(one[name] is other[name] for name in one)


def _has_targets(windows: list[ft.losses.Batch]) -> bool:
    return any(batch["weights"].any() for batch in windows)


def _known(batch: ft.losses.Batch, vocab: int) -> ft.losses.Batch:
    """Each row up to the first added token, which the source cannot read."""
    weights = batch["weights"] * ((batch["inputs"] >= vocab).cumsum(1) == 0)
    return batch | {"inputs": batch["inputs"].clamp(max=vocab - 1), "weights": weights}


def in_words(options: RunOptions, summary: Mapping[str, Any]) -> str | None:
    """None unless the damage is large."""
    kl, before, after = summary.get("general_kl", 0), summary["before"].get("eval/loss"), summary.get("eval/loss")
    on_data = before is not None and (after is None or after - before > _LARGE_KL)
    if loading.is_fresh(options.model) or "general_kl" not in summary or not (on_data or kl is None or kl > _LARGE_KL):
        return None
    ways = {
        "Remove less": True,
        "calibrate on --data self for general use": not (loading.is_own(options.data) or hasattr(options, "epochs")),
        "train for longer with --teacher self": hasattr(options, "teacher"),
        "tune it with finetune --teacher": not hasattr(options, "teacher"),
        "add --sparse-fmt dense to quantize alone": vars(options).get("pattern") and vars(options).get("quant_cfg"),
        "leave the refit on": vars(options).get("repair") is False,
    }
    where = "It is much worse on the held-out data too" if on_data else "It may serve only on text like its data"
    return (
        f"This model is badly damaged: on general text it picks its source's next token "
        f"{summary['general_top1_agreement']:.0%} of the time. {where}. {', or '.join(filter(ways.get, ways))}."
    )
