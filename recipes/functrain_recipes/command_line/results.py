"""What a command prints at its end: tables, the files that it wrote, and advice."""

import json
import math
import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import functrain as ft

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
_SHOWN_FOR_EACH_FILE = {
    "bytes": "size",
    "eval/perplexity": "perplexity",
    "exact_answers": "right of {count}",
    "kl": "KL, held-out",
    "top1_agreement": "same top token",
    "general_kl": "KL, general text",
}


@dataclass(frozen=True, kw_only=True)
class Removal:
    """How a run made its model smaller. It decides the advice on a model that was harmed."""

    could_sample: bool
    """This is true if the run could have calibrated on --data self, and used other data."""
    trains: bool
    refits: bool = True
    sparse_and_quantized: bool = False
    padding_advice: str = ""
    """The advice on an export that is padded with zeros."""


def print_table(rows: Sequence[Mapping[str, Any]]) -> None:
    """Print a table that is never wrapped or cut, whatever the terminal's width, so that scripts can read it too."""
    names = list(dict.fromkeys(name for row in rows for name in row))
    lines = [names, *([_cell(row.get(name, "-")) for name in names] for row in rows)]
    label_width, *widths = (max(map(len, column)) for column in zip(*lines, strict=True))
    for label, *cells in lines:
        aligned = [cell.rjust(width) for cell, width in zip(cells, widths, strict=True)]
        print(label.ljust(label_width), *aligned, sep="  ")


def _cell(value: object) -> str:
    if type(value) is int:
        return f"{value:,}"
    return f"{value:.4g}" if type(value) is float else str(value)


def for_json(figures: Mapping[str, Any]) -> dict[str, Any]:
    """Return the figures with None in place of each NaN or infinity, which JSON lacks."""
    return {
        name: None if isinstance(value, float) and not math.isfinite(value) else value
        for name, value in figures.items()
    }


def model_in(out: str) -> Path:
    """Return the model that a finished run wrote: a folder, or else a GGUF file."""
    return Path(out, "model") if Path(out, "model").is_dir() else Path(out, "model.gguf")


def print_result(out: str, summary: Mapping[str, Any]) -> None:
    """Print the size, speed and loss before and after, and where the results are."""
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
    _print_peak_memory(summary)


def _print_peak_memory(summary: Mapping[str, Any]) -> None:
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


def conclude(
    out: str, summary: Mapping[str, Any], *, push_to_hub: str | None = None, removal: Removal | None = None
) -> None:
    """Print the result, push the model to the Hub if asked to, and print the verdict unless the model is sound."""
    if ft.parallel.rank():
        return
    print_result(out, summary)
    if not summary.get("finished"):
        return
    if summary["stored_parameters"] > summary["parameters"]:
        message = "The export is padded with zeros, so it is larger and slower in transformers than in functrain."
        print(f"{message} {removal.padding_advice}" if removal and removal.padding_advice else message)
    try:
        if push_to_hub:
            print(f"Pushed: {ft.io.push(model_in(out), push_to_hub)}")
    finally:
        if "verdict_message" in summary:
            print(summary["verdict_message"], _advice(summary["verdict"], removal))


def conclude_several(out: str, summary: Mapping[str, Any], *, push_to_hub: str | None, removal: Removal) -> None:
    """Do what `conclude` does for a run with several files. It ends by raising if any of them could not be made."""
    if "files" not in summary:  # It was stopped.
        conclude(out, summary)
        return
    files = list(summary["files"].values())
    if files and ft.parallel.rank() == 0:
        _print_several(out, summary["before"], files)
        _print_peak_memory(summary)
        print(f"Report: {Path(out, 'report.html')}")
        try:
            if push_to_hub:
                print(f"Pushed: {ft.io.push(out, push_to_hub)}")
        finally:
            for file in files:
                if "verdict_message" in file:
                    print(f"{file['file']}: {file['verdict_message']}", _advice(file["verdict"], removal))
    if summary["failed"]:
        reasons = " ".join(f"{name} could not be made: {reason}" for name, reason in summary["failed"].items())
        raise ft.InputError(f"{reasons} The other files are in {out}." if files else reasons)


def _print_several(out: str, before: Mapping[str, Any], files: Sequence[Mapping[str, Any]]) -> None:
    count = before.get("eval/windows", 0)
    rows = []
    for figures in (before, *files):
        row = {"": figures.get("file", "original")}
        for key, label in _SHOWN_FOR_EACH_FILE.items():
            if figures.get(key) is not None:
                row[label.format(count=count)] = _SHOWN[key][1](figures[key])
        rows.append(row | {"verdict": figures["verdict"]} if "verdict" in figures else row)
    print_table(rows)
    if count:
        print(f"The held-out figures are from {count:,} rows with {before['eval/tokens']:,} targets.")
    print(f"Models: in {out}, where README.md lists them")


def _advice(verdict: str, removal: Removal | None) -> str:
    """Return what to try next."""
    if verdict == "nothing learnt":
        return "Try a lower --lr, or more data."
    if removal is None:
        return "Try a lower --lr, fewer steps, or more data."
    ways = ["Remove less"]
    if verdict == "narrowed" and removal.could_sample:
        ways.append("calibrate on --data self for general use")
    ways.append("train for longer with --teacher self" if removal.trains else "tune it with finetune --teacher")
    if removal.sparse_and_quantized:
        ways.append("quantize without sparsity")
    if not removal.refits:
        ways.append("leave the refit on")
    return f"{', or '.join(ways)}."


def learnt_nothing(summary: Mapping[str, Any]) -> bool:
    """Tell whether a run ended with its first weights. The verdict alone may not say so, as damage outranks it."""
    return summary.get("verdict") == "nothing learnt" or summary.get("best_step") == 0
