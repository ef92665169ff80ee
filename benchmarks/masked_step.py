"""The published connectome GPT at 2 x 512 tokens: a masked step beside a dense one, and the cost of reading shards."""

import argparse
import statistics
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch

import functrain as ft
from side_by_side import in_new_process, race, verdict
from speed_sides import CLIP, Work, adamw, through_the_loop

VOCAB = 50_304
SHARD_TOKENS = 10_000_000


def our_step(masked: bool) -> Callable[[], float]:
    base = ft.load("base-connectome")
    generator = torch.Generator().manual_seed(0)
    masks = {name: torch.rand(x.shape, generator=generator) < 0.26 for name, x in base.params.items() if masked}
    step = ft.make_step(ft.losses.next_token(base.model), adamw(), clip=CLIP)
    return through_the_loop(Work(), VOCAB, step, step.init(base.params, masks=masks))


def write_shards(folder: Path, count: int) -> None:
    header = np.array([20240520, 1, SHARD_TOKENS] + [0] * 253, "<i4").tobytes()
    for number in range(count):
        tokens = np.random.default_rng(number).integers(VOCAB, size=SHARD_TOKENS, dtype="<u2")
        (folder / f"{number:03d}.bin").write_bytes(header + tokens.tobytes())


def seconds_a_batch(pattern: str) -> float:
    source = ft.data.prepare(pattern, None, length=Work.length, batch_size=Work.rows, vocab=VOCAB).source
    cursor = None
    start = time.perf_counter()
    for _ in range(2000):
        cursor = source(cursor)[1]
    return (time.perf_counter() - start) / 2000


def heap_bytes(pattern: str) -> float:
    """The most that Python and numpy hold while opening the shards and reading. Mapped pages are the system's cache."""
    assert ft.data.prepare  # imported before the count starts
    tracemalloc.start()
    seconds_a_batch(pattern)
    return tracemalloc.get_traced_memory()[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=10)
    found = race({"dense": partial(our_step, False), "masked": partial(our_step, True)}, parser.parse_args().rounds)
    with tempfile.TemporaryDirectory() as folder:
        write_shards(Path(folder), 100)
        reading = seconds_a_batch(f"{folder}/*.bin")
        small, large = (in_new_process(heap_bytes, f"{folder}/{name}.bin") for name in ("000", "*"))
    print(f"A batch takes {reading * 1e3:.2f} ms. Heap: {small / 1e6:.2f} MB for 20 MB, {large / 1e6:.2f} MB for 2 GB.")
    met = [
        verdict("Masked time", found["dense"].times_as_fast_as(found["masked"]), at_most=1.05),
        verdict("Reading, in % of a step", 100 * reading / statistics.median(found["dense"].seconds), at_most=1),
        verdict("More heap for 2 GB, in MB", (large - small) / 1e6, at_most=1),
    ]
    raise SystemExit(not all(met))


if __name__ == "__main__":
    main()
