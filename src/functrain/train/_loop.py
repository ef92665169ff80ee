"""The one loop."""

import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from functrain import tree
from functrain._runtime.device import sent
from functrain._runtime.heap import kept_heap
from functrain.errors import InputError
from functrain.losses import TokenObjective
from functrain.train._edit import Edit, TimedEdit, apply_edit
from functrain.train._loader import LoaderSource
from functrain.train._state import Metrics, TrainState, require_state
from functrain.train._step import Step
from functrain.tree import Tree

Cursor: TypeAlias = Any
"""A place in the data: None at the start, then whatever the source returns. To be saved it must be plain JSON."""
Source: TypeAlias = Callable[[Cursor], tuple[Tree, Cursor]]

_SKIPS_IN_A_ROW = 25


class Progress(NamedTuple):
    """What `loop` yields after each step."""

    step: int
    state: TrainState
    """Valid until the loop goes on: the next step takes its memory."""
    cursor: Cursor
    metrics: dict[str, Any]
    """Python numbers, with `step_seconds`: the time of the step and the edit, without fetching the batch."""


def loop(
    step: Step,
    state: TrainState,
    source: Source | DataLoader[Any],
    steps: int,
    *,
    cursor: Cursor = None,
    edit: Edit | None = None,
    donate: bool = False,
) -> Iterator[Progress]:
    """Train until the state has taken `steps` steps, and yield after each one and its `edit`.

    Every step is donated. The loop first copies the caller's state, unless `donate` gives it away.
    """
    for now in unread_steps(step, state, source, steps, cursor=cursor, edit=edit, donate=donate):
        yield Progress(now.step, now.state, now.cursor, now.read()[-1])


class Unread(NamedTuple):
    """A step that a GPU may still be at work on."""

    step: int
    state: TrainState
    cursor: Cursor
    read: Callable[[], list[dict[str, Any]]]
    """Waits for the device, and gives the metrics of each step since the last call."""


def unread_steps(
    step: Step,
    state: TrainState,
    source: Source | DataLoader[Any],
    steps: int,
    *,
    cursor: Cursor = None,
    edit: Edit | None = None,
    donate: bool = False,
) -> Iterator[Unread]:
    """`loop` for a caller who chooses when the host waits."""
    source = as_source(source, state)
    if not donate:
        state = tree.map(torch.clone, state)
    device, fetched, backlog = state.step.device, None, _Backlog(steps, int(state.step), int(state.skipped))
    with kept_heap(state.step):
        for number in range(backlog.number + 1, steps + 1):
            batch, cursor = fetched or _fetch(source, cursor, step, device)
            backlog.start = backlog.start if backlog.waiting else time.perf_counter()
            due = [name for name, probe in step.probes.items() if number % probe.interval == 0]
            state, measured = step(state, batch, donate=True, due=due)
            backlog.waiting.append(measured)
            # A GPU is still at work on the step, so the next batch costs no time now.
            fetched = _fetch(source, cursor, step, device) if device.type != "cpu" and number < steps else None
            if edit and (not isinstance(edit, TimedEdit) or edit.is_due(number)):
                state = apply_edit(edit, state)
            yield Unread(number, state, cursor, backlog.read)


@dataclass
class _Backlog:
    steps: int
    number: int
    skipped: int
    streak: int = 0
    start: float = 0.0
    waiting: list[Metrics] = field(default_factory=list)

    def read(self) -> list[dict[str, Any]]:
        rows: list[dict[str, Any]] = [
            {name: value.tolist() for name, value in measured.items()} for measured in self.waiting
        ]
        self.waiting, seconds = [], time.perf_counter() - self.start
        for row in rows:
            row["step_seconds"] = seconds / len(rows)
            self.streak, self.skipped = self.streak + 1 if row["skipped"] > self.skipped else 0, row["skipped"]
            self.number += 1
            if self.streak >= _SKIPS_IN_A_ROW or self.skipped == self.steps:
                raise InputError(_why_stuck(self.number, self.streak, row))
        return rows


def as_source(source: Source | DataLoader[Any], state: TrainState) -> Source:
    """A loader is shuffled by the state's key."""
    require_state(state)
    if isinstance(source, DataLoader):
        return LoaderSource(source, int(state.key[0]))
    if not callable(source):
        raise InputError(
            f"`source` is a {type(source).__name__}. It must be a function of the cursor, such as `data.source` or "
            "functrain.data.from_batches(batches), or else a DataLoader."
        )
    return source


def _fetch(source: Source, cursor: Cursor, step: Step, device: torch.device) -> tuple[Tree, Cursor]:
    fetched = source(cursor)
    if not isinstance(fetched, tuple | list) or len(fetched) != 2:
        raise InputError(f"A source must return (batch, cursor), and this one returned {type(fetched).__name__}.")
    batch, cursor = fetched
    if not isinstance(step.objective, TokenObjective):
        batch = tree.map(lambda leaf: sent(leaf, device) if isinstance(leaf, Tensor) else leaf, batch)
    return batch, cursor


def _why_stuck(number: int, streak: int, metrics: Mapping[str, Any]) -> str:
    cause = (
        "the loss or its gradient is not finite. Lower the learning rate, or check the data and the weights"
        if metrics["weight"] > 0
        else "the batches have no targets. Check the labels, and that the length leaves room for them"
    )
    return f"Stopped at step {number}, after {streak} skipped steps in a row: {cause}."
