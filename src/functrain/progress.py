"""This module shows how far a long job is: as a bar on a terminal, and as a line at each tenth of the way in a log."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

from functrain import parallel

__all__ = ["bar", "phase"]

_HEARTBEAT_SECONDS = 10

_open_display: Any = None
"""This is rich's display while a bar is shown. Nested bars join it, since two displays would overwrite each other."""


@contextmanager
def bar(
    label: str, total: int | None, *, start: int = 0, visible: bool = True, transient: bool = False
) -> Iterator[Callable[..., None]]:
    """Show a bar with this `label`, and give the function `advance(count=1, note="")` that moves it.

    The bar moves from `start` toward `total`. Only the first rank shows it, and only if it is `visible`. A `transient`
    bar disappears from the terminal when it ends.

    >>> with bar("Counting", 2, visible=False) as advance:
    ...     advance(note="half")
    """
    if not visible or parallel.rank() != 0:
        yield lambda count=1, note="": None
        return
    console = _console()
    if _is_interactive(console):
        with _live_bar(console, label, total, start, transient) as advance:
            yield advance
    else:
        yield _LoggedBar(console, label, total, start).advance


@contextmanager
def phase(label: str, *, visible: bool = True, routine: bool = False) -> Iterator[None]:
    """Show progress for work that has no steps to count: its `label` at the start, and its time every ten seconds.

    Only the first rank shows it, and only if it is `visible`. A log file leaves out the start of a `routine` phase,
    such as one of many evaluations.

    >>> with phase("Saving", visible=False):
    ...     pass
    """
    if not visible or parallel.rank() != 0:
        yield
        return
    console = _console()
    if _is_interactive(console):
        with bar(label, None, transient=True):
            yield
    else:
        if not routine:
            console.out(label, highlight=False)
        with _heartbeat(console, label):
            yield


def _console() -> Any:
    from rich.console import Console

    return Console(stderr=True)


def _is_interactive(console: Any) -> bool:
    return bool(console.is_terminal or console.is_jupyter)


@contextmanager
def _live_bar(
    console: Any, label: str, total: int | None, start: int, transient: bool
) -> Iterator[Callable[..., None]]:
    """Draw a bar on a terminal or in a notebook. Inside another bar, it is one more row of that one's display."""
    global _open_display
    is_nested = _open_display is not None
    display = _open_display if is_nested else _new_display(console, transient)
    task = display.add_task("", total=total, completed=start, label=label, count="")
    done = start

    def advance(count: int = 1, note: str = "") -> None:
        nonlocal done
        done += count
        display.update(task, completed=done, description=note, count=f"{done:,}")

    if is_nested:
        try:
            yield advance
        finally:
            display.remove_task(task)
        return

    with display:
        _open_display = display
        try:
            yield advance
        finally:
            _open_display = None


def _new_display(console: Any, transient: bool) -> Any:
    from rich import progress

    return progress.Progress(
        "{task.fields[label]}",
        progress.BarColumn(),
        progress.TaskProgressColumn("{task.completed}/{task.total}", "{task.fields[count]}"),
        "{task.description}",
        progress.TimeElapsedColumn(),
        progress.TimeRemainingColumn(),
        console=console,
        speed_estimate_period=120,
        transient=transient,
    )


class _LoggedBar:
    """This stands in for a bar in a log file, where it writes a line from time to time."""

    def __init__(self, console: Any, label: str, total: int | None, start: int) -> None:
        self._console = console
        self._label = label
        self._total = total
        self._start = start
        self._done = start
        self._done_at_last_line = start
        self._time_of_last_line = time.monotonic()

    def advance(self, count: int = 1, note: str = "") -> None:
        before = self._done - self._start
        self._done += count
        interval = self._interval(before)
        has_crossed_a_mark = (before + count) // interval > before // interval
        if has_crossed_a_mark or self._done == self._total:
            self._write_line(note)

    def _interval(self, advanced: int) -> int:
        """Return the count between two lines: a tenth of the way, or without a total the last power of ten passed."""
        if self._total:
            return max(1, (self._total - self._start) // 10)
        digits = len(str(advanced))
        return int(10 ** (digits - 1))

    def _write_line(self, note: str) -> None:
        now = time.monotonic()
        parts = [f"{self._label} {self._done}/{self._total or '?'}"]
        if note:
            parts.append(note)
        if self._total:
            seconds_each = (now - self._time_of_last_line) / max(1, self._done - self._done_at_last_line)
            time_left = timedelta(seconds=round(seconds_each * (self._total - self._done)))
            parts.append(f"{time_left} left")
        self._console.out("  ".join(parts), highlight=False)
        self._done_at_last_line = self._done
        self._time_of_last_line = now


@contextmanager
def _heartbeat(console: Any, label: str) -> Iterator[None]:
    """Write the time so far at regular intervals, from a thread."""
    start = time.monotonic()
    finished = threading.Event()

    def beat() -> None:
        while not finished.wait(_HEARTBEAT_SECONDS):
            elapsed = timedelta(seconds=round(time.monotonic() - start))
            console.out(f"{label}  {elapsed} so far", highlight=False)

    thread = threading.Thread(target=beat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        finished.set()
        thread.join()
