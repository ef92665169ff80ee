"""What every training command does with the shared options."""

from __future__ import annotations

import hashlib
import logging
from collections.abc import Callable, Collection, Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import functrain as ft
from functrain import InputError
from functrain_recipes.common import loading, memory, optimizing
from functrain_recipes.common.options import ADJUSTABLE, MOVABLE, RunOptions, TrainOptions

log = logging.getLogger("functrain")

Options = TypeVar("Options", bound=TrainOptions)

MOST_OWN_TOKENS = 1 << 18
"""That the model writes to train on. A longer run goes over them again."""
MOST_HELD_OUT_RECORDS = 256
_SAMPLED_TOKENS = 1 << 18


def first_steps(options: TrainOptions) -> int:
    """The steps that the run began with. If it goes on for more, its warm-up and its cuts stay where they were."""
    begun = ft.run.first_options(options.out).get("steps")
    return min(options.steps, begun) if isinstance(begun, int) and begun else options.steps


def held_out_rows(options: RunOptions, length: int) -> int:
    """The rows that an evaluation reads. Every command takes the same, so that their figures can be compared."""
    if options.eval_windows:
        return options.eval_windows
    if not loading.is_own(options.eval_data or options.data):
        other = loading.eval_text_of(options)
        text, splits = (other, ft.data.EVAL_SPLITS) if other else (loading.text_of(options), ("train",))
        if not (options.dry_run and text.is_on_hub) and ft.data.holds_records(text, splits):
            return MOST_HELD_OUT_RECORDS
    return 32 if length <= 256 else 16


def resolve(options: Options, bundle: ft.Bundle, *, length: int, **defaults: Any) -> Options:
    """The options with each one that was not given worked out. `length` and `defaults` are the command's own."""
    if options.keep == 0:
        raise InputError("--keep is 0, and a run needs a checkpoint to resume from. Keep at least 1, or -1 for all.")
    if options.ranks not in (None, ft.parallel.size()) and not options.dry_run:
        raise InputError(f"--ranks is for --dry-run. To start {options.ranks}, use torchrun --nproc-per-node.")
    ft.parallel.require_divisible(options.batch_size, options.ranks or ft.parallel.size())
    name = options.optimizer.replace("_", "-")
    if name == "schedule-free" and options.schedule == type(options).schedule:  # its average does the decay's work
        log.info("schedule-free keeps its learning rate constant. Any other --schedule than the default is used.")
        options = replace(options, schedule="constant")
    if options.warmdown is not None and options.schedule != "hold" and options.preset != "published":
        log.warning(f"--warmdown has no effect under --schedule {options.schedule}.")
    if 0 < options.steps < (options.warmup or 0):
        log.warning(f"A warm-up of {options.warmup} steps does not end within {options.steps}.")
    steps, lr = options.steps, defaults.get("lr") if options.lr is None else options.lr
    if lr is not None and options.min_lr > lr:
        raise InputError(f"--min-lr is {options.min_lr}, above a peak learning rate of {lr:g} in this run. Lower it.")
    length = loading.choose_length(options, bundle, length)
    usual: dict[str, Any] = {
        "eval_windows": held_out_rows(options, length),
        "dtype": loading.choose_device(options)[1],
        "export_dtype": bundle.stored_dtype,
        "muon_lr": round(10 * lr, 12) if options.optimizer == "muon" and lr is not None else None,
        "average": 0.99 if name == "averaged-adamw" else None,
        "warmup": min(10_000, first_steps(options) // 10),
        "warmdown": steps // 4,
        "weight_decay": 0.0,
        "log_every": max(1, steps // 1000),
        "eval_every": max(1, steps // 5),
        "save_every": min(1000, max(1, steps // 4)),
    }
    usual |= defaults | ({} if options.schedule == "hold" else {"warmdown": None})
    derived = {name: value for name, value in usual.items() if getattr(options, name) is None}
    return replace(options, length=length, **derived)


def identify(
    command: str,
    given: RunOptions,
    resolved: RunOptions,
    adjustable: Collection[str] = (),
    extensible: Collection[str] = ("steps", "epochs", "warmdown"),
    unspent: Collection[str] = (),
) -> ft.run.RunConfig:
    """What tells this run from another. Raises if `--out` holds another."""
    options = asdict(resolved)
    derived = [name for name, value in asdict(given).items() if value != options[name]]
    extensible = [name for name in extensible if name != "warmdown" or name in derived]
    config = ft.run.RunConfig(
        options,
        command=command,
        adjustable=(*ADJUSTABLE, *adjustable),
        derived=derived,
        extensible=extensible,
        movable=MOVABLE,
        unspent=unspent,
    )
    ft.run.check_folder(resolved.out, config)
    return config


def rows_at_once(options: TrainOptions) -> int:
    """In one forward pass of one rank."""
    own = max(1, options.batch_size // (options.ranks or ft.parallel.size()))
    return min(options.micro_batch_size or own, own)


def load_data(options: TrainOptions, bundle: ft.Bundle) -> ft.data.Data:
    assert options.length, "resolve first"
    shared = ("batch_size", "seed", "pack", "shuffle", "shuffle_buffer", "max_token_share", "eval_windows")
    data = ft.data.prepare(
        loading.text_of(options),
        bundle.tokenizer,
        length=options.length,
        vocab=bundle.model.vocab,
        eval_text=loading.eval_text_of(options),
        eval_batch_size=rows_at_once(options),
        **{name: getattr(options, name) for name in shared},
    )
    return loading.mixed(options, data, bundle, options.length, pack=options.pack, shuffle=options.shuffle)


@dataclass(frozen=True)
class Run:
    """What stays the same through all the stages of a run."""

    config: ft.run.RunConfig
    data: ft.data.Data
    objective: ft.losses.Objective
    probes: Mapping[str, ft.Probe]
    loggers: list[ft.run.Logger]
    objective_of: Callable[[ft.Bundle], ft.losses.Objective] | None = None
    teacher: ft.tree.Params | None = None

    def on(self, bundle: ft.Bundle) -> Run:
        """For a model that has gained overlays since the run was prepared."""
        return replace(self, objective=self.objective_of(bundle)) if self.objective_of else self

    def step(
        self, options: TrainOptions, bundle: ft.Bundle, optimizer: ft.Transform, **probes: ft.Probe
    ) -> ft.train.Step:
        """The step, with these probes beside those of --probes."""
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
        """`ft.fit` as the options say, with `more` of its arguments. It takes over the bundle's tensors."""
        key = ft.random.key(options.seed)
        key = ft.random.fold_in(key, f"stage {stage.number}") if stage and stage.number > 1 else key
        more.setdefault("evaluate", lambda state: self.evaluate(bundle, state))
        params = ft.quant.dithered(bundle.model, bundle.params, ft.random.fold_in(key, "dither"))
        state = step.init(params, key, masks=bundle.masks, buffers=bundle.buffers)
        if options.steps and state.step.is_cpu and isinstance(bundle.model, ft.models.Decoder):
            sized = replace(options, length=_working_length(options, self.data))
            peak = estimate_memory(sized, bundle.model, state, self.teacher).peak
            counted = "its state, and its activations or gradients"
            memory.announce(options, peak, counted, "stage" if stage else "run")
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


def estimate_memory(
    options: TrainOptions, model: ft.models.Decoder, state: ft.TrainState, teacher: ft.tree.Params | None = None
) -> ft.run.Memory:
    how: dict[str, Any] = {"ranks": options.ranks or ft.parallel.size(), "shard": options.shard, "teacher": teacher}
    return ft.run.estimate_memory(model, state, rows_at_once(options), options.length or 0, **how)


def _working_length(options: TrainOptions, data: ft.data.Data) -> int | None:
    """The mean length of a row in the fullest of the leading passes, since records are often far below --length."""
    if not (data.rows and options.length and options.steps):
        return options.length
    at_once, drawn = rows_at_once(options), options.steps * options.batch_size
    batches = data.leading(min(drawn, data.rows, max(at_once, _SAMPLED_TOKENS // options.length)))
    lengths = [int(n) for batch in batches for n in (batch["weights"].flip(1).cumsum(1) > 0).sum(1).tolist()]
    if options.dropout or options.compile:  # these work on the padding too
        return max(lengths)
    return max(sum(part := lengths[i : i + at_once]) // len(part) for i in range(0, len(lengths), at_once))


def _hashed(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


def checksum_of(role: str, name: str, bundle: ft.Bundle) -> dict[str, str]:
    """The fingerprint of every bit of the weights that were loaded as `name`."""
    if loading.is_fresh(name):  # fresh weights follow from the seed, and differ between processors by rounding
        return {}
    with ft.progress.phase(f"Checking the weights of the {role}", routine=True):
        return {f"checksum of the {role}": ft.run.checksum(bundle.params)}


def _fingerprints(role: str, name: str, bundle: ft.Bundle) -> dict[str, str]:
    """Of the model as it was loaded, since a later stage hands `fit` a smaller one."""
    settings = {key: x for key, x in sorted(bundle.config.items()) if key[0] != "_" and "version" not in key}
    fingerprints = {role: ft.run.fingerprint(bundle.params), f"{role}'s config": _hashed(settings)}
    return fingerprints | checksum_of(role, name, bundle)


def prepare(
    options: TrainOptions,
    config: ft.run.RunConfig,
    bundle: ft.Bundle,
    *,
    steps: int | None = None,
    data: ft.data.Data | None = None,
    calibration_rows: int = 0,
    sample_anew: bool = False,
) -> Run:
    """Load the probes, the teacher and the data, the quickest first. `steps` are those of all stages.

    A command that reads something other than text brings its own `data`. With `sample_anew`, the text of
    --data self replaces that of the stages before.
    """
    probes = loading.load_probes(options, bundle)
    if options.teacher_top and not options.teacher:
        raise InputError("--teacher-top needs a --teacher.")
    optimizing.check_users(options, {name: x for name, x in bundle.params.items() if name not in bundle.frozen})
    if options.preset == "published" and options.data == TrainOptions.data:
        raise InputError("The preset names no data. Name the paper's corpus, or your own, with --data.")
    loggers: list[ft.run.Logger] = [ft.run.Wandb(options.wandb_project, options.wandb_entity)] if options.wandb else []
    loggers += [ft.run.TensorBoard()] if options.tensorboard else []
    if options.push_to_hub:
        ft.parallel.once(ft.io.check_push)(options.push_to_hub)
    fingerprints = _fingerprints("starting model", getattr(options, "init_from", None) or options.model, bundle)
    if code := optimizing.users_code(options):
        fingerprints["optimizer's code"] = _hashed(code)
    if teacher := loading.load_teacher(options, bundle):
        fingerprints |= _fingerprints(
            "teacher", options.model if options.teacher == "self" else str(options.teacher), teacher
        )

    def objective_of(student: ft.Bundle) -> ft.losses.Objective:
        mixture = student.model.config.mixture if isinstance(student.model, ft.models.Decoder) else None
        balance = (mixture.balance if mixture else 0.0) if options.balance_weight is None else options.balance_weight
        if options.teacher_top:
            return ft.losses.kept_distillation(student.model, options.teacher_weight, balance=balance)
        if teacher is None:
            return ft.losses.next_token(student.model, balance=balance)
        weights = teacher.params | teacher.buffers
        return ft.losses.distillation(student.model, teacher.model, weights, options.teacher_weight, balance=balance)

    rows = "records" if data and not options.mix else f"rows of up to {options.length} tokens"
    drawn = (options.steps if steps is None else steps) * options.batch_size
    if not data and options.length:
        needed = max(min(drawn, MOST_OWN_TOKENS // options.length), options.batch_size, calibration_rows)
        loading.write_own_text(options, bundle, options.length, needed, anew=sample_anew)
    data = data or load_data(options, bundle)
    if data.rows and (passes := drawn / data.rows):
        log.info(f"{options.data}: {data.rows:,} {rows}; the run makes {passes:.2g} passes.")
    config = replace(config, fingerprints={"data": data.fingerprint, **fingerprints})
    if teacher and options.teacher_top:
        # `fit` checks the starting model, once it has its adapters and masks.
        ft.run.check_folder(options.out, replace(config, adjustable=(*config.adjustable, "starting model")))
        # Named by the teacher, since it is written before the folder belongs to this run.
        known_by = _hashed([value for name, value in fingerprints.items() if "teacher" in name])
        file = Path(options.out, f".teacher-{known_by}-{options.teacher_top}.db")
        count = drawn // options.batch_size + 1  # a stage looks at the batch after its last
        source = ft.data.with_top_logits(data.source, teacher, file, batches=count, top=options.teacher_top)
        data, teacher = data._replace(source=source), None
    return Run(config, data, objective_of(bundle), probes, loggers, objective_of, teacher.params if teacher else None)
