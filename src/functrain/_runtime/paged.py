"""Paged leaves, which stay on disk. Like a sharded one, each is made `whole` for as long as its block is in use."""

import json
import os
import tempfile
import time
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import IO, Any, ClassVar

import optree
import torch
from torch import Tensor

from functrain._runtime import compat
from functrain._runtime.heap import trim_if_grown

aten = torch.ops.aten
_DEFERRED = (aten._to_copy.default, aten.index_select.default)
_SPOOL_BYTES = 1 << 30
_READ_ONLY = "A paged tensor cannot be written into. Make it whole with functrain.parallel.whole."
TYPES = {
    "F64": torch.float64,
    "I64": torch.int64,
    "F32": torch.float32,
    "I32": torch.int32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "I16": torch.int16,
    "F8_E4M3": torch.float8_e4m3fn,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
"""By their names in safetensors, the widest first."""


class Paged(Tensor):
    """A matrix that `read` makes anew each time. Entrywise operations wait until then, and any other reads it."""

    alive: ClassVar[int] = 0
    seconds: ClassVar[float] = 0.0
    """Spent on reading, which a timing of the model leaves out."""
    _make: Callable[[], Tensor]

    __torch_function__ = compat.no_torch_function  # type: ignore[assignment]

    @staticmethod
    def __new__(cls, make: Callable[[], Tensor], shape: Sequence[int], dtype: torch.dtype, device: Any) -> "Paged":
        leaf: Paged = compat.wrapper_subclass(cls, tuple(shape), dtype=dtype, device=device)
        leaf._make, Paged.alive = make, Paged.alive + 1
        weakref.finalize(leaf, _forget)
        return leaf

    def __init__(self, *arguments: Any) -> None:
        pass

    def read(self) -> Tensor:
        start, before = time.perf_counter(), Paged.seconds
        trim_if_grown()
        found = self._make().to(self.device).to(self.dtype)
        Paged.seconds = before + time.perf_counter() - start
        return found

    def __setitem__(self, *arguments: Any) -> None:
        raise RuntimeError(_READ_ONLY)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"<paged tensor of shape {tuple(self.shape)}>"

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func in (aten.detach.default, aten.alias.default, aten.clone.default):
            return Paged(args[0]._make, args[0].shape, args[0].dtype, args[0].device)
        if compat.writes_in_place(func) and isinstance(args[0], Paged):
            raise RuntimeError(_READ_ONLY)
        waits = (torch.Tag.pointwise in func.tags or func in _DEFERRED) and not compat.writes_in_place(func)
        if waits:  # the other operands may have changed by then
            args = optree.tree_map(lambda x: x.clone() if isinstance(x, Tensor) else x, args)

        def run() -> Any:
            own, options = read((args, kwargs or {}))
            return func(*own, **options)

        return deferred(run) if waits else run()


def _forget() -> None:
    Paged.alive -= 1


def is_paged(tree: Any) -> bool:
    """Whether any leaf stays on disk."""
    return bool(Paged.alive) and any(isinstance(leaf, Paged) for leaf in optree.tree_leaves(tree))


def read(tree: Any) -> Any:
    return optree.tree_map(lambda leaf: leaf.read() if isinstance(leaf, Paged) else leaf, tree)


def deferred(make: Callable[[], Any]) -> Any:
    """`make()`, as a paged leaf if it is a matrix. It runs once now, to tell its shape and to fail early."""
    found = make()
    matrix = isinstance(found, Tensor) and found.ndim >= 2 and not found.is_meta
    return Paged(make, found.shape, found.dtype, found.device) if matrix else found


class _File:
    """Open for as long as a leaf needs it, so that it outlives its name."""

    def __init__(self, stream: IO[bytes]) -> None:
        self.stream = stream
        weakref.finalize(self, stream.close)

    def tensor(self, start: int, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        found = torch.empty(tuple(shape), dtype=dtype)
        self.stream.seek(start)
        if self.stream.readinto(as_bytes(found)) != found.nbytes:  # type: ignore[attr-defined]
            raise OSError(f"{self.stream.name} was cut short while its weights were in use.")
        return found


def as_bytes(tensor: Tensor) -> Any:
    # A single entry counts as contiguous whatever its stride.
    return tensor.detach().cpu().contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy()


_spool: Callable[[], _File | None] = lambda: None  # noqa: E731


def page(tree: Any, device: torch.device | str | None = None) -> Any:
    """With each matrix moved to a nameless file in the temporary folder, and read to `device` when it is needed."""

    def out(leaf: Tensor) -> Tensor:
        global _spool
        if isinstance(leaf, Paged):
            return Paged(leaf._make, leaf.shape, leaf.dtype, device or leaf.device)
        if leaf.ndim < 2 or leaf.is_meta:
            return leaf.to(device)
        if (file := _spool()) is None or file.stream.seek(0, os.SEEK_END) > _SPOOL_BYTES:
            _spool = weakref.ref(file := _File(tempfile.TemporaryFile()))  # noqa: SIM115
        start = file.stream.seek(0, os.SEEK_END)
        file.stream.write(as_bytes(leaf))
        return Paged(partial(file.tensor, start, leaf.shape, leaf.dtype), leaf.shape, leaf.dtype, device or leaf.device)

    return optree.tree_map(out, tree)


def paged_file(path: Path, device: torch.device | str = "cpu") -> dict[str, Tensor]:
    """The tensors of a sound safetensors file. Its own library maps them, and what was read would stay resident."""
    file = _File(path.open("rb"))
    header = json.loads(file.stream.read(size := int.from_bytes(file.stream.read(8), "little")))
    header.pop("__metadata__", None)

    def leaf(entry: dict[str, Any]) -> Tensor:
        shape, dtype = entry["shape"], TYPES[entry["dtype"]]
        make = partial(file.tensor, 8 + size + entry["data_offsets"][0], shape, dtype)
        return Paged(make, shape, dtype, device) if len(shape) >= 2 else make().to(device)

    return {name: leaf(entry) for name, entry in header.items()}


def resident(params: dict[str, Tensor], most_bytes: float, dtype: torch.dtype | None = None) -> dict[str, Tensor]:
    """With paged leaves read until they take `most_bytes`: in `dtype`, or else in 16 bits where that loses nothing."""
    found = dict(params)
    for name, leaf in params.items():
        if isinstance(leaf, Paged) and leaf.is_floating_point() and most_bytes >= 2 * leaf.numel():
            own = leaf.read()
            narrow = own.to(dtype or torch.bfloat16)
            own = narrow if dtype or torch.equal(narrow.to(own.dtype), own) else own
            if own.nbytes <= most_bytes:
                found[name], most_bytes = own, most_bytes - own.nbytes
    return found
