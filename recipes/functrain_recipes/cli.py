"""The `functrain` entry point."""

import sys
from collections.abc import Sequence
from contextlib import redirect_stderr, redirect_stdout
from importlib import import_module
from typing import Any, TextIO, cast

import functrain as ft
from functrain_recipes.command_line.help import print_completion
from functrain_recipes.command_line.messages import HangsUpWhenClosed

COMMANDS = {
    "demo": "An offline tour: train a small model, prune it, and compare",
    "prune-train": "Prune neurons and residual dimensions while training",
    "diagnose": "Train with optimizer diagnostics",
    "pretrain": "Train from fresh weights, a pretrained model or a connectome",
    "connectome": "Find a sparse wiring of signs, generation by generation",
    "shrink": "Remove heads and MLP width in several shots, then fine-tune",
    "compress": "Sparsify and quantize a model in one shot",
    "quantize": "Quantize for llama.cpp or vLLM, to a type or a size",
    "finetune": "Tune on instructions, keeping sparsity and quantization",
    "eval": "Measure a model's perplexity, or its ROUGE on instructions",
    "compare": "Compare models with a reference: size, perplexity and KL",
    "generate": "Sample text from a model",
    "tokenize": "Turn text into token shards",
    "report": "Plot one run, or several on the same axes",
    "export": "Turn a checkpoint, run or model into a model folder or a GGUF file",
}


_MORE = """Start with `functrain demo`. `functrain COMMAND --help` gives an example, and lists the options.
`functrain --completion SHELL` prints a completion script, and `functrain --version` the version."""


def _command(name: str) -> Any:
    script = "tokenize_text" if name == "tokenize" else name.replace("-", "_")
    return import_module(f"functrain_recipes.{script}").COMMAND


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command that the arguments name. By default they are the process's."""
    out = cast(TextIO, HangsUpWhenClosed(sys.stdout))
    err = cast(TextIO, HangsUpWhenClosed(sys.stderr))
    with redirect_stdout(out), redirect_stderr(err):
        _run(arguments)
        out.flush()


def _run(arguments: Sequence[str] | None) -> None:
    arguments = sys.argv[1:] if arguments is None else arguments
    name, *rest = arguments or ["--help"]
    command = name.replace("_", "-")
    if name in ("-h", "--help"):
        lines = "\n".join(f"  {command:<13}{job}" for command, job in COMMANDS.items())
        print(f"usage: functrain COMMAND [OPTIONS]\n\n{lines}\n\n{_MORE}")
    elif name == "--version":
        print(ft.__version__)
    elif name == "--completion":
        if rest not in (["bash"], ["zsh"], ["tcsh"]):
            print("functrain: --completion takes a shell: bash, zsh or tcsh.", file=sys.stderr)
            raise SystemExit(2)
        print_completion(rest[0], {command: _command(command).options for command in COMMANDS})
    elif command in COMMANDS:
        _command(command).run(rest)
    else:
        print(f"functrain: There is no command {name!r}. There are: {', '.join(COMMANDS)}.", file=sys.stderr)
        raise SystemExit(2)
