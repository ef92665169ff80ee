"""Perplexity, as the pruning papers measure it."""

import json
import math
from dataclasses import dataclass

import functrain as ft
from functrain_recipes import loading
from functrain_recipes.command import Command
from functrain_recipes.options import Count, ModelOptions, TextOptions


@dataclass(frozen=True, kw_only=True)
class Options(TextOptions, ModelOptions):
    """Cut the text into windows of --length tokens (by default 512), and print their perplexity as JSON."""

    windows: Count | None = None
    """Read only this many leading windows."""
    batch_size: Count | None = None
    """Windows in one forward pass. By default about a thousand tokens' worth."""


def main(options: Options) -> None:
    from rich.console import Console
    from rich.progress import track

    base = loading.load_model(options, wrap=True)
    length = loading.choose_length(options, base, 512)
    size = options.batch_size or max(1, 1024 // length)
    text = loading.text_of(options)
    windows = ft.data.windows(
        text, base.tokenizer, length=length, limit=options.windows, batch_size=size, vocab=base.model.vocab
    )
    # Read whole, the text shows any mistake before the long work, and gives the bar its end.
    batches = windows if options.streaming else list(windows)
    console = Console(stderr=True)
    shown = track(batches, "Evaluating", console=console, transient=True, disable=not console.is_terminal)
    found = ft.evaluate.perplexity(base.model, base.params | base.buffers, shown)
    print(json.dumps({name: value if math.isfinite(value) else None for name, value in found.items()}))


COMMAND = Command("eval", Options, main)

if __name__ == "__main__":
    COMMAND.run()
