"""Attribution pruning while training, after Michaud et al., "On the creation of narrow AI" (2025)."""

from __future__ import annotations

import logging
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal

import functrain as ft
from functrain_recipes.common import damage, loading, optimizing, results, training
from functrain_recipes.common.command import Command, Range
from functrain_recipes.common.options import Count, RefitOptions, Share, TrainOptions, Whole
from functrain_recipes.common.spellings import Spellings, launched_ranks, value_of

log = logging.getLogger("functrain")

LABELS = {"neuron": "mlp", "residual": "residual"}
"""The word that the options use for each kind of axis."""
MOST_WINDOWS = 64
RESIDUAL_SPARSITY = 0.25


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
    """Steps between cuts of neurons; -1 is off. By default there is one cut, or with --no-repair the last of
    many falls halfway through the run."""
    neuron_prune_number: Count | None = None
    """Neurons in each cut. By default the target is spread evenly over the cuts."""
    residual_sparsity: Share | None = None
    """The share of residual dimensions to remove. By default 0.25, or 0 for a model whose stream cannot be cut."""
    residual_prune_steps: Annotated[int, Range(-1)] | None = None
    """Steps between cuts of residual dimensions; -1 is off."""
    residual_prune_number: Count | None = None
    """Residual dimensions in each cut."""
    pruning_warmup_steps: Whole | None = None
    """Steps before the first cut. By default none before a single one, and otherwise a tenth, up to 100."""
    repair: bool = True
    """After each cut, refit all matrices to the model as it was before. --no-repair is the published method."""
    calib_size: Count | None = None
    """Evenly spaced windows of the training text, for the refit and the Fisher score. By default up to 64."""
    score: Literal["fisher", "attribution", "magnitude", "random"] | None = None
    """How units are ranked. By default fisher for a single cut, and otherwise attribution. The others are controls."""
    ema_alpha: Share = 0.99
    """The decay of the gradient average behind attribution, which it makes the default score."""
    scope: Literal["global", "layer"] = "global"
    """Rank neurons across all layers, or keep the layers equally wide so that the export has no padding."""
    round_to: Count = 1
    """Keep each width a multiple of this, for fast matmuls."""
    mask_steps: int = 1
    """Accepted for older scripts. Masks always hold at every step."""
    save_mask: bool = False
    """Write mask.pt: each Hugging Face weight's mask, at its original shape."""


def main(given: Options) -> ft.run.Result | None:
    base = loading.load_model(given)
    axes = base.decoder.axes
    ft.prune.require_sliceable(base.decoder, base.masks)
    options = resolve(given, base)
    plans = [plan(options, base, label) for label in LABELS]
    neurons, residual = plans
    options = replace(
        options,
        neuron_prune_steps=options.neuron_prune_steps or neurons.interval,
        residual_prune_steps=options.residual_prune_steps or residual.interval,
    )
    config = training.identify("prune-train", given, options, adjustable=("save_mask", "mask_steps"))
    if options.mask_steps != 1:
        log.warning(f"--mask-steps {options.mask_steps} has no effect: masks hold at every step.")
    for each in plans:
        if each.goal:
            log.info(f"{each.kind}: {each.goal:,} of {each.total:,} units go; the last cut is at step {each.last_cut}.")
    cuts = steps_with_cuts(plans)
    refitting = is_refitting(options)
    if refitting and len(cuts) > 1:
        log.info(f"Each of the {len(cuts):,} cuts is followed by a refit. Fewer cuts, or --no-repair, take less time.")

    score = options.score
    assert score is not None
    averaging = score == "attribution" and cuts
    probes = {"ema": ft.probes.grad_ema(options.ema_alpha)} if averaging else {}
    if options.dry_run:
        optimizer = optimizing.make_optimizer(options)
        start = {"": "start", **results.sizes(base), **results.memory(options, base, optimizer, **probes)}
        after = {"": "pruned", **planned_sizes(base, plans), **results.work(options)}
        results.print_plan(options, config, [start, after])
        return None

    calibrating = bool(cuts) and (refitting or score == "fisher")
    run = training.prepare(options, config, base, calibration_rows=calibrating * (options.calib_size or MOST_WINDOWS))
    options, run = optimizing.back_off(given, options, base, run)
    count = options.calib_size or min(MOST_WINDOWS, run.data.rows or MOST_WINDOWS)
    windows = run.data.calibration(count) if calibrating else []
    edit = ft.prune.gradual(
        axes,
        plans,
        score=score,
        donate=True,
        calibration=(base.decoder, windows),
        refit=ft.passes.refit(ridge=options.ridge) if refitting else None,
    )
    result = run.fit(
        options,
        base,
        run.step(options, base, optimizing.make_optimizer(options), **probes),
        edit=edit,
        assess=damage.assessment(options, run.data.held_out) if cuts else None,
        columns=lambda state: ft.prune.progress(axes, state, neuron="mlp", residual="residual"),
    )
    ft.parallel.once(write_narrow_files)(options, run.config, base, result)
    return results.finish(options, result)


def resolve(given: Options, base: ft.Bundle) -> Options:
    """Works out the options that were not given, but for the intervals between cuts, which the plans choose."""
    options = given
    if given.residual_sparsity is None:
        possible = "residual" not in base.decoder.axes.uncuttable
        # With a schedule the user has asked for such cuts, so a model that cannot take them is refused.
        wanted = possible or has_schedule(given, "residual")
        options = replace(given, residual_sparsity=RESIDUAL_SPARSITY if wanted else 0.0)

    once = cuts_once(options)
    score = options.score or ("fisher" if once else "attribution")
    warmup = 0 if once and score != "attribution" else min(100, training.first_steps(options) // 10)
    lr = optimizing.default_lr(options, adam=3e-4 if is_refitting(options) else 2e-4, sgdm=0.1)
    return training.resolve(options, base, length=256, lr=lr, pruning_warmup_steps=warmup, score=score)


def has_schedule(options: Options, label: str) -> bool:
    """Tells whether the options give an interval or a number for the cuts of this kind."""
    interval = getattr(options, f"{label}_prune_steps") or 0
    return interval > 0 or getattr(options, f"{label}_prune_number") is not None


def cuts_once(options: Options) -> bool:
    return options.repair and not any(has_schedule(options, label) for label in LABELS)


def is_refitting(options: Options) -> bool:
    return options.repair and any(sparsity_of(options, label) for label in LABELS)


def steps_with_cuts(plans: list[ft.prune.Plan]) -> set[int]:
    return {
        step
        for each in plans
        for step in range(0, each.last_cut + 1, each.interval)
        if each.gone_by(step) > each.gone_by(step - 1)
    }


def planned_sizes(base: ft.Bundle, plans: list[ft.prune.Plan]) -> dict[str, Any]:
    """With the survivors spread evenly over the layers, which gives the right number of parameters."""
    kept: dict[str, int] = {}
    for found in plans:
        names = base.decoder.axes.of_kind(found.kind)
        kept |= {axis: len(range(place, found.total - found.goal, len(names))) for place, axis in enumerate(names)}
    return results.sizes(base, ft.axes.resized(base.decoder.axes, base.params, kept))


def sparsity_of(options: Options, label: str) -> float:
    return 0.0 if getattr(options, f"{label}_prune_steps") == -1 else float(getattr(options, f"{label}_sparsity"))


def plan(options: Options, base: ft.Bundle, label: str) -> ft.prune.Plan:
    if cuts_once(options):
        interval, number = 1, sys.maxsize
    else:
        interval, number = getattr(options, f"{label}_prune_steps"), getattr(options, f"{label}_prune_number")
    try:
        return ft.prune.plan(
            base.decoder.axes,
            base.params,
            LABELS[label],
            sparsity_of(options, label),
            number=number,
            steps=training.first_steps(options),
            warmup=options.pruning_warmup_steps or 0,
            interval=None if interval == -1 else interval,
            scope=options.scope,
            round_to=options.round_to,
        )
    except ft.InputError as error:
        flags = f"--{label}-sparsity (0 turns it off), --{label}-prune-steps and --{label}-prune-number"
        raise ft.InputError(f"{error} Its options are {flags}.") from None


def write_narrow_files(options: Options, config: ft.run.RunConfig, base: ft.Bundle, result: ft.run.Result) -> None:
    """The files that scripts written for the original implementation read."""
    import torch

    out, state, summary = Path(options.out), result.state, result.summary
    files = {
        "pruned_neurons_order": [[int(axis[4:]), i] for axis, i in ft.masks.removal_order(state.masks, "mlp")],
        "pruned_residuals_order": [i for _, i in ft.masks.removal_order(state.masks, "residual")],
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
        ft.run.write_json(out / f"{name}.json", content)
    if options.save_mask:
        live = ft.masks.at_original_shapes(base.decoder.axes, state.masks, state.params)
        torch.save(ft.models.to_stock_weights(base.decoder, live), out / "mask.pt")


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

# The published residual interval, 20, cannot reach its target in 30,000 steps.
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
    "residual_prune_steps": 18,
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
