"""SmolLM2-135M at 2 x 512 tokens: our dense step and our step after pruning, beside transformers' step."""

import argparse
import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import functrain as ft
from language_steps import CLIP, adamw, through_the_loop, transformers_step
from side_by_side import race, verdict

MODEL = "HuggingFaceTB/SmolLM2-135M"


def our_step(pruned: bool = False, compile: bool = False) -> Callable[[], float]:
    base = ft.load(MODEL)
    model = replace(base.decoder, compile=compile)
    # The pruned step keeps the gradient average, as it does in prune-train.
    probes = {"ema": ft.probes.grad_ema()} if pruned else {}
    step = ft.make_step(ft.losses.next_token(model), adamw(), clip=CLIP, axes=model.axes, probes=probes)
    state = step.init(base.params)
    for kind, share in {"mlp": 0.8, "residual": 0.75}.items() if pruned else ():
        scores = ft.prune.random_scores(model.axes, kind, state.params, state.key)
        units = ft.prune.lowest(scores, math.ceil(share * ft.tree.size(scores)))
        state = ft.prune.shrink(model.axes, ft.prune.cut(model.axes, state, units, donate=True), donate=True)
    return through_the_loop(step, state)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--compile", action="store_true", help="also time the dense step with compiled blocks")
    options = parser.parse_args()
    sides = {"transformers": partial(transformers_step, MODEL), "dense": our_step, "pruned": partial(our_step, True)}
    if options.compile:
        sides["dense, compiled"] = partial(our_step, compile=True)
    found = race(sides, options.rounds)
    stock, dense = found["transformers"], found["dense"]
    met = [
        verdict("Dense speed", dense.times_as_fast_as(stock), at_least=1.1),
        verdict("Dense peak memory", dense.peak_bytes / stock.peak_bytes, at_most=0.9),
        verdict("Pruned speed", found["pruned"].times_as_fast_as(stock), at_least=3.5),
    ]
    if options.compile:
        print(f"Compiled dense speed: {found['dense, compiled'].times_as_fast_as(stock):.2f}")
    raise SystemExit(not all(met))


if __name__ == "__main__":
    main()
