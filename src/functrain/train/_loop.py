"""The loop fetches batches, takes steps and applies edits. Every kind of training runs through it."""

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
"""A cursor is a place in the data: None at the start, then whatever the source returns. Only JSON can be saved."""
Source: TypeAlias = Callable[[Cursor], tuple[Tree, Cursor]]

_MOST_SKIPS_IN_A_ROW = 25


class Progress(NamedTuple):
    """`loop` yields one of these after each step."""

    step: int
    state: TrainState
    """This is valid only until the loop goes on, since the next step takes its memory."""
    cursor: Cursor
    metrics: dict[str, Any]
    """These are Python numbers. `step_seconds` is the time of the step and the edit, without fetching the batch."""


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

    Every step is donated. The loop first copies `state`, so that the caller's stays usable. With `donate` it makes no
    copy, and the caller must not use `state` again.
    """
    for unread in unread_steps(step, state, source, steps, cursor=cursor, edit=edit, donate=donate):
        yield Progress(unread.step, unread.state, unread.cursor, unread.read()[-1])


class Unread(NamedTuple):
    """This is a step whose metrics have not been read, so a GPU may still be at work on it."""

    step: int
    state: TrainState
    cursor: Cursor
    read: Callable[[], list[dict[str, Any]]]
    """This waits for the device, and returns the metrics of each step since the last call."""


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
    """Train as `loop` does, but let the caller choose when the host waits for the device."""
    source = as_source(source, state)
    if not donate:
        state = tree.map(torch.clone, state)
    device = state.step.device
    steps_taken = int(state.step)
    backlog = _Backlog(total_steps=steps, steps_read=steps_taken, skipped=int(state.skipped))
    prefetched = None

    with kept_heap(state.step):
        for number in range(steps_taken + 1, steps + 1):
            batch, cursor = prefetched or _fetch(source, cursor, step, device)
            backlog.start_clock()
            due_probes = [name for name, probe in step.probes.items() if number % probe.interval == 0]
            state, metrics = step(state, batch, donate=True, due=due_probes)
            backlog.unread.append(metrics)

            # A GPU is still at work on the step, so fetching the next batch now costs no time.
            should_prefetch = device.type != "cpu" and number < steps
            prefetched = _fetch(source, cursor, step, device) if should_prefetch else None

            if edit and _is_due(edit, number):
                state = apply_edit(edit, state)
            yield Unread(number, state, cursor, backlog.read)


def _is_due(edit: Edit, number: int) -> bool:
    return edit.is_due(number) if isinstance(edit, TimedEdit) else True


@dataclass
class _Backlog:
    """This holds the metrics that are still on the device. `read` raises if the run keeps skipping its steps."""

    total_steps: int
    steps_read: int
    skipped: int
    skips_in_a_row: int = 0
    start_time: float = 0.0
    unread: list[Metrics] = field(default_factory=list)

    def start_clock(self) -> None:
        """Start timing if this is the first step since the last read. The steps of one read split the time evenly."""
        if not self.unread:
            self.start_time = time.perf_counter()

    def read(self) -> list[dict[str, Any]]:
        rows: list[dict[str, Any]] = []
        for metrics in self.unread:
            rows.append({name: value.tolist() for name, value in metrics.items()})
        self.unread = []
        seconds = time.perf_counter() - self.start_time
        for row in rows:
            row["step_seconds"] = seconds / len(rows)
            self._count_step(row)
        return rows

    def _count_step(self, row: Mapping[str, Any]) -> None:
        was_skipped = row["skipped"] > self.skipped
        self.skips_in_a_row = self.skips_in_a_row + 1 if was_skipped else 0
        self.skipped = row["skipped"]
        self.steps_read += 1
        if self.skips_in_a_row >= _MOST_SKIPS_IN_A_ROW or self.skipped == self.total_steps:
            raise InputError(
                f"Stopped at step {self.steps_read}, after {self.skips_in_a_row} skipped steps in a row: "
                f"{_why_skipped(row)}."
            )


def _why_skipped(metrics: Mapping[str, Any]) -> str:
    if metrics["weight"] > 0:
        return "the loss or its gradient is not finite. Lower the learning rate, or check the data and the weights"
    return "the batches have no targets. Check the labels, and that the length leaves room for them"


def as_source(source: Source | DataLoader[Any], state: TrainState) -> Source:
    """Return `source` as a function of the cursor. A `DataLoader` is shuffled by the state's key."""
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
    result = source(cursor)
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise InputError(f"A source must return (batch, cursor), and this one returned {type(result).__name__}.")
    batch, cursor = result
    # A token objective takes its batch on the host, where it can leave out the padding without waiting for a GPU.
    if not isinstance(step.objective, TokenObjective):
        batch = tree.map(lambda leaf: sent(leaf, device) if isinstance(leaf, Tensor) else leaf, batch)
    return batch, cursor
