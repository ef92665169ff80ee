"""Tensors are stored in safetensors files: a model's weights in shards, and a state in a part for each rank."""

import errno
import json
import os
import re
import warnings
from collections.abc import Collection, Iterable
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from functrain import parallel
from functrain._files import write_json
from functrain._runtime.paged import TYPES, as_bytes, is_paged, paged_file
from functrain.errors import first_line
from functrain.models._bundle import placer
from functrain.parallel._shards import from_own, own_span
from functrain.tree import Params

STATE = "state.safetensors"
_PART = 1 << 26  # bytes. torch.distributed.checkpoint copies a whole file in memory before it writes.


@parallel.once
def write_tensors(file: Path, tensors: Params, metadata: dict[str, str] | None = None) -> None:
    if is_paged(tensors):
        return _write_one_by_one(file, tensors, metadata)
    try:
        save_file({name: leaf.detach().cpu().contiguous() for name, leaf in tensors.items()}, file, metadata)
    except SafetensorError as error:
        # safetensors has the system's error number only in its message, and a full disk is known by that number.
        if match := re.search(r"os error (\d+)", str(error)):
            number = int(match[1])
            raise OSError(number, os.strerror(number), str(file)) from error
        raise OSError(errno.EIO, first_line(error), str(file)) from error


def _write_one_by_one(file: Path, tensors: Params, metadata: dict[str, str] | None) -> None:
    """Write a safetensors file one tensor at a time, since the library's writer needs all tensors in memory.

    The widest types go first, so that each tensor is aligned.
    """
    types = {dtype: name for name, dtype in TYPES.items()}
    ordered = sorted(tensors.items(), key=lambda item: -item[1].itemsize)
    bounds = pairwise(accumulate((leaf.nbytes for _, leaf in ordered), initial=0))
    entries: dict[str, Any] = {
        name: {"dtype": types[leaf.dtype], "shape": leaf.shape, "data_offsets": offsets}
        for (name, leaf), offsets in zip(ordered, bounds, strict=True)
    }
    if metadata:
        entries["__metadata__"] = metadata
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    with file.open("wb") as stream:
        stream.write(len(header).to_bytes(8, "little") + header)
        for _, leaf in ordered:
            stream.write(as_bytes(parallel.whole(leaf)))


def write_weights(folder: Path, tensors: Iterable[tuple[str, Tensor]], shard_bytes: int, framework: str = "pt") -> None:
    """Write `model.safetensors`, or shards with their index. Only the first rank holds tensors, one shard's at most."""
    shards: list[dict[str, int]] = [{}]  # Each has the size of each of its tensors.
    held: Params = {}
    for name, tensor in tensors:
        if shards[-1] and sum(shards[-1].values()) + tensor.nbytes > shard_bytes:
            write_tensors(folder / f".{len(shards)}", held, {"format": framework})
            shards.append({})
            held = {}
        shards[-1][name] = tensor.nbytes
        if parallel.rank() == 0:
            held[name] = tensor
    write_tensors(folder / f".{len(shards)}", held, {"format": framework})
    _name_shards(folder, shards)


@parallel.once
def _name_shards(folder: Path, shards: list[dict[str, int]]) -> None:
    """Give the shards their final names, and write their index.

    A name includes the number of shards, which is known only once all are written.
    """
    files: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        file = f"model-{number:05d}-of-{len(shards):05d}.safetensors" if len(shards) > 1 else "model.safetensors"
        (folder / f".{number}").rename(folder / file)
        files |= dict.fromkeys(shard, file)
    if len(shards) > 1:
        size = sum(sum(shard.values()) for shard in shards)
        write_json(folder / "model.safetensors.index.json", {"metadata": {"total_size": size}, "weight_map": files})


def write_state(folder: Path, tensors: Params) -> None:
    """Write a state's tensors.

    A single process writes one file. With several ranks, each writes its own parts of the tensors, and a file's header
    says where each part belongs.
    """
    if parallel.size() == 1:
        write_tensors(folder / STATE, tensors)
        return
    from torch.distributed import checkpoint

    ends = accumulate(leaf.nbytes // parallel.size() for leaf in tensors.values())
    parts = {name: 1 + end // _PART for name, end in zip(tensors, ends, strict=True)}
    writer = checkpoint.HuggingFaceStorageWriter(str(folder), parts, save_distributed=True)
    try:
        checkpoint.save({name: leaf.detach().contiguous() for name, leaf in tensors.items()}, storage_writer=writer)
    except checkpoint.CheckpointException as error:  # It is no `Exception`, and wraps the cause on each rank.
        cause, _ = next(iter(error.failures.values()))
        raise cause from None


def read_state(
    folder: Path, names: Collection[str], device: torch.device | str, shard: bool, paged: bool = False
) -> Params:
    """Read these tensors, however many ranks wrote them. With `shard`, each rank reads only its own rows."""
    if paged and (folder / STATE).exists():
        on_disk = paged_file(folder / STATE, device)
        return {name: on_disk[name] for name in names}
    if (folder / STATE).exists():
        mapped = load_file(folder / STATE)
        place = placer(device, shard)
        # Each is copied. A mapped tensor may be aligned another way, and that changes a matmul's last bits.
        return {name: place(mapped[name]).clone() for name in names}
    from torch.distributed import checkpoint

    def room_for(shape: torch.Size, dtype: torch.dtype) -> Tensor:
        if len(shape) < 2 or not shard or parallel.size() == 1:
            return torch.empty(shape, dtype=dtype, device=device)
        span = own_span(shape[0])
        return from_own(torch.empty(span.stop - span.start, *shape[1:], dtype=dtype, device=device), shape)

    reader = checkpoint.HuggingFaceStorageReader(str(folder))
    stored: dict[str, Any] = reader.read_metadata().state_dict_metadata
    tensors = {name: room_for(stored[name].size, stored[name].properties.dtype) for name in names}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is")
        checkpoint.load(tensors, storage_reader=reader, no_dist=True)
    return tensors
