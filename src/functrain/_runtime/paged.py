"""A paged leaf stays on disk, and is read into memory only while the model's block that it belongs to is in use."""

import json
import math
import os
import tempfile
import time
import weakref
from collections.abc import Callable, Collection, Sequence
from functools import partial
from pathlib import Path
from typing import IO, Any, ClassVar

import optree
import torch
from torch import Tensor

from functrain._runtime import compat
from functrain._runtime.heap import trim_if_grown

aten = torch.ops.aten

TYPES = {
    "F64": torch.float64,
    "I64": torch.int64,
    "F32": torch.float32,
    "I32": torch.int32,
    "U32": torch.uint32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "I16": torch.int16,
    "F8_E4M3": torch.float8_e4m3fn,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
"""This maps safetensors' names of types to torch's types. The widest come first."""

_COPYING_OPERATORS = (aten.detach.default, aten.alias.default, aten.clone.default)
_DEFERRED_OPERATORS = (aten._to_copy.default, aten.index_select.default)
_SPOOL_BYTES = 1 << 30
_HEADER_LENGTH_BYTES = 8
_READ_ONLY = "A paged tensor cannot be written into. Make it whole with functrain.parallel.whole."


class Paged(Tensor):
    """A `Paged` is a matrix that holds no entries, only a function that makes them anew at each `read`.

    An entrywise operation, a cast or an `index_select` gives another paged matrix. Any other operation reads it.
    """

    alive: ClassVar[int] = 0
    """This counts the paged matrices that exist, so that a program without any need not search its trees."""
    seconds: ClassVar[float] = 0.0
    """This is the time spent on reading so far, which a timing of the model leaves out."""
    _make: Callable[[], Tensor]
    rows: Callable[[list[int]], Tensor] | None = None
    """If this is set, it reads only some rows. A lookup in a table of several GB then does not read all of that."""

    __torch_function__ = compat.no_torch_function  # type: ignore[assignment]

    @staticmethod
    def __new__(cls, make: Callable[[], Tensor], shape: Sequence[int], dtype: torch.dtype, device: Any) -> "Paged":
        leaf: Paged = compat.wrapper_subclass(cls, tuple(shape), dtype=dtype, device=device)
        leaf._make = make
        Paged.alive += 1
        weakref.finalize(leaf, _count_one_less)
        return leaf

    def __init__(self, *arguments: Any) -> None:
        pass

    def read(self) -> Tensor:
        """Return the matrix as a plain tensor."""
        start = time.perf_counter()
        seconds_before = Paged.seconds  # `_make` may read other paged leaves, whose time must not count twice.
        trim_if_grown()
        matrix = self._make().to(self.device).to(self.dtype)
        Paged.seconds = seconds_before + time.perf_counter() - start
        return matrix

    def like(self, device: Any) -> "Paged":
        """Return another leaf with the same entries, which are read to `device`."""
        leaf = Paged(self._make, self.shape, self.dtype, device)
        leaf.rows = self.rows
        return leaf

    def __setitem__(self, *arguments: Any) -> None:
        raise RuntimeError(_READ_ONLY)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"<paged tensor of shape {tuple(self.shape)}>"

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func in _COPYING_OPERATORS:
            return args[0].like(args[0].device)
        if func is aten.embedding.default and isinstance(args[0], Paged) and args[0].rows:
            table, ids = args[:2]
            distinct, places = ids.unique(return_inverse=True)
            return table.rows(distinct.tolist()).to(table.device, table.dtype)[places]

        in_place = compat.writes_in_place(func)
        if in_place and isinstance(args[0], Paged):
            raise RuntimeError(_READ_ONLY)

        can_wait = torch.Tag.pointwise in func.tags or func in _DEFERRED_OPERATORS
        if in_place or not can_wait:
            return _read_and_call(func, args, kwargs or {})
        # The other operands are copied, since they may have changed by the time that the result is read.
        args = optree.tree_map(lambda x: x.clone() if isinstance(x, Tensor) else x, args)
        return deferred(partial(_read_and_call, func, args, kwargs or {}))


def _count_one_less() -> None:
    Paged.alive -= 1


def _read_and_call(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    args, kwargs = read((args, kwargs))
    return func(*args, **kwargs)


def is_paged(tree: Any) -> bool:
    """Return whether any leaf stays on disk."""
    return Paged.alive > 0 and any(isinstance(leaf, Paged) for leaf in optree.tree_leaves(tree))


def read(tree: Any) -> Any:
    """Return `tree` with each paged leaf read from disk into a plain tensor."""
    if not is_paged(tree):
        return tree
    return optree.tree_map(lambda leaf: leaf.read() if isinstance(leaf, Paged) else leaf, tree)


def deferred(make: Callable[[], Any]) -> Any:
    """Return `make()`, or if that is a matrix, a paged leaf that calls `make` again at each read.

    `make` runs once now, to find the result's shape and to raise any error early.
    """
    result = make()
    if isinstance(result, Tensor) and result.ndim >= 2 and not result.is_meta:
        return Paged(make, result.shape, result.dtype, result.device)
    return result


def as_bytes(tensor: Tensor) -> Any:
    """Return a tensor's bytes as a flat numpy array, which shares the memory of a contiguous tensor on the CPU."""
    contiguous = tensor.detach().cpu().contiguous()
    # A single entry counts as contiguous whatever its stride, and a view as bytes needs a stride of 1.
    flat = contiguous.as_strided((tensor.numel(),), (1,))
    return flat.view(torch.uint8).numpy()


class _File:
    """A `_File` stays open for as long as a leaf refers to it, so the leaf can be read even if the file is deleted."""

    def __init__(self, stream: IO[bytes]) -> None:
        self.stream = stream
        weakref.finalize(self, stream.close)

    def read_tensor(self, offset: int, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        tensor = torch.empty(tuple(shape), dtype=dtype)
        self.stream.seek(offset)
        if self.stream.readinto(as_bytes(tensor)) != tensor.nbytes:  # type: ignore[attr-defined]
            raise OSError(f"{self.stream.name} was cut short while its weights were in use.")
        return tensor

    def paged(self, offset: int, shape: Sequence[int], dtype: torch.dtype, device: Any) -> Paged:
        def rows(places: list[int]) -> Tensor:
            if places and not 0 <= min(places) <= max(places) < shape[0]:
                raise IndexError(f"A table of {shape[0]} rows has no row {max(places)}.")
            row_bytes = math.prod(shape[1:]) * dtype.itemsize
            read = [self.read_tensor(offset + place * row_bytes, shape[1:], dtype) for place in places]
            return torch.stack(read) if read else torch.empty(0, *shape[1:], dtype=dtype)

        leaf = Paged(partial(self.read_tensor, offset, shape, dtype), shape, dtype, device)
        leaf.rows = rows
        return leaf


_latest_spool: weakref.ref[_File] | None = None
"""`page` appends to this temporary file. The reference is weak, so that the file goes away with its last leaf."""


def _spool_with_room() -> _File:
    """Return the latest temporary file, or a new one if that is full or gone."""
    global _latest_spool
    spool = _latest_spool() if _latest_spool else None
    if spool is None or spool.stream.seek(0, os.SEEK_END) > _SPOOL_BYTES:
        spool = _File(tempfile.TemporaryFile())  # noqa: SIM115
        _latest_spool = weakref.ref(spool)
    return spool


def page(tree: Any, device: torch.device | str | None = None) -> Any:
    """Move each matrix to a nameless file in the temporary folder. It is read to `device` whenever it is needed."""

    def page_leaf(leaf: Tensor) -> Tensor:
        if isinstance(leaf, Paged):
            return leaf.like(device or leaf.device)
        if leaf.ndim < 2 or leaf.is_meta:
            return leaf.to(device)
        spool = _spool_with_room()
        offset = spool.stream.seek(0, os.SEEK_END)
        spool.stream.write(as_bytes(leaf))
        return spool.paged(offset, leaf.shape, leaf.dtype, device or leaf.device)

    return optree.tree_map(page_leaf, tree)


def paged_file(path: Path, device: torch.device | str = "cpu") -> dict[str, Tensor]:
    """Return the tensors of a safetensors file, with its matrices paged. The caller must have validated the file.

    The safetensors library is of no use here: it maps the file into memory, so whatever was read would stay resident.
    """
    file = _File(path.open("rb"))
    header_length = int.from_bytes(file.stream.read(_HEADER_LENGTH_BYTES), "little")
    header = json.loads(file.stream.read(header_length))
    header.pop("__metadata__", None)
    data_start = _HEADER_LENGTH_BYTES + header_length

    tensors: dict[str, Tensor] = {}
    for name, entry in header.items():
        shape = entry["shape"]
        dtype = TYPES[entry["dtype"]]
        offset = data_start + entry["data_offsets"][0]
        if len(shape) >= 2:
            tensors[name] = file.paged(offset, shape, dtype, device)
        else:
            tensors[name] = file.read_tensor(offset, shape, dtype).to(device)
    return tensors


def resident(
    params: dict[str, Tensor], most_bytes: float, narrowable: Collection[str], dtype: torch.dtype | None = None
) -> dict[str, Tensor]:
    """Return `params` with as many paged leaves read into memory as fit in `most_bytes`.

    The `narrowable` ones are held in `dtype`. Without one, each is held in bfloat16 if that loses nothing.
    """
    result = dict(params)
    free_bytes = most_bytes
    for name, leaf in params.items():
        could_fit = free_bytes >= 2 * leaf.numel()
        if isinstance(leaf, Paged) and leaf.is_floating_point() and could_fit:
            matrix = _narrowed(leaf.read(), dtype) if name in narrowable else leaf.read()
            if matrix.nbytes <= free_bytes:
                result[name] = matrix
                free_bytes -= matrix.nbytes
    return result


def _narrowed(matrix: Tensor, dtype: torch.dtype | None) -> Tensor:
    if dtype is not None:
        return matrix.to(dtype)
    narrow = matrix.to(torch.bfloat16)
    return narrow if torch.equal(narrow.to(matrix.dtype), matrix) else matrix
