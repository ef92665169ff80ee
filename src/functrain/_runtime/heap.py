"""This module decides when freed memory goes back to the operating system.

glibc hands large blocks back as they are freed. Each step then faults its gradients and logits in again, a page at a
time, which can take a quarter of a step on a CPU. Keeping the blocks avoids that, and the peak is the same either way.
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

# These are the numbers of `mallopt`'s parameters in malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_MMAP_MAX = -4

# Once tuned, glibc no longer adapts its thresholds. So the usual settings are the values that it would adapt them to.
_USUAL_SETTINGS = {_M_TRIM_THRESHOLD: 1 << 26, _M_MMAP_THRESHOLD: 1 << 25, _M_MMAP_MAX: 65536}
_KEEP_SMALL_BLOCKS = _USUAL_SETTINGS | {_M_TRIM_THRESHOLD: -1}
_KEEP_ALL_BLOCKS = {_M_TRIM_THRESHOLD: -1, _M_MMAP_MAX: 0}

_ALLOWED_GROWTH_BYTES = 1 << 25

_open_contexts: list[bool] = []
"""This lists the `large` argument of each open `kept_heap` context.

The contexts nest when a training loop calls a function that opens its own.
"""
_lowest_resident_bytes = 0
_heap_end_at_last_trim = 0


@contextmanager
def kept_heap(tensors: Any, *, large: bool = True) -> Iterator[None]:
    """Keep freed memory in the process during work on these `tensors`, if they are on a CPU.

    Without `large`, blocks of over 32 MB still go back. Nothing changes if the user has tuned the allocator, through
    any `MALLOC_` variable or `GLIBC_TUNABLES`.
    """
    global _heap_end_at_last_trim
    tuned_by_user = any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ)
    libc = _glibc()
    if tuned_by_user or not _is_on_cpu(tensors) or libc is None:
        yield
        return

    if not _open_contexts:
        _heap_end_at_last_trim = libc.sbrk(0)
    _open_contexts.append(large)
    _apply_settings(libc)
    try:
        yield
    finally:
        _open_contexts.remove(large)
        _apply_settings(libc)
        if not _open_contexts:
            libc.malloc_trim(0)


def _is_on_cpu(tensors: Any) -> bool:
    leaves = optree.tree_leaves(tensors)
    return not leaves or bool(leaves[0].is_cpu)


def _apply_settings(libc: ctypes.CDLL) -> None:
    """Tune the allocator to keep as much as any open context asks for."""
    if any(_open_contexts):
        settings = _KEEP_ALL_BLOCKS
    elif _open_contexts:
        settings = _KEEP_SMALL_BLOCKS
    else:
        settings = _USUAL_SETTINGS
    for parameter, value in settings.items():
        libc.mallopt(parameter, value)


def trim_if_grown() -> None:
    """Hand back the heap's free pages if the process has grown.

    Processing one leaf leaves small allocations behind, which fragment the large block that was freed afterwards. The
    next leaf cannot reuse that block, so without trimming the process would grow with each leaf.
    """
    global _lowest_resident_bytes, _heap_end_at_last_trim
    libc = _glibc()
    if libc is None:
        return

    if _open_contexts:
        # Resident memory also rises when the same work faults its pages in again, so here only the heap's end counts.
        heap_end = libc.sbrk(0)
        if heap_end > _heap_end_at_last_trim + _ALLOWED_GROWTH_BYTES:
            libc.malloc_trim(0)
            _heap_end_at_last_trim = heap_end
        return

    resident_bytes = _resident_bytes()
    if resident_bytes > _lowest_resident_bytes + _ALLOWED_GROWTH_BYTES:
        libc.malloc_trim(0)
        _lowest_resident_bytes = _resident_bytes()
    _lowest_resident_bytes = min(_lowest_resident_bytes, resident_bytes)


def _resident_bytes() -> int:
    resident_pages = int(Path("/proc/self/statm").read_bytes().split()[1])
    return resident_pages * mmap.PAGESIZE


@cache
def _glibc() -> ctypes.CDLL | None:
    """Return the C library, or None if it is not glibc."""
    if platform.libc_ver()[0] != "glibc":
        return None
    libc = ctypes.CDLL(None)
    libc.sbrk.argtypes = [ctypes.c_ssize_t]
    libc.sbrk.restype = ctypes.c_size_t
    return libc
