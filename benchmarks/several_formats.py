"""One `functrain quantize` with three formats, beside a run for each of them alone.

The run with all formats should take at most twice the mean time of the others, and give the same files. Each time is
that of the whole command, with starting Python, sampling the text and scoring the results.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

from gguf_quality import run
from side_by_side import verdict


def quantized(formats: list[str], flags: list[str], out: Path) -> tuple[float, dict]:
    """Return the seconds that the command takes, and its summary."""
    start = time.perf_counter()
    run(sys.executable, "-m", "functrain_recipes", "quantize", *flags, "--format", *formats, "--out", out)
    seconds = time.perf_counter() - start
    summary = json.loads((out / "summary.json").read_text())
    print(f"{' '.join(formats)}: {seconds:.1f} s, {summary.get('peak_memory_bytes', 0) / 1e9:.2f} GB", flush=True)
    return seconds, summary


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to functrain quantize.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--formats", nargs="+", default=["q4_0", "iq4_nl", "q5_0"])
    parser.add_argument("--alone", type=int, help="run only so many of the formats alone; by default all")
    options, flags = parser.parse_known_args()
    flags += ["--model", options.model]
    with tempfile.TemporaryDirectory() as work:
        seconds, summary = quantized(options.formats, flags, Path(work, "together"))
        formats = options.formats[: options.alone]
        single_runs = [quantized([format], flags, Path(work, str(place))) for place, format in enumerate(formats)]

    # A checksum covers every byte of the weight files.
    pairs = zip(summary["files"].values(), single_runs, strict=False)
    differing = [file["file"] for file, (_, alone) in pairs if file["checksum"] != alone["checksum"]]
    print(f"These differ from a run of their own: {', '.join(differing)}" if differing else "The files are the same.")
    is_fast = verdict("Time", seconds / statistics.fmean(alone for alone, _ in single_runs), at_most=2)
    raise SystemExit(bool(differing) or not is_fast)


if __name__ == "__main__":
    main()
