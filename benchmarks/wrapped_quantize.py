"""`functrain quantize --format q4_0` through transformers' own code (`--wrap`), beside the same through the decoder.

The two commands run at the same time, on one thread each, so that a drift in the machine's speed affects both. Each is
timed from its start to its end, with the text that it samples. The KL is from the original model, on other texts.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from side_by_side import verdict

FLAGS = {"decoder": [], "wrapped": ["--wrap"]}


def functrain(*arguments: object) -> str:
    command = [sys.executable, "-m", "functrain_recipes", *map(str, arguments)]
    settings = os.environ | {"OMP_NUM_THREADS": "1"}
    return subprocess.run(command, env=settings, stdout=subprocess.PIPE, text=True, check=True).stdout


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", nargs="+", type=Path, help="WikiText-2's test split, and Tiny Shakespeare")
    parser.add_argument("--work", type=Path, required=True, help="a new folder for the two runs")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    options = parser.parse_args()
    options.work.mkdir(parents=True)

    def seconds(side: str) -> float:
        start = time.perf_counter()
        run = options.work / side
        functrain("quantize", "--model", options.model, "--format", "q4_0", "--out", run, *FLAGS[side])
        return time.perf_counter() - start

    with ThreadPoolExecutor() as pool:
        decoder, wrapped = pool.map(seconds, FLAGS)
    print(f"decoder {decoder:.1f} s, wrapped {wrapped:.1f} s", flush=True)
    met = verdict("Time", wrapped / decoder, at_most=1.5)

    files = [options.work / side / "model.gguf" for side in FLAGS]
    for text in options.texts:
        windows = ["--data", text, "--length", 512, "--windows", 16]
        _, decoder, wrapped = (row["kl"] for row in json.loads(functrain("compare", options.model, *files, *windows)))
        print(f"{text.stem}: decoder {decoder:.4f}, wrapped {wrapped:.4f}")
        met &= verdict("KL", wrapped / decoder, at_most=1.15)
    raise SystemExit(not met)


if __name__ == "__main__":
    main()
