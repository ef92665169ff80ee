"""The options of every command that trains, and their defaults."""

from __future__ import annotations

import logging
from dataclasses import asdict, dataclass, replace
from typing import Annotated, Any, TypeVar

import functrain as ft
from functrain import InputError
from functrain_recipes.command_line.values import Amount, Count, OptimizerName, Range, ScheduleName, Share, Whole
from functrain_recipes.options.model import Loader
from functrain_recipes.options.run import RunOptions, mixed

log = logging.getLogger("functrain")

Options = TypeVar("Options", bound="TrainOptions")


@dataclass(frozen=True, kw_only=True)
class TrainOptions(RunOptions):
    pack: bool = True
    """Fill rows with documents, EOS between them. --no-pack gives one truncated document a row."""
    shuffle: bool = True
    """Take rows in seeded random order. --no-shuffle takes them in sequence."""
    shuffle_buffer: Count = 1000
    """How many rows of a stream are shuffled together."""
    max_token_share: Annotated[float, Range(0, 1, closed=True)] | None = None
    """Skip a batch in which one token id makes up more than this share."""

    steps: Count
    """Optimizer steps in all."""
    micro_batch_size: Count | None = None
    """Rows in one forward pass of one rank. It saves memory, and changes only rounding."""
    ranks: Count | None = None
    """The number of ranks that --dry-run plans for. A run has as many as torchrun starts."""
    optimizer: OptimizerName = "adamw"
    """adamw, adam, sgd, sgdm, muon, lion, adafactor, soap, schedule-free, averaged-adamw, or your own FILE.py:NAME."""
    average: Annotated[float, Range(0, 1, closed=True)] | None = None
    """Evaluate and export an average of the weights with this decay; 1 is their mean. averaged-adamw takes 0.99."""
    lr: Amount | None = None
    """The peak learning rate. The default depends on the command and the optimizer."""
    muon_lr: Amount | None = None
    """Muon's own peak learning rate. By default ten times --lr."""
    schedule: ScheduleName = "cosine"
    """How the learning rate decays after the warm-up. hold keeps the peak until the warm-down, which is linear."""
    warmdown: Whole | None = None
    """The last steps of --schedule hold, in which the learning rate falls. By default a quarter of the steps."""
    min_lr: Amount = 0.0
    """The learning rate that the decay heads for."""
    warmup: Whole | None = None
    """Steps of rising learning rate. By default a tenth of the steps, and at most 10,000."""
    weight_decay: Amount | None = None
    """The weight decay, which applies to matrices only. adam and sgd add it to the gradient; the others decouple it."""
    clip: Amount = 1.0
    """The limit on the gradient's norm; 0 is none."""
    beta: Share = 0.9
    """The momentum of sgd and sgdm."""
    beta1: Share = 0.9
    """The decay rate of the first moment in Adam, Lion and SOAP."""
    beta2: Share = 0.999
    """The second decay rate of Adam, Lion and SOAP."""
    random_scaling: bool = False
    """Scale each update by one Exponential(1) draw."""
    dropout: Share = 0.0
    """The dropout rate. The rates in the model's config are not used."""
    teacher: str | None = None
    """Distil from this model, which must share the tokenizer. self is --model as loaded."""
    teacher_weight: Annotated[float, Range(0, 1, closed=True)] = 0.5
    """The weight a in the distillation loss: a x KL(teacher || student) + (1 - a) x the next-token loss."""
    teacher_top: Count | None = None
    """Run the teacher once before training, and store this many of its likeliest tokens for each target. Training
    then holds only the student in memory."""
    balance_weight: Amount | None = None
    """The weight of a MoE's load-balancing loss. By default it is the config's router_aux_loss_coef."""
    probes: tuple[str, ...] = ()
    """Any of diagnostics, convexity, smoothness, sharpness, adam_sharpness, spectrum, gradient_noise, cosines,
    by_layer, expert_load, or your own as FILE.py:NAME. Add @N for an interval, as in sharpness@50."""
    probe_every: Count = 1
    """Steps between measurements, for the probes that have no interval of their own."""
    remat: bool = False
    """Recompute each block in the backward pass, to save memory."""
    compile: bool = False
    """Compile the blocks. It is meant for GPUs: on a CPU it is no faster, and needs a C++ compiler."""

    log_every: Count | None = None
    """Steps between rows of metrics. By default every step is logged, or about a thousand steps of a long run."""
    eval_every: Count | None = None
    """Steps between evaluations. By default a fifth of the steps."""
    save_every: Count | None = None
    """Steps between checkpoints. By default a quarter of the steps, and at most 1,000."""
    keep: Annotated[int, Range(-1)] | None = None
    """How many checkpoints to keep; -1 keeps all. By default two, and one when the run has finished."""
    stop_at: Count | None = None
    """Save and stop after this step, with the schedules unchanged."""
    wandb: bool = False
    """Log to Weights & Biases too."""
    wandb_project: str = "functrain"
    wandb_entity: str | None = None
    tensorboard: bool = False
    """Log to tensorboard/ in the run folder too."""

    @property
    def loader(self) -> Loader:
        settings = {"dropout": self.dropout, "remat": self.remat, "compile": self.compile}
        return replace(super().loader, decoder_settings=settings)

    def original_step_count(self) -> int:
        """Return the number of steps that the run began with.

        The warm-up and the pruning schedule are based on this number, so they stay in place if the run is extended.
        """
        begun = ft.run.first_options(self.out).get("steps")
        return min(self.steps, begun) if isinstance(begun, int) and begun else self.steps

    def rank_count(self) -> int:
        """Return the ranks that the run has, or that a dry run plans for."""
        return self.ranks or ft.parallel.size()

    def rows_at_once(self) -> int:
        """Return the rows in one forward pass of one rank."""
        rows_of_rank = max(1, self.batch_size // self.rank_count())
        return min(self.micro_batch_size or rows_of_rank, rows_of_rank)


def resolve(options: Options, bundle: ft.Bundle, *, length: int, **defaults: Any) -> Options:
    """Work out each option that was not given. `length` and `defaults` are the command's own defaults."""
    if options.keep == 0:
        raise InputError("--keep is 0, and a run needs a checkpoint to resume from. Keep at least 1, or -1 for all.")
    if options.ranks not in (None, ft.parallel.size()) and not options.dry_run:
        raise InputError(f"--ranks is for --dry-run. To start {options.ranks}, use torchrun --nproc-per-node.")
    ft.parallel.require_divisible(options.batch_size, options.rank_count())
    name = options.optimizer.replace("_", "-")
    # Schedule-free averaging takes the place of learning-rate decay.
    if name == "schedule-free" and options.schedule == type(options).schedule:
        log.info("schedule-free keeps its learning rate constant. Any other --schedule than the default is used.")
        options = replace(options, schedule="constant")
    if options.warmdown is not None and options.schedule != "hold" and options.preset != "published":
        log.warning(f"--warmdown has no effect under --schedule {options.schedule}.")
    if 0 < options.steps < (options.warmup or 0):
        log.warning(f"A warm-up of {options.warmup} steps does not end within {options.steps}.")
    steps = options.steps
    lr = defaults.get("lr") if options.lr is None else options.lr
    if lr is not None and options.min_lr > lr:
        raise InputError(f"--min-lr is {options.min_lr}, above a peak learning rate of {lr:g} in this run. Lower it.")
    length = options.choose_length(bundle, length)
    usual: dict[str, Any] = {
        "eval_windows": options.held_out_rows(length),
        "dtype": options.loader.compute_type(),
        "export_dtype": bundle.stored_dtype,
        "muon_lr": round(10 * lr, 12) if options.optimizer == "muon" and lr is not None else None,
        "average": 0.99 if name == "averaged-adamw" else None,
        "warmup": min(10_000, options.original_step_count() // 10),
        "warmdown": steps // 4,
        "weight_decay": 0.0,
        "log_every": max(1, steps // 1000),
        "eval_every": max(1, steps // 5),
        "save_every": min(1000, max(1, steps // 4)),
    }
    usual |= defaults
    if options.schedule != "hold":
        usual["warmdown"] = None
    given = asdict(options)
    derived = {name: value for name, value in usual.items() if given[name] is None}
    return replace(options, length=length, **derived)


def load_data(options: TrainOptions, bundle: ft.Bundle) -> ft.data.Data:
    """Return the batches of --data and --mix, read as text."""
    assert options.length and options.eval_windows is not None, "resolve first"
    data = ft.data.prepare(
        options.text(),
        bundle.tokenizer,
        length=options.length,
        vocab=bundle.model.vocab,
        eval_text=options.eval_text(),
        eval_batch_size=options.rows_at_once(),
        batch_size=options.batch_size,
        seed=options.seed,
        pack=options.pack,
        shuffle=options.shuffle,
        shuffle_buffer=options.shuffle_buffer,
        max_token_share=options.max_token_share,
        eval_windows=options.eval_windows,
    )
    return mixed(options, data, bundle, options.length, pack=options.pack, shuffle=options.shuffle)
