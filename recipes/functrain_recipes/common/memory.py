"""What a command says of its memory before it starts. Linux ends a process that outgrows it without a word."""

from __future__ import annotations

import logging
import os
from typing import Any

import functrain as ft
from functrain_recipes.common import damage, loading
from functrain_recipes.common.messages import to_save_memory
from functrain_recipes.common.options import ModelOptions, RunOptions

log = logging.getLogger("functrain")


def announce(options: object, peak: int, what: str = "run") -> None:
    """`peak` is that of one rank, in bytes."""
    needed = peak * int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    said = f"This {what} needs about {needed / 1e9:.2f} GB of memory"
    if os.name == "posix" and needed > (memory := os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")):
        log.warning(f"{said}, and this machine has {memory / 1e9:.0f}. {to_save_memory(vars(options))}")
    else:
        log.info(f"{said}.")


def of_inference(options: object, bundle: ft.Bundle, rows: int, length: int, what: str = "run", **work: Any) -> None:
    """Announce `estimate_inference_memory` of this `work`. It knows the decoder on a CPU, when that is not sharded."""
    on_gpu = isinstance(options, ModelOptions) and loading.choose_device(options)[0].type == "cuda"
    if isinstance(model := bundle.model, ft.models.Decoder) and not (on_gpu or getattr(options, "shard", False)):
        announce(options, ft.run.estimate_inference_memory(model, bundle.params, rows, length, **work), what)


def of_passes(options: RunOptions, bundle: ft.Bundle, length: int, tokens: int, *, trains: bool = False) -> None:
    """For passes that calibrate on `tokens`, and the comparison with the source. A run that `trains` is not paged."""
    own = (tokens // length + options.eval_windows, length) if loading.is_own(options.data) else damage.GENERAL
    paged = loading.stays_paged(options, bundle) and not trains
    work: dict[str, Any] = {"paged": paged, "written": own, "calibrated": tokens, "compared": True}
    work |= {"room": damage.room_to_write(bundle)} if paged and own is damage.GENERAL else {}
    of_inference(options, bundle, options.batch_size, length, "calibration" if trains else "run", **work)
