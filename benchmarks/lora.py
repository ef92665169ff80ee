"""LoRA on SmolLM2-360M-Instruct, 8 records a step at rank 16, beside PEFT with transformers padded to the longest.

Both sides adapt the same matrices, compute in fp32, and take the same records at each step. They run one after the
other, since PEFT's side can fill a machine by itself. With --mixture the model is Granite's, adapted in its attention,
on 4 records a step.
"""

import argparse
from collections.abc import Callable
from functools import partial

import functrain as ft
from side_by_side import race, verdict
from speed_sides import CLIP, Work, adamw, their_model, training
from tuning import padded_batches, source_of

DENSE = "HuggingFaceTB/SmolLM2-360M-Instruct"
MIXTURE = "ibm-granite/granite-3.1-1b-a400m-instruct"
RANK = 16
MATRICES = {DENSE: ("q", "k", "v", "o", "gate", "up", "down"), MIXTURE: ("q", "k", "v", "o")}
RECORDS = {DENSE: 8, MIXTURE: 4}  # with 8, PEFT's side of the mixture does not fit in 23 GB


def pefts_step(file: str, name: str) -> Callable[[], float]:
    from peft import LoraConfig, get_peft_model

    model = their_model(Work(name))
    modules = [f"{matrix}_proj" for matrix in MATRICES[name]]
    get_peft_model(model, LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules=modules))  # in place
    return training(Work(name), model, padded_batches(source_of(file, name, RECORDS[name]), None))


def our_step(file: str, name: str) -> Callable[[], float]:
    tuned = ft.overlays.lora(ft.load(name), RANK, matrices=[f"*.{matrix}" for matrix in MATRICES[name]])
    step = ft.make_step(ft.losses.next_token(tuned.model), adamw(), clip=CLIP, frozen=tuned.frozen)
    steps = ft.loop(step, step.init(tuned.params), source_of(file, name, RECORDS[name]), 10**9, donate=True)
    return lambda: next(steps).metrics["loss"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("records", help="a file of Alpaca records")
    parser.add_argument("--rounds", type=int, default=6)
    parser.add_argument("--mixture", action="store_true")
    options = parser.parse_args()
    ours, theirs = (
        race({label: partial(side, options.records, MIXTURE if options.mixture else DENSE)}, options.rounds, 1)[label]
        for label, side in (("functrain", our_step), ("PEFT", pefts_step))
    )
    # The batches differ in size, so the totals count, and not the median step.
    fast = verdict("Speed", sum(theirs.seconds) / sum(ours.seconds), at_least=1.5 if options.mixture else 3)
    small = verdict("Peak memory", ours.peak_bytes / theirs.peak_bytes, at_most=1 if options.mixture else 0.6)
    raise SystemExit(not (fast and small))


if __name__ == "__main__":
    main()
