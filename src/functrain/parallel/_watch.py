"""One rank's failure ends all of them.

The failing rank writes the cause into the job's store. The others may be blocked in a collective call, so each has a
thread that polls the store, prints the cause and exits.
"""

import json
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from torch import distributed

from functrain.errors import InputError, first_line

_LISTENER_POLL_SECONDS = 0.1
_BARRIER_POLL_SECONDS = 0.01
_GRACE_SECONDS = 1.0
_LONGEST_WAIT_SECONDS = 10.0


@contextmanager
def watching(store: distributed.Store, rank: int, size: int) -> Iterator[None]:
    """Report an exception inside to the other ranks, and end this process if one of them reports one."""
    # Each use gets fresh keys. All ranks enter equally often, so they agree on the prefix.
    times_entered = store.add(f"entered/{rank}", 1)
    store = distributed.PrefixStore(f"watch/{times_entered}", store)
    stop_listening = threading.Event()
    threading.Thread(target=_listen, args=(store, size, stop_listening), daemon=True).start()
    try:
        yield
        # The first rank may be the store's host, so it stays until the others have finished. Adding 0 reads a counter.
        store.add("finished", 1)
        while rank == 0 and store.add("finished", 0) < size:
            time.sleep(_BARRIER_POLL_SECONDS)
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:
        stop_listening.set()
        with suppress(distributed.DistError):
            _report_failure(store, rank, error)
            _wait_until_all_know(store, size)
        raise
    finally:
        stop_listening.set()


def _report_failure(store: distributed.Store, rank: int, error: BaseException) -> None:
    """Store the message and the exit status for the other ranks, unless one of them has failed first."""
    if isinstance(error, InputError | OSError):
        cause = str(error)
        status = 2
    else:
        cause = f"{type(error).__name__}: {first_line(error)}"
        status = 1
    store.compare_set("failure", "", json.dumps([f"Rank {rank} stopped the job: {cause}", status]))


def _listen(store: distributed.Store, size: int, stop_listening: threading.Event) -> None:
    try:
        while not store.check(["failure"]):
            if stop_listening.wait(_LISTENER_POLL_SECONDS):
                return
        message, status = json.loads(store.get("failure"))
    except distributed.DistError:
        message = "The job's first node is gone."
        status = 1

    # Wait a moment: if this rank hits the same error, it should raise that itself, and not be ended from here.
    if stop_listening.wait(_GRACE_SECONDS):
        return
    sys.stderr.write(f"functrain: {message}\n")
    sys.stderr.flush()
    with suppress(distributed.DistError):
        _wait_until_all_know(store, size)
    os._exit(status)


def _wait_until_all_know(store: distributed.Store, size: int) -> None:
    """Wait until every rank knows the cause, since torchrun kills the others as soon as one exits."""
    deadline = time.monotonic() + _LONGEST_WAIT_SECONDS
    store.add("told", 1)
    while store.add("told", 0) < size and time.monotonic() < deadline:
        time.sleep(_BARRIER_POLL_SECONDS)
