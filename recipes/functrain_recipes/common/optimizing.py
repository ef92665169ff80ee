"""From the shared options to a schedule and an optimizer."""

from __future__ import annotations

import ast
import inspect
import logging
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import functrain as ft
from functrain_recipes.common import loading
from functrain_recipes.common.options import TrainOptions

if TYPE_CHECKING:
    from functrain_recipes.common.training import Run

    Schedule = ft.schedules.Schedule

log = logging.getLogger("functrain")

Options = TypeVar("Options", bound=TrainOptions)

_TRIAL_STEPS = 3
_TRIAL_WINDOWS = 4
_TOLERATED_RISE = 0.1  # of the loss, in nats
_BACK_OFF_FACTOR = 3
_MOST_BACK_OFFS = 4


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


def default_lr(options: TrainOptions, *, adam: float, sgdm: float) -> float:
    """Returns the `usual_lr`, or the rate that the run in --out has backed off to."""
    return _recorded_lr(options) or usual_lr(options, adam=adam, sgdm=sgdm)


def _recorded_lr(given: TrainOptions) -> float | None:
    """Returns the default rate that the run in --out settled on, or None if there is no such run."""
    if not ft.run.first_options(given.out):
        return None
    saved = ft.run.read_config(Path(given.out, "config.json"))
    return saved["options"].get("lr") if "lr" in saved.get("derived", ()) else None


def back_off(given: TrainOptions, options: Options, bundle: ft.Bundle, run: Run) -> tuple[Options, Run]:
    """Lowers a default learning rate until a few trial steps no longer harm the pretrained model.

    Adam moves each weight by about the rate, whatever that does to the output. So a rate that suits one model ruins
    another whose activations are larger. The trial reads training data alone, and leaves `bundle` as it is.

    `options` are the `given` ones once resolved, with the `default_lr`. The options and
    the run are returned with the rate to train at. A rate that the user gave is never changed.
    """
    chosen_by_user = given.lr is not None or given.muon_lr is not None
    is_pretrained = not (loading.is_fresh(options.model) or getattr(options, "init_from", None))
    if chosen_by_user or not is_pretrained or ft.run.first_options(options.out):
        return options, run
    assert options.lr is not None, "resolve first"
    usual = options.lr
    windows = run.data.calibration(min(_TRIAL_WINDOWS, run.data.rows or _TRIAL_WINDOWS))
    starting_loss = ft.evaluate.perplexity(bundle.model, bundle.params | bundle.buffers, windows)["loss"]

    for _ in range(_MOST_BACK_OFFS):
        if _passes_trial(options, bundle, run, windows, limit=starting_loss + _TOLERATED_RISE):
            break
        options = _with_lower_lr(options)

    if options.lr != usual:
        log.info(f"Trial steps at the usual learning rate of {usual:g} raise the loss. This run takes {options.lr:g}.")
    return options, replace(run, config=replace(run.config, options=asdict(options)))


def _passes_trial(
    options: TrainOptions, bundle: ft.Bundle, run: Run, windows: list[ft.losses.Batch], limit: float
) -> bool:
    """Tells whether the loss on `windows` stays within `limit` while a copy takes the first steps at the peak rate."""
    step = ft.make_step(
        run.objective,
        _made(replace(options, schedule="constant", warmup=0)),
        clip=options.clip or None,
        axes=bundle.axes,
        frozen=bundle.frozen,
        micro_batch_size=options.micro_batch_size,
    )
    params = {name: leaf if name in bundle.frozen else leaf.clone() for name, leaf in bundle.params.items()}
    state = step.init(params, options.seed, masks=bundle.masks, buffers=bundle.buffers)
    cursor = None
    with ft.progress.bar(f"Trying a learning rate of {options.lr:g}", _TRIAL_STEPS) as advance:
        for _ in range(_TRIAL_STEPS):
            batch, cursor = run.data.source(cursor)
            state, _metrics = step(state, batch, donate=True)
            loss = ft.evaluate.perplexity(bundle.model, state.params | state.buffers, windows)["loss"]
            advance(note=f"loss {loss:.4f}")
            if not loss <= limit:  # a NaN fails too
                return False
    return True


def _with_lower_lr(options: Options) -> Options:
    assert options.lr is not None, "resolve first"
    rounded = float(f"{options.lr / _BACK_OFF_FACTOR:.2g}")
    lr = max(rounded, options.min_lr)
    muon_lr = None if options.muon_lr is None else round(10 * lr, 12)
    return replace(options, lr=lr, muon_lr=muon_lr)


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
