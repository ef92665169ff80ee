"""The one state tree."""

from typing import NamedTuple, TypeAlias

from torch import Tensor

from functrain.masks import Masks
from functrain.random import Key
from functrain.tree import Params, Tree

Metrics: TypeAlias = dict[str, Tensor]


class TrainState(NamedTuple):
    """All that a step reads and writes. Every leaf is a tensor, no two share storage, and absent is `{}`."""

    step: Tensor
    """Steps taken, skipped ones included."""
    skipped: Tensor
    key: Key
    """The run's key. It never changes: each step folds its number in."""
    params: Tree
    buffers: Params
    opt: Tree
    masks: Masks
    probes: dict[str, Tree]
