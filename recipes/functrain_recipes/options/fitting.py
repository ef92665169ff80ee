"""The training options as calls of `ft.make_step` and `ft.fit`."""

from __future__ import annotations

import hashlib
import logging
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import functrain as ft
from functrain import InputError
from functrain_recipes.options import memory, optimizing, training
from functrain_recipes.options.model import is_fresh
from functrain_recipes.options.probes import load_probes
from functrain_recipes.options.run import RunOptions, checksum_of, sample_text
from functrain_recipes.options.teacher import load_teacher
from functrain_recipes.options.training import TrainOptions

log = logging.getLogger("functrain")


Options = TypeVar("Options", bound=TrainOptions)

MOST_SAMPLED_TOKENS = 1 << 18
"""The model samples at most this many tokens to train on. A longer run repeats them."""


@dataclass(frozen=True)
class Run:
    """What stays the same through all the stages of a run."""

    config: ft.run.RunConfig
    data: ft.data.Data
    objective: ft.losses.Objective
    probes: Mapping[str, ft.Probe]
    loggers: list[ft.run.Logger]
    objective_of: Callable[[ft.Bundle], ft.losses.Objective]
    teacher: ft.tree.Params | None = None

    def on(self, bundle: ft.Bundle) -> Run:
        """Return the run for a model that has gained overlays since the run was prepared."""
        return replace(self, objective=self.objective_of(bundle))

    def step(
        self, options: TrainOptions, bundle: ft.Bundle, optimizer: ft.Transform, **probes: ft.Probe
    ) -> ft.train.Step:
        """Build the step, with these probes beside those of --probes."""
        return ft.make_step(
            self.objective,
            optimizer,
            clip=options.clip or None,
            axes=bundle.axes,
            probes={**probes, **self.probes},
            frozen=bundle.frozen,
            micro_batch_size=options.micro_batch_size,
        )

    def evaluate(self, bundle: ft.Bundle, state: ft.TrainState) -> dict[str, float]:
        weights = state.params | state.buffers
        return ft.run.held_out_figures(bundle.model, weights, self.data.held_out, on_records=self.data.on_records)

    def fit(
        self,
        options: TrainOptions,
        bundle: ft.Bundle,
        step: ft.train.Step,
        stage: ft.run.Stage | None = None,
        **more: Any,
    ) -> ft.run.Result:
        """Call `ft.fit` with the options' settings and the `more` arguments. The bundle's tensors are donated."""
        key = ft.random.key(options.seed)
        if stage and stage.number > 1:
            key = ft.random.fold_in(key, f"stage {stage.number}")
        more.setdefault("evaluate", lambda state: self.evaluate(bundle, state))
        params = ft.quant.dithered(bundle.model, bundle.params, ft.random.fold_in(key, "dither"))
        state = step.init(params, key, masks=bundle.masks, buffers=bundle.buffers)
        if options.steps and state.step.is_cpu:
            length = memory.working_length(options, self.data)
            peak = memory.of_training(options, bundle.model, state, length, self.teacher).peak
            counted = "its state, and its activations or gradients"
            memory.announce(peak, counted, "stage" if stage else "run")
        return ft.fit(
            step,
            state,
            self.data.source,
            steps=options.steps,
            out=options.out,
            bundle=bundle,
            config=self.config,
            stage=stage,
            log_every=options.log_every or 1,
            eval_every=options.eval_every,
            save_every=options.save_every,
            keep=None if options.keep == -1 else options.keep or "auto",
            stop_at=options.stop_at,
            export_dtype=options.export_dtype,
            allow_dequantized=options.allow_dequantized,
            loggers=self.loggers,
            donate=True,
            **more,
        )


def prepare(
    options: TrainOptions,
    config: ft.run.RunConfig,
    bundle: ft.Bundle,
    *,
    steps: int | None = None,
    data: ft.data.Data | None = None,
    calibration_rows: int = 0,
    sample_anew: bool = False,
    init_from: str | None = None,
    reinitialized: bool = False,
) -> Run:
    """Load the probes, the teacher and the data, the quickest first. `steps` are those of all stages.

    A command that reads something other than text brings its own `data`. With `sample_anew`, the text of
    --data self replaces that of the stages before. `init_from` names the source of the bundle's weights if that is not
    --model, and `reinitialized` says that they were then drawn afresh.
    """
    probes = load_probes(options, bundle)
    _check(options, bundle)
    loggers = _loggers(options)
    if options.push_to_hub:
        ft.parallel.once(ft.io.check_push)(options.push_to_hub)

    fingerprints = _fingerprints("starting model", init_from or options.model, bundle)
    if code := optimizing.users_code(options):
        fingerprints["optimizer's code"] = _hashed(code)
    if options.teacher == "self" and (reinitialized or (is_fresh(options.model) and not init_from)):
        log.warning("--teacher self is the model as loaded, and that has fresh weights.")
    teacher = load_teacher(options, bundle)
    if teacher:
        name = options.model if options.teacher == "self" else str(options.teacher)
        fingerprints |= _fingerprints("teacher", name, teacher)
        # Under the key "teacher", earlier runs have a hash of other names for the leaves of a wrapped model.
        fingerprints = {("teacher model" if key == "teacher" else key): value for key, value in fingerprints.items()}

    steps = options.steps if steps is None else steps
    drawn = steps * options.batch_size
    unit = "records" if data and not options.mix else f"rows of up to {options.length} tokens"
    if not data and options.length:
        needed = max(min(drawn, MOST_SAMPLED_TOKENS // options.length), options.batch_size, calibration_rows)
        sample_text(options, bundle, options.length, needed, anew=sample_anew)
    data = data or training.load_data(options, bundle)
    if data.rows and drawn:
        log.info(f"{options.data}: {data.rows:,} {unit}; the run makes {drawn / data.rows:.2g} passes.")
    config = replace(config, fingerprints={"data": data.fingerprint, **fingerprints})

    if teacher and options.teacher_top:
        data = _with_top_logits(data, teacher, options.teacher_top, options.out, config, steps)
        teacher = None  # training holds the student alone
    objective_of = partial(_objective, options, teacher)
    return Run(config, data, objective_of(bundle), probes, loggers, objective_of, teacher.params if teacher else None)


def back_off(given: TrainOptions, options: Options, bundle: ft.Bundle, run: Run) -> tuple[Options, Run]:
    """Return the options and the run with a default learning rate that does not harm the pretrained model.

    `options` are the `given` ones once resolved. A rate that the user gave is never changed, and neither is that of
    fresh weights or of a run that has begun.
    """
    chosen_by_user = given.lr is not None or given.muon_lr is not None
    if chosen_by_user or is_fresh(options.model) or ft.run.first_options(options.out):
        return options, run
    assert options.lr is not None, "resolve first"

    def at_rate(lr: float) -> Options:
        return replace(options, lr=lr, muon_lr=None if options.muon_lr is None else round(10 * lr, 12))

    def step_at(lr: float) -> ft.train.Step:
        optimizer = optimizing.bare_optimizer(replace(at_rate(lr), schedule="constant", warmup=0))
        return replace(run, probes={}).step(options, bundle, optimizer)

    lr = ft.run.safe_lr(step_at, bundle, run.data, options.lr, min_lr=options.min_lr, key=options.seed, progress=True)
    lowered = at_rate(lr)
    return lowered, replace(run, config=replace(run.config, options=asdict(lowered)))


def assessment(options: RunOptions, held_out: list[ft.losses.Batch]) -> Callable[[ft.Bundle], Mapping[str, Any]]:
    """Return the `assess` argument of `fit`, which compares the result with the original model.

    The original is loaded again, since training overwrites the run's copy.
    """
    return lambda result: ft.run.Judge(options.loader.load_paged(), held_out).assess(result)


def saved_model(options: RunOptions, base: ft.Bundle) -> ft.Bundle:
    """Return the result of the run's newest stage, from its checkpoint, which unlike an export is exact."""
    device = options.loader.torch_device()
    folder = ft.run.best_checkpoint(options.out)
    return base.at(ft.load_checkpoint(folder, device=device, shard=options.shard, model_only=True).state)


def _check(options: TrainOptions, bundle: ft.Bundle) -> None:
    if options.teacher_top and not options.teacher:
        raise InputError("--teacher-top needs a --teacher.")
    trained = {name: leaf for name, leaf in bundle.params.items() if name not in bundle.frozen}
    optimizing.check_users(options, trained)
    if options.preset == "published" and options.data == TrainOptions.data:
        raise InputError("The preset names no data. Name the paper's corpus, or your own, with --data.")


def _loggers(options: TrainOptions) -> list[ft.run.Logger]:
    loggers: list[ft.run.Logger] = []
    if options.wandb:
        loggers.append(ft.run.Wandb(options.wandb_project, options.wandb_entity))
    if options.tensorboard:
        loggers.append(ft.run.TensorBoard())
    return loggers


def _objective(options: TrainOptions, teacher: ft.Bundle | None, student: ft.Bundle) -> ft.losses.Objective:
    balance = student.model.balance if options.balance_weight is None else options.balance_weight
    if options.teacher_top:
        return ft.losses.kept_distillation(student.model, options.teacher_weight, balance=balance)
    if teacher is None:
        return ft.losses.next_token(student.model, balance=balance)
    weights = teacher.params | teacher.buffers
    return ft.losses.distillation(student.model, teacher.model, weights, options.teacher_weight, balance=balance)


def _with_top_logits(
    data: ft.data.Data, teacher: ft.Bundle, top: int, out: str, config: ft.run.RunConfig, steps: int
) -> ft.data.Data:
    """Run the teacher once, and return the data with its `top` likeliest tokens for each target."""
    # `fit` checks the starting model, once it has its adapters and masks.
    ft.run.check_folder(out, replace(config, adjustable=(*config.adjustable, "starting model")))
    # The file is named after the teacher, since it is written before the folder belongs to this run.
    teacher_hash = _hashed([value for name, value in config.fingerprints.items() if "teacher" in name])
    file = Path(out, f".teacher-{teacher_hash}-{top}.db")
    batches = steps + 1  # a stage looks at the batch after its last
    return data._replace(source=ft.data.with_top_logits(data.source, teacher, file, batches=batches, top=top))


def _fingerprints(role: str, name: str, bundle: ft.Bundle) -> dict[str, str]:
    """Fingerprint the model as it was loaded, since a later stage hands `fit` a smaller one."""
    settings = {key: value for key, value in sorted(bundle.config.items()) if key[0] != "_" and "version" not in key}
    fingerprints = {role: ft.run.fingerprint(bundle.params), f"{role}'s config": _hashed(settings)}
    return fingerprints | checksum_of(role, name, bundle)


def _hashed(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]
