"""The plan that --dry-run prints."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any

import functrain as ft
from functrain_recipes.command_line import results
from functrain_recipes.options import memory, optimizing
from functrain_recipes.options.probes import load_probes
from functrain_recipes.options.training import TrainOptions


def sizes(bundle: ft.Bundle, params: ft.tree.Params | None = None) -> dict[str, Any]:
    """Return the columns of a plan that tell a model's size. Where layers differ, a width is the widest."""
    params = bundle.params if params is None else params
    if bundle.axes is None:
        return {"parameters": ft.tree.size(params)}
    widths = ft.prune.Widths.of(bundle.axes, params)
    residual = ft.axes.sizes(bundle.axes, params).get("residual")
    columns = {"residual": residual, "heads": widths.heads, "KV heads": widths.kv_heads, "MLP": widths.mlp}
    return {name: width for name, width in columns.items() if width} | {"parameters": ft.tree.size(params)}


def work(options: TrainOptions) -> dict[str, Any]:
    """Return the columns of a plan that tell how much is trained."""
    tokens = options.steps * options.batch_size * (options.length or 0)
    return {"tokens": tokens, "steps": options.steps, "peak lr": options.lr if options.steps else "-"}


def needs(
    options: TrainOptions, bundle: ft.Bundle, optimizer: ft.Transform | None = None, **probes: ft.Probe
) -> dict[str, str]:
    """Return the columns of a plan that tell what each rank needs."""
    probes |= load_probes(options, bundle)  # a mistake in them shows even where there is no estimate
    if not isinstance(bundle.model, ft.models.Decoder) or not options.steps:
        return {}
    step = ft.make_step(
        ft.losses.next_token(bundle.model),
        optimizer or optimizing.make_optimizer(options),
        probes=probes,
        frozen=bundle.frozen,
    )
    teacher = None
    if options.teacher:
        teacher = bundle if options.teacher == "self" else ft.load(options.teacher, weights="meta")
    state = step.init(bundle.params, masks=bundle.masks)
    # Records may be far shorter than a row, so only rows that are packed with text count with their activations.
    is_packed = options.pack and options.longest_record(bundle) is None
    length = (options.length or 0) if is_packed else 0
    held_teacher = teacher.params if teacher and not options.teacher_top else None
    estimate = memory.of_training(options, bundle.model, state, length, held_teacher)
    return {"state GB/rank": f"{estimate.state / 1e9:.2f}", "least GB/rank": f"{estimate.peak / 1e9:.2f}"}


def planned(
    options: TrainOptions, bundle: ft.Bundle, optimizer: ft.Transform | None = None, **probes: ft.Probe
) -> dict[str, Any]:
    """Return the row of a plan for one stage of training."""
    return sizes(bundle) | work(options) | needs(options, bundle, optimizer, **probes)


def print_plan(config: ft.run.RunConfig, rows: Sequence[Mapping[str, Any]]) -> None:
    """Print the table, an empty line, and the resolved options as JSON."""
    results.print_table(rows)
    print("\n" + json.dumps(config.options, indent=2))
