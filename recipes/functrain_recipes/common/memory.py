"""What a command says of its memory before it starts. Linux ends a process that outgrows it without a word."""

from __future__ import annotations

import logging
import os

from rich.filesize import decimal

import functrain as ft
from functrain_recipes.common import loading
from functrain_recipes.common.messages import to_save_memory
from functrain_recipes.common.options import ModelOptions, RunOptions

log = logging.getLogger("functrain")


def announce(options: object, least: int, counted: str, what: str = "run") -> None:
    """Say that each rank needs at `least` these bytes for what is `counted`, and refuse work that cannot fit."""
    needed = least * int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    message = f"This {what} needs at least {decimal(needed)} of memory, for {counted}"
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if os.name == "posix" else needed
    if needed <= memory:
        log.info(f"{message}.")
        return
    message += f", and this machine has {decimal(memory)}. {to_save_memory(vars(options))}"
    if not getattr(options, "dry_run", False):  # a plan may be for another machine
        raise ft.InputError(message)
    log.info(message)


def of_inference(
    options: object,
    bundle: ft.Bundle,
    rows: int,
    length: int,
    *,
    paged: bool = False,
    calibrated: int = 0,
) -> None:
    """Announce `estimate_inference_memory`. It knows the decoder on a CPU, when that is not sharded."""
    on_gpu = isinstance(options, ModelOptions) and loading.choose_device(options)[0].type == "cuda"
    if not isinstance(bundle.model, ft.models.Decoder) or on_gpu or getattr(options, "shard", False):
        return
    least = ft.run.estimate_inference_memory(
        bundle.model, bundle.params, rows, length, paged=paged, calibrated=calibrated
    )
    weights = "its largest block or table" if paged else "its weights"
    if calibrated:
        announce(options, least, f"{weights}, hidden states and one Hessian", "calibration")
    else:
        announce(options, least, f"{weights} and hidden states")


def of_passes(options: RunOptions, bundle: ft.Bundle, length: int, tokens: int, *, trains: bool = False) -> None:
    """For passes that calibrate on `tokens`. A run that `trains` is not paged."""
    paged = loading.stays_paged(options, bundle) and not trains
    of_inference(options, bundle, options.batch_size, length, paged=paged, calibrated=tokens)
