"""What every training command does with the shared options."""

from __future__ import annotations

import json
import logging
from collections.abc import Callable, Collection, Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, TypeVar

import functrain as ft
from functrain import InputError
from functrain_recipes.loading import choose_device, choose_length, text_of
from functrain_recipes.options import ADJUSTABLE, TrainOptions

log = logging.getLogger("functrain")

Options = TypeVar("Options", bound=TrainOptions)


def resolve(options: Options, bundle: ft.Bundle, *, length: int, **defaults: Any) -> Options:
    """The options with each one that was not given worked out. `length` and `defaults` are the command's own."""
    if options.keep == 0:
        raise InputError("--keep is 0, and a run needs a checkpoint to resume from. Keep at least 1, or -1 for all.")
    steps = options.steps
    usual: dict[str, Any] = {
        "dtype": choose_device(options)[1],
        "export_dtype": bundle.stored_dtype,
        "warmup": min(10_000, steps // 10),
        "weight_decay": 0.0,
        "log_every": max(1, steps // 1000),
        "eval_every": max(1, steps // 5),
        "save_every": min(1000, max(1, steps // 4)),
    }
    derived = {name: value for name, value in (usual | defaults).items() if getattr(options, name) is None}
    return replace(options, length=choose_length(options, bundle, length), **derived)


def identify(command: str, given: Options, resolved: Options, adjustable: Collection[str] = ()) -> ft.run.RunConfig:
    """What tells this run from another. Raises if `--out` holds another."""
    options = asdict(resolved)
    derived = [name for name, value in asdict(given).items() if value != options[name]]
    config = ft.run.RunConfig(options, command, (*ADJUSTABLE, *adjustable), derived)
    ft.run.check_folder(resolved.out, config)
    return config


def make_optimizer(options: TrainOptions, *, record_update: bool = False) -> ft.Transform:
    assert options.lr is not None and options.warmup is not None and options.weight_decay is not None, "resolve first"
    if options.schedule == "constant":
        rate = ft.schedules.constant(options.lr, warmup=options.warmup)
    else:
        rate = getattr(ft.schedules, options.schedule)(options.lr, options.steps, warmup=options.warmup)
    if options.optimizer == "sgdm":
        optimizer = ft.optim.sgdm(rate, beta=options.beta, weight_decay=options.weight_decay)
    else:
        optimizer = ft.optim.adamw(rate, b1=options.beta1, b2=options.beta2, weight_decay=options.weight_decay)
    if options.random_scaling:
        return ft.optim.random_scale(optimizer)
    return ft.optim.record_update(optimizer) if record_update else optimizer


def make_step(
    options: TrainOptions, bundle: ft.Bundle, optimizer: ft.Transform, probes: Mapping[str, ft.Probe]
) -> ft.train.Step:
    return ft.make_step(
        ft.losses.next_token(bundle.model),
        optimizer,
        clip=options.clip or None,
        axes=bundle.axes,
        probes=probes,
        frozen=bundle.frozen,
        micro_batch_size=options.micro_batch_size,
    )


def load_data(options: TrainOptions, bundle: ft.Bundle) -> ft.data.Data:
    assert options.length, "resolve first"
    text, eval_text = text_of(options), None
    if options.eval_data and options.eval_data != options.data:
        eval_text = text.beside(options.eval_data, options.eval_split)
    elif options.eval_data or options.eval_split:
        eval_text = replace(text, split=options.eval_split)
    return ft.data.prepare(
        text,
        bundle.tokenizer,
        length=options.length,
        batch_size=options.batch_size,
        seed=options.seed,
        vocab=bundle.model.vocab,
        pack=options.pack,
        shuffle=options.shuffle,
        shuffle_buffer=options.shuffle_buffer,
        max_token_share=options.max_token_share,
        eval_text=eval_text,
        eval_windows=options.eval_windows,
        eval_batch_size=min(options.micro_batch_size or options.batch_size, options.batch_size),
    )


def train(
    options: TrainOptions,
    config: ft.run.RunConfig,
    bundle: ft.Bundle,
    step: ft.train.Step,
    *,
    edit: ft.train.Edit | None = None,
    columns: Callable[[ft.TrainState], Mapping[str, Any]] | None = None,
) -> ft.run.Result | None:
    """Read the data and run `fit`, which takes over the bundle's tensors. None after `--dry-run`."""
    loggers: list[ft.run.Logger] = [ft.run.Wandb(options.wandb_project, options.wandb_entity)] if options.wandb else []
    loggers += [ft.run.TensorBoard()] if options.tensorboard else []
    data = load_data(options, bundle)
    config = replace(config, fingerprints={"data": data.fingerprint})
    if data.rows:
        passes = options.steps * options.batch_size / data.rows
        log.info(f"{options.data}: {data.rows:,} rows of {options.length} tokens; the run makes {passes:.2g} passes.")
    if options.dry_run:
        ft.run.check_folder(options.out, config)
        data.source(None)
        print(json.dumps(config.options, indent=2))
        return None

    def evaluate(state: ft.TrainState) -> dict[str, float]:
        return ft.evaluate.perplexity(bundle.model, state.params | state.buffers, data.held_out)

    return ft.fit(
        step,
        step.init(bundle.params, options.seed, masks=bundle.masks, buffers=bundle.buffers),
        data.source,
        steps=options.steps,
        out=options.out,
        bundle=bundle,
        config=config,
        edit=edit,
        columns=columns,
        evaluate=evaluate,
        log_every=options.log_every or 1,
        eval_every=options.eval_every,
        save_every=options.save_every,
        keep=None if options.keep < 0 else options.keep,
        stop_at=options.stop_at,
        export_dtype=options.export_dtype,
        loggers=loggers,
        donate=True,
    )


_SHOWN: dict[str, tuple[str, Callable[[float], str]]] = {
    "eval/loss": ("held-out loss", "{:.4f}".format),
    "parameters": ("parameters", "{:,}".format),
    "nonzeros": ("non-zeros", "{:,}".format),
    "stored_parameters": ("stored, with padding", "{:,}".format),
    "bytes": ("size of the weights", lambda value: f"{value / 1e6:,.2f} MB"),
    "latency_seconds": ("time to score a row", lambda value: f"{value * 1e3:,.1f} ms"),
}


def print_result(out: str, result: ft.run.Result) -> None:
    """Size, speed and loss before and after, and where the results are."""
    from rich.console import Console
    from rich.table import Column, Table

    if result.finished:
        table = Table("", Column("before", justify="right"), Column("after", justify="right"), box=None)
        for key, (label, shown) in _SHOWN.items():
            values = (result.summary["before"].get(key), result.summary.get(key))
            table.add_row(label, *("-" if value is None else shown(value) for value in values))
        Console().print(table)
        print(f"Model:  {Path(out, 'model')}")
    else:
        print(f"Stopped and saved at step {int(result.state.step)}. Run the command without --stop-at to go on.")
    print(f"Report: {Path(out, 'report.html')}")
