"""A step of SmolLM2-135M on a teacher's kept top logits, beside a plain step."""

import argparse
import tempfile
from collections.abc import Callable
from functools import partial

import functrain as ft
from side_by_side import race, verdict
from speed_sides import CLIP, Work, adamw


def our_step(folder: str | None) -> Callable[[], float]:
    base = ft.load(Work.model)
    source = ft.data.from_batches([ft.losses.token_batch(next(Work().tokens(base.model.vocab)))])
    source = ft.data.with_top_logits(source, base, f"{folder}/top.db", batches=1) if folder else source
    objective = ft.losses.kept_distillation(base.model) if folder else ft.losses.next_token(base.model)
    step = ft.make_step(objective, adamw(), clip=CLIP)
    steps = ft.loop(step, step.init(base.params), lambda cursor: (source(None)[0], None), 10**9, donate=True)
    return lambda: next(steps).metrics["loss"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    with tempfile.TemporaryDirectory() as folder:
        sides = {"plain": partial(our_step, None), "kept teacher": partial(our_step, folder)}
        plain, taught = race(sides, parser.parse_args().rounds, warmup=1).values()
    raise SystemExit(not verdict("Time", plain.times_as_fast_as(taught), at_most=1.15))


if __name__ == "__main__":
    main()
