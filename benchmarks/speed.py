"""functrain beside transformers, in one go: the ratios, peak memory and hardware.

python benchmarks/speed.py step --model EleutherAI/pythia-70m --rows 4 --length 256 --compile
"""

import argparse
import platform
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

import functrain as ft
import speed_sides as sides
from matmul_limit import matmuls
from side_by_side import Measured, race, verdict
from speed_sides import Work
from whole_run import whole_run


def step(work: Work, options: argparse.Namespace) -> list[bool]:
    racing = {"transformers": partial(sides.their_step, work), "functrain": partial(sides.our_step, work)}
    if options.compile:
        racing["transformers, compiled"] = partial(sides.their_step, work, compile=True)
        racing["functrain, compiled"] = partial(sides.our_step, work, compile=True)
    if work.bfloat16:
        racing["functrain, fp32"] = partial(sides.our_step, replace(work, bfloat16=False))
    found = race(
        racing | ({} if work.remat else {"matmuls alone": partial(matmuls, work)}), options.rounds, options.warmup
    )
    theirs = found["transformers"]
    ours = found["functrain"]
    speed, memory = (1.0, 0.6) if work.remat else (1.0, None) if work.rows * work.length <= 128 else (1.2, 0.85)
    met = [verdict("Speed", ours.times_as_fast_as(theirs), at_least=speed)]
    met += [verdict("Peak memory", ours.peak_bytes / theirs.peak_bytes, at_most=memory)] if memory else []
    if work.bfloat16:
        met += [verdict("Beside our fp32 step", ours.times_as_fast_as(found["functrain, fp32"]), at_least=1.5)]
    if options.compile:
        compiled = found["functrain, compiled"]
        met += [verdict("Beside our eager step", compiled.times_as_fast_as(ours), at_least=1)]
        met += [verdict("Compiled speed", compiled.times_as_fast_as(theirs), at_least=1.3)]
        met += [
            verdict(
                "Beside compiled transformers", compiled.times_as_fast_as(found["transformers, compiled"]), at_least=1
            )
        ]
    for name in racing:
        limit = f"{found[name].times_as_fast_as(found['matmuls alone']):.0%} of the limit" if not work.remat else ""
        print(f"{name:<28}{throughput(work, found[name])}   {limit}")
    return met


def throughput(work: Work, side: Measured) -> str:
    tokens = work.rows * work.length
    seconds = statistics.median(side.seconds)
    if work.device == "cpu":
        return f"{tokens / seconds:10,.0f} tokens a second"
    shapes = ft.load(work.model, weights="meta")
    flops = ft.run.Meter(shapes.decoder, shapes.params, work.length).flops_per_token * tokens / seconds
    peak = ft.run.known_peak(torch.cuda.get_device_name(work.device))
    return f"{tokens / seconds:10,.0f} tokens a second, MFU {f'{flops / peak:.1%}' if peak else 'unknown'}"


def inference(theirs: object, ours: object, target: float, work: Work, options: argparse.Namespace) -> list[bool]:
    found = race(
        {"transformers": partial(theirs, work), "functrain": partial(ours, work)}, options.rounds, options.warmup
    )
    return [verdict("Speed", found["functrain"].times_as_fast_as(found["transformers"]), at_least=target)]


def help_text(work: Work, options: argparse.Namespace) -> list[bool]:
    def seconds(*arguments: str) -> float:
        start = time.perf_counter()
        subprocess.run([sys.executable, *arguments], check=True, capture_output=True)
        return time.perf_counter() - start

    asked = [("--help",), ("finetune", "--help")]
    rounds = [
        [seconds("-c", "import torch"), *(seconds("-m", "functrain_recipes", *words) for words in asked)]
        for _ in range(options.rounds)
    ]
    shares = (statistics.median(times[place] / times[0] for times in rounds) for place in (1, 2))
    return [
        verdict(f"functrain {' '.join(words)}", share, at_most=0.3) for words, share in zip(asked, shares, strict=True)
    ]


JOBS = {
    "step": step,
    "eval": partial(inference, sides.their_eval, sides.our_eval, 1.15),
    "generate": partial(inference, sides.their_generation, sides.our_generation, 1.3),
    "prune-train": whole_run,
    "help": help_text,
}


def hardware(device: str) -> str:
    if device != "cpu":
        return f"{torch.cuda.get_device_name(device)}, bf16"
    name = (
        torch.cpu.get_capabilities().get("cpu_name") if hasattr(torch.cpu, "get_capabilities") else platform.machine()
    )
    return f"{name} ({torch.backends.cpu.get_cpu_capability()}), {torch.get_num_threads()} threads"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("job", choices=JOBS, nargs="?", default="step")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="anything that functrain loads")
    parser.add_argument("--rows", type=int, default=2)
    parser.add_argument("--length", type=int, default=512, help="in generate, half is prompt and half is written")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--compile", action="store_true", help="also time both sides compiled")
    parser.add_argument("--remat", action="store_true", help="recompute each block, on both sides")
    parser.add_argument("--bfloat16", action="store_true", help="on a CPU too, beside transformers under autocast")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--warmup", type=int, default=2)
    parser.add_argument("--sample", type=int, default=1, help="in prune-train, run one in so many of masking's steps")
    options = parser.parse_args()
    print(f"{options.job}: {options.model} at {options.rows} x {options.length}")
    print(f"{hardware(options.device)}, torch {torch.__version__}", flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        model = options.model
        if model in ft.models.SIZES or model.endswith(".json"):  # so that both sides get the same fresh weights
            model = str(Path(scratch, "model"))
            ft.save(model, ft.load(options.model))
        work = Work(model, options.rows, options.length, options.device, options.remat, options.bfloat16)
        raise SystemExit(not all(JOBS[options.job](work, options)))


if __name__ == "__main__":
    main()
