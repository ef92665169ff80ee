"""A dense step and `refit` on SmolLM2-135M, beside the same calls to an earlier commit's library."""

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
ROUNDS = {"step": 12, "refit": 4}


def side(job: str, root: str) -> Callable[[], float]:
    sys.path.insert(0, f"{root}/src")
    import torch

    import functrain as ft

    assert ft.__file__.startswith(root)
    base = ft.load(MODEL)
    rows = torch.randint(49_152, (32, 513), generator=torch.Generator().manual_seed(0))
    batches = [ft.losses.token_batch(pair) for pair in rows.split(2)]
    if job == "refit":  # every block is the same work, so four stand for all
        model = replace(base.model, config=replace(base.model.config, layers=4))
        shallow = replace(base, model=model)
        return lambda: len(ft.passes.run(shallow, batches, [ft.passes.sparsify(ridge=0.01)], progress=False).masks)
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
