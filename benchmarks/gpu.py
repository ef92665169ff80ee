"""Everything on a GPU, in one go: its tests, the count of operations, and the table of docs/performance.md.

The weights are fresh, so it needs no download.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch

import functrain as ft
import operations
from side_by_side import Measured, race
from speed_sides import SHAPES, Work, our_step, their_step

WORK = [("SmolLM2-135M", 2, 512), ("SmolLM2-135M", 16, 2048), ("Llama-3.2-1B", 8, 2048)]


def cell(work: Work, side: Measured) -> str:
    shapes = ft.load(work.model, weights="meta")
    tokens = work.rows * work.length / statistics.median(side.seconds)
    flops = ft.run.Meter(shapes.decoder, shapes.params, work.length).flops_per_token * tokens
    peak = ft.run.known_peak(torch.cuda.get_device_name())
    return f"{tokens / 1e3:,.0f}K, {f'{flops / peak:.0%}, ' if peak else ''}{side.peak_bytes / 1e9:.1f} GB"


def row(name: str, rows: int, length: int, folder: Path) -> str:
    if not (folder / name).exists():
        fresh = ft.models.decoder(SHAPES[name])
        ft.save(folder / name, ft.Bundle(fresh, fresh.init(ft.random.key(0, "cuda")), SHAPES[name]), dtype="bfloat16")
        torch.cuda.empty_cache()
    work = Work(str(folder / name), rows, length, "cuda")
    sides = {"transformers": their_step, "functrain": our_step, "compiled": partial(our_step, compile=True)}
    found = race({label: partial(side, work) for label, side in sides.items()}, rounds=7, warmup=3)
    theirs, *ours = found.values()
    ratios = " and ".join(f"{side.times_as_fast_as(theirs):.2f} ×" for side in ours)  # noqa: RUF001
    return f"| {name}, {rows} × {length:,} | {' | '.join(cell(work, side) for side in found.values())} | {ratios} |"  # noqa: RUF001


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-tests", action="store_true")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        raise SystemExit("This needs a GPU, and torch sees none.")
    tests = [sys.executable, "-m", "pytest", "-q", "-n", "4", "--gpu", str(Path(__file__).parents[1] / "tests/gpu")]
    passed = options.no_tests or not subprocess.run(tests).returncode
    passed &= operations.count("cuda")
    with tempfile.TemporaryDirectory() as folder:
        rows = [row(*work, Path(folder)) for work in WORK]
    print(f"\n{torch.cuda.get_device_name()}, torch {torch.__version__}. Tokens a second, MFU and peak memory:\n")
    print(
        "| Work | transformers | functrain | With `--compile` | Ours over theirs |\n|---|---|---|---|---|",
        *rows,
        sep="\n",
    )
    raise SystemExit(not passed)


if __name__ == "__main__":
    main()
