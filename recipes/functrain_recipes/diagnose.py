"""Diagnostics after Zhang and Cutkosky, "Random Scaling and Momentum for Non-smooth Non-convex Optimization"."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import functrain as ft
from functrain_recipes.command_line import results
from functrain_recipes.command_line.command import Command
from functrain_recipes.command_line.values import Amount, Count, ScheduleName
from functrain_recipes.options import fitting, optimizing, plans, training
from functrain_recipes.options.run import identify, in_run_folder
from functrain_recipes.options.training import TrainOptions


@dataclass(frozen=True, kw_only=True)
class Options(TrainOptions):
    """Train a model, and measure whether the assumptions of optimization theory hold along the way."""

    model: str = "mini-gpt2"
    """A built-in size for fresh weights, or a Hub id or folder of any causal language model."""
    init_from: str | None = None
    """A file with the weights for --model: a state dict in transformers' layout or minGPT's."""
    out: str = "runs/diagnose"
    """The run folder. The same command again resumes it."""
    steps: Count = 1000
    """Optimizer steps in all."""
    batch_size: Count = 8
    """Rows in one optimizer step."""
    schedule: ScheduleName = "linear"
    """How the learning rate decays after the warm-up."""
    clip: Amount = 10.0
    """The limit on the gradient's norm; 0 is none. The diagnostics always see the unclipped gradient."""


@in_run_folder
def main(given: Options) -> ft.run.Result | None:
    base = given.loader.load(init_from=given.init_from)
    if given.preset == "published" and given.lr is None:  # as if typed, so that --config repeats it
        given = replace(given, lr=optimizing.usual_lr(given, adam=3e-4, sgdm=1.0))
    lr = optimizing.default_lr(given, adam=1e-3, sgdm=0.3)
    decay = 1e-6 if given.optimizer in ("adam", "sgd", "sgdm") else 0.1
    options = training.resolve(given, base, length=128, lr=lr, weight_decay=decay, log_every=1)
    config = identify("diagnose", given, options)
    optimizer = optimizing.make_optimizer(options, record_update=True)
    probes = {"diagnostics": ft.probes.diagnostics().every(options.probe_every)}
    if options.dry_run:
        plans.print_plan(config, [{"": "run", **plans.planned(options, base, optimizer, **probes)}])
        return None

    run = fitting.prepare(options, config, base, init_from=options.init_from)
    if not options.init_from:
        options, run = fitting.back_off(given, options, base, run)
        optimizer = optimizing.make_optimizer(options, record_update=True)
    step = run.step(options, base, optimizer, **probes)
    result = run.fit(options, base, step)
    ft.parallel.once(print_sums)(options.out)
    results.conclude(options.out, result.summary, push_to_hub=options.push_to_hub)
    return result


def print_sums(out: str) -> None:
    """Print the summed loss differences, and the two sums of inner products of gradients and updates.

    With random scaling, the first two sums agree in expectation.
    """
    columns = ft.load_metrics(out)
    for name in ("f(x_t,z_t)-f(x_{t-1},z_t)", "<g_t, Delta_t>", "<g_t, x_t-x_{t-1}>"):
        sums = [value for value in columns.get(f"smooth/{name}_sum", ()) if not math.isnan(value)]
        if sums:
            print(f" sum of {name:<27}{sums[-1]:10.4f}")


PUBLISHED = {
    "model": "base-gpt2",
    "data": "allenai/c4",
    "data_config": "en",
    "streaming": True,
    "steps": 50_000,
    "batch_size": 4,
    "length": 1024,
    "clip": 10.0,
    "schedule": "linear",
}

COMMAND = Command(
    "diagnose",
    Options,
    main,
    presets={"published": PUBLISHED},
    example="--random-scaling --probes sharpness@100 --out runs/scaled",
)

if __name__ == "__main__":
    COMMAND.run()
