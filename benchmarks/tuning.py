"""Instruction tuning of SmolLM2-135M, 8 records a step with the embeddings frozen, beside transformers with padding.

All sides take the same records at each step, so the ratio of their times is that of target tokens a second.
"""

import argparse
import itertools
from collections.abc import Callable, Iterator
from functools import partial

import torch

import functrain as ft
from language_steps import CLIP, adamw, transformers_step
from side_by_side import race, verdict

MODEL, LENGTH, RECORDS = "HuggingFaceTB/SmolLM2-135M", 512, 8


def source_of(file: str) -> ft.train.Source:
    examples = ft.data.tokenize_records(ft.data.read_records(file), ft.io.load_tokenizer(MODEL), length=LENGTH)
    return ft.data.prepare_records(examples, examples, batch_size=RECORDS).source


def padded_step(file: str, length: int | None) -> Callable[[], float]:
    """Padding is on the right, where causal attention needs no mask, which is the faster way for transformers."""

    def batches() -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        source, cursor = source_of(file), None
        for _ in itertools.count():
            batch, cursor = source(cursor)
            margin = (0, length - batch["inputs"].shape[1] if length else 0)
            labels = batch["targets"].masked_fill(batch["weights"] == 0, -100)
            yield torch.nn.functional.pad(batch["inputs"], margin), torch.nn.functional.pad(labels, margin, value=-100)

    return transformers_step(MODEL, batches(), frozen_embeddings=True)


def our_step(file: str, compressed: bool = False) -> Callable[[], float]:
    base, source = ft.load(MODEL), source_of(file)
    model, params, masks = base.decoder, base.params, {}
    if compressed:
        settings = {"method": "sparse_magnitude", "format": "INT4_AWQ_CFG", "donate": True}
        model, params, masks, _ = ft.compress(model, params, [source(None)[0]], **settings)
    frozen = ["embed.weight", *ft.quant.step_names(params)]
    step = ft.make_step(ft.losses.next_token(model), adamw(), clip=CLIP, frozen=frozen)
    steps = ft.loop(step, step.init(params, masks=masks), source, 10**9, donate=True)
    return lambda: next(steps).metrics["loss"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("records", help="a file of Alpaca records")
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--compressed", action="store_true", help="also time our step at 2:4 and int4")
    options = parser.parse_args()
    sides = {"padded to 512": partial(padded_step, options.records, LENGTH)}
    sides |= {"padded to the longest": partial(padded_step, options.records, None)}
    sides |= {"functrain": partial(our_step, options.records)}
    sides |= {"2:4 and int4": partial(our_step, options.records, True)} if options.compressed else {}
    # The batches differ in size, so the totals count, and not the median step.
    total = {name: sum(side.seconds) for name, side in race(sides, options.rounds, warmup=1).items()}
    targets = {"padded to 512": 3.5, "padded to the longest": 1.8}
    met = [verdict(f"Beside {name}", total[name] / total["functrain"], at_least=x) for name, x in targets.items()]
    if options.compressed:
        print(f"A step at 2:4 and int4 takes {total['2:4 and int4'] / total['functrain']:.2f} of a dense one's time")
    raise SystemExit(not all(met))


if __name__ == "__main__":
    main()
