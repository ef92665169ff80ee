"""The `functrain` entry point."""

import sys
from collections.abc import Sequence
from importlib import import_module

import functrain as ft

COMMANDS = {
    "demo": "An offline tour: train a small model, prune it, and compare",
    "prune-train": "Prune neurons and residual dimensions while training",
    "diagnose": "Train with optimizer diagnostics",
    "pretrain": "Train from fresh weights, a pretrained model or a connectome",
    "connectome": "Find a sparse wiring of signs, generation by generation",
    "shrink": "Remove heads and MLP width in several shots, then fine-tune",
    "compress": "Sparsify and quantize a model in one shot",
    "finetune": "Tune on instructions, with sparsity and quantization held",
    "eval": "Measure a model's perplexity, or its ROUGE on instructions",
    "generate": "Sample text from a model",
    "tokenize": "Turn text into token shards",
    "report": "Plot one run, or several on the same axes",
    "export": "Turn a checkpoint into a model folder",
}


def main(arguments: Sequence[str] | None = None) -> None:
    name, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    command = name.replace("_", "-")
    if name in ("-h", "--help"):
        lines = "\n".join(f"  {command:<13}{job}" for command, job in COMMANDS.items())
        print(f"usage: functrain COMMAND [OPTIONS]\n\n{lines}\n\n`functrain COMMAND --help` lists a command's options.")
    elif name == "--version":
        print(ft.__version__)
    elif command in COMMANDS:
        script = "tokenize_text" if command == "tokenize" else command.replace("-", "_")
        import_module(f"functrain_recipes.{script}").COMMAND.run(rest)
    else:
        print(f"functrain: There is no command {name!r}. There are: {', '.join(COMMANDS)}.", file=sys.stderr)
        raise SystemExit(2)
