"""A stage keeps its state with the lowest validation loss, as a checkpoint with no optimizer state.

The state before the first step is a candidate too.
"""

import logging
import math
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from functrain import io, parallel
from functrain._files import read_json, recover
from functrain.errors import InputError
from functrain.io._checkpoint import MANIFEST, newest_whole
from functrain.models import Bundle
from functrain.train import TrainState

log = logging.getLogger("functrain")

_LOSS = "eval/loss"


def _folder(out: Path, stage: int) -> Path:
    return out / "checkpoints" / (f"stage-{stage}-best" if stage else "best")


@parallel.once
def _recorded(folder: Path) -> dict[str, Any]:
    """Read the best state's manifest. The run's totals are not used, since after a kill they may be out of date."""
    recover(folder)
    return dict(read_json(folder / MANIFEST)) if (folder / MANIFEST).exists() else {}


def _loss(evaluation: dict[str, Any]) -> float:
    if _LOSS not in evaluation:
        raise InputError("`keep_best` needs an `evaluate` that gives a loss.")
    return math.inf if evaluation[_LOSS] is None or math.isnan(evaluation[_LOSS]) else float(evaluation[_LOSS])


def offer(out: Path, stage: int, state: TrainState, evaluation: dict[str, Any], bundle: Bundle | None) -> None:
    """Keep the state if it is the stage's first, or its best so far."""
    folder = _folder(out, stage)
    best = _recorded(folder)
    loss = _loss(evaluation)
    if not state.step or not best or loss < _loss(best["totals"]):
        io.save_checkpoint(folder, state._replace(opt={}, probes={}), bundle=bundle, totals=evaluation)


def _loaded(folder: Path, like: TrainState) -> TrainState:
    return io.load_checkpoint(folder, device=like.step.device, shard=parallel.is_sharded(like.params)).state


def evaluate_again(
    out: Path, stage: int, like: TrainState, evaluate: Callable[[TrainState], dict[str, Any]], bundle: Bundle | None
) -> None:
    """Evaluate the best state again and store the new figures, since the held-out rows have changed."""
    folder = _folder(out, stage)
    if _recorded(folder):
        best = _loaded(folder, like)
        io.save_checkpoint(folder, best, bundle=bundle, totals=evaluate(best))


def restored(
    out: Path, stage: int, state: TrainState, evaluation: dict[str, Any]
) -> tuple[TrainState, dict[str, Any], int]:
    """Return the state with the best weights in place of its last ones, their evaluation, and their step."""
    folder = _folder(out, stage)
    best = _recorded(folder)
    # On a tie the earlier weights win, since training has then gained nothing.
    if not best or _loss(evaluation) < _loss(best["totals"]) or best["step"] == state.step:
        return state, evaluation, int(state.step)
    log.info(
        f"The validation loss is {_loss(evaluation):.4f} after training, and was {_loss(best['totals']):.4f} at step "
        f"{best['step']}. So the result has the weights of that step."
    )
    kept = _loaded(folder, state)
    return state._replace(params=kept.params, masks=kept.masks, buffers=kept.buffers), best["totals"], best["step"]


@parallel.once
def discard(out: Path, stages: Iterable[int]) -> None:
    for stage in stages:
        shutil.rmtree(_folder(out, stage), ignore_errors=True)


def best_checkpoint(out: str | Path) -> Path:
    """Return the path to give `load_checkpoint` for the result of the newest stage of the run in `out`.

    It is the folder of the stage's best state if one was kept, and otherwise `out` itself.
    """
    out = Path(out)
    newest = newest_whole(out / "checkpoints")
    if not newest:
        return out
    folder = _folder(out, newest.place.stage)
    return folder if _recorded(folder) else out
