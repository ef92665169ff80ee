"""This module joins the processes that torchrun started, and tells each one its rank."""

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
    """Return how many ranks work together. Outside `joined()` it is 1, even if the program uses torch.distributed."""
    return distributed.get_world_size() if _joined else 1


def rank() -> int:
    """Return this rank's number, counted from 0."""
    return distributed.get_rank() if _joined else 0


def local_rank() -> int:
    """Return this rank's number on its own node, which is also the number of its GPU."""
    return int(os.environ.get("LOCAL_RANK", 0)) if _joined else 0


@contextmanager
def joined() -> Iterator[None]:
    """Work together with the other processes of a torchrun job, or of a process group that is already set up.

    Tensors travel by gloo on a CPU and by NCCL on a GPU. An exception on one rank ends all of them, with its message.
    Only the first rank logs.
    """
    global _joined
    group_exists = distributed.is_available() and distributed.is_initialized()
    world_size = distributed.get_world_size() if group_exists else int(os.environ.get("WORLD_SIZE", 1))
    if _joined or world_size == 1:
        yield
        return

    store = _store_of_existing_group() if group_exists else _start_process_group()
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
    # This is left out after a failure, when it could wait for a collective call that will never finish.
    if not group_exists:
        distributed.destroy_process_group()


def _start_process_group() -> distributed.Store:
    """Set up the default process group from torchrun's environment variables, and return its store."""
    store, this_rank, world_size = next(distributed.rendezvous("env://"))
    # torchrun keeps its store when it restarts the ranks, and when they join a second time. Each time needs fresh keys.
    restart_count = os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)
    store = distributed.PrefixStore(f"functrain/{restart_count}", store)
    join_count = store.add(f"joined/{this_rank}", 1)
    store = distributed.PrefixStore(str(join_count), store)

    has_nccl = torch.cuda.is_available() and distributed.is_nccl_available()
    backend = "cpu:gloo,cuda:nccl" if has_nccl else "gloo"
    distributed.init_process_group(backend, store=store, rank=this_rank, world_size=world_size)
    return store


def _store_of_existing_group() -> distributed.Store:
    if "cpu:" not in distributed.get_backend_config():
        raise InputError('The process group cannot send CPU tensors. Set it up with the backend "cpu:gloo,cuda:nccl".')
    store: distributed.Store = compat.default_store()
    return store


def _on_first_rank(record: logging.LogRecord) -> bool:
    return rank() == 0


@contextmanager
def alone() -> Iterator[None]:
    """Act as a single process, while the other ranks wait."""
    global _joined
    was_joined = _joined
    _joined = False
    try:
        yield
    finally:
        _joined = was_joined


def mesh(device_type: str) -> Any:
    """Return the one-dimensional device mesh of all ranks, over which leaves are sharded."""
    if device_type not in _meshes:
        _meshes[device_type] = distributed.DeviceMesh.from_group(distributed.group.WORLD, device_type)  # type: ignore[arg-type]
    return _meshes[device_type]
