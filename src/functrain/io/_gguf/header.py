"""A GGUF file's header has its metadata, and the name, shape, type and place of each tensor.

`gguf.GGUFReader` believes every length that a header claims, so a damaged file can make it fill the memory. This reader
checks each length against the file first. The `gguf` package still defines the types, and dequantizes the tensors.
"""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
from gguf.gguf_reader import READER_SUPPORTED_VERSIONS
from numpy.typing import NDArray

from functrain import limits

_MOST_DIMENSIONS = 4  # No tensor in ggml has more.


class UnknownFormatError(ValueError):
    """The file may be whole, and holds something that functrain cannot read, such as a fork's own type."""


class StoredTensor(NamedTuple):
    type: gguf.GGMLQuantizationType
    shape: tuple[int, ...]
    """It is in PyTorch's order, which is the reverse of the file's."""
    data: NDArray[np.uint8]
    """These are the bytes of each row, mapped from the file."""

    @property
    def type_name(self) -> str:
        return str(self.type.name.lower())


def read_header(file: Path) -> tuple[dict[str, gguf.GGUFValue], dict[str, StoredTensor]]:
    """Return the file's typed metadata and its tensors, each by name. A damaged header is a `ValueError`."""
    reader = _Reader(np.memmap(file, mode="r").data)
    if bytes(reader.take(4)) != b"GGUF":
        raise ValueError("it does not start with GGUF's magic number")
    _require_known_version(reader.take(4))
    tensor_count = reader.count()
    field_count = reader.count()
    fields = reader.named(field_count, lambda _: reader.value(reader.value_type()))
    layouts = reader.named(tensor_count, reader.tensor_layout)

    alignment_field = fields.get(gguf.Keys.General.ALIGNMENT)
    alignment = alignment_field.value if alignment_field else gguf.GGUF_DEFAULT_ALIGNMENT
    if type(alignment) is not int or alignment <= 0 or alignment.bit_count() != 1:
        raise ValueError("its alignment is not a power of two")
    data_start = gguf.GGUFWriter.ggml_pad(reader.position, alignment)

    tensors = {}
    for name, (tensor_type, shape, offset) in layouts.items():
        byte_shape = gguf.quant_shape_to_byte_shape(shape, tensor_type)
        reader.position = data_start + offset
        data = np.frombuffer(reader.take(math.prod(byte_shape)), np.uint8)
        tensors[name] = StoredTensor(tensor_type, shape, data.reshape(byte_shape))
    return fields, tensors


def _require_known_version(stored: memoryview) -> None:
    version = int.from_bytes(stored, "little")
    if version in READER_SUPPORTED_VERSIONS:
        return
    is_swapped = int.from_bytes(stored, "big") in READER_SUPPORTED_VERSIONS
    raise UnknownFormatError("big-endian numbers" if is_swapped else f"the unknown GGUF version {version}")


class _Reader:
    """It reads a file's values one after another, and never past the end."""

    def __init__(self, content: memoryview) -> None:
        self._content = content
        self.position = 0

    def take(self, size: int) -> memoryview:
        start = self.position
        self.position += size
        if self.position > len(self._content):
            raise ValueError(f"it has {len(self._content):,} bytes, and its header calls for {self.position:,}")
        return self._content[start : self.position]

    def integer(self, size: int) -> int:
        return int.from_bytes(self.take(size), "little")

    def string(self) -> str:
        return str(self.take(self.integer(8)), "utf-8")

    def count(self) -> int:
        """Read the length of a list."""
        count = self.integer(8)
        if count > limits.GGUF_ITEMS:
            raise ValueError(f"its header claims a list of {count:,} items, and the limit is {limits.GGUF_ITEMS:,}")
        return count

    def named(self, count: int, read_entry: Callable[[str], Any]) -> dict[str, Any]:
        """Read `count` entries, each of which follows its name."""
        entries = {}
        for _ in range(count):
            name = self.string()
            if name in entries:
                raise ValueError(f"its header has {name[:80]!r} twice")
            entries[name] = read_entry(name)
        return entries

    def value_type(self) -> gguf.GGUFValueType:
        return gguf.GGUFValueType(self.integer(4))

    def value(self, value_type: gguf.GGUFValueType) -> gguf.GGUFValue:
        if value_type != gguf.GGUFValueType.ARRAY:
            return gguf.GGUFValue(self._items(value_type, 1)[0], value_type)
        item_type = self.value_type()
        if item_type == gguf.GGUFValueType.ARRAY:
            raise ValueError("its header has a list of lists, which llama.cpp does not read either")
        return gguf.GGUFValue(self._items(item_type, self.count()), value_type, item_type)

    def _items(self, item_type: gguf.GGUFValueType, count: int) -> list[Any]:
        if item_type == gguf.GGUFValueType.STRING:
            return [self.string() for _ in range(count)]
        dtype = np.dtype(gguf.GGUFReader.gguf_scalar_to_np[item_type]).newbyteorder("<")
        return list(np.frombuffer(self.take(count * dtype.itemsize), dtype).tolist())

    def tensor_layout(self, name: str) -> tuple[gguf.GGMLQuantizationType, tuple[int, ...], int]:
        """Read a tensor's type, its shape, and where it starts among the tensors' data."""
        dimensions = self.integer(4)
        if not 1 <= dimensions <= _MOST_DIMENSIONS:
            raise ValueError(f"its header gives a tensor {dimensions:,} dimensions")
        sizes = [self.integer(8) for _ in range(dimensions)]
        type_number = self.integer(4)
        offset = self.integer(8)
        try:
            return gguf.GGMLQuantizationType(type_number), tuple(reversed(sizes)), offset
        except ValueError:
            raise UnknownFormatError(f"the tensor {name} in the unknown type {type_number}") from None
