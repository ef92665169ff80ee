"""From the shared options to a schedule and an optimizer."""

from __future__ import annotations

import ast
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import functrain as ft
from functrain_recipes.common import loading
from functrain_recipes.common.options import TrainOptions

if TYPE_CHECKING:
    Schedule = ft.schedules.Schedule


class Choice(NamedTuple):
    """A choice of --optimizer."""

    make: Callable[..., ft.Transform]
    """It gets `lr`, which is a schedule, and the options that it names. So does a user's function."""
    lr: float = 1.0
    """Its usual learning rate, as a multiple of AdamW's."""


def _with_betas(name: str) -> Callable[..., ft.Transform]:
    def make(lr: Schedule, beta1: float, beta2: float, weight_decay: float) -> ft.Transform:
        made: ft.Transform = getattr(ft.optim, name)(lr, b1=beta1, b2=beta2, weight_decay=weight_decay)
        return made

    return make


def _muon(lr: Schedule, muon_lr: Schedule, beta1: float, beta2: float, weight_decay: float) -> ft.Transform:
    muon, rest = ft.optim.muon(muon_lr, weight_decay=weight_decay), _with_betas("adamw")(lr, beta1, beta2, weight_decay)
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
_PASSED = ("lr", "muon_lr", "weight_decay", "beta", "beta1", "beta2", "steps", "warmup")


def _choice(name: str) -> Choice:
    if ".py:" not in name:
        if (found := OPTIMIZERS.get(name.replace("_", "-"))) is None:
            raise ft.InputError(
                f"No optimizer is called {name!r}. There are: {', '.join(OPTIMIZERS)}, or FILE.py:NAME."
            )
        return found
    file, _, own = name.rpartition(":")
    if not callable(make := loading.defined_in("--optimizer", Path(file), own)):
        raise ft.InputError(f"{file} defines no function {own!r}. It should take `lr` and return a Transform.")
    return Choice(make)


def usual_lr(options: TrainOptions, *, adam: float, sgdm: float) -> float:
    """A command's default learning rate. sgd's sum of gradients is 1 / (1 - beta) times sgdm's average."""
    factor = 1.0 if ".py:" in options.optimizer else _choice(options.optimizer).lr
    return {"sgdm": sgdm, "sgd": round(sgdm * (1 - options.beta), 12)}.get(options.optimizer, round(adam * factor, 12))


def _schedule(options: TrainOptions, peak: float) -> Schedule:
    """The options' schedule, scaled to another `peak` than --lr if need be."""
    assert options.warmup is not None, "resolve first"
    if options.schedule == "constant":
        return ft.schedules.constant(peak, warmup=options.warmup)
    end = options.min_lr * peak / options.lr if options.lr else 0.0
    if options.schedule == "hold":
        return ft.schedules.hold(peak, options.steps, warmup=options.warmup, warmdown=options.warmdown or 0, end=end)
    decay = ft.schedules.cosine if options.schedule == "cosine" else ft.schedules.linear
    return decay(peak, options.steps, warmup=options.warmup, end=end)


def _made(options: TrainOptions) -> ft.Transform:
    assert options.lr is not None and options.weight_decay is not None, "resolve first"
    make, offered = _choice(options.optimizer).make, {name: getattr(options, name) for name in _PASSED}
    muon_lr = 10 * options.lr if options.muon_lr is None else options.muon_lr
    offered |= {"lr": _schedule(options, options.lr), "muon_lr": _schedule(options, muon_lr)}
    try:
        signature = inspect.signature(make)
        arguments: dict[str, Any] = {name: x for name, x in offered.items() if name in ("lr", *signature.parameters)}
        signature.bind(**arguments)
    except TypeError as error:
        raise ft.InputError(
            f"{options.optimizer} must take lr, and may take {', '.join(_PASSED[1:])}: {error}."
        ) from None
    if not isinstance(made := make(**arguments), ft.Transform):
        raise ft.InputError(f"{options.optimizer} returns {type(made).__name__}, and not a functrain.Transform.")
    return made


def check_users(options: TrainOptions, params: ft.tree.Params) -> None:
    """Raise if --optimizer is a user's that would break the run."""
    if ".py:" in options.optimizer:
        try:
            ft.optim.require_pure(_made(options), params)
        except TypeError as error:
            if "'function'" not in str(error):
                raise
            raise ft.InputError(
                f"{options.optimizer} fails: {error}. Its lr is a function of the step. Call lr(step), or chain "
                "functrain.optim.scale_by_lr(lr)."
            ) from None


def users_code(options: TrainOptions) -> str | None:
    """That of --optimizer's file, without its comments and layout."""
    file = options.optimizer.rpartition(":")[0]
    return ast.unparse(ast.parse(Path(file).read_bytes())) if file.endswith(".py") else None


def make_optimizer(options: TrainOptions, *, record_update: bool = False) -> ft.Transform:
    optimizer = _made(options)
    if options.random_scaling or record_update:
        optimizer = ft.optim.random_scale(optimizer) if options.random_scaling else ft.optim.record_update(optimizer)
    return optimizer if options.average is None else ft.optim.average(optimizer, options.average)
