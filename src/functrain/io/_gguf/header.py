"""The `gguf` package's reader, made to refuse what a header claims and the file does not hold."""

from typing import Any

import gguf
import numpy as np
from numpy.typing import DTypeLike, NDArray

from functrain import limits


class Reader(gguf.GGUFReader):
    """The package's own reads nothing past the end, and so goes on for as long as a list's length says."""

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
        return super()._build_tensor_info(offs, count)


def _require_few(count: int) -> None:
    if count > limits.GGUF_ITEMS:
        raise ValueError(f"its header claims a list of {count:,} items, and the limit is {limits.GGUF_ITEMS:,}")
