"""What a run shows in the terminal, and how it takes Ctrl-C."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn, TimeRemainingColumn

from functrain.parallel._together import largest

_PLAIN_LINES = 10


@contextmanager
def progress_bar(start: int, end: int, visible: bool) -> Iterator[Callable[[int, float], None]]:
    """Gives `show(step, loss)`: a bar on a terminal, and a line at each tenth of the way in a log file."""
    console, began = Console(stderr=True), time.monotonic()
    live = visible and (console.is_terminal or console.is_jupyter)
    columns = (BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}"), TimeElapsedColumn())
    bar = Progress(*columns, TimeRemainingColumn(), TextColumn("left"), console=console, speed_estimate_period=120)
    task = bar.add_task("", total=end, completed=start)

    def show(step: int, loss: float) -> None:
        if live:
            bar.update(task, completed=step, description=f"loss {loss:.4f}")
        elif visible and ((step - start) % max(1, (end - start) // _PLAIN_LINES) == 0 or step == end):
            left = timedelta(seconds=round((time.monotonic() - began) / (step - start) * (end - step)))
            console.out(f"step {step}/{end}  loss {loss:.4f}  {left} left", highlight=False)

    if live:
        with bar:
            yield show
    else:
        yield show


@contextmanager
def deferred_signals() -> Iterator[Callable[[], bool]]:
    """Note SIGINT and SIGTERM instead of acting on them, since a donated step cannot stop halfway.

    Gives `interrupted()`, which tells all ranks alike whether one has had a signal. That is raised when the block
    ends. A second Ctrl-C acts at once; a second SIGTERM does not, since a scheduler and torchrun each send one.
    """
    received: list[int] = []
    in_main_thread = threading.current_thread() is threading.main_thread()
    before = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM) if in_main_thread}
    before = {number: handler for number, handler in before.items() if handler not in (None, signal.SIG_IGN)}

    def note(number: int, frame: Any) -> None:
        received.append(number)
        if signal.SIGINT in before:
            signal.signal(signal.SIGINT, before[signal.SIGINT])

    def interrupted() -> bool:
        if number := int(largest(torch.tensor(received[0] if received else 0))):
            received.append(number)
        return bool(number)

    for number in before:
        signal.signal(number, note)
    try:
        yield interrupted
        interrupted()
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
    if received:
        signal.raise_signal(received[0])
