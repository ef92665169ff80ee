"""Timing on a machine whose speed drifts: each side lives in its own process, and they take single steps in turn."""

import multiprocessing
import re
import resource
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path

Setup = Callable[[], Callable[[], float]]
"""Builds one side, and returns its step. That returns the loss, or another figure to show that the work was done."""


@dataclass(frozen=True)
class Measured:
    seconds: list[float]
    peak_bytes: int
    loss: float

    def times_as_fast_as(self, other: "Measured") -> float:
        return statistics.median(theirs / ours for ours, theirs in zip(self.seconds, other.seconds, strict=True))


def peak_bytes() -> int:
    """This process's peak resident size so far; if it uses a GPU, its peak there."""
    torch = sys.modules.get("torch")
    if torch and torch.cuda.is_initialized():
        return torch.cuda.max_memory_allocated()
    if sys.platform == "linux":  # where `getrusage` gives a new process at least its parent's peak
        return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def in_new_process(measure: Callable[..., float], *arguments: object) -> float:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measure, *arguments).result()


def _serve(setup: Setup, pipe: Connection) -> None:
    step = setup()
    pipe.send("ready")
    while pipe.recv():
        start = time.perf_counter()
        loss = step()
        seconds = time.perf_counter() - start
        pipe.send((seconds, peak_bytes(), loss))


def race(sides: Mapping[str, Setup], rounds: int, warmup: int = 2) -> dict[str, Measured]:
    """Print and return each side's step times, peak resident size and last loss."""
    context = multiprocessing.get_context("spawn")
    pipes = {}
    for name, setup in sides.items():
        pipes[name], far_end = context.Pipe()
        context.Process(target=_serve, args=(setup, far_end), daemon=True).start()
        far_end.close()
        pipes[name].recv()
    results: dict[str, list[tuple[float, int, float]]] = {name: [] for name in sides}
    for _ in range(warmup + rounds):
        for name, pipe in pipes.items():
            time.sleep(0.05)  # lets the other side's threads stop spinning
            pipe.send(True)
            results[name].append(pipe.recv())
    for pipe in pipes.values():
        pipe.send(False)

    measured = {name: Measured([row[0] for row in rows[warmup:]], *rows[-1][1:]) for name, rows in results.items()}
    for name, side in measured.items():
        seconds = statistics.median(side.seconds)
        gigabytes = side.peak_bytes / 1e9
        print(f"{name:<28}{seconds:8.4f} s {gigabytes:6.2f} GB   last result {side.loss:.6g}")
    return measured


def verdict(what: str, ratio: float, *, at_least: float | None = None, at_most: float | None = None) -> bool:
    met = (at_least is None or ratio >= at_least) and (at_most is None or ratio <= at_most)
    target = f"at least {at_least}" if at_most is None else f"at most {at_most}"
    print(f"{what}: {ratio:.2f} ({target}: {'met' if met else 'MISSED'})")
    return met
