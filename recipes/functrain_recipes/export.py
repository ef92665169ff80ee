"""Any checkpoint, run or model as a model folder or a GGUF file."""

from __future__ import annotations

import json
from dataclasses import dataclass, replace
from pathlib import Path

from tyro.conf import Positional

import functrain as ft
from functrain_recipes.command_line import results
from functrain_recipes.command_line.command import Command
from functrain_recipes.command_line.values import StoredType
from functrain_recipes.options import gguf_like, memory
from functrain_recipes.options.model import Loader


@dataclass(frozen=True)
class Options:
    """Write a model as a Hugging Face folder for transformers, or as a GGUF file for llama.cpp."""

    checkpoint: Positional[str]
    """A model, a checkpoint or a run folder. A finished run gives its result, and an unfinished one its newest
    checkpoint."""
    out: str
    """A new or empty folder, or FILE.gguf."""
    gguf_like: str | None = None
    """Take the layout and metadata from this F16 or BF16 file, which llama.cpp's converter wrote for this model or its
    base. It serves any family that llama.cpp knows."""
    export_dtype: StoredType | None = None
    """The type to store the weights in. By default it is the type that they were loaded from. For a GGUF file the
    default is bfloat16 if they were loaded from that, and otherwise float16."""
    allow_dequantized: bool = False
    """If the file cannot hold the model's quantized format, store the rounded weights at full size."""
    push_to_hub: str | None = None
    """Upload the result to this Hub repository. A new one is private."""
    shard: bool = False
    """Under torchrun, split the weights over the ranks, for a model that one process cannot hold."""


def main(options: Options) -> Path:
    if options.gguf_like is not None and Path(options.out).suffix.lower() != ".gguf":
        raise ft.InputError(f"--gguf-like makes a GGUF file, so --out must end in .gguf, and it is {options.out}.")
    if options.push_to_hub:
        ft.parallel.once(ft.io.check_push)(options.push_to_hub)
    name, bundle = load(options)
    memory.announce_inference(Loader(model=name, device="cpu", shard=options.shard), bundle, 0, 0, paged=True)
    if options.gguf_like is not None:
        bundle = gguf_like.with_layout(bundle, options.gguf_like, options.checkpoint)
    ft.save(options.out, bundle, dtype=options.export_dtype, allow_dequantized=options.allow_dequantized)
    print(f"Exported {name} to {options.out}")
    if name.startswith("stage-") and not name.endswith("-best") and not ft.quant.step_names(bundle.params):
        print("These are the weights as trained. What a finished stage hands on, such as a connectome, is in stages/.")
    if options.push_to_hub and ft.parallel.rank() == 0:
        print(f"Pushed: {ft.io.push(options.out, options.push_to_hub)}")
    return Path(options.out)


def load(options: Options) -> tuple[str, ft.Bundle]:
    """Return the name and the model to export. A finished run gives the model that it handed back, with its card."""
    source = Path(options.checkpoint)
    summary = json.loads((source / "summary.json").read_bytes()) if (source / "summary.json").is_file() else {}
    if summary.get("verdict") == "diverged":
        raise ft.InputError(
            f"The run in {source} diverged. To export its weights anyway, name one of its checkpoints/."
        )
    is_checkpoint = (source / "manifest.json").exists() or "checkpoints" in (source.name, source.parent.name)
    has_result = summary.get("finished") and ((source / "model").is_dir() or (source / "model.gguf").is_file())
    if is_checkpoint or ((source / "checkpoints").is_dir() and not has_result):
        return from_checkpoint(options, ft.run.best_checkpoint(source) if summary.get("finished") else source)

    result = ft.load(options.checkpoint, shard=options.shard, paged=not options.shard)
    # The result may be rounded to 16 bits, and its checkpoint has the weights as they were trained.
    wants_more_bits = options.export_dtype not in (None, result.stored_dtype)
    if wants_more_bits and (source / "checkpoints").is_dir() and not results.learnt_nothing(summary):
        name, trained = from_checkpoint(options, ft.run.best_checkpoint(source))
        return name, replace(trained, files=result.files)
    return options.checkpoint, result


def from_checkpoint(options: Options, folder: Path) -> tuple[str, ft.Bundle]:
    """Return the name and the model of a checkpoint, or of a run's newest one."""
    saved = ft.load_checkpoint(folder, shard=options.shard, model_only=True, paged=not options.shard)
    if saved.bundle is None:
        raise ft.InputError(
            f"{saved.folder} was saved without a model, or with one that has code of your own. Pass bundle= to fit. "
            "For your own model, call load_checkpoint(model=...) and save in a script."
        )
    return saved.folder.name, saved.bundle


COMMAND = Command("export", Options, main, example="runs/narrow --out my_model")

if __name__ == "__main__":
    COMMAND.run()
