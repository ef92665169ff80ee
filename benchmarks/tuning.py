"""Instruction tuning of SmolLM2-135M, 8 records a step with the embeddings frozen, beside transformers with padding.

All sides take the same records at each step, so the ratio of their times is that of target tokens a second.
"""

import argparse
from collections.abc import Callable, Iterator
from functools import partial

import torch

import functrain as ft
from side_by_side import race, verdict
from speed_sides import CLIP, Work, adamw, their_model, training

MODEL = "HuggingFaceTB/SmolLM2-135M"
LENGTH = 512
RECORDS = 8


def source_of(file: str, model: str = MODEL, records: int = RECORDS) -> ft.train.Source:
    examples = ft.data.tokenize_records(ft.data.read_records(file), ft.io.load_tokenizer(model), length=LENGTH)
    return ft.data.prepare_records(examples, examples, batch_size=records).source


def padded_batches(source: ft.train.Source, length: int | None) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Padding is on the right, where causal attention needs no mask, which is the faster way for transformers."""
    cursor = None
    while True:
        batch, cursor = source(cursor)
        margin = (0, length - batch["inputs"].shape[1] if length else 0)
        labels = batch["targets"].masked_fill(batch["weights"] == 0, -100)
        yield torch.nn.functional.pad(batch["inputs"], margin), torch.nn.functional.pad(labels, margin, value=-100)


def padded_step(file: str, length: int | None) -> Callable[[], float]:
    model = their_model(Work(MODEL))
    model.get_input_embeddings().requires_grad_(False)
    return training(Work(MODEL), model, padded_batches(source_of(file), length))


def our_step(file: str) -> Callable[[], float]:
    base = ft.load(MODEL)
    step = ft.make_step(ft.losses.next_token(base.model), adamw(), clip=CLIP, frozen=["embed.weight"])
    steps = ft.loop(step, step.init(base.params), source_of(file), 10**9, donate=True)
    return lambda: next(steps).metrics["loss"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("records", help="a file of Alpaca records")
    parser.add_argument("--rounds", type=int, default=10)
    options = parser.parse_args()
    met = []
    # One baseline at a time, since each needs over 10 GB.
    for name, length, target in (("padded to the longest", None, 1.8), ("padded to 512", LENGTH, 3.5)):
        sides = {name: partial(padded_step, options.records, length), "functrain": partial(our_step, options.records)}
        # The batches differ in size, so the totals count, and not the median step.
        theirs, ours = (sum(side.seconds) for side in race(sides, options.rounds, warmup=1).values())
        met.append(verdict(f"Speed beside {name}", theirs / ours, at_least=target))
    raise SystemExit(not all(met))


if __name__ == "__main__":
    main()
