"""SmolLM2-135M at 2 x 512 tokens: our step without 80% of the neurons and 75% of the width, beside transformers'."""

import argparse
import math
from functools import partial

import functrain as ft
from side_by_side import race, verdict
from speed_sides import CLIP, Side, Work, adamw, their_step, through_the_loop


def pruned_step() -> Side:
    base = ft.load(Work.model)
    # It keeps the gradient average, as it does in prune-train.
    probes = {"ema": ft.probes.grad_ema()}
    axes = base.decoder.axes
    step = ft.make_step(ft.losses.next_token(base.model), adamw(), clip=CLIP, axes=axes, probes=probes)
    state = step.init(base.params)
    for kind, share in {"mlp": 0.8, "residual": 0.75}.items():
        scores = ft.prune.random_scores(axes, kind, state.params, state.key)
        units = ft.prune.lowest(scores, math.ceil(share * ft.tree.size(scores)))
        state = ft.prune.slice_dead(axes, ft.prune.cut(axes, state, units, donate=True), donate=True)
    return through_the_loop(Work(), base.model.vocab, step, state)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=10)
    found = race({"transformers": partial(their_step, Work()), "pruned": pruned_step}, parser.parse_args().rounds)
    raise SystemExit(not verdict("Pruned speed", found["pruned"].times_as_fast_as(found["transformers"]), at_least=3.5))


if __name__ == "__main__":
    main()
