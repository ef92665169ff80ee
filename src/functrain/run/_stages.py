"""Runs in stages: a plain `for` around `fit`, in one run folder."""

from pathlib import Path
from typing import NamedTuple

from functrain import parallel
from functrain._files import read_json
from functrain.io._checkpoint import newest_whole
from functrain.train import Edit

SUMMARY = "summary.json"


class Stage(NamedTuple):
    """One call of `fit` among several. Its state starts at step 0, while the data and the logged steps carry on."""

    number: int
    """Stages are numbered from 1."""
    last: bool = False
    """Whether its result is also the run's `model/`."""
    begin: Edit | None = None
    """This edit is applied before the first step. It is not repeated once the stage has a checkpoint. Until then its
    passes can keep their work in `blocks_folder(out)`. It may raise `Stopped`."""
    end: Edit | None = None
    """This is applied after the last step and its checkpoint, to give the stage's result."""
    own_folder: bool = True
    """Whether its result goes to `stages/N/`."""


class Stopped(Exception):
    """A stage's `begin`, or the `change` of `one_shot`, raises this to end the call with the run unfinished."""


def blocks_folder(out: str | Path) -> Path:
    """Return the `folder` for the passes of a stage's `begin`. The next checkpoint replaces it."""
    return Path(out, "checkpoints", "blocks")


def current_stage(out: str | Path) -> int:
    """Return the stage to start the loop at: that of the newest whole checkpoint, or 1.

    `fit` takes that stage's state from the checkpoint, so any state of the same structure will do for it.
    """
    newest = newest_whole(Path(out) / "checkpoints")
    return max(1, newest.place.stage) if newest else 1


@parallel.once
def finished_stages(out: str | Path) -> int:
    """Return how many stages the run's summary records as complete."""
    summary = Path(out) / SUMMARY
    return len(read_json(summary).get("stages", ())) if summary.exists() else 0
