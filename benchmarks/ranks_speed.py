"""Two ranks of one thread on SmolLM2-135M at 2 x 512 tokens: our step beside DistributedDataParallel's.

Run: torchrun --standalone --nproc-per-node 2 benchmarks/ranks_speed.py
"""

import statistics
import time

import torch

import functrain as ft
from side_by_side import verdict
from speed_sides import Work, our_step, their_model, training

WARMUP = 2
ROUNDS = 5


def main() -> None:
    work = Work()
    model = their_model(Work())
    pairs = (
        tuple(x.chunk(ft.parallel.size())[ft.parallel.rank()] for x in xs) for xs in work.pairs(model.config.vocab_size)
    )
    ddp = training(work, torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True), pairs)
    sides = {"DDP": ddp, "replicated": our_step(work), "sharded": our_step(work, shard=True)}
    seconds: dict[str, list[float]] = {name: [] for name in sides}
    for _ in range(WARMUP + ROUNDS):
        for name, step in sides.items():
            torch.distributed.barrier()
            start = time.perf_counter()
            step()
            seconds[name].append(max(ft.parallel.from_each(time.perf_counter() - start)))
    if ft.parallel.rank() == 0:
        print(*(f"{name}: {statistics.median(own[WARMUP:]):.2f} s" for name, own in seconds.items()), sep="\n")
        ratios = {
            name: statistics.median([d / s for d, s in zip(seconds["DDP"], own, strict=True)][WARMUP:])
            for name, own in seconds.items()
        }
        print(f"Sharded, which also recomputes each block: {ratios['sharded']:.2f}")
        raise SystemExit(not verdict("Tokens a second, replicated", ratios["replicated"], at_least=0.85))


if __name__ == "__main__":
    with ft.parallel.joined():
        main()
