"""Removing single weights. Everything here maps parameters and masks to new ones, with exact counts."""

from functrain.sparse._connectome import (
    MAGNITUDE,
    Wiring,
    dense_embeddings,
    from_values,
    keep_largest,
    random_wiring,
    shuffled_signs,
    to_signs,
)
from functrain.sparse._pattern import Pattern, find_pattern
from functrain.sparse._select import prune_smallest

__all__ = [
    "MAGNITUDE", "Pattern", "Wiring", "dense_embeddings", "find_pattern", "from_values", "keep_largest",
    "prune_smallest", "random_wiring", "shuffled_signs", "to_signs",
]  # fmt: skip
