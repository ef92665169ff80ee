"""A command reports the memory that it needs before it starts, since Linux silently kills a process that runs out."""

from __future__ import annotations

import logging
import os

from rich.filesize import decimal

import functrain as ft
from functrain_recipes.command_line.messages import USE_LESS_MEMORY
from functrain_recipes.options.model import Loader
from functrain_recipes.options.run import RunOptions
from functrain_recipes.options.training import TrainOptions

log = logging.getLogger("functrain")


_SAMPLED_TOKENS = 1 << 18
"""The length of a run's rows is measured on so many tokens at most."""


def announce(least: int, counted: str, what: str = "run", *, dry_run: bool = False) -> None:
    """Log the memory that the work needs, and raise if this machine has less, except in a `dry_run`.

    `least` is a lower bound in bytes for each rank. In the message, `counted` says what those bytes hold, and `what`
    names the work.
    """
    needed = least * int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    message = f"This {what} needs at least {decimal(needed)} of memory, for {counted}"
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if os.name == "posix" else needed
    if needed <= installed:
        log.info(f"{message}.")
        return
    message += f", and this machine has {decimal(installed)}. {USE_LESS_MEMORY}"
    if not dry_run:  # a plan may be for another machine
        raise ft.InputError(message)
    log.info(message)


def announce_inference(
    loader: Loader,
    bundle: ft.Bundle,
    rows: int,
    length: int,
    *,
    paged: bool = False,
    calibrated: int = 0,
) -> None:
    """Announce the result of `estimate_inference_memory`, which covers only an unsharded model on a CPU."""
    on_gpu = loader.torch_device().type == "cuda"
    if on_gpu or loader.shard:
        return
    least = ft.run.estimate_inference_memory(
        bundle.model, bundle.params, rows, length, paged=paged, calibrated=calibrated
    )
    weights = "its largest block or table" if paged else "its weights"
    if calibrated:
        announce(least, f"{weights}, hidden states and one Hessian", "calibration", dry_run=loader.dry_run)
    else:
        announce(least, f"{weights} and hidden states", dry_run=loader.dry_run)


def announce_passes(options: RunOptions, bundle: ft.Bundle, length: int, tokens: int, *, trains: bool = False) -> None:
    """Announce the memory of passes that calibrate on `tokens`. A run that `trains` is not paged."""
    paged = options.loader.stays_paged(bundle) and not trains
    announce_inference(options.loader, bundle, options.batch_size, length, paged=paged, calibrated=tokens)


def of_training(
    options: TrainOptions, model: ft.models.Model, state: ft.TrainState, length: int, teacher: ft.tree.Params | None
) -> ft.run.Memory:
    """Estimate what each rank needs to train on rows of `length` tokens."""
    return ft.run.estimate_memory(
        model, state, options.rows_at_once(), length, ranks=options.rank_count(), shard=options.shard, teacher=teacher
    )


def working_length(options: TrainOptions, data: ft.data.Data) -> int:
    """Return the row length to estimate memory with, since records are often far shorter than --length.

    It is the largest mean row length among the first micro-batches, without padding. With dropout or compilation it is
    the length of the longest row.
    """
    if not (data.rows and options.length and options.steps):
        return options.length or 0
    at_once = options.rows_at_once()
    drawn = options.steps * options.batch_size
    lengths: list[int] = []
    for batch in data.leading(min(drawn, data.rows, max(at_once, _SAMPLED_TOKENS // options.length))):
        up_to_last_target = batch["weights"].flip(1).cumsum(1) > 0
        lengths += up_to_last_target.sum(1).tolist()
    if options.dropout or options.compile:  # these work on the padding too
        return max(lengths)
    passes = [lengths[start : start + at_once] for start in range(0, len(lengths), at_once)]
    return max(sum(rows) // len(rows) for rows in passes)
