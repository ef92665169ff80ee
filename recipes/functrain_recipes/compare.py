"""Models against a reference: size, perplexity, KL and top-token agreement on the same windows."""

from __future__ import annotations

import contextlib
import json
import sys
from dataclasses import dataclass, replace
from typing import Any

from tyro.conf import Positional, Suppress

import functrain as ft
from functrain_recipes.command_line import results
from functrain_recipes.command_line.command import Command
from functrain_recipes.command_line.messages import TextOnly
from functrain_recipes.command_line.values import Count
from functrain_recipes.options import memory
from functrain_recipes.options.data import TextOptions, eval_shape, eval_windows
from functrain_recipes.options.model import ShardOptions


@dataclass(frozen=True, kw_only=True)
class Options(TextOptions, ShardOptions):
    """Measure how far each model is from the first. The table goes to standard error, and JSON to standard output."""

    models: Positional[tuple[str, ...]]
    """The reference, and then the models to compare with it."""
    model: Suppress[str] = ""  # This hides the inherited --model flag.
    data: str = "self"
    """The text to score on, as for eval. The default, self, is text that the reference model writes."""
    windows: Count | None = None
    """Read only this many leading windows. By default all are read, or with --data self the reference samples 16."""
    batch_size: Count | None = None
    """Rows in one forward pass. By default about a thousand tokens' worth."""
    out: str | None = None
    """Write an HTML page to this path, with a plot of size against KL and the models' answers side by side."""
    prompts: tuple[str, ...] = ()
    """The prompts that the models answer on the page of --out. By default they are the openings of four windows."""


def main(options: Options) -> list[dict[str, Any]]:
    if len(options.models) < 2:
        raise ft.InputError("compare needs a reference and at least one model to compare with it.")

    def load(model: str, revision: str | None = None, **how: Any) -> ft.Bundle:
        return replace(options.loader, model=model, revision=revision).load_paged(**how)

    def windows(base: ft.Bundle) -> list[ft.losses.Batch]:
        batch_size, length = eval_shape(options, base, options.batch_size)
        paged = options.loader.stays_paged(base)
        memory.announce_inference(options.loader, base, batch_size, length, paged=paged)
        return list(eval_windows(options, base, options.windows, options.batch_size, options.seed))

    rows = ft.compare(
        *options.models,
        windows=windows,
        out=options.out,
        prompts=options.prompts,
        revision=options.revision,
        load=load,
        progress=True,
    )
    if ft.parallel.rank() == 0:
        with contextlib.redirect_stdout(TextOnly(sys.stderr)):
            results.print_table(rows)
    print(json.dumps([results.for_json(row) for row in rows]))
    return rows


COMMAND = Command(
    "compare", Options, main, example="HuggingFaceTB/SmolLM2-135M runs/small --data test.txt --windows 16"
)

if __name__ == "__main__":
    COMMAND.run()
