"""Two ranks of one thread on SmolLM2-135M at 2 x 512 tokens: our step beside DistributedDataParallel's.

Run: torchrun --standalone --nproc-per-node 2 benchmarks/ranks_speed.py
"""

import statistics
import time
from collections.abc import Callable

import torch

import functrain as ft
from language_steps import CLIP, adamw, batches, through_the_loop, transformers_step
from side_by_side import verdict

MODEL, WARMUP, ROUNDS = "HuggingFaceTB/SmolLM2-135M", 2, 5


def our_step(shard: bool) -> Callable[[], float]:
    base = ft.load(MODEL, shard=shard)
    step = ft.make_step(ft.losses.next_token(base.model), adamw(), clip=CLIP)
    return through_the_loop(step, step.init(base.params))


def main() -> None:
    own_rows = (tokens.chunk(ft.parallel.size())[ft.parallel.rank()] for tokens in batches())
    pairs = ((tokens[:, :-1], tokens[:, 1:].contiguous()) for tokens in own_rows)
    sides = {"DDP": transformers_step(MODEL, pairs, ddp=True), "replicated": our_step(False), "sharded": our_step(True)}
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
    with ft.parallel.ranks():
        main()
