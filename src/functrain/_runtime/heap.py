"""When freed memory goes back to the kernel.

glibc hands large blocks back to the kernel as they are freed. Each step then faults its gradients and logits in again,
a page at a time, which can be a quarter of a step on a CPU. The peak is the same either way.
"""

import ctypes
import mmap
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import optree

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4  # from malloc.h
_KEEPING = {_TRIM_THRESHOLD: -1, _MMAP_MAX: 0}
# glibc cannot go back to adapting its thresholds, so they get the values that they adapt to.
_USUAL = {_TRIM_THRESHOLD: 1 << 26, _MMAP_THRESHOLD: 1 << 25, _MMAP_MAX: 65536}
_KEEPING_SMALL = _USUAL | {_TRIM_THRESHOLD: -1}
_GROWTH = 1 << 25  # bytes
_holders: list[bool] = []  # the `large` of each, since a loop may call something that keeps the heap too
_lowest = _furthest = 0


@contextmanager
def kept_heap(tensors: Any, *, large: bool = True) -> Iterator[None]:
    """For work on these `tensors`, if they are on a CPU. Without `large`, blocks of over 32 MB still go back.

    It does nothing if the user has tuned the allocator, through any `MALLOC_` variable or `GLIBC_TUNABLES`.
    """
    tuned = any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ)
    if tuned or not all(leaf.is_cpu for leaf in optree.tree_leaves(tensors)[:1]) or not (libc := _glibc()):
        yield
        return
    global _furthest
    _furthest = _furthest if _holders else libc.sbrk(0)
    _holders.append(large)
    _tune(libc)
    try:
        yield
    finally:
        _holders.remove(large)
        _tune(libc)
        if not _holders:
            libc.malloc_trim(0)


def _tune(libc: ctypes.CDLL) -> None:
    for setting in (_KEEPING if any(_holders) else _KEEPING_SMALL if _holders else _USUAL).items():
        libc.mallopt(*setting)


def trim_if_grown() -> None:
    """Hand back the heap's free pages, if the process has grown since its low point, or a kept heap beyond its end.

    What stays of the work on one leaf is small, but splits the freed block, which the next leaf then cannot use.
    """
    global _lowest, _furthest
    if not (libc := _glibc()):
        return
    if _holders:  # pages that the same work faults in again are no growth, so the heap's end counts
        if (end := libc.sbrk(0)) > _furthest + _GROWTH:
            libc.malloc_trim(0)
            _furthest = end
        return
    if (now := _resident()) > _lowest + _GROWTH:
        libc.malloc_trim(0)
        _lowest = _resident()
    _lowest = min(_lowest, now)


def _resident() -> int:
    return int(Path("/proc/self/statm").read_bytes().split()[1]) * mmap.PAGESIZE


@cache
def _glibc() -> ctypes.CDLL | None:
    if platform.libc_ver()[0] != "glibc":
        return None
    libc = ctypes.CDLL(None)
    libc.sbrk.argtypes, libc.sbrk.restype = [ctypes.c_ssize_t], ctypes.c_size_t
    return libc
