"""Attribution pruning while training, after Michaud et al., "On the creation of narrow AI" (2025)."""

from __future__ import annotations

import logging
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import functrain as ft
from functrain_recipes.command_line import results
from functrain_recipes.command_line.command import Command
from functrain_recipes.command_line.spellings import Spellings, launched_ranks, value_of
from functrain_recipes.command_line.values import Count, Range, Share, Whole
from functrain_recipes.options import fitting, optimizing, plans, training
from functrain_recipes.options.data import is_sampled
from functrain_recipes.options.refit import RefitOptions
from functrain_recipes.options.run import identify, in_run_folder
from functrain_recipes.options.training import TrainOptions

log = logging.getLogger("functrain")


DEFAULT_CALIBRATION_WINDOWS = 64
RESIDUAL_SPARSITY = 0.25


class Cuts(NamedTuple):
    """These are the pruning options for one kind of unit: MLP neurons or residual dimensions."""

    label: str
    """The prefix of its flags: "neuron" or "residual"."""
    kind: str
    """The kind of axis that is cut: "mlp" or "residual"."""
    sparsity: float
    interval: int | None
    number: int | None

    @property
    def has_schedule(self) -> bool:
        return (self.interval or 0) > 0 or self.number is not None

    @property
    def share_removed(self) -> float:
        return 0.0 if self.interval == -1 else float(self.sparsity)


@dataclass(frozen=True, kw_only=True)
class Options(RefitOptions, TrainOptions):
    """Fine-tune a model, and remove the MLP neurons and residual dimensions that the data does not need."""

    model: str = "HuggingFaceTB/SmolLM2-135M"
    """A Hub id, a model or run folder, or a built-in size such as tiny-llama for fresh weights."""
    out: str = "runs/prune-train"
    """The run folder. The same command again resumes it."""
    steps: Count = 200
    """Optimizer steps in all."""
    batch_size: Count = 2
    """Rows in one optimizer step. --accumulations A with --micro-batch-size M sets it to A x M x the ranks."""
    neuron_sparsity: Share = 0.5
    """The share of MLP neurons to remove."""
    neuron_prune_steps: Annotated[int, Range(-1)] | None = None
    """Steps between cuts of neurons; -1 is off. By default there is one cut. With --no-repair there are many,
    and the last is halfway through the run."""
    neuron_prune_number: Count | None = None
    """Neurons in each cut. By default the target is spread evenly over the cuts."""
    residual_sparsity: Share | None = None
    """The share of residual dimensions to remove. By default 0.25, or 0 for a model whose stream cannot be cut."""
    residual_prune_steps: Annotated[int, Range(-1)] | None = None
    """Steps between cuts of residual dimensions; -1 is off."""
    residual_prune_number: Count | None = None
    """Residual dimensions in each cut."""
    pruning_warmup_steps: Whole | None = None
    """Steps before the first cut. By default a tenth of the steps, up to 100. With a single cut the default is 0,
    unless --score is attribution."""
    repair: bool = True
    """After each cut, refit all matrices to the model as it was before. --no-repair is the published method."""
    calib_size: Count | None = None
    """Evenly spaced windows of the training text, for the refit and the Fisher score. By default up to 64."""
    score: Literal["fisher", "attribution", "magnitude", "random"] | None = None
    """How units are ranked. By default fisher for a single cut, and otherwise attribution. magnitude and random are
    controls."""
    ema_alpha: Share = 0.99
    """The decay of the gradient average that attribution uses. Giving it makes attribution the default --score."""
    scope: Literal["global", "layer"] = "global"
    """Rank neurons across all layers, or keep the layers equally wide so that the export has no padding."""
    round_to: Count = 1
    """Keep each width a multiple of this, for fast matmuls."""
    mask_steps: int = 1
    """Accepted for older scripts. Masks always hold at every step."""
    save_mask: bool = False
    """Write mask.pt: each Hugging Face weight's mask, at its original shape."""

    @property
    def neuron_cuts(self) -> Cuts:
        return Cuts("neuron", "mlp", self.neuron_sparsity, self.neuron_prune_steps, self.neuron_prune_number)

    @property
    def residual_cuts(self) -> Cuts:
        sparsity = self.residual_sparsity or 0.0
        return Cuts("residual", "residual", sparsity, self.residual_prune_steps, self.residual_prune_number)


@in_run_folder
def main(given: Options) -> ft.run.Result | None:
    base = given.loader.load()
    axes = base.axes
    ft.prune.require_sliceable(base.model, base.masks)
    options = resolve(given, base)
    neurons, residual = (plan(options, base, cuts) for cuts in (options.neuron_cuts, options.residual_cuts))
    options = replace(
        options,
        neuron_prune_steps=options.neuron_prune_steps or neurons.interval,
        residual_prune_steps=options.residual_prune_steps or residual.interval,
    )
    config = identify("prune-train", given, options, adjustable=("save_mask", "mask_steps"))
    cut_plans = [neurons, residual]
    cut_count = len(steps_with_cuts(cut_plans))
    announce(options, cut_plans, cut_count)

    score = options.score
    assert score is not None
    probes = {"ema": ft.probes.grad_ema(options.ema_alpha)} if score == "attribution" and cut_count else {}
    if options.dry_run:
        start = {
            "": "start",
            **plans.sizes(base),
            **plans.needs(options, base, optimizing.make_optimizer(options), **probes),
        }
        after = {"": "pruned", **planned_sizes(base, cut_plans), **plans.work(options)}
        plans.print_plan(config, [start, after])
        return None

    calibrating = cut_count > 0 and (is_refitting(options) or score == "fisher")
    calibration_rows = (options.calib_size or DEFAULT_CALIBRATION_WINDOWS) if calibrating else 0
    run = fitting.prepare(options, config, base, calibration_rows=calibration_rows)
    options, run = fitting.back_off(given, options, base, run)
    count = options.calib_size or min(DEFAULT_CALIBRATION_WINDOWS, run.data.rows or DEFAULT_CALIBRATION_WINDOWS)
    windows = run.data.calibration(count) if calibrating else []
    edit = ft.prune.gradual(
        axes,
        cut_plans,
        score=score,
        donate=True,
        calibration=(base.model, windows),
        refit=ft.passes.refit(ridge=options.ridge) if is_refitting(options) else None,
    )
    step = run.step(options, base, optimizing.make_optimizer(options), **probes)
    result = run.fit(
        options,
        base,
        step,
        edit=edit,
        assess=fitting.assessment(options, run.data.held_out) if cut_count else None,
        columns=lambda state: ft.prune.progress(axes, state, neuron="mlp", residual="residual"),
    )

    ft.parallel.once(write_compatibility_files)(options, run.config, base, result)
    padding_advice = "--scope layer keeps the layers equally wide." if options.scope == "global" else ""
    removal = results.Removal(
        could_sample=not is_sampled(options.data), trains=True, refits=options.repair, padding_advice=padding_advice
    )
    results.conclude(options.out, result.summary, push_to_hub=options.push_to_hub, removal=removal)
    return result


def announce(options: Options, cut_plans: list[ft.prune.Plan], cut_count: int) -> None:
    if options.mask_steps != 1:
        log.warning(f"--mask-steps {options.mask_steps} has no effect: masks hold at every step.")
    for each in cut_plans:
        if each.goal:
            log.info(f"{each.kind}: {each.goal:,} of {each.total:,} units go; the last cut is at step {each.last_cut}.")
    if is_refitting(options) and cut_count > 1:
        log.info(f"Each of the {cut_count:,} cuts is followed by a refit. Fewer cuts, or --no-repair, take less time.")


def resolve(given: Options, base: ft.Bundle) -> Options:
    """Work out the options that were not given, except the intervals between cuts, which `plan` chooses."""
    options = given
    if given.residual_sparsity is None:
        possible = "residual" not in base.axes.uncuttable
        # A schedule asks for these cuts, so the default stays, and `plan` refuses a model that cannot take them.
        wanted = possible or given.residual_cuts.has_schedule
        options = replace(given, residual_sparsity=RESIDUAL_SPARSITY if wanted else 0.0)

    once = cuts_once(options)
    score = options.score or ("fisher" if once else "attribution")
    warmup = 0 if once and score != "attribution" else min(100, options.original_step_count() // 10)
    lr = optimizing.default_lr(options, adam=3e-4 if is_refitting(options) else 2e-4, sgdm=0.1)
    return training.resolve(options, base, length=256, lr=lr, pruning_warmup_steps=warmup, score=score)


def cuts_once(options: Options) -> bool:
    return options.repair and not (options.neuron_cuts.has_schedule or options.residual_cuts.has_schedule)


def is_refitting(options: Options) -> bool:
    return options.repair and bool(options.neuron_cuts.share_removed or options.residual_cuts.share_removed)


def steps_with_cuts(cut_plans: list[ft.prune.Plan]) -> set[int]:
    return {
        step
        for each in cut_plans
        for step in range(0, each.last_cut + 1, each.interval)
        if each.gone_by(step) > each.gone_by(step - 1)
    }


def planned_sizes(base: ft.Bundle, cut_plans: list[ft.prune.Plan]) -> dict[str, Any]:
    """Return the sizes of the pruned model for a dry run.

    The surviving units are assumed to be spread evenly over the layers, which gives the right number of parameters.
    """
    kept: dict[str, int] = {}
    for each in (each for each in cut_plans if each.total):
        names = base.axes.of_kind(each.kind)
        # The surviving units are dealt out to the axes in turn.
        kept |= {axis: len(range(place, each.total - each.goal, len(names))) for place, axis in enumerate(names)}
    return plans.sizes(base, ft.axes.resized(base.axes, base.params, kept))


def plan(options: Options, base: ft.Bundle, cuts: Cuts) -> ft.prune.Plan:
    if cuts_once(options) and cuts.interval != -1:
        # All the units go at the first step that allows a cut.
        cuts = cuts._replace(interval=1, number=sys.maxsize)
    try:
        return ft.prune.plan(
            base.axes,
            base.params,
            cuts.kind,
            cuts.share_removed,
            number=cuts.number,
            steps=options.original_step_count(),
            warmup=options.pruning_warmup_steps or 0,
            interval=None if cuts.interval == -1 else cuts.interval,
            scope=options.scope,
            round_to=options.round_to,
        )
    except ft.InputError as error:
        flags = f"--{cuts.label}-sparsity (0 turns it off), --{cuts.label}-prune-steps and --{cuts.label}-prune-number"
        raise ft.InputError(f"{error} Its options are {flags}.") from None


def write_compatibility_files(
    options: Options, config: ft.run.RunConfig, base: ft.Bundle, result: ft.run.Result
) -> None:
    """Write the files that scripts written for the original implementation read."""
    import torch

    state = result.state
    summary = result.summary
    files = {
        "pruned_neurons_order": [
            # A block's further MLPs, such as a shared expert, have a second number.
            [*map(int, axis.split(".")[1:]), unit]
            for axis, unit in ft.masks.removal_order(state.masks, "mlp")
        ],
        "pruned_residuals_order": [unit for _, unit in ft.masks.removal_order(state.masks, "residual")],
        "final_metrics": {
            "final_neuron_sparsity": summary["neuron_sparsity"],
            "final_residual_sparsity": summary["residual_sparsity"],
            "total_steps": summary["steps"],
        },
        "model_stats": {
            "n_params": summary["parameters"],
            "n_trainable_params": sum(leaf.numel() for name, leaf in state.params.items() if name not in base.frozen),
        },
        "training_args": config.options,
    }
    for name, content in files.items():
        ft.run.write_json(Path(options.out, f"{name}.json"), content)
    if options.save_mask:
        live = ft.masks.at_original_shapes(base.axes, state.masks, state.params)
        if isinstance(base.model, ft.models.ModuleLM):
            by_key = base.model.state_dict(live)
        else:
            by_key = ft.models.to_stock_weights(base.decoder, live)
        torch.save(by_key, Path(options.out, "mask.pt"))


def accumulations(times: str, rest: list[str]) -> list[str]:
    batch = value_of(rest, "--batch-size")
    rows = value_of(rest, "--micro-batch-size") or batch
    if not (rows and times.isdecimal() and rows.isdecimal()):
        raise ft.InputError("--accumulations takes a whole number, and needs --micro-batch-size beside it.")
    total = str(int(times) * int(rows) * launched_ranks(rest))
    if batch:
        raise ft.InputError(
            "--batch-size is the whole batch here, never the micro-batch, so it cannot go with --accumulations. "
            f"The equivalent options are: --batch-size {total} --micro-batch-size {rows}"
        )
    return [*rest, "--batch-size", total]


ALIASES: Spellings = {
    "--model-name": "--model",
    "--output-dir": "--out",
    "--max-steps": "--steps",
    "--max-length": "--length",
    "--logging-steps": "--log-every",
    "--save-steps": "--save-every",
    "--limit-checkpoints": "--keep",
    "--use-streaming": "--streaming",
    "--accumulations": accumulations,
    "--ema-alpha": lambda decay, rest: ["--score", "attribution", *rest, "--ema-alpha", decay],
}

PUBLISHED = {
    "model": "meta-llama/Llama-3.2-1B",
    "steps": 30_000,
    "batch_size": 32,
    "length": 1024,
    "lr": 5e-4,
    "data": "hf://datasets/codeparrot/github-code/data/*.parquet",
    "where": ("path=*.py",),
    "streaming": True,
    "neuron_sparsity": 0.9,
    "neuron_prune_steps": 8,
    "neuron_prune_number": 32,
    "pruning_warmup_steps": 100,
    "residual_sparsity": 0.8,
    "residual_prune_steps": 18,  # the paper has 20, which cannot reach 0.8 in 30,000 steps
    "residual_prune_number": 1,
    "ema_alpha": 0.99,
    "repair": False,
}

COMMAND = Command(
    "prune-train",
    Options,
    main,
    ALIASES,
    {"published": PUBLISHED},
    example="--model HuggingFaceTB/SmolLM2-135M --data my_code/ --out runs/narrow",
)

if __name__ == "__main__":
    COMMAND.run()
