"""The generational loop that finds a connectome: the outer loop of Kotar and Tuckute, "Model Connectomes" (2025)."""

from __future__ import annotations

import logging
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Literal

import functrain as ft
from functrain_recipes.command_line import results
from functrain_recipes.command_line.command import Command
from functrain_recipes.command_line.values import Count, OptimizerName, Share, Whole
from functrain_recipes.options import fitting, optimizing, plans, pretraining
from functrain_recipes.options.model import is_fresh
from functrain_recipes.options.pretraining import PretrainOptions
from functrain_recipes.options.run import identify, in_run_folder

log = logging.getLogger("functrain")


@dataclass(frozen=True, kw_only=True)
class Options(PretrainOptions):
    """Train, remove the smallest weights, set the survivors to 0.02 x their signs, and do that again."""

    out: str = "runs/connectome"
    """The run folder. The same command again resumes it, also in mid-generation."""
    optimizer: OptimizerName = "muon"
    """muon takes block matrices, and AdamW the rest. Each generation starts a fresh optimizer and schedule."""
    num_generations: Count = 6
    """Rounds of training and pruning."""
    prune_pct: Share = 0.2
    """The share of the live weights that each generation removes."""
    pruning_strategy: Literal["per-layer", "global"] = "per-layer"
    """Rank the weights within each matrix, or across all."""
    rewind_point: Whole | None = None
    """Reset the surviving weights to their values after this many steps of the first generation, instead of to their
    signs. This gives a lottery ticket."""


@in_run_folder
def main(given: Options) -> ft.run.Result | None:
    if (given.rewind_point or 0) >= given.steps:
        raise ft.InputError(f"--rewind-point is {given.rewind_point}. It must be below --steps, {given.steps}.")
    base = pretraining.load_model(given)
    pretraining.require_unquantized(base)
    options = pretraining.resolve(given, base, from_scratch=True)
    last = options.num_generations
    config = identify("connectome", given, options, pretraining.ADJUSTABLE, extensible=())
    if options.dry_run:
        show_plan(options, config, base)
        return None

    run = fitting.prepare(options, config, base, steps=last * options.steps)
    measures = pretraining.measures(options, base, run)
    if not is_fresh(options.model):  # a pretrained model is compared with its original at the end
        measures["assess"] = fitting.assessment(options, run.data.held_out)
    for generation in range(ft.run.current_stage(options.out), last + 1):
        log.info(f"Generation {generation} of {last}.")
        # A later generation starts at the rewind point, so its own start is the place to go back to.
        point = options.rewind_point
        probes = {} if point is None else {"rewind": ft.probes.snapshot(point if generation == 1 else 0)}
        step = run.step(options, base, optimizing.make_optimizer(options), **probes)
        stage = ft.run.Stage(generation, last=generation == last, end=partial(select, options))
        result = run.fit(options, base, step, stage, **measures)
        if not result.finished:
            break
        base = base.at(result.state)
        if isinstance(base.model, ft.models.Decoder):  # The format has no names for another model's leaves.
            ft.io.save_connectome(Path(options.out, "connectome.safetensors"), base)
    else:
        print_generations(options.out, result)
    results.conclude(options.out, result.summary, push_to_hub=options.push_to_hub)
    return result


def select(options: Options, state: ft.TrainState) -> ft.TrainState:
    """Return the next generation's starting state: prune the smallest weights, and reset the survivors."""
    scope: Literal["global", "matrix"] = "global" if options.pruning_strategy == "global" else "matrix"
    masks = ft.sparse.prune_smallest(state.params, state.masks, options.prune_pct, scope=scope)
    if options.rewind_point is None:
        params = ft.sparse.to_signs(state.params, masks).params
    else:
        params = ft.masks.apply(None, masks, state.params | state.probes["rewind"])
    return state._replace(params=params, masks=masks, opt={}, probes={})


def show_plan(options: Options, config: ft.run.RunConfig, base: ft.Bundle) -> None:
    # Later generations hold a mask for each matrix, so the memory bound counts them.
    masks = {name: leaf != 0 for name, leaf in base.params.items() if leaf.ndim >= 2}
    work = plans.planned(options, replace(base, masks=masks))
    rows = [
        {"generation": generation, **work, "left": f"{(1 - options.prune_pct) ** generation:.1%}"}
        for generation in range(1, options.num_generations + 1)
    ]
    plans.print_plan(config, rows)


def print_generations(out: str, result: ft.run.Result) -> None:
    rows = [
        {
            "generation": stage["stage"],
            "held-out loss, as trained": stage["eval/loss"],
            "non-zeros, once pruned": stage["nonzeros"],
        }
        for stage in result.summary["stages"]
    ]
    results.print_table(rows)
    print(f"Next:   functrain pretrain --init-from {out}\n")


PUBLISHED = pretraining.PUBLISHED | {"steps": 7001, "warmdown": 1800}

COMMAND = Command(
    "connectome",
    Options,
    main,
    pretraining.ALIASES,
    {"published": PUBLISHED},
    example="--data large_corpus/ --out runs/outer",
)

if __name__ == "__main__":
    COMMAND.run()
