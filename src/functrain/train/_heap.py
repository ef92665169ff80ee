"""Keeping one step's memory for the next.

glibc hands large blocks back to the kernel as they are freed. Each step then faults its gradients and logits in again,
a page at a time, which can be a quarter of a step on a CPU. The peak is the same either way.
"""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import torch

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4  # from malloc.h
_KEEPING = {_TRIM_THRESHOLD: -1, _MMAP_MAX: 0}
# glibc cannot go back to adapting its thresholds, so they get the values that they adapt to.
_USUAL = {_TRIM_THRESHOLD: 1 << 26, _MMAP_THRESHOLD: 1 << 25, _MMAP_MAX: 65536}


@contextmanager
def kept_heap(device: torch.device) -> Iterator[None]:
    """It does nothing if the user has tuned the allocator, through any `MALLOC_` variable or `GLIBC_TUNABLES`."""
    tuned = any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ)
    if tuned or device.type != "cpu" or platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    for setting in _KEEPING.items():
        libc.mallopt(*setting)
    try:
        yield
    finally:
        for setting in _USUAL.items():
            libc.mallopt(*setting)
        libc.malloc_trim(0)
