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
"""Under their headings. Any other option is its command's own."""
_FEW = 12  # options, which need no headings


def print_help(name: str, options: Any, example: str, aliases: Mapping[str, str]) -> None:
    """The options that most runs need come first, then the command's own, then those that commands share."""
    fields = options.__dataclass_fields__
    shared = {heading: [x for x in names.split() if x in fields] for heading, names in _SHARED.items()}
    own = [x for x in dict.fromkeys([*options.__annotations__, *fields]) if x not in chain(_COMMON, *shared.values())]

    def only(names: Iterable[str]) -> type:
        return type("Options", (options,), {"__dataclass_fields__": {x: fields[x] for x in names}, "__doc__": " "})

    groups = {"common": [x for x in _COMMON if x in fields], name: own, **shared}
    groups = groups if len(fields) > _FEW else {name: list(fields)}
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


def print_completion(shell: str, commands: Mapping[str, Any]) -> None:
    """`commands` has each one's class of options."""
    tyro.extras.subcommand_cli_from_dict(dict(commands), prog="functrain", args=["--tyro-write-completion", shell, "-"])
