"""An offline tour of pruning while training."""

from __future__ import annotations

import contextlib
import io
import statistics
from dataclasses import dataclass, replace
from pathlib import Path

import functrain as ft
from functrain_recipes import prune_train
from functrain_recipes.command_line import results
from functrain_recipes.command_line.command import Command
from functrain_recipes.command_line.values import Count


@dataclass(frozen=True)
class Options:
    """Train a small model on Python source, prune it, and compare size, speed and loss. It downloads nothing."""

    out: str = "runs/demo"
    """The folder for the two runs, dense/ and pruned/."""
    steps: Count = 500
    """Training steps in each of the two runs."""


def main(options: Options) -> ft.run.Result:
    dense = str(Path(options.out, "dense"))
    pruned = str(Path(options.out, "pruned"))
    shared = prune_train.Options(steps=options.steps, batch_size=12, length=128, lr=3e-3, eval_windows=96, round_to=8)

    print("1. Training a small Llama, byte by byte, on the source of Python's standard library.", flush=True)
    with contextlib.redirect_stdout(io.StringIO()):
        prune_train.main(replace(shared, model="mini-llama", out=dense, neuron_sparsity=0, residual_sparsity=0))

    print("\n2. Continuing to train, while removing 75% of its neurons and 25% of its residual width.", flush=True)
    with contextlib.redirect_stdout(io.StringIO()):
        cuts = replace(shared, neuron_sparsity=0.75, residual_sparsity=0.25)
        result = prune_train.main(replace(cuts, model=dense, out=pruned, lr=2e-3, seed=1))
    assert result

    before, after = (statistics.median(ft.load_metrics(run)["step_seconds"][-50:]) for run in (dense, pruned))
    print(f"\nA training step took {before * 1e3:.0f} ms before pruning, and {after * 1e3:.0f} ms after.")
    results.print_result(pruned, result.summary)
    print(f'Try:    functrain generate --model {pruned} --prompt "def " --temperature 0.7')
    return result


COMMAND = Command("demo", Options, main, example="--out runs/demo")

if __name__ == "__main__":
    COMMAND.run()
