"""Any checkpoint, run or model as a model folder or a GGUF file."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path

from tyro.conf import Positional

import functrain as ft
from functrain_recipes.command_line.command import Command
from functrain_recipes.command_line.values import StoredType
from functrain_recipes.options import memory
from functrain_recipes.options.model import Loader


@dataclass(frozen=True)
class Options:
    """Write a Hugging Face folder for transformers, or a GGUF file for llama.cpp, with the model's numbers."""

    checkpoint: Positional[str]
    """A model, a checkpoint, or a run folder for its newest whole checkpoint; once it has finished, its best."""
    out: str
    """A new or empty folder, or FILE.gguf."""
    export_dtype: StoredType | None = None
    """By default the type of the source's weights. In a GGUF file that is bfloat16, or else float16."""
    allow_dequantized: bool = False
    """If the file cannot hold the model's quantized format, store the rounded weights at full size."""
    push_to_hub: str | None = None
    """Upload the result to this Hub repository. A new one is private."""
    shard: bool = False
    """Under torchrun, split the weights over the ranks, for a model that one process cannot hold."""


def main(options: Options) -> Path:
    if options.push_to_hub:
        ft.parallel.once(ft.io.check_push)(options.push_to_hub)
    source = Path(options.checkpoint)
    if (source / "checkpoints").is_dir() or (source / "manifest.json").exists() or source.parent.name == "checkpoints":
        name, bundle = from_checkpoint(options)
    else:
        name = options.checkpoint
        bundle = ft.load(name, shard=options.shard, paged=not options.shard)
    memory.announce_inference(Loader(model=name, device="cpu", shard=options.shard), bundle, 0, 0, paged=True)
    ft.save(options.out, bundle, dtype=options.export_dtype, allow_dequantized=options.allow_dequantized)
    print(f"Exported {name} to {options.out}")
    if name.startswith("stage-") and not name.endswith("-best") and not ft.quant.step_names(bundle.params):
        print("These are the weights as trained. What a finished stage hands on, such as a connectome, is in stages/.")
    if options.push_to_hub and ft.parallel.rank() == 0:
        print(f"Pushed: {ft.io.push(options.out, options.push_to_hub)}")
    return Path(options.out)


def from_checkpoint(options: Options) -> tuple[str, ft.Bundle]:
    """Return the name and the model of the checkpoint to export."""
    summary = Path(options.checkpoint, "summary.json")
    finished = summary.is_file() and json.loads(summary.read_bytes()).get("finished")
    folder = ft.run.best_checkpoint(options.checkpoint) if finished else options.checkpoint
    saved = ft.load_checkpoint(folder, shard=options.shard, model_only=True, paged=not options.shard)
    if saved.bundle is None:
        raise ft.InputError(f"{saved.folder} was saved without a model. Pass bundle= to fit to make exports possible.")
    return saved.folder.name, saved.bundle


COMMAND = Command("export", Options, main, example="runs/narrow --out my_model")

if __name__ == "__main__":
    COMMAND.run()
