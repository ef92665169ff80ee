"""What a training command prints: its plan in a dry run, and its result."""

from __future__ import annotations

import json
import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import functrain as ft
from functrain_recipes.common import damage, loading, optimizing, records, training
from functrain_recipes.common.options import RunOptions, TrainOptions

_SHOWN: dict[str, tuple[str, Callable[[float], str]]] = {
    "eval/loss": ("{rows} loss", "{:.4f}".format),
    "loss_as_stored": ("that loss, as stored", "{:.4f}".format),
    "eval/perplexity": ("perplexity", "{:,.2f}".format),
    "exact_answers": ("exactly right answers of {count}", "{:,}".format),
    "kl": ("KL from the original, {rows}", "{:.4f}".format),
    "top1_agreement": ("same top token, {rows}", "{:.1%}".format),
    "general_kl": ("KL, general text", "{:.4f}".format),
    "general_top1_agreement": ("same top token, general text", "{:.1%}".format),
    "parameters": ("parameters", "{:,}".format),
    "nonzeros": ("non-zeros", "{:,}".format),
    "stored_parameters": ("stored, with padding", "{:,}".format),
    "bytes": ("size of the weights", lambda value: f"{value / 1e6:,.2f} MB"),
    "kv_cache_bytes_per_token": ("KV cache, a token", "{:,} B".format),
    "latency_seconds": ("time to score a row", lambda value: f"{value * 1e3:,.1f} ms"),
}


def print_table(rows: Sequence[Mapping[str, Any]]) -> None:
    """Never wrapped or cut, whatever the terminal's width, so that scripts can read it too."""
    names = list(dict.fromkeys(name for row in rows for name in row))
    values = [names, *([row.get(name, "-") for name in names] for row in rows)]
    cells = [
        [f"{x:,}" if type(x) is int else f"{x:.4g}" if type(x) is float else str(x) for x in row] for row in values
    ]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for label, *rest in cells:
        print(
            label.ljust(widths[0]), *(cell.rjust(width) for cell, width in zip(rest, widths[1:], strict=True)), sep="  "
        )


def sizes(bundle: ft.Bundle, params: ft.tree.Params | None = None) -> dict[str, Any]:
    """The columns of a plan that tell a model's size. Where layers differ, a width is the widest."""
    params = bundle.params if params is None else params
    if bundle.axes is None:
        return {"parameters": ft.tree.size(params)}
    widths = ft.prune.Widths.of(bundle.axes, params)
    found = {"residual": params["embed.weight"].shape[1], "heads": widths.heads, "KV heads": widths.kv_heads}
    return found | {"MLP": widths.mlp, "parameters": ft.tree.size(params)}


def work(options: TrainOptions) -> dict[str, Any]:
    """The columns of a plan that tell how much is trained."""
    tokens = options.steps * options.batch_size * (options.length or 0)
    return {"tokens": tokens, "steps": options.steps, "peak lr": options.lr if options.steps else "-"}


def memory(
    options: TrainOptions, bundle: ft.Bundle, optimizer: ft.Transform | None = None, **probes: ft.Probe
) -> dict[str, str]:
    """The columns of a plan that tell what each rank needs."""
    if not isinstance(bundle.model, ft.models.Decoder) or not options.steps:
        return {}
    step = ft.make_step(
        ft.losses.next_token(bundle.model),
        optimizer or optimizing.make_optimizer(options),
        probes=probes | loading.load_probes(options, bundle),
        frozen=bundle.frozen,
    )
    teacher = (
        bundle if options.teacher == "self" else options.teacher and ft.load(options.teacher, wrap=True, weights="meta")
    )
    state = step.init(bundle.params, masks=bundle.masks)
    # Records may be far shorter than a row, so only rows that are packed with text count with their activations.
    is_packed = options.pack and records.fitting_length(options, bundle) is None
    found = training.estimate_memory(
        options if is_packed else replace(options, length=None),
        bundle.model,
        state,
        teacher.params if teacher and not options.teacher_top else None,
    )
    return {"state GB/rank": f"{found.state / 1e9:.2f}", "least GB/rank": f"{found.peak / 1e9:.2f}"}


def planned(
    options: TrainOptions, bundle: ft.Bundle, optimizer: ft.Transform | None = None, **probes: ft.Probe
) -> dict[str, Any]:
    """A row of a plan."""
    return sizes(bundle) | work(options) | memory(options, bundle, optimizer, **probes)


def print_plan(options: RunOptions, config: ft.run.RunConfig, rows: Sequence[Mapping[str, Any]]) -> None:
    """The table, an empty line, and the resolved options as JSON."""
    if isinstance(options, TrainOptions):
        loading.load_probes(options)
    print_table(rows)
    print("\n" + json.dumps(config.options, indent=2))


def model_in(out: str) -> Path:
    return Path(out, "model") if Path(out, "model").is_dir() else Path(out, "model.gguf")


def print_result(out: str, summary: Mapping[str, Any]) -> None:
    """Size, speed and loss before and after, and where the results are."""
    if summary.get("finished"):
        _print_figures(summary)
        _print_files(out)
    else:
        place = f"at step {summary['steps']}" if "before" in summary else "between two blocks"
        print(f"Stopped and saved {place}. Run the command without --stop-at to go on.")
    if Path(out, "report.html").exists():
        print(f"Report: {Path(out, 'report.html')}")


def _print_figures(summary: Mapping[str, Any]) -> None:
    count = summary.get("eval/windows", 0)
    rows = "validation" if "not_held_out" in summary else "held-out"
    columns = {"before": summary["before"], "after": summary}
    table = []
    for key, (label, shown) in _SHOWN.items():
        if key in summary:
            cells = {when: shown(figures[key]) for when, figures in columns.items() if figures.get(key) is not None}
            table.append({"": label.format(rows=rows, count=count), **cells})
    print_table(table)
    if count:
        extent = f"The {rows} figures are from {count:,} rows with {summary['eval/tokens']:,} targets."
        print(extent, *([summary["not_held_out"]] if "not_held_out" in summary else []))
    for key, where in (("peak_memory_bytes", "memory"), ("peak_gpu_memory_bytes", "GPU memory")):
        if key in summary:
            print(f"The run used up to {summary[key] / 1e9:.2f} GB of {where}.")


def _print_files(out: str) -> None:
    model = model_in(out)
    if model.is_file():
        print(f"Model:  {model}\nTo run it: llama-server -m {shlex.quote(str(model))}")
    elif json.loads((model / "config.json").read_bytes())["model_type"] == "connectome_gpt":
        print(f"Model:  {model} (for --model: transformers has no such class)")
    else:
        print(f"Model:  {model}")
    if Path(out, "adapter").is_dir():
        print(f"Adapter: {Path(out, 'adapter')}")
    if Path(out, "checkpoints").is_dir():
        size = sum(file.stat().st_size for file in Path(out, "checkpoints").rglob("*") if file.is_file())
        print(f"Checkpoint: {Path(out, 'checkpoints')}, {size / 1e6:,.1f} MB. Delete it unless the run is to go on.")


def conclude(options: RunOptions, summary: Mapping[str, Any]) -> None:
    """Print the result, push it if that was asked for, and end with the verdict unless the model is sound."""
    if ft.parallel.rank():
        return
    print_result(options.out, summary)
    if not summary.get("finished"):
        return
    if summary["stored_parameters"] > summary["parameters"]:
        fix = " --scope layer keeps the layers equally wide." if vars(options).get("scope") == "global" else ""
        print(f"The export is padded with zeros, so it is larger and slower in transformers than in functrain.{fix}")
    try:
        if options.push_to_hub:
            print(f"Pushed: {ft.io.push(model_in(options.out), options.push_to_hub)}")
    finally:
        if "verdict_message" in summary:
            print(summary["verdict_message"], damage.advice(options, summary["verdict"]))


def finish(options: RunOptions, result: ft.run.Result) -> ft.run.Result:
    conclude(options, result.summary)
    return result
