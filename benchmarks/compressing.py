"""`sparsegpt` and `refit` on SmolLM2-135M at 2:4, beside a transformers forward pass over the same windows of 512."""

import argparse
from collections.abc import Callable
from functools import partial

import functrain as ft
from scoring import MODEL, forward, windows
from side_by_side import race, verdict

TARGETS = {"sparsegpt": 2.5, "refit": 4}


def compressing(method: str, count: int) -> Callable[[], float]:
    base = ft.load(MODEL)
    batches = windows(count, 49_152)
    return lambda: len(ft.compress(base, batches, method=method).masks)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--windows", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--methods", nargs="+", default=list(TARGETS))
    options = parser.parse_args()
    sides = {method: partial(compressing, method, options.windows) for method in options.methods}
    found = race({"transformers forward": partial(forward, options.windows), **sides}, options.rounds, warmup=0)
    stock = found["transformers forward"]
    met = [verdict(f"Time of {name}", stock.times_as_fast_as(found[name]), at_most=TARGETS[name]) for name in sides]
    raise SystemExit(not all(met))


if __name__ == "__main__":
    main()
