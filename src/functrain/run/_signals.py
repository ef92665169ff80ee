"""How a run takes Ctrl-C, SIGTERM and the loss of its terminal."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from functrain.parallel._together import largest

_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]


@contextmanager
def deferred_signals() -> Iterator[Callable[[], bool]]:
    """Note SIGINT, SIGTERM and SIGHUP instead of acting on them, since a donated step cannot stop halfway.

    It yields `interrupted()`, which tells all ranks alike whether one has had a signal. The signal is raised when the
    block ends. A second Ctrl-C acts at once; a second SIGTERM does not, since a scheduler and torchrun each send one.
    """
    received: list[int] = []
    in_main_thread = threading.current_thread() is threading.main_thread()
    handlers = {number: signal.getsignal(number) for number in _SIGNALS if in_main_thread}
    handlers = {number: handler for number, handler in handlers.items() if handler not in (None, signal.SIG_IGN)}

    def note(number: int, frame: Any) -> None:
        received.append(number)
        if signal.SIGINT in handlers:
            signal.signal(signal.SIGINT, handlers[signal.SIGINT])

    def interrupted() -> bool:
        if number := int(largest(torch.tensor(received[0] if received else 0))):
            received.append(number)
        return bool(number)

    for number in handlers:
        signal.signal(number, note)
    try:
        yield interrupted
        interrupted()
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
    if received:
        signal.raise_signal(received[0])
