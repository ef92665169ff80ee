"""One rank's failure ends all of them. The others may be waiting in a collective, so a thread listens for it."""

import json
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from torch import distributed

from functrain.errors import InputError, first_line

_POLL, _GRACE, _LONGEST_FAREWELL = 0.1, 1.0, 10.0  # seconds


@contextmanager
def watching(store: distributed.Store, rank: int, size: int) -> Iterator[None]:
    store = distributed.PrefixStore(f"watch/{store.add(f'entered/{rank}', 1)}", store)
    left = threading.Event()
    threading.Thread(target=_listen, args=(store, size, left), daemon=True).start()
    try:
        yield
        # The first rank may be the store's host, so it stays until the others have gone.
        store.add("finished", 1)
        while rank == 0 and store.add("finished", 0) < size:
            time.sleep(_POLL / 10)
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:
        left.set()
        plain = isinstance(error, InputError | OSError)
        cause = str(error) if plain else f"{type(error).__name__}: {first_line(error)}"
        with suppress(distributed.DistError):
            store.compare_set("failure", "", json.dumps([f"Rank {rank} stopped the job: {cause}", 2 if plain else 1]))
            _farewell(store, size)
        raise
    finally:
        left.set()


def _listen(store: distributed.Store, size: int, left: threading.Event) -> None:
    try:
        while not store.check(["failure"]):
            if left.wait(_POLL):
                return
        message, status = json.loads(store.get("failure"))
    except distributed.DistError:
        message, status = "The job's first node is gone.", 1
    if left.wait(_GRACE):  # this rank came upon the same mistake by itself
        return
    sys.stderr.write(f"functrain: {message}\n")
    sys.stderr.flush()
    with suppress(distributed.DistError):
        _farewell(store, size)
    os._exit(status)


def _farewell(store: distributed.Store, size: int) -> None:
    """Wait until every rank knows the cause, since torchrun kills the others as soon as one exits."""
    end = time.monotonic() + _LONGEST_FAREWELL
    store.add("told", 1)
    while store.add("told", 0) < size and time.monotonic() < end:
        time.sleep(_POLL / 10)
