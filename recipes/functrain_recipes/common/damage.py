"""How much a run that makes a model smaller has changed it."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import functrain as ft
from functrain_recipes.common import loading
from functrain_recipes.common.options import RunOptions

GENERAL = _GENERAL_WINDOWS, _GENERAL_LENGTH = 16, 128
_LARGE_KL = 0.5  # nats a token, at which perplexity is about 1.6 times the source's


def assessment(options: RunOptions, held_out: list[ft.losses.Batch]) -> Callable[[ft.Bundle], dict[str, float]]:
    """For `fit`: KL and top-token agreement against the source, on the held-out data and on text that it writes."""

    def assess(result: ft.Bundle) -> dict[str, float]:
        source = loading.load_paged(options)  # anew, since the run has used up its weights

        def compared(windows: list[ft.losses.Batch]) -> dict[str, float]:
            if not any(batch["weights"].any() for batch in windows):
                return {}
            found = ft.evaluate.Reference(source.model, source.params, windows).compared(result.model, result.params)
            return {name: found[name] for name in ("kl", "top1_agreement")}

        # With one byte for each parameter, the check needs no more memory than the passes did.
        room = ft.tree.size(source.params) if loading.stays_paged(options, source) else math.inf
        length = min(_GENERAL_LENGTH, source.decoder.positions)
        general = compared(ft.data.own_windows(source, _GENERAL_WINDOWS, length, batch_size=4, room=room))
        own = compared([_known(batch, source.model.vocab) for batch in held_out])
        return own | {f"general_{name}": figure for name, figure in general.items()}

    return assess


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
