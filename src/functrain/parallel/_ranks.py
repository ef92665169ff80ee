"""Joining the processes that torchrun started."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import distributed

from functrain._runtime import compat
from functrain.errors import InputError
from functrain.parallel._watch import watching

_joined = False
_meshes: dict[str, Any] = {}


def size() -> int:
    """How many ranks work together: 1 outside `joined()`, whatever other use the program makes of torch.distributed."""
    return distributed.get_world_size() if _joined else 1


def rank() -> int:
    """This rank's number, from 0."""
    return distributed.get_rank() if _joined else 0


def local_rank() -> int:
    """This rank's number on its own node, and so that of its GPU."""
    return int(os.environ.get("LOCAL_RANK", 0)) if _joined else 0


@contextmanager
def joined() -> Iterator[None]:
    """Work together with the other processes of a torchrun job, or of a process group that is already set up.

    Tensors travel by gloo on a CPU and by NCCL on a GPU. An exception on one rank ends all of them, with its message.
    Only the first rank logs.
    """
    global _joined
    set_up = distributed.is_available() and distributed.is_initialized()
    if _joined or (distributed.get_world_size() if set_up else int(os.environ.get("WORLD_SIZE", 1))) == 1:
        yield
        return
    if not set_up:
        store, number, count = next(distributed.rendezvous("env://"))
        # torchrun keeps its store when it restarts the ranks, and when they join a second time.
        store = distributed.PrefixStore(f"functrain/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
        store = distributed.PrefixStore(str(store.add(f"joined/{number}", 1)), store)
        backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() and distributed.is_nccl_available() else "gloo"
        distributed.init_process_group(backend, store=store, rank=number, world_size=count)
    elif "cpu:" not in distributed.get_backend_config():
        raise InputError('The process group cannot send CPU tensors. Set it up with the backend "cpu:gloo,cuda:nccl".')
    else:
        store = compat.default_store()
    _joined = True
    logging.getLogger("functrain").addFilter(_on_first_rank)
    try:
        if local_rank() < torch.cuda.device_count():
            torch.cuda.set_device(local_rank())
        with watching(store, rank(), size()):
            yield
    finally:
        _joined = False
        _meshes.clear()
    if not set_up:  # not after a failure, when it could wait for a collective that will never finish
        distributed.destroy_process_group()


@contextmanager
def alone() -> Iterator[None]:
    """Act as one process, while the other ranks wait."""
    global _joined
    before, _joined = _joined, False
    try:
        yield
    finally:
        _joined = before


def _on_first_rank(record: logging.LogRecord) -> bool:
    return rank() == 0


def mesh(device_type: str) -> Any:
    if device_type not in _meshes:
        _meshes[device_type] = distributed.DeviceMesh.from_group(distributed.group.WORLD, device_type)  # type: ignore[arg-type]
    return _meshes[device_type]
