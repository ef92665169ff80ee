"""The flags of transformers' Trainer, which the original scripts of `finetune` pass."""

import re
from functools import partial
from pathlib import Path

from functrain import InputError
from functrain_recipes.command_line.spellings import Spellings, launched_ranks, value_of, without_effect

# These flags build on two of finetune's defaults.
BATCH_SIZE = 8
OUT = "runs/finetune"

_IN_THEIR_PLACE = {
    "--do-train": "finetune always trains",
    "--use-flash-attn": "attention runs on torch's flash kernel wherever it can",
    "--dataloader-drop-last": "every batch is full, and the end of one epoch shares a batch with the start of the next",
    "--fsdp-config": "the decoder's own blocks are the units",
    "--trust-remote-code": "no code from a model's repository ever runs, since the decoder is functrain's own",
    "--resume-from-checkpoint": "the same command always resumes from the newest whole checkpoint in --out",
    "--optim": "the optimizer is --optimizer, by default an AdamW that matches torch's",
}
_DROPPED = without_effect(_IN_THEIR_PLACE)


def _optim(name: str, rest: list[str]) -> list[str]:
    if not name.lower().startswith("adamw_torch"):
        raise InputError(f"--optim {name} is not implemented. Choose one with --optimizer.")
    return _DROPPED["--optim"](name, rest)


def _resume(folder: str, rest: list[str]) -> list[str]:
    out = value_of(rest, "--out") or OUT
    named = folder.lower() not in ("", "true", "false", "none")
    if named and not Path(folder).resolve().is_relative_to(Path(out).resolve()):
        raise InputError(
            f"{folder} is not in {out}. To resume a run, give its folder as --out; to start from it, as --model."
        )
    return _DROPPED["--resume-from-checkpoint"](folder, rest)


def _interval(flag: str, steps: str, rest: list[str]) -> list[str]:
    if "." in steps:
        raise InputError(f"{flag} is {steps}. It takes a number of steps, not a share of them.")
    return [*rest, flag, steps]


def _strategy(what: str, strategy: str, rest: list[str]) -> list[str]:
    strategy = strategy.lower()
    if strategy not in ("no", "steps", "epoch"):
        raise InputError(f"--{what}-strategy is {strategy}. It must be no, steps or epoch.")
    if strategy == "epoch":
        earlier = ["eval"] if value_of(rest, "--each-epoch") == "eval" else []
        return [*rest, "--each-epoch", *earlier, what]
    if strategy == "no":
        return [*rest, f"--{what}-every", str(10**9)]
    return rest


def _report_to(names: str, rest: list[str]) -> list[str]:
    tools = set(re.split("[ ,]+", names.lower()))
    if unknown := tools - {"none", "all", "wandb", "tensorboard"}:
        raise InputError(f"--report-to {min(unknown)} is not implemented. There are: wandb, tensorboard, none.")
    return [f"--{name}" for name in ("wandb", "tensorboard") if {name, "all"} & tools] + rest


def _rows(rows: str, rest: list[str]) -> list[str]:
    if "--gradient-accumulation-steps" in rest or "--batch-size" in rest:
        return ["--micro-batch-size", rows, *rest]
    return ["--micro-batch-size", rows, *rest, "--gradient-accumulation-steps", "1"]


def _accumulation(times: str, rest: list[str]) -> list[str]:
    """Translate gradient accumulation into --batch-size: rows on a device x accumulation steps x ranks."""
    rows = value_of(rest, "--micro-batch-size") or str(BATCH_SIZE)
    if "--batch-size" in rest:
        raise InputError("--gradient-accumulation-steps and --batch-size both set the batch. Give one of them.")
    if not (rows.isdecimal() and times.isdecimal()):
        raise InputError("--per-device-train-batch-size and --gradient-accumulation-steps take whole numbers.")
    return ["--micro-batch-size", rows, "--batch-size", str(int(times) * int(rows) * launched_ranks(rest)), *rest]


ALIASES: Spellings = {
    "--train-datapath": "--data",
    "--val-datapath": "--eval-data",
    "--learning-rate": "--lr",
    "--max-steps": "--steps",
    "--num-train-epochs": "--epochs",
    "--per-device-eval-batch-size": "--eval-batch-size",
    "--lr-scheduler-type": "--schedule",
    "--gradient-checkpointing": "--remat",
    "--logging-steps": "--log-every",
    "--eval-steps": "--eval-every",
    "--save-steps": "--save-every",
    "--save-total-limit": "--keep",
    "--warmup-steps": "--warmup",
    "--evaluation-strategy": "--eval-strategy",
    **_DROPPED,
    "--optim": _optim,
    "--resume-from-checkpoint": _resume,
    "--report-to": _report_to,
    **{flag: partial(_interval, flag) for flag in ("--eval-every", "--save-every", "--log-every")},
    "--eval-strategy": partial(_strategy, "eval"),
    "--save-strategy": partial(_strategy, "save"),
    "--per-device-train-batch-size": _rows,
    "--gradient-accumulation-steps": _accumulation,
    "--bf16": lambda on, rest: ["--dtype", "bfloat16", *rest] if on.lower() in ("", "true") else rest,
    "--fsdp": lambda how, rest: rest if how.lower() in ("", "false", "no_shard") else ["--shard", *rest],
    "--schedule": lambda name, rest: [*rest, "--schedule", name.removesuffix("_with_warmup")],
    "--steps": lambda count, rest: [*rest, "--steps", "0" if count == "-1" else count],
    # A typed --epochs or --warmup-ratio clears any --steps or --warmup from a saved config, which would override it.
    "--epochs": lambda count, rest: ["--steps", "0", *rest, "--epochs", count],
    "--warmup-ratio": lambda share, rest: ["--warmup", "None", *rest, "--warmup-ratio", share],
}
