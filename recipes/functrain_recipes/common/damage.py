"""How a run that makes a model smaller is held against its original, and what to try if it was damaged."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import functrain as ft
from functrain_recipes.common import loading
from functrain_recipes.common.options import RunOptions


def assessment(options: RunOptions, held_out: list[ft.losses.Batch]) -> Callable[[ft.Bundle], Mapping[str, Any]]:
    """For `fit`. It loads the original anew at the end, since training uses up the run's own copy."""
    return lambda result: ft.run.Judge(loading.load_paged(options), held_out).assess(result)


def with_original_settings(options: RunOptions, result: ft.Bundle) -> ft.Bundle:
    """The model without the chat template and the tokens that the run gave it, for weights that never learnt them."""
    original = loading.load_paged(replace(options, chat_template=None))
    result = ft.overlays.fold(result)
    rows = {name: original.params[name] for name in result.decoder.axes.leaves_on("vocab")}
    if result.tokenizer and original.tokenizer and result.tokenizer.size > original.tokenizer.size:
        config = replace(result.decoder.config, vocab=original.model.vocab)
        masks = {name: x for name, x in result.masks.items() if name not in rows}
        masks |= {name: x for name, x in original.masks.items() if name in rows}
        model = replace(result.decoder, config=config)
        result = replace(result, model=model, params=result.params | ft.parallel.whole(rows), masks=masks)
    return replace(result, tokenizer=original.tokenizer)


def advice(options: RunOptions, verdict: str) -> str:
    """What to try next, among the things that this command offers."""
    given = vars(options)
    if verdict == "nothing learnt":
        return "Try a lower --lr, or more data."
    removes = "epochs" not in given or given.get("pattern") or given.get("quant_cfg")
    if not removes or "accelerator_type" in given or "init_from" in given:
        return "Try a lower --lr, fewer steps, or more data."
    ways = ["Remove less"]
    if verdict == "narrowed" and not (loading.is_own(options.data) or "epochs" in given):
        ways.append("calibrate on --data self for general use")
    ways.append("train for longer with --teacher self" if "teacher" in given else "tune it with finetune --teacher")
    if given.get("pattern") and given.get("quant_cfg"):
        ways.append("quantize without sparsity")
    if given.get("repair") is False:
        ways.append("leave the refit on")
    return f"{', or '.join(ways)}."
