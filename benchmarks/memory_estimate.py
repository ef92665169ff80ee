"""The peak memory of short runs, each in a new process, beside the estimate that --dry-run prints."""

import argparse
import contextlib
import io
import tempfile

from functrain_recipes.cli import main as run_command
from side_by_side import in_new_process, peak_bytes, verdict

COLUMN = "peak GB/rank"
RUNS = {
    "plain": "pretrain",
    "teacher": "pretrain --teacher self",
    "kept teacher": "pretrain --teacher self --teacher-top 32",
    "diagnose": "diagnose",
    "prune-train": "prune-train --calib-size 4",
}


def estimate_and_peak(words: list[str]) -> tuple[float, float]:
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        run_command([*words, "--dry-run"])
        header, first, *_ = printed.getvalue().splitlines()
        run_command(words)
    return float(first[: header.index(COLUMN) + len(COLUMN)].split()[-1]), peak_bytes() / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--length", default="512")
    parser.add_argument("--runs", nargs="+", choices=list(RUNS), default=list(RUNS))
    options, met = parser.parse_args(), []
    shared = f"--model {options.model} --length {options.length} --batch-size 2 --steps 3 --eval-windows 2"
    for name in options.runs:
        with tempfile.TemporaryDirectory() as out:
            words = f"{RUNS[name]} {shared} --eval-every 3 --save-every 3 --data {argparse.__file__} --out {out}"
            estimate, peak = in_new_process(estimate_and_peak, words.split())
        print(f"{name}: {peak:.2f} GB, and an estimate of {estimate:.2f}")
        met.append(verdict("Error of the estimate", abs(estimate / peak - 1), at_most=0.15))
    raise SystemExit(not all(met))


if __name__ == "__main__":
    main()
