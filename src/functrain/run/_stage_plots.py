"""The plots that come from a run's stages and its summary."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from functrain.run._plots import Plot, as_label, by_number, drawable, drawn, finish

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_BY_STAGE = {
    "eval/perplexity": "Perplexity",
    "stored_parameters": "Stored parameters",
    "bytes": "Bytes of weights",
    "kv_cache_bytes_per_token": "KV-cache bytes a token",
    "latency_seconds": "Seconds to score a row",
}
_NAMED_ROWS = 26


def stage_plots(label: str, columns: Mapping[str, NDArray[Any]], summary: Mapping[str, Any]) -> Iterator[Plot]:
    """Draw what the run's stages and its summary have to show. `label` goes after each title."""
    stages = summary.get("stages", [])
    if "stage" in columns:
        yield drawn(f"Loss in each stage{label}", partial(_losses, columns))
    densities = (value for part in (summary, *stages) for name, value in part.items() if name.startswith("density/"))
    if len(set(densities)) > 1:  # N:M sparsity would be one block of colour
        yield drawn(f"Density of each matrix{label}", partial(_densities, stages or [summary]))
    first = stages[0] if stages else summary
    if any(name.startswith("error/") for name in first):
        yield drawn(f"Relative squared output error of each matrix{label}", partial(_errors, first))
    for name, title in _BY_STAGE.items():
        points = [(stage["start"].get(name), stage.get(name)) for stage in stages]
        if len(points) > 1 and len({summary["before"].get(name), *(value for pair in points for value in pair)}) > 1:
            yield drawn(f"{title} by stage{label}", partial(_by_stage, summary["before"].get(name), points))


def _losses(columns: Mapping[str, NDArray[Any]], axes: "Axes") -> None:
    from matplotlib import colormaps

    numbers = np.unique(columns["stage"])
    lines = []
    offset = 0
    for number, shade in zip(numbers, np.linspace(0, 0.75, len(numbers)), strict=True):
        steps, losses = (columns[name][columns["stage"] == number] for name in ("step", "loss"))
        lines += axes.plot(steps - offset, losses, color=colormaps["viridis"](shade), lw=1)
        offset = steps[-1]
    finish(axes, "step of the stage", lines, [f"stage {number:.0f}" for number in numbers])


def _densities(stages: Sequence[Mapping[str, Any]], axes: "Axes") -> None:
    names = sorted((name for name in stages[-1] if name.startswith("density/")), key=by_number)
    values = [[stage.get(name, 1.0) for stage in stages] for name in names]
    image = axes.imshow(values, vmin=0, vmax=1, aspect="auto", interpolation="nearest")
    axes.figure.colorbar(image)
    ticks = range(0, len(names), math.ceil(len(names) / _NAMED_ROWS))
    labels = [as_label(names[tick].removeprefix("density/").removesuffix(".weight")) for tick in ticks]
    axes.set_yticks(ticks, labels, fontsize=6)
    stage_labels = [as_label(f"stage {stage['stage']}") if "stage" in stage else "" for stage in stages]
    axes.set_xticks(range(len(stages)), stage_labels, fontsize=7)


def _errors(stage: Mapping[str, Any], axes: "Axes") -> None:
    by_role: dict[str, list[float]] = {}
    for name in sorted((name for name in stage if name.startswith("error/")), key=by_number):
        by_role.setdefault(name.rpartition(".")[2], []).append(stage[name])
    finish(axes, "layer", [axes.plot(errors, ".-")[0] for errors in by_role.values()], list(by_role))


def _by_stage(before: float | None, points: Sequence[tuple[Any, Any]], axes: "Axes") -> None:
    starts, ends = drawable(np.array(points, dtype=np.float64)).T
    lines = axes.plot(range(1, len(points) + 1), starts, "x")
    lines += axes.plot(drawable(np.array([before, *ends], dtype=np.float64)), ".-")
    finish(axes, "stage", lines, ["before its first step", "at its end"])
