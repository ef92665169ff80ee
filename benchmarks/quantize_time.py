"""The whole of `functrain quantize --format q4_0`, beside `llama-imatrix` and `llama-quantize` on as many tokens.

llama.cpp starts from an F16 file, which is not timed. Our time includes starting Python, and scoring the result.
"""

import argparse
import sys
import tempfile
import time

import torch

import functrain as ft
from gguf_quality import LENGTH, run
from side_by_side import verdict


def seconds(*commands: str) -> float:
    start = time.perf_counter()
    for command in commands:
        run(*command.split())
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", help="to calibrate on")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--windows", type=int, default=32)
    options = parser.parse_args()
    threads = torch.get_num_threads()
    with tempfile.TemporaryDirectory() as work:
        source = f"{work}/f16.gguf"
        ft.save(source, ft.load(options.model), dtype="float16")
        theirs = seconds(
            f"llama-imatrix -m {source} -f {options.text} -o {work}/imatrix.gguf --no-ppl -t {threads} "
            f"-c {LENGTH} -b {LENGTH} --chunks {options.windows}",
            f"llama-quantize --imatrix {work}/imatrix.gguf {source} {work}/theirs.gguf q4_0 {threads}",
        )
        ours = seconds(
            f"{sys.executable} -m functrain_recipes quantize --format q4_0 --model {options.model} --out {work}/ours "
            f"--data {options.text} --length {LENGTH} --calib-size {options.windows}"
        )
    print(f"functrain {ours:.1f} s, llama.cpp {theirs:.1f} s")
    raise SystemExit(not verdict("Time", ours / theirs, at_most=3))


if __name__ == "__main__":
    main()
