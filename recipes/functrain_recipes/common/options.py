"""The options that commands share. Paths are strings, so that options go to JSON and back unchanged."""

from dataclasses import dataclass
from decimal import Decimal, InvalidOperation
from typing import Annotated, Literal, TypeAlias

from tyro.conf import Suppress

from functrain import InputError
from functrain_recipes.common.command import Range

Count: TypeAlias = Annotated[int, Range(1)]
Whole: TypeAlias = Annotated[int, Range(0)]
Amount: TypeAlias = Annotated[float, Range(0)]
Share: TypeAlias = Annotated[float, Range(0, 1)]
StoredType: TypeAlias = Literal["float32", "bfloat16", "float16"]
OptimizerName: TypeAlias = str
ScheduleName: TypeAlias = Literal["cosine", "linear", "constant", "hold"]

ADJUSTABLE = (
    "out",
    "stop_at",
    "dry_run",
    "config",
    "preset",
    "log_every",
    "eval_every",
    "save_every",
    "keep",
    "wandb",
    "wandb_project",
    "wandb_entity",
    "tensorboard",
    "device",
    "micro_batch_size",
    "remat",
    "compile",
    "export_dtype",
    "push_to_hub",
    "allow_dequantized",
    "shard",
    "ranks",
    "date",
    "commit",
    "data_commit",
)
"""What may change when a run resumes: none of it changes the trajectory by more than rounding."""
MOVABLE = ("model", "tokenizer", "data", "mix", "eval_data", "teacher", "init_from", "modelopt_restore_path")
"""Paths. What they hold has a fingerprint, so they may move."""
_UNITS = {"K": 10**3, "M": 10**6, "B": 10**9, "T": 10**12}


def token_count(text: str, what: str = "tokens. Write it as in 50000, 2M or 1B") -> int:
    unit = text[-1:].upper()
    try:
        count = int(Decimal(text[:-1] if unit in _UNITS else text) * _UNITS.get(unit, 1))
    except (InvalidOperation, ValueError, OverflowError):
        count = -1
    if count < 0:
        raise InputError(f"{text!r} is not a number of {what}.")
    return count


@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    model: str
    """A Hub id, a model or run folder, or for fresh weights a config's JSON file or a size such as tiny-llama."""
    revision: str | None = None
    """The branch, tag or commit of a model on the Hub."""
    tokenizer: str | None = None
    """A Hub id, a folder, or bytes. By default the model's own."""
    chat_template: str | None = None
    """Show all records in this template: chatml, a Jinja file, another model's, or own for the model's."""
    date: str | None = None
    """The day that a chat template takes for today, as in 2030-12-31. By default the day on which the run began."""
    device: str = "auto"
    """cpu, cuda or cuda:N. auto takes a GPU if there is one, and under torchrun each rank takes its own."""
    dtype: str | None = None
    """The type of matmuls: float32, the default on a CPU, or bfloat16, the default on a GPU that has it."""
    seed: int = 0
    """Fixes fresh weights, the order of the data and every other draw."""


@dataclass(frozen=True, kw_only=True)
class SourceOptions:
    data: str = "builtin:python"
    """A file (text, JSON, CSV, parquet, xlsx, token shard), folder, glob or Hub id, with text or records.
    builtin:python is Python's library, and self is text that the model writes."""
    text_column: str | None = None
    """By default input_ids, text, code or content."""
    columns: tuple[str, ...] = ()
    """For records with other names: FIELD=COLUMN, as in prompt=Frage completion=Antwort."""
    data_config: str | None = None
    """The config of a Hub data set."""
    data_revision: str | None = None
    """Its branch, tag or commit."""
    split: str | None = None
    """The split of a Hub data set."""
    where: tuple[str, ...] = ()
    """Keep only the rows with COLUMN=VALUE. * and ? are wildcards."""
    streaming: bool = False
    """Read the data as it is needed, instead of all at first."""
    encoding: str = "utf-8"
    """The encoding of local files."""


@dataclass(frozen=True, kw_only=True)
class TextOptions(SourceOptions):
    length: Annotated[int, Range(2)] | None = None
    """Tokens in a row. By default 128 to 512 of text, or enough for the longest record, as --dry-run shows."""


@dataclass(frozen=True, kw_only=True)
class RestoreOptions:
    modelopt_restore_path: str | None = None
    """A state file of NVIDIA's Model Optimizer, whose weights and masks replace those of --model."""


@dataclass(frozen=True, kw_only=True)
class RefitOptions:
    ridge: Amount | None = None
    """How hard a refit pulls toward the old weights. By default it is chosen for each matrix, on held-out windows."""


@dataclass(frozen=True, kw_only=True)
class ShardOptions:
    """Of every command that runs under torchrun."""

    shard: bool = False
    """Under torchrun, split the weights and the optimizer's state over the ranks, and gather a block at a time."""


@dataclass(frozen=True, kw_only=True)
class RunOptions(ShardOptions, TextOptions, ModelOptions):
    """Of every command that writes a run folder."""

    out: str
    """The run folder. The same command again resumes it."""
    batch_size: Count
    """Rows in one optimizer step, over all ranks."""
    mix: tuple[str, ...] = ()
    """More sources to mix in, which may also follow --data. Any source takes a weight, as in general.txt:0.2."""
    eval_data: str | None = None
    """By default a held-out part of --data."""
    eval_split: str | None = None
    """The split to evaluate on, of --eval-data or else of --data."""
    eval_windows: Count | None = None
    """How many held-out rows an evaluation reads. By default up to 256 records, 32 rows of text, or 16 long ones."""
    export_dtype: StoredType | None = None
    """The type of the result's weights that are not quantized. By default the source's, if that keeps the training."""
    allow_dequantized: bool = False
    """If no file can hold the model's quantized format, as with GPT-2, store its rounded weights at full size."""
    push_to_hub: str | None = None
    """Upload the result to this Hub repository at the end. A new one is private."""
    commit: Suppress[str | None] = None
    """Those of the model and the data on the Hub when the run began, from which it resumes."""
    data_commit: Suppress[str | None] = None
    config: str | None = None
    """Start from the options in a run's config.json."""
    preset: Literal["published"] | None = None
    """Start from the paper's settings, which need a large GPU."""
    dry_run: bool = False
    """Print the plan and the resolved options, from the model's config alone. It reads no weights."""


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
    """Of matrices only. adam and sgd add it to the gradient; the others decouple it."""
    clip: Amount = 1.0
    """The limit on the gradient's norm; 0 is none."""
    beta: Share = 0.9
    """The momentum of sgd and sgdm."""
    beta1: Share = 0.9
    """The first decay of Adam, Lion and SOAP."""
    beta2: Share = 0.999
    """Their second decay."""
    random_scaling: bool = False
    """Scale each update by one Exponential(1) draw."""
    dropout: Share = 0.0
    """The dropout rate. The rates in the model's config are not used."""
    teacher: str | None = None
    """Distil from this model, which must share the tokenizer. self is --model as loaded."""
    teacher_weight: Annotated[float, Range(0, 1, closed=True)] = 0.5
    """a in the loss a x KL(teacher || student) + (1 - a) x the next-token loss."""
    teacher_top: Count | None = None
    """Compute the teacher's likeliest tokens once, so many for each target, and train with the student alone."""
    balance_weight: Amount | None = None
    """The weight of a mixture's load-balancing loss. By default it is the config's router_aux_loss_coef."""
    probes: tuple[str, ...] = ()
    """Any of diagnostics, convexity, smoothness, sharpness, adam_sharpness, spectrum, gradient_noise, cosines,
    by_layer, expert_load, or your own as FILE.py:NAME. Add @N for an interval, as in sharpness@50."""
    probe_every: Count = 1
    """The interval of the probes that give none."""
    remat: bool = False
    """Recompute each block in the backward pass, to save memory."""
    compile: bool = False
    """Compile the blocks. It is meant for GPUs: on a CPU it is no faster, and needs a C++ compiler."""

    log_every: Count | None = None
    """By default every step, or as rarely as gives a thousand rows."""
    eval_every: Count | None = None
    """By default a fifth of the steps."""
    save_every: Count | None = None
    """By default a quarter of the steps, and at most 1,000."""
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
