"""distilgpt2 at 2 x 512 tokens: our step with random scaling and all 14 metrics, beside transformers' plain step."""

import argparse
from collections.abc import Callable
from functools import partial

import functrain as ft
from side_by_side import race, verdict
from speed_sides import CLIP, Work, adamw, their_step, through_the_loop

MODEL = "distilbert/distilgpt2"


def our_step() -> Callable[[], float]:
    base = ft.load(MODEL)
    probes = {"diagnostics": ft.probes.diagnostics()}
    step = ft.make_step(ft.losses.next_token(base.model), ft.optim.random_scale(adamw()), clip=CLIP, probes=probes)
    return through_the_loop(Work(MODEL), base.model.vocab, step, step.init(base.params))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=10)
    found = race({"transformers": partial(their_step, Work(MODEL)), "14 metrics": our_step}, parser.parse_args().rounds)
    stock = found["transformers"]
    ours = found["14 metrics"]
    met = [
        verdict("Time", stock.times_as_fast_as(ours), at_most=1.25),
        verdict("Peak memory", ours.peak_bytes / stock.peak_bytes, at_most=1.2),
    ]
    raise SystemExit(not all(met))


if __name__ == "__main__":
    main()
