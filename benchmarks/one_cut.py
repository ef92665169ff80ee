"""A model after one cut and no training, as `functrain shrink -k 1 -m prune` cuts it, under each method.

It calibrates on 32 evenly spaced windows of 512 from one text, and scores the first 16 of a held-out one. KL on a third
text, of another kind, shows how much of a gain comes from fitting the calibration text.
"""

import argparse
import time

import functrain as ft
from functrain.prune import Goal, Widths

LENGTH = 512
SIZE = 114_700_000
GOALS = {
    "size": Goal(parameters=SIZE),
    "by-layer": Goal(parameters=SIZE, by_layer=True),
    "mlp": Goal(Widths(3, 3, 1152)),
    "heads": Goal(Widths(3, 2, 1152)),
}
METHODS = {
    "default": {},
    "0.1": {"score": "acts", "drift": False, "ridge": 0.01},
    "published": {"score": "acts", "repair": False},
}
TARGETS = {"size+default": 38.5, "by-layer+default": 34.5, "heads+default": 48}
ROWS = [*TARGETS, *(f"{goal}+{method}" for goal in ("mlp", "heads") for method in ("0.1", "published"))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("calibration", help="WikiText-2's validation split, as one text file")
    parser.add_argument("test", help="its test split")
    parser.add_argument("other", help="Tiny Shakespeare")
    parser.add_argument("--rows", nargs="+", default=ROWS, help="each GOAL+METHOD")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--parameters", type=int, help="for another model: the size, with no targets")
    options = parser.parse_args()
    met = True
    base = ft.load(options.model)
    data = ft.data.prepare(
        options.calibration, base.tokenizer, length=LENGTH, batch_size=2, eval_text=options.test, eval_windows=16
    )
    other = list(ft.data.windows(options.other, base.tokenizer, length=LENGTH, limit=8, batch_size=2))
    judges = [ft.evaluate.Reference(base.model, base.params, windows) for windows in (data.held_out, other)]
    print(f"{'dense':<22}{judges[0].compared(base.model, base.params)['perplexity']:8.2f}", flush=True)
    for row in options.rows:
        (goal, method), start = row.split("+"), time.perf_counter()
        goal = GOALS[goal]._replace(parameters=options.parameters) if options.parameters else GOALS[goal]
        small = ft.prune.shrink(base, data.calibration(32), goal, **METHODS[method])
        seconds = time.perf_counter() - start
        widths = tuple(Widths.of(small.axes, small.params))
        held_out, elsewhere = (judge.compared(small.model, small.params) for judge in judges)
        missed = not options.parameters and held_out["perplexity"] > TARGETS.get(row, float("inf"))
        print(
            f"{row:<22}{held_out['perplexity']:8.2f}  KL {held_out['kl']:.3f}, elsewhere {elsewhere['kl']:.3f}  "
            f"{ft.tree.size(small.params):,} in {small.model.config.layers} blocks of up to {widths}  {seconds:.0f} s"
            + "  MISSED"
            * missed,
            flush=True,
        )
        met &= not missed
    raise SystemExit(not met)


if __name__ == "__main__":
    main()
