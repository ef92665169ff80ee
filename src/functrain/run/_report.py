"""`report.html`: one self-contained page for one run, or for several on the same axes."""

import base64
from collections.abc import Mapping, Sequence
from html import escape
from pathlib import Path
from typing import Any

from functrain._files import read_json, write_text
from functrain.errors import InputError
from functrain.run._metrics import load_metrics
from functrain.run._plots import UNPLOTTED, Plot, drawable, plots, visible
from functrain.run._size_plot import size_against_kl
from functrain.run._stage_plots import stage_plots

_HEAD = """<!doctype html>
<meta charset="utf-8"><meta name="generator" content="functrain">
<meta http-equiv="Content-Security-Policy"
 content="default-src 'none'; img-src data:; style-src 'unsafe-inline'; base-uri 'none'; form-action 'none'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<style>
body { font: 14px/1.4 system-ui, sans-serif; margin: 2em auto; max-width: 1500px; padding: 0 1em; color: #222 }
table { border-collapse: collapse; margin-bottom: 1em; display: block; overflow-x: auto }
 th, td { padding: .15em 1.5em .15em 0; text-align: left }
tr { border-bottom: 1px solid #e4e4e4 } figure { margin: 0 } figcaption { font-weight: 600 } img { width: 100% }
.answers td { white-space: pre-wrap; vertical-align: top; min-width: 18em }
.plots { display: grid; gap: 1.5em; grid-template-columns: repeat(auto-fill, minmax(min(420px, 100%), 1fr)) }
</style>
"""


def report(runs: Sequence[str | Path] | str | Path, out: str | Path | None = None) -> Path:
    """Write the page and return its path: by default the run's `report.html`, or that name here for several runs."""
    folders = list(dict.fromkeys(map(Path, [runs] if isinstance(runs, str | Path) else runs)))
    if not folders:
        raise InputError("Name at least one run folder.")
    by_label = _labelled(folders)
    columns = {label: _columns(folder) for label, folder in by_label.items()}
    is_one_folder = len(folders) == 1 and folders[0].is_dir()
    page = page_at(out or (folders[0] / "report.html" if is_one_folder else "report.html"))
    summaries = {label: _saved(folder, "summary.json") for label, folder in by_label.items()}

    plotted = columns
    if sets := _evaluation_sets(by_label, summaries):
        plotted = {label: _apart(columns[label], number) for label, number in sets.items()}
        summaries = {label: {"evaluation set": number, **summaries[label]} for label, number in sets.items()}
    drawn = list(plots(plotted))
    for label, summary in summaries.items():
        suffix = f": {label}" if len(folders) > 1 else ""
        drawn[1:1] = stage_plots(suffix, columns[label], summary)  # just after the plot of the loss
    files = {
        f"{label}: {file['file']}" if len(folders) > 1 else file["file"]: file
        for label, summary in summaries.items()
        for file in summary.get("files", {}).values()
        if "kl" in file
    }
    if files:
        drawn.append(size_against_kl(files))
    write_page(page, ", ".join(by_label), _summaries(summaries), drawn, _options(by_label))
    return page


def _labelled(folders: Sequence[Path]) -> dict[str, Path]:
    """Label each run with its folder's name, or with its path if two have the same name."""
    by_name = {folder.resolve().name: folder for folder in folders}
    return by_name if len(by_name) == len(folders) else {str(folder): folder for folder in folders}


def _columns(run: Path) -> dict[str, Any]:
    return {name: values if name == "step" else drawable(values) for name, values in load_metrics(run).items()}


def page_at(out: str | Path) -> Path:
    page = Path(out, "report.html") if Path(out).is_dir() else Path(out)
    if page.exists() and b'content="functrain"' not in page.read_bytes()[:200]:
        raise InputError(f"{page} exists and is not a functrain report. Name another `out`.")
    return page


def write_page(page: Path, title: str, above: str, drawn: Sequence[Plot], below: str) -> None:
    """Write a page of plots, with the HTML that goes `above` and `below` them."""
    figures = (
        f'<figure><figcaption>{escape(plot.title)}</figcaption><img alt="{escape(plot.title)}" '
        f'src="data:image/svg+xml;base64,{base64.b64encode(plot.svg).decode()}"></figure>'
        for plot in drawn
    )
    parts = [_HEAD, f"<title>{escape(title)}</title><h1>{escape(title)}</h1>", above, '<div class="plots">', *figures]
    page.parent.mkdir(parents=True, exist_ok=True)
    write_text(page, visible("\n".join([*parts, "</div>", below])))


def _evaluation_sets(runs: Mapping[str, Path], summaries: Mapping[str, Mapping[str, Any]]) -> dict[str, int]:
    """Return a number for each run's held-out data, or nothing if all are known to have the same."""

    def identity(label: str) -> Any:
        # The data's fingerprint ends with that of its held-out rows. A script may have none, and then only the same
        # figures at the start show that its rows were the same.
        data = _saved(runs[label], "config.json").get("fingerprints", {}).get("data")
        if data:
            return str(data)[-16:]
        before = summaries[label].get("before", {})
        return repr([value for name, value in before.items() if name.startswith("eval/")] or label)

    identities = {label: identity(label) for label in runs}
    different = list(dict.fromkeys(identities.values()))
    return {label: different.index(identities[label]) + 1 for label in runs} if len(different) > 1 else {}


def _apart(columns: Mapping[str, Any], number: int) -> dict[str, Any]:
    """Add the evaluation set's number to the names of held-out figures, so that each set gets its own plots."""
    kept = {name: column for name, column in columns.items() if not (name.startswith("eval/") and name in UNPLOTTED)}
    return {
        f"{name}, evaluation set {number}" if name.startswith("eval/") else name: column
        for name, column in kept.items()
    }


def _saved(folder: Path, name: str) -> dict[str, Any]:
    return read_json(folder / name) if (folder / name).exists() else {}


def _summaries(summaries: Mapping[str, Mapping[str, Any]]) -> str:
    if len(summaries) > 1:
        columns: dict[str, Mapping[str, Any]] = {}
        for label, summary in summaries.items():
            files = summary.get("files", {})
            columns |= {f"{label}: {name}": files[name] for name in files} or {label: summary}
        return _figures(columns)
    (only,) = summaries.values()
    if "files" in only:
        failed = "".join(f"<p>{escape(f'{name} could not be made: {why}')}</p>" for name, why in only["failed"].items())
        return _figures({"before": only["before"], **only["files"]}) + failed
    stages: dict[str, Any] = {}
    for stage in only.get("stages", ()):
        stages |= {f"{stage['stage']}: start": stage["start"], f"{stage['stage']}: end": stage}
    told_apart = len(only.get("stages", ())) > 1 or bool(stages and only.get("steps"))
    overall = _figures({"before": only.get("before", {}), "after": only})
    return overall + (f"<h2>Stages</h2>{_figures({'before': only['before'], **stages})}" if told_apart else "")


def _figures(summaries: Mapping[str, Mapping[str, Any]]) -> str:
    names = dict.fromkeys(name for summary in reversed([*summaries.values()]) for name in summary)
    hidden = ("before", "start", "stage", "width/", "density/", "error/")
    return table(summaries, [name for name in names if not name.startswith(hidden)])


def _options(runs: Mapping[str, Path]) -> str:
    options = {label: _saved(folder, "config.json").get("options", {}) for label, folder in runs.items()}
    names = list(dict.fromkeys(name for of_run in options.values() for name in of_run if of_run[name] is not None))
    if len(runs) > 1:
        names = [name for name in names if len({repr(of_run.get(name)) for of_run in options.values()}) > 1]
    return f"<h2>{'Options' if len(runs) == 1 else 'Options that differ'}</h2>{table(options, names)}"


def table(columns: Mapping[str, Mapping[str, Any]], names: Sequence[str]) -> str:
    def cell(value: Any) -> str:
        if type(value) is float:
            value = f"{value:.5g}"
        elif type(value) is int:
            value = f"{value:,}"
        return f"<td>{escape('' if value is None else str(value))}</td>"

    head = "".join(f"<th>{escape(label)}</th>" for label in ("", *columns))
    rows = (f"<tr>{cell(name)}{''.join(cell(column.get(name)) for column in columns.values())}</tr>" for name in names)
    return f"<table><tr>{head}</tr>{''.join(rows)}</table>" if names else ""
