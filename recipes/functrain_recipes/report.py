"""Plots of one run, or of several on the same axes."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from tyro.conf import Positional

import functrain as ft
from functrain_recipes.command_line.command import Command


@dataclass(frozen=True)
class Options:
    """Write one self-contained HTML page, and print its path."""

    runs: Positional[tuple[str, ...]]
    """Run folders, finished or not."""
    out: str | None = None
    """The page to write. By default it is report.html in the run folder, or for several runs in the current folder."""


def main(options: Options) -> Path:
    page = ft.run.report(options.runs, options.out)
    print(page)
    return page


COMMAND = Command("report", Options, main, example="runs/scaled runs/plain")

if __name__ == "__main__":
    COMMAND.run()
