"""The optimizer and the schedule that the training options name."""

from __future__ import annotations

import ast
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import functrain as ft
from functrain_recipes.options.training import TrainOptions
from functrain_recipes.options.user_code import defined_in


class Choice(NamedTuple):
    """A choice of --optimizer."""

    make: Callable[..., ft.Transform]
    """This function builds the optimizer. It gets `lr`, which is a schedule, and the options that its signature
    names. A user's function is called in the same way."""
    lr: float = 1.0
    """Its usual learning rate, as a multiple of AdamW's."""


def _with_betas(name: str) -> Callable[..., ft.Transform]:
    def make(lr: ft.schedules.Schedule, beta1: float, beta2: float, weight_decay: float) -> ft.Transform:
        made: ft.Transform = getattr(ft.optim, name)(lr, b1=beta1, b2=beta2, weight_decay=weight_decay)
        return made

    return make


def _muon(
    lr: ft.schedules.Schedule, muon_lr: ft.schedules.Schedule, beta1: float, beta2: float, weight_decay: float
) -> ft.Transform:
    muon = ft.optim.muon(muon_lr, weight_decay=weight_decay)
    rest = _with_betas("adamw")(lr, beta1, beta2, weight_decay)
    return ft.optim.partition(ft.optim.block_matrices, muon, rest)


OPTIMIZERS = {
    "adamw": Choice(_with_betas("adamw")),
    "adam": Choice(_with_betas("adam")),
    "sgd": Choice(lambda lr, beta, weight_decay: ft.optim.sgd(lr, beta=beta, weight_decay=weight_decay)),
    "sgdm": Choice(lambda lr, beta, weight_decay: ft.optim.sgdm(lr, beta=beta, weight_decay=weight_decay)),
    "muon": Choice(_muon),
    "lion": Choice(_with_betas("lion"), 0.2),
    "adafactor": Choice(lambda lr, weight_decay: ft.optim.adafactor(lr, weight_decay=weight_decay), 20),
    "soap": Choice(_with_betas("soap")),
    "schedule-free": Choice(_with_betas("schedule_free_adamw"), 2),
    "averaged-adamw": Choice(_with_betas("adamw")),
}


def _choice(name: str) -> Choice:
    if ".py:" not in name:
        choice = OPTIMIZERS.get(name.replace("_", "-"))
        if choice is None:
            raise ft.InputError(
                f"No optimizer is called {name!r}. There are: {', '.join(OPTIMIZERS)}, or FILE.py:NAME."
            )
        return choice
    file, _, function = name.rpartition(":")
    make = defined_in("--optimizer", Path(file), function)
    if not callable(make):
        raise ft.InputError(f"{file} defines no function {function!r}. It should take `lr` and return a Transform.")
    return Choice(make)


def usual_lr(options: TrainOptions, *, adam: float, sgdm: float) -> float:
    """Return a command's default learning rate for --optimizer, given its rates for `adam` and `sgdm`.

    sgd sums the gradients where sgdm averages them, so its rate is sgdm's times 1 - beta.
    """
    if options.optimizer == "sgdm":
        return sgdm
    if options.optimizer == "sgd":
        return round(sgdm * (1 - options.beta), 12)
    factor = 1.0 if ".py:" in options.optimizer else _choice(options.optimizer).lr
    return round(adam * factor, 12)


def default_lr(options: TrainOptions, *, adam: float, sgdm: float) -> float:
    """Return the default rate that the run in --out chose after its trial steps, or else the `usual_lr`."""
    return _recorded_lr(options) or usual_lr(options, adam=adam, sgdm=sgdm)


def _recorded_lr(given: TrainOptions) -> float | None:
    """Return the default rate that the run in --out settled on, or None if there is no such run."""
    if not ft.run.first_options(given.out):
        return None
    saved = ft.run.read_config(Path(given.out, "config.json"))
    return saved["options"].get("lr") if "lr" in saved.get("derived", ()) else None


def _schedule(options: TrainOptions, peak: float) -> ft.schedules.Schedule:
    """Return the options' schedule, scaled to another `peak` than --lr if need be."""
    assert options.warmup is not None, "resolve first"
    if options.schedule == "constant":
        return ft.schedules.constant(peak, warmup=options.warmup)
    end = options.min_lr * peak / options.lr if options.lr else 0.0
    if options.schedule == "hold":
        return ft.schedules.hold(peak, options.steps, warmup=options.warmup, warmdown=options.warmdown or 0, end=end)
    decay = ft.schedules.cosine if options.schedule == "cosine" else ft.schedules.linear
    return decay(peak, options.steps, warmup=options.warmup, end=end)


def bare_optimizer(options: TrainOptions) -> ft.Transform:
    """Return --optimizer with its schedule, and with none of the wrappers that `make_optimizer` adds."""
    assert options.lr is not None and options.weight_decay is not None, "resolve first"
    make = _choice(options.optimizer).make
    muon_lr = 10 * options.lr if options.muon_lr is None else options.muon_lr
    offered = {
        "lr": _schedule(options, options.lr),
        "muon_lr": _schedule(options, muon_lr),
        "weight_decay": options.weight_decay,
        "beta": options.beta,
        "beta1": options.beta1,
        "beta2": options.beta2,
        "steps": options.steps,
        "warmup": options.warmup,
    }
    try:
        signature = inspect.signature(make)
        arguments: dict[str, Any] = {
            name: value for name, value in offered.items() if name in ("lr", *signature.parameters)
        }
        signature.bind(**arguments)
    except TypeError as error:
        raise ft.InputError(
            f"{options.optimizer} must take lr, and may take {', '.join(list(offered)[1:])}: {error}."
        ) from None
    made = make(**arguments)
    if not isinstance(made, ft.Transform):
        raise ft.InputError(f"{options.optimizer} returns {type(made).__name__}, and not a functrain.Transform.")
    return made


def check_users(options: TrainOptions, params: ft.tree.Params) -> None:
    """If --optimizer names a user's own optimizer, test it, and raise if it would break the run."""
    if ".py:" in options.optimizer:
        try:
            ft.optim.require_pure(bare_optimizer(options), params)
        except TypeError as error:
            if "'function'" not in str(error):
                raise
            raise ft.InputError(
                f"{options.optimizer} fails: {error}. Its lr is a function of the step. Call lr(step), or chain "
                "functrain.optim.scale_by_lr(lr)."
            ) from None


def users_code(options: TrainOptions) -> str | None:
    """Return the code in --optimizer's file, without its comments and layout."""
    file = options.optimizer.rpartition(":")[0]
    return ast.unparse(ast.parse(Path(file).read_bytes())) if file.endswith(".py") else None


def make_optimizer(options: TrainOptions, *, record_update: bool = False) -> ft.Transform:
    """Return the optimizer to train with. With `record_update` it keeps its last update, which diagnostics read."""
    optimizer = bare_optimizer(options)
    if options.random_scaling:
        optimizer = ft.optim.random_scale(optimizer)  # which records its update too
    elif record_update:
        optimizer = ft.optim.record_update(optimizer)
    if options.average is not None:
        optimizer = ft.optim.average(optimizer, options.average)
    return optimizer
