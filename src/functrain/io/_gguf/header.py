"""The `gguf` package's reader, made to refuse what a header claims and the file does not hold."""

from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf.gguf_reader import READER_SUPPORTED_VERSIONS
from numpy.typing import DTypeLike, NDArray

from functrain import limits


class UnknownFormatError(ValueError):
    """The file may be whole, and holds something that we cannot read, such as a fork's own type."""


class Reader(gguf.GGUFReader):
    """The package's own reads nothing past the end, and so goes on for as long as a list's length says."""

    def __init__(self, file: Path) -> None:
        with file.open("rb") as stream:
            start = stream.read(8)
        version = int.from_bytes(start[4:], "little")
        if len(start) == 8 and start[:4] == b"GGUF" and version not in READER_SUPPORTED_VERSIONS:
            is_swapped = int.from_bytes(start[4:], "big") in READER_SUPPORTED_VERSIONS
            raise UnknownFormatError("big-endian numbers" if is_swapped else f"the unknown GGUF version {version}")
        super().__init__(file)

    def _get(self, offset: int, dtype: DTypeLike, count: int = 1, override_order: Any = None) -> NDArray[Any]:
        ordered = np.dtype(dtype).newbyteorder(override_order or self.byte_order)
        if not 0 <= (size := ordered.itemsize * int(count)) <= len(self.data) - offset:
            raise ValueError(f"it has {len(self.data):,} bytes, and its header calls for {offset + size:,}")
        return np.frombuffer(self.data, ordered, int(count), offset)

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if int(raw_type) == gguf.GGUFValueType.ARRAY:
            if self._get(orig_offs, np.uint32).item() == gguf.GGUFValueType.ARRAY:
                raise ValueError("its header has a list of lists, which llama.cpp does not read either")
            _require_few(self._get(orig_offs + 4, np.uint64).item())
        return super()._get_field_parts(orig_offs, raw_type)

    def _build_tensor_info(self, offs: int, count: int) -> tuple[int, list[gguf.ReaderField]]:
        _require_few(int(count))
        end, fields = super()._build_tensor_info(offs, count)
        known = {member.value for member in gguf.GGMLQuantizationType}
        for field in fields:
            *_, type_number, _offset = field.parts
            if type_number.item() not in known:
                raise UnknownFormatError(f"the tensor {field.name} in the unknown type {type_number.item()}")
        return end, fields


def _require_few(count: int) -> None:
    if count > limits.GGUF_ITEMS:
        raise ValueError(f"its header claims a list of {count:,} items, and the limit is {limits.GGUF_ITEMS:,}")
