"""A command's `--help`, and shell completion."""

import inspect
import io
import os
import sys
from collections.abc import Iterable, Mapping
from contextlib import redirect_stdout, suppress
from dataclasses import make_dataclass
from itertools import chain
from typing import Annotated, Any

import tyro

_COMMON = ("model", "data", "out", "steps", "epochs", "batch_size", "length", "lr", "dry_run")
_SHARED = {
    "model": "revision tokenizer chat_template date modelopt_restore_path",
    "data": """mix text_column columns data_config data_revision split where streaming encoding pack shuffle
        shuffle_buffer max_token_share""",
    "evaluation": "eval_data eval_split eval_windows eval_batch_size eval_every keep_best",
    "optimizer": """optimizer average muon_lr schedule warmup warmup_ratio warmdown min_lr weight_decay clip beta beta1
        beta2 random_scaling dropout balance_weight""",
    "distillation": "teacher teacher_weight teacher_top",
    "probe": "probes probe_every",
    "device and memory": "device dtype micro_batch_size remat compile shard ranks tf32",
    "run": "seed config preset stop_at save_every keep export_dtype allow_dequantized push_to_hub cache_dir",
    "logging": "log_every wandb wandb_project wandb_entity tensorboard",
}
"""The shared options are listed under these headings. Any other is listed under its command's name."""
_MOST_WITHOUT_HEADINGS = 12


def print_help(name: str, options: Any, example: str, aliases: Mapping[str, str]) -> None:
    """Print the help of the command `name`, whose class of options is `options`."""
    all_fields = options.__dataclass_fields__

    def only(names: Iterable[str]) -> type:
        """Return a subclass with these fields alone, in which tyro still finds their docstrings."""
        namespace = {"__dataclass_fields__": {name: all_fields[name] for name in names}, "__doc__": " "}
        return type("Options", (options,), namespace)

    groups = _sections(name, options)
    parts = [
        (f"part{place}", Annotated[only(names), tyro.conf.arg(name=heading, help="")])
        for place, (heading, names) in enumerate(groups.items())
        if names
    ]
    description = f"{inspect.getdoc(options)}\n\nExample:\n  functrain {name} {example}"
    plain = io.StringIO()  # tyro colours whatever goes to a terminal
    with redirect_stdout(plain if os.environ.get("NO_COLOR") else sys.stdout), suppress(SystemExit):
        tyro.cli(
            make_dataclass("Help", parts),
            args=["--help"],
            prog=f"functrain {name}",
            description=description,
            config=[tyro.conf.OmitArgPrefixes],
        )
    print(plain.getvalue(), end="")
    if aliases:
        print("\nOther spellings:", *(f"  {alias} is {flag}" for alias, flag in aliases.items()), sep="\n")


def _sections(command: str, options: Any) -> dict[str, list[str]]:
    """Sort the options under headings: those that most runs need, then the command's own, then the shared ones."""
    names = list(options.__dataclass_fields__)
    if len(names) <= _MOST_WITHOUT_HEADINGS:
        return {command: names}
    common = [name for name in _COMMON if name in names]
    shared = {heading: [name for name in listed.split() if name in names] for heading, listed in _SHARED.items()}
    placed = set(chain(common, *shared.values()))
    declared_first = dict.fromkeys([*options.__annotations__, *names])
    return {"common": common, command: [name for name in declared_first if name not in placed], **shared}


def print_completion(shell: str, commands: Mapping[str, Any]) -> None:
    """Print a completion script for the shell. `commands` maps each name to its class of options."""
    tyro.extras.subcommand_cli_from_dict(dict(commands), prog="functrain", args=["--tyro-write-completion", shell, "-"])
