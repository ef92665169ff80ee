"""A dense step, `quantize` and one cut of `shrink` on SmolLM2-135M, beside the same calls to an earlier commit."""

import argparse
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from side_by_side import race, verdict

MODEL = "HuggingFaceTB/SmolLM2-135M"
ROUNDS = {"step": 12, "quantize": 5, "shrink": 5}


def side(job: str, root: str) -> Callable[[], float]:
    sys.path.insert(0, f"{root}/src")
    import torch

    import functrain as ft

    assert ft.__file__.startswith(root)
    base = ft.load(MODEL)
    rows = torch.randint(49_152, (32, 513), generator=torch.Generator().manual_seed(0))
    batches = [ft.losses.token_batch(pair) for pair in rows.split(2)]
    if job != "step":  # every block is the same work, so three stand for all
        later = tuple(f"blocks.{index}." for index in range(3, base.model.config.layers))
        shallow = replace(base, params={name: x for name, x in base.params.items() if not name.startswith(later)})

        def changed() -> float:
            if job == "quantize":
                result = ft.quantize(shallow, batches[:4], "q4_0")
            else:
                goal = ft.prune.Goal(ft.prune.Widths(kv_heads=3, group=2, mlp=1152))
                result = ft.prune.shrink(shallow, batches[:4], goal)
            return ft.evaluate.perplexity(result.model, result.params, batches[-1:])["loss"]

        return changed
    step = ft.make_step(ft.losses.next_token(base.model), ft.optim.adamw(1e-5), clip=1.0)
    steps = ft.loop(step, step.init(base.params), ft.data.from_batches(batches), 1000, donate=True)
    return lambda: next(steps).metrics["loss"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    commit = parser.parse_args().commit
    here = str(Path(__file__).resolve().parents[1])
    met = True
    with tempfile.TemporaryDirectory() as old:
        subprocess.run(["tar", "-x", "-C", old], input=subprocess.check_output(["git", "archive", commit]), check=True)
        for job, rounds in ROUNDS.items():
            found = race(
                {commit: partial(side, job, old), "now": partial(side, job, here)}, rounds, warmup=job == "step"
            )
            met &= verdict(f"Time of the {job}", found[commit].times_as_fast_as(found["now"]), at_most=1.03)
    raise SystemExit(not met)


if __name__ == "__main__":
    main()
