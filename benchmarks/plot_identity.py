"""Plots the summed loss difference against the summed correlations, one panel for each `functrain diagnose` run."""

import argparse
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import functrain as ft

LOSS_CHANGE = "smooth/f(x_t,z_t)-f(x_{t-1},z_t)"
CORRELATION = "smooth/<g_t, Delta_t>"
LABELS = {
    LOSS_CHANGE: "loss difference",
    CORRELATION: r"$\langle g_t, \Delta_t\rangle$",
    "smooth/<g_t, x_t-x_{t-1}>": r"$\langle g_t, x_t - x_{t-1}\rangle$",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path)
    parser.add_argument("--out", type=Path, default=Path("identity.png"))
    options = parser.parse_args()
    rows = (len(options.runs) + 1) // 2
    figure = Figure(figsize=(9, 3 * rows), layout="constrained")
    for number, run in enumerate(options.runs, 1):
        panel = figure.add_subplot(rows, 2, number)
        columns = ft.load_metrics(run)
        for (name, label), style in zip(LABELS.items(), ("-", "-", ":"), strict=True):
            panel.plot(columns["step"], columns[f"{name}_sum"], style, label=label)
        panel.set(title=run.name, xlabel="step", ylabel="running sum")
        panel.grid(alpha=0.25)
        # If the identity holds, the gaps have mean zero given the past, so their squares add up to the variance.
        gaps = columns[CORRELATION] - columns[LOSS_CHANGE]
        sums = "  ".join(f"{np.nansum(columns[name]):8.2f}" for name in LABELS)
        print(f"{run.name:<16}{sums}   gap {np.nansum(gaps):+.2f} ± {np.sqrt(np.nansum(gaps**2)):.2f}")
    figure.axes[0].legend()
    figure.savefig(options.out, dpi=90)


if __name__ == "__main__":
    main()
