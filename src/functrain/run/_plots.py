"""The plots of a report."""

import io
import math
import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

from functrain.curvature import Density

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Runs: TypeAlias = Mapping[str, Mapping[str, NDArray[Any]]]
"""Each run's columns, by the run's label."""

_TOGETHER = {
    "Loss": ("loss", "eval/loss", "train/loss"),
    "Sparsity": ("neuron_sparsity", "residual_sparsity"),
    "Step time (seconds)": ("step_seconds",),
    "Summed loss difference and correlations": (
        "smooth/f(x_t,z_t)-f(x_{t-1},z_t)_sum",
        "smooth/<g_t, Delta_t>_sum",
        "smooth/<g_t, x_t-x_{t-1}>_sum",
    ),
}
UNPLOTTED = {
    "step",
    "stage",
    "tokens",
    "weight",
    "batches",
    "f(x_t,z_t)",
    "eval/tokens",
    "eval/windows",
    "eval/perplexity",
    "validation/loss",
}
_STYLES = ("-", "--", ":")
_MARKERS_UP_TO = 30  # points in a line
_MAP_COLUMNS = 300
_LONGEST_LABEL = 60


class Plot(NamedTuple):
    title: str
    svg: bytes


def drawable(values: NDArray[Any]) -> NDArray[Any]:
    """Put NaN, which leaves a gap, in place of each number that would overflow the arithmetic of an axis."""
    return values if values.dtype == object else np.where(np.abs(values) < 1e100, values, np.nan)


def plots(runs: Runs) -> Iterator[Plot]:
    """Draw every numeric column: first those that share a plot, then the spectra, and then the rest."""
    numeric = (name for run in runs.values() for name, column in run.items() if column.dtype != object)
    remaining = [name for name in dict.fromkeys(numeric) if name not in UNPLOTTED]
    if "skipped" in remaining and not any(np.any(run.get("skipped", ())) for run in runs.values()):
        remaining.remove("skipped")
    for title, names in _TOGETHER.items():
        if present := [name for name in names if name in remaining]:
            yield drawn(title, partial(_lines, runs, present))
            remaining = [name for name in remaining if name not in present]
    for label, run in runs.items():
        if "spectrum/nodes" in run:
            yield drawn(_title("Hessian spectrum", label, runs), partial(_spectra, run))
    for family, members in _families(remaining):
        yield from _family_plots(runs, family, members)


def _families(names: Sequence[str]) -> list[tuple[str, list[str]]]:
    """Group the columns that give one figure for each layer, with the widths first. Any other column stands alone."""
    families: dict[str, list[str]] = {}
    for name in names:
        match = re.match(r"width/[^.]+(?=\.\d+$)|by_layer/[^/]+(?=/)", name)
        families.setdefault(match[0] if match else name, []).append(name)
    return sorted(families.items(), key=lambda item: not item[0].startswith("width/"))


def _family_plots(runs: Runs, family: str, members: list[str]) -> Iterator[Plot]:
    if members == [family]:
        yield drawn(family, partial(_lines, runs, members))
        return
    if family.startswith("width/"):
        kind = family.removeprefix("width/")
        yield drawn(f"Final {kind} width of each layer", partial(_final_widths, runs, members))
    for label, run in runs.items():
        if present := [name for name in members if name in run]:
            yield drawn(_title(family, label, runs), partial(_heat_map, run, present, len(family) + 1))


def _title(subject: str, label: str, runs: Runs) -> str:
    return subject if len(runs) == 1 else f"{subject}: {label}"


def drawn(title: str, draw: Callable[["Axes"], None]) -> Plot:
    import matplotlib
    from matplotlib.figure import Figure

    # Names are the user's text: no maths between dollar signs, and the browser's fonts for any script.
    style: Any = {"text.parse_math": False, "svg.fonttype": "none", "font.size": 9, "axes.titley": 1.0}
    with matplotlib.rc_context(style), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")
        figure = Figure(figsize=(5.6, 3.3))
        svg = io.BytesIO()
        # Fixed margins, since measuring the labels takes twice as long as drawing. Only a map has long ones.
        axes = figure.subplots()
        figure.subplots_adjust(left=0.125, right=0.98, bottom=0.14, top=0.94)
        axes.xaxis.set_label_coords(0.5, -0.11)
        axes.yaxis.set_label_coords(-0.1, 0.5)
        draw(axes)
        if len(figure.axes) > 1:
            figure.tight_layout()
        figure.savefig(svg, format="svg")
    return Plot(title, svg.getvalue())


def _lines(runs: Runs, names: Sequence[str], axes: "Axes") -> None:
    """Draw columns against the step. Colours tell the runs apart, or the columns if there is only one run."""
    lines = []
    labels = []
    for run_number, (run_label, run) in enumerate(runs.items()):
        for number, name in enumerate(names):
            if name not in run:
                continue
            if len(runs) == 1:
                color = f"C{number}"
                style = "-"
                label = name
            else:
                color = f"C{run_number % 10}"
                style = _STYLES[number]
                label = f"{run_label}: {name}" if len(names) > 1 else run_label
            known = ~np.isnan(run[name])
            marker = "." if known.sum() <= _MARKERS_UP_TO else None
            lines += axes.plot(run["step"][known], run[name][known], color=color, ls=style, marker=marker, lw=1)
            labels.append(label)
    finish(axes, "step", lines, labels)


def _spectra(run: Mapping[str, NDArray[Any]], axes: "Axes") -> None:
    """Draw the spectra of up to five steps, with the first and the last among them."""
    rows = zip(run["step"], run["spectrum/nodes"], run["spectrum/weights"], strict=True)
    known = [
        (step, torch.tensor(nodes), torch.tensor(weights))
        for step, nodes, weights in rows
        if isinstance(nodes, list) and None not in nodes
    ]
    places = np.unique(np.linspace(0, len(known) - 1, min(5, len(known))).astype(int))
    shown = [known[place] for place in places]
    lines = []
    for _, nodes, weights in shown:
        width = max(float(nodes.max() - nodes.min()) / 100, 1e-12)
        points = torch.linspace(nodes.min() - 4 * width, nodes.max() + 4 * width, 400)
        lines += axes.semilogy(points, Density(nodes, weights).at(points, width).clamp(min=1e-10), lw=1)
    finish(axes, "eigenvalue", lines, [f"step {step}" for step, _, _ in shown])


def _final_widths(runs: Runs, names: Sequence[str], axes: "Axes") -> None:
    bars = []
    share = 0.8 / len(runs)
    for number, run in enumerate(runs.values()):
        widths = [run[name][-1] if name in run else np.nan for name in names]
        bars.append(axes.bar(np.arange(len(names)) + (number + 0.5) * share - 0.4, widths, share))
    finish(axes, "layer", bars, list(runs))


def _heat_map(run: Mapping[str, NDArray[Any]], names: Sequence[str], prefix: int, axes: "Axes") -> None:
    names = sorted(names, key=by_number)
    values = np.stack([run[name] for name in names])
    known = np.flatnonzero(~np.isnan(values).all(0))
    if len(known):
        known = known[np.unique(np.linspace(0, len(known) - 1, _MAP_COLUMNS).astype(int))]
        mesh = axes.pcolormesh(run["step"][known], np.arange(len(names)), values[:, known], rasterized=True)
        axes.figure.colorbar(mesh)
    ticks = range(0, len(names), math.ceil(len(names) / 16))
    axes.set_yticks(ticks, [as_label(names[tick][prefix:]) for tick in ticks], fontsize=7)
    axes.set_xlabel("step")


def finish(axes: "Axes", x_label: str, handles: Sequence[Any], labels: Sequence[str]) -> None:
    axes.set_xlabel(x_label)
    axes.locator_params(axis="x", integer=True)
    axes.grid(alpha=0.25)
    if len(handles) > 1:
        axes.legend(handles, list(map(as_label, labels)), fontsize=7)


def visible(text: str) -> str:
    """Escape what SVG or UTF-8 cannot hold: control characters, and a path's bytes that are not text."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\ud800-\udfff\ufffe\uffff]", lambda match: ascii(match[0])[1:-1], text)


def as_label(text: str) -> str:
    """Cut the middle out of a label that would leave no room for the plot."""
    text = visible(text)
    half = _LONGEST_LABEL // 2
    return text if len(text) <= _LONGEST_LABEL else f"{text[:half]}…{text[-half:]}"


def by_number(name: str) -> str:
    """Return a sorting key that puts layer 2 before layer 10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(6), name)
