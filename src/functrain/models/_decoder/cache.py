"""Keys and values that generation has already computed."""

from typing import Any

import torch
from torch import Tensor


class Cache:
    """A KV cache has room for `capacity` tokens in each row. Row r starts with `padding[r]` masked padding tokens."""

    def __init__(self, padding: Tensor, capacity: int) -> None:
        self.padding = padding
        self.capacity = capacity
        self.length = 0
        self.padded = bool(padding.any())
        self._layers: dict[str, Tensor] = {}  # (keys or values, row, head, time, head_dim)
        self.states: dict[str, Any] = {}
        """Any other model than the decoder keeps its own caches here. Each has transformers' method `reorder_cache`."""

    def add(self, layer: str, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Add keys and values in place, and return all of the layer's, as (row, time, head, head_dim)."""
        rows, time, heads, size = k.shape
        if layer not in self._layers:
            self._layers[layer] = k.new_empty(2, rows, heads, self.capacity, size)
        keys, values = self._layers[layer][:, :, :, : self.length + time].transpose(2, 3)
        keys[:, self.length :] = k
        values[:, self.length :] = v
        return keys, values

    def select(self, rows: Tensor) -> None:
        """Keep these rows, which may repeat."""
        self.padding = self.padding[rows]
        self._reorder_states(rows)
        for layer, old in self._layers.items():
            self._layers[layer] = old.new_empty(2, len(rows), *old.shape[2:])
            self._layers[layer][:, :, :, : self.length] = old[:, rows, :, : self.length]

    def reorder(self, rows: Tensor, since: int) -> None:
        """Replace each row i with row `rows[i]`, in place. Unlike `select`, this cannot change the number of rows.

        Only the positions from `since` on are copied, so both rows must already be equal before that position.
        """
        self._reorder_states(rows)
        for stored in self._layers.values():
            stored[:, :, :, since : self.length] = stored[:, rows, :, since : self.length]

    def _reorder_states(self, rows: Tensor) -> None:
        for state in self.states.values():
            state.reorder_cache(rows)

    def positions(self, time: int) -> Tensor:
        """Return the positions of the next `time` tokens in each row, which are negative in the padding."""
        return torch.arange(self.length, self.length + time, device=self.padding.device) - self.padding[:, None]


class History:
    """A model with no KV cache keeps the tokens so far, and runs on all of them again."""

    def __init__(self, rows: int, like: Tensor) -> None:
        self.tokens = like.new_empty(rows, 0)

    def reorder_cache(self, rows: Tensor) -> None:
        self.tokens = self.tokens[rows]
