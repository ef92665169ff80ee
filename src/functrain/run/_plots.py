"""The plots of a report."""

import io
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
_MARKERS_UP_TO, _MAP_COLUMNS, _LONGEST_LABEL = 30, 300, 60


class Plot(NamedTuple):
    title: str
    svg: bytes


def drawable(values: NDArray[Any]) -> NDArray[Any]:
    """With NaN, which leaves a gap, for each number that would overflow the arithmetic of an axis."""
    return values if values.dtype == object else np.where(np.abs(values) < 1e100, values, np.nan)


def plots(runs: Runs) -> Iterator[Plot]:
    numeric = (name for run in runs.values() for name, column in run.items() if column.dtype != object)
    left = [name for name in dict.fromkeys(numeric) if name not in UNPLOTTED]
    if "skipped" in left and not any(np.any(run.get("skipped", ())) for run in runs.values()):
        left.remove("skipped")
    for title, names in _TOGETHER.items():
        if present := [name for name in names if name in left]:
            yield drawn(title, partial(_lines, runs, present))
            left = [name for name in left if name not in present]

    for label, run in runs.items():
        if "spectrum/nodes" in run:
            yield drawn("Hessian spectrum" + f": {label}" * (len(runs) > 1), partial(_spectra, run))

    families: dict[str, list[str]] = {}
    for name in left:
        match = re.match(r"width/[^.]+(?=\.\d+$)|by_layer/[^/]+(?=/)", name)
        families.setdefault(match[0] if match else name, []).append(name)
    for family, members in sorted(families.items(), key=lambda item: not item[0].startswith("width/")):
        if members == [family]:
            yield drawn(family, partial(_lines, runs, members))
            continue
        if family.startswith("width/"):
            yield drawn(f"Final {family[6:]} width of each layer", partial(_final_widths, runs, members))
        for label, run in runs.items():
            if own := [name for name in members if name in run]:
                title = family if len(runs) == 1 else f"{family}: {label}"
                yield drawn(title, partial(_heat_map, run, own, len(family) + 1))


def drawn(title: str, draw: Callable[["Axes"], None]) -> Plot:
    import matplotlib
    from matplotlib.figure import Figure

    # Names are the user's text: no maths between dollar signs, and the browser's fonts for any script.
    style: Any = {"text.parse_math": False, "svg.fonttype": "none", "font.size": 9, "axes.titley": 1.0}
    with matplotlib.rc_context(style), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")
        figure, svg = Figure(figsize=(5.6, 3.3)), io.BytesIO()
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
    lines, labels = [], []
    for run_number, (label, run) in enumerate(runs.items()):
        for number, name in enumerate(names):
            if name not in run:
                continue
            known = ~np.isnan(run[name])
            style = (f"C{number}", "-") if len(runs) == 1 else (f"C{run_number % 10}", _STYLES[number])
            marker = "." if known.sum() <= _MARKERS_UP_TO else None
            lines += axes.plot(run["step"][known], run[name][known], color=style[0], ls=style[1], marker=marker, lw=1)
            labels.append(": ".join([label] * (len(runs) > 1) + [name] * (len(names) > 1)))
    finish(axes, "step", lines, labels)


def _spectra(run: Mapping[str, NDArray[Any]], axes: "Axes") -> None:
    """Of up to five steps, the first and last among them."""
    rows = zip(run["step"], run["spectrum/nodes"], run["spectrum/weights"], strict=True)
    known = [(step, torch.tensor(x), torch.tensor(w)) for step, x, w in rows if isinstance(x, list) and None not in x]
    shown, lines = [known[i] for i in np.unique(np.linspace(0, len(known) - 1, min(5, len(known))).astype(int))], []
    for _, nodes, weights in shown:
        width = max(float(nodes.max() - nodes.min()) / 100, 1e-12)
        points = torch.linspace(nodes.min() - 4 * width, nodes.max() + 4 * width, 400)
        lines += axes.semilogy(points, Density(nodes, weights).at(points, width).clamp(min=1e-10), lw=1)
    finish(axes, "eigenvalue", lines, [f"step {step}" for step, _, _ in shown])


def _final_widths(runs: Runs, names: Sequence[str], axes: "Axes") -> None:
    bars, share = [], 0.8 / len(runs)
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
    ticks = range(0, len(names), -(-len(names) // 16))
    axes.set_yticks(ticks, [as_label(names[tick][prefix:]) for tick in ticks], fontsize=7)
    axes.set_xlabel("step")


def finish(axes: "Axes", x_label: str, handles: Sequence[Any], labels: Sequence[str]) -> None:
    axes.set_xlabel(x_label)
    axes.locator_params(axis="x", integer=True)
    axes.grid(alpha=0.25)
    if len(handles) > 1:
        axes.legend(handles, list(map(as_label, labels)), fontsize=7)


def visible(text: str) -> str:
    """With escapes for what SVG or UTF-8 cannot hold: control characters, and a path's bytes that are not text."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\ud800-\udfff\ufffe\uffff]", lambda found: ascii(found[0])[1:-1], text)


def as_label(text: str) -> str:
    """Without its middle, if it would leave no room for the plot."""
    text, half = visible(text), _LONGEST_LABEL // 2
    return text if len(text) <= _LONGEST_LABEL else f"{text[:half]}…{text[-half:]}"


def by_number(name: str) -> str:
    """A sorting key that puts layer 2 before layer 10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(6), name)
