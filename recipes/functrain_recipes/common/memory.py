"""What a command says of its memory before it starts. Linux ends a process that outgrows it without a word."""

from __future__ import annotations

import logging
import os
from typing import Any

import functrain as ft
from functrain_recipes.common import damage, loading
from functrain_recipes.common.messages import to_save_memory
from functrain_recipes.common.options import RunOptions

log = logging.getLogger("functrain")


def announce(options: object, peak: int, *, quietly: bool = False) -> None:
    """With `quietly`, only if the machine has too little for its ranks of `peak` bytes each."""
    needed = peak * int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    said = f"This run needs about {needed / 1e9:.2f} GB of memory"
    if os.name == "posix" and needed > (memory := os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")):
        log.warning(f"{said}, and this machine has {memory / 1e9:.0f}. {to_save_memory(vars(options))}")
    elif not quietly:
        log.info(f"{said}.")


def of_inference(options: object, bundle: ft.Bundle, rows: int, length: int, **work: Any) -> None:
    """Announce `estimate_inference_memory` of this `work`. It knows the decoder on a CPU, when that is not sharded."""
    model, sharded = bundle.model, getattr(options, "shard", False)
    if isinstance(model, ft.models.Decoder) and not (sharded or bundle.params["embed.weight"].is_cuda):
        announce(options, ft.run.estimate_inference_memory(model, bundle.params, rows, length, **work))


def of_passes(options: RunOptions, bundle: ft.Bundle, length: int, windows: int) -> None:
    """For a run that calibrates on `windows`, and ends by comparing the result with its source."""
    own = (windows + options.eval_windows, length) if loading.is_own(options.data) else damage.GENERAL
    work = {"written": own, "calibrated": windows * length, "compared": True}
    of_inference(options, bundle, options.batch_size, length, paged=loading.stays_paged(options, bundle), **work)
