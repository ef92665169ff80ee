"""A whole `prune-train` run beside the same run with masks in transformers. They take turns, as the machine drifts."""

import argparse
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch

from side_by_side import verdict
from speed_sides import Work, their_loss, their_model, training

STEPS, EVALUATIONS, EVAL_ROWS = 200, 6, 32
"""The last two are the command's defaults."""


def masking(work: Work) -> tuple[Callable[[], float], Callable[[], object], Callable[[str], object]]:
    """A step that keeps the gradient average and holds the masks; an evaluation's batch; the export.

    It leaves out the scoring, the tokenizing and the checkpoints, all of which our side pays for.
    """
    model = their_model(work)
    params = list(model.parameters())
    pairs = work.pairs(model.config.vocab_size)
    averages = [torch.zeros_like(p) for p in params]
    masks = [torch.ones_like(p) for p in params]
    train = training(work, model, pairs, lambda: torch._foreach_lerp_(averages, [p.grad for p in params], 0.01))

    def step() -> float:
        loss = train()
        with torch.no_grad():
            torch._foreach_mul_(params, masks)
        return loss

    return step, torch.inference_mode(lambda: their_loss(work, model, *next(pairs)).item()), model.save_pretrained


def whole_run(work: Work, options: argparse.Namespace) -> list[bool]:
    """Masking does the same work at every step, so `--sample N` times one step in N and counts it N times."""

    def timed(job: Callable[[], object]) -> float:
        start = time.perf_counter()
        job()
        return time.perf_counter() - start

    with tempfile.TemporaryDirectory() as scratch:
        start = time.perf_counter()
        step, evaluate, export = masking(work)
        theirs = time.perf_counter() - start + timed(lambda: export(str(Path(scratch, "masked"))))
        step()
        flags = f"--steps {STEPS} --batch-size {work.rows} --length {work.length} --device {work.device} --no-repair"
        command = [sys.executable, "-m", "functrain_recipes", "prune-train", "--model", work.model, *flags.split()]
        command += ["--neuron-sparsity", "0.8", "--residual-sparsity", "0.75", "--out", str(Path(scratch, "run"))]
        log = Path(scratch, "run/metrics.jsonl")
        turns = 0
        paused = 0.0
        start = time.perf_counter()
        with subprocess.Popen(command) as ours:
            while ours.poll() is None:
                time.sleep(0.2)
                while log.exists() and log.read_bytes().count(b"\n") >= (turns + 0.5) * options.sample:
                    ours.send_signal(signal.SIGSTOP)
                    seconds = timed(step)
                    scoring = timed(evaluate)
                    ours.send_signal(signal.SIGCONT)
                    theirs += options.sample * (seconds + scoring * EVALUATIONS * EVAL_ROWS / work.rows / STEPS)
                    turns = turns + 1
                    paused = paused + seconds + scoring
        own = time.perf_counter() - start - paused
    print(f"functrain {own:.0f} s; masking {theirs:.0f} s, from {turns} of its steps")
    return [ours.returncode == 0 and verdict("Speed", theirs / own, at_least=2)]
