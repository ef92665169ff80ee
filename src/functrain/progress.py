"""How far a long job is: a bar on a terminal, and a line at each tenth of the way in a log file."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from typing import Any

from functrain import parallel

__all__ = ["bar", "phase"]

_HEARTBEAT_SECONDS = 10

_SHOWN: list[Any] = []


@contextmanager
def bar(
    label: str, total: int | None, *, start: int = 0, visible: bool = True, transient: bool = False
) -> Iterator[Callable[..., None]]:
    """Gives `advance(count=1, note="")`, which moves from `start` toward `total`. Only the first rank shows it.

    A `transient` bar leaves the terminal when it ends.

    >>> with bar("Counting", 2, visible=False) as advance:
    ...     advance(note="half")
    """
    from rich import console, progress

    screen, done, last = console.Console(stderr=True), start, (time.monotonic(), start)
    visible = visible and parallel.rank() == 0
    live = visible and (screen.is_terminal or screen.is_jupyter)
    own = progress.Progress(
        "{task.fields[label]}",
        progress.BarColumn(),
        progress.TaskProgressColumn("{task.completed}/{task.total}", "{task.fields[count]}"),
        "{task.description}",
        progress.TimeElapsedColumn(),
        progress.TimeRemainingColumn(),
        console=screen,
        speed_estimate_period=120,
        transient=transient,
    )
    shown = _SHOWN[0] if live and _SHOWN else own  # two displays would write over each other
    task = shown.add_task("", total=total, completed=start, label=label, count="")

    def advance(count: int = 1, note: str = "") -> None:
        nonlocal done, last
        before, done = done - start, done + count
        every = max(1, (total - start) // 10 if total else 10 ** len(str(before)) // 10)
        if live:
            shown.update(task, completed=done, description=note, count=f"{done:,}")
        elif visible and ((done - start) // every > before // every or done == total):
            (then, so_far), last = last, (time.monotonic(), done)
            left = timedelta(seconds=round((last[0] - then) / max(1, done - so_far) * ((total or done) - done)))
            parts = (f"{label} {done}/{total or '?'}", note, f"{left} left" if total else "")
            screen.out("  ".join(filter(None, parts)), highlight=False)

    with ExitStack() as stack:
        if shown is not own:
            stack.callback(shown.remove_task, task)
        elif live:
            _SHOWN.append(stack.enter_context(own))
            stack.callback(_SHOWN.clear)
        yield advance


@contextmanager
def phase(label: str, *, visible: bool = True, routine: bool = False) -> Iterator[None]:
    """Show that work with no count of its own is going on: its label at the start, and its time every ten seconds.

    A log file leaves out the start of a `routine` phase, such as one of many evaluations.

    >>> with phase("Saving", visible=False):
    ...     pass
    """
    from rich import console

    screen = console.Console(stderr=True)
    if not visible or parallel.rank():
        yield
        return
    if screen.is_terminal or screen.is_jupyter:
        with bar(label, None, transient=True):
            yield
        return

    start, done = time.monotonic(), threading.Event()

    def beat() -> None:
        while not done.wait(_HEARTBEAT_SECONDS):
            screen.out(f"{label}  {timedelta(seconds=round(time.monotonic() - start))} so far", highlight=False)

    if not routine:
        screen.out(label, highlight=False)
    heartbeat = threading.Thread(target=beat, daemon=True)
    heartbeat.start()
    try:
        yield
    finally:
        done.set()
        heartbeat.join()
