"""Each rank runs the same program in a process of its own. This package sums and shards tensors over the ranks.

Inside `with joined():` every rank is given the same batches, and works on its own rows of them. In one process each
function here leaves its argument as it is, so a script runs unchanged with and without torchrun.

>>> with joined():
...     size(), total({"x": torch.ones(1)})
(1, {'x': tensor([1.])})
"""

from functrain.parallel._ranks import joined, local_rank, rank, size
from functrain.parallel._shards import is_sharded, local, shard
from functrain.parallel._together import from_each, from_first, once, require_divisible, require_same, total
from functrain.parallel._whole import like, on_whole, whole

__all__ = [
    "from_each",
    "from_first",
    "is_sharded",
    "joined",
    "like",
    "local",
    "local_rank",
    "on_whole",
    "once",
    "rank",
    "require_divisible",
    "require_same",
    "shard",
    "size",
    "total",
    "whole",
]
