"""Diagnostics after Zhang and Cutkosky, "Random Scaling and Momentum for Non-smooth Non-convex Optimization"."""

from __future__ import annotations

from dataclasses import dataclass, replace

import functrain as ft
from functrain_recipes.common import loading, optimizing, results, training
from functrain_recipes.common.command import Command
from functrain_recipes.common.options import Amount, Count, ScheduleName, TrainOptions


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


def main(given: Options) -> ft.run.Result | None:
    base = loading.load_model(given, wrap=True, init_from=given.init_from)
    if given.preset == "published" and given.lr is None:  # as if typed, so that --config repeats it
        given = replace(given, lr=optimizing.usual_lr(given, adam=3e-4, sgdm=1.0))
    lr, decay = (
        optimizing.default_lr(given, adam=1e-3, sgdm=0.3),
        1e-6 if given.optimizer in ("adam", "sgd", "sgdm") else 0.1,
    )
    options = training.resolve(given, base, length=128, lr=lr, weight_decay=decay, log_every=1)
    config = training.identify("diagnose", given, options)
    optimizer = optimizing.make_optimizer(options, record_update=True)
    probes = {"diagnostics": ft.probes.diagnostics().every(options.probe_every)}
    if options.dry_run:
        results.print_plan(options, config, [{"": "run", **results.planned(options, base, optimizer, **probes)}])
        return None

    run = training.prepare(options, config, base)
    options, run = optimizing.back_off(given, options, base, run)
    optimizer = optimizing.make_optimizer(options, record_update=True)
    result = run.fit(options, base, run.step(options, base, optimizer, **probes))
    ft.parallel.once(print_sums)(options.out)
    return results.finish(options, result)


def print_sums(out: str) -> None:
    """The two sides of the identity: with random scaling, the first two agree in expectation."""
    columns = ft.load_metrics(out)
    for name in ("f(x_t,z_t)-f(x_{t-1},z_t)", "<g_t, Delta_t>", "<g_t, x_t-x_{t-1}>"):
        if known := [value for value in columns.get(f"smooth/{name}_sum", ()) if value == value]:
            print(f" sum of {name:<27}{known[-1]:10.4f}")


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
