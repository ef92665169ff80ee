"""What a training command prints: its plan in a dry run, and its result."""

from __future__ import annotations

import json
import shlex
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import functrain as ft
from functrain_recipes.common import damage, loading, optimizing, training
from functrain_recipes.common.options import RunOptions, TrainOptions

_SHOWN: dict[str, tuple[str, Callable[[float], str]]] = {
    "eval/loss": ("held-out loss", "{:.4f}".format),
    "loss_as_stored": ("that loss, as stored", "{:.4f}".format),
    "eval/perplexity": ("perplexity", "{:,.2f}".format),
    "kl": ("KL from the source, held out", "{:.4f}".format),
    "top1_agreement": ("same top token, held out", "{:.1%}".format),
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
        ft.losses.next_token(bundle.model), optimizer or optimizing.make_optimizer(options),
        probes=probes | loading.load_probes(options, bundle), frozen=bundle.frozen,
    )  # fmt: skip
    teacher = (
        bundle if options.teacher == "self" else options.teacher and ft.load(options.teacher, wrap=True, weights="meta")
    )
    state = step.init(bundle.params, masks=bundle.masks)
    found = training.estimate_memory(
        options, bundle.model, state, teacher.params if teacher and not options.teacher_top else None
    )
    return {"state GB/rank": f"{found.state / 1e9:.2f}", "peak GB/rank": f"{found.peak / 1e9:.2f}"}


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


def print_result(out: str, result: ft.run.Result) -> None:
    """Size, speed and loss before and after, and where the results are."""
    if result.finished:
        figures = {"before": result.summary["before"], "after": result.summary}
        print_table(
            [
                {"": label} | {when: shown(found[key]) for when, found in figures.items() if found.get(key) is not None}
                for key, (label, shown) in _SHOWN.items()
                if key in result.summary
            ]
        )
        model = model_in(out)
        hf = model.is_file() or json.loads((model / "config.json").read_bytes())["model_type"] != "connectome_gpt"
        print(f"Model:  {model}" + ("" if hf else " (for --model: transformers has no such class)"))
        if model.is_file():
            print(f"To run it: llama-server -m {shlex.quote(str(model))}")
        if Path(out, "adapter").is_dir():
            print(f"Adapter: {Path(out, 'adapter')}")
    else:
        place = f"at step {result.summary['steps']}" if "before" in result.summary else "between two blocks"
        print(f"Stopped and saved {place}. Run the command without --stop-at to go on.")
    if Path(out, "report.html").exists():
        print(f"Report: {Path(out, 'report.html')}")


def finish(options: RunOptions, result: ft.run.Result) -> ft.run.Result:
    if ft.parallel.rank():
        return result
    print_result(options.out, result)
    if result.finished and result.summary["stored_parameters"] > result.summary["parameters"]:
        mend = " --scope layer keeps the layers equally wide." * (vars(options).get("scope") == "global")
        print(f"The export is padded with zeros, so it is larger and slower in transformers than in functrain.{mend}")
    if result.finished and (words := damage.in_words(options, result.summary)):
        print(words)
    if result.finished and options.push_to_hub:
        print(f"Pushed: {ft.io.push(model_in(options.out), options.push_to_hub)}")
    return result
