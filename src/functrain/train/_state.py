"""The one state tree."""

from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from functrain import tree
from functrain.errors import InputError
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

    def __repr__(self) -> str:
        return tree.short_repr(self)

    def averaged(self) -> "TrainState":
        """With the weights to evaluate and export: their average if the optimizer keeps one, and else themselves."""
        offsets = tree.named(tree.find(self.opt, "to_average", {}))
        if not offsets:
            return self

        def moved(name: str, x: Tensor) -> Tensor:
            if name not in offsets:
                return x
            # The optimizer saw its update before the masks did.
            return torch.where(x == 0, x, x + offsets[name]) if self.masks else x + offsets[name]

        opt = tree.map_named(lambda name, x: torch.zeros_like(x) if "to_average" in name.split("/") else x, self.opt)
        return self._replace(params=tree.map_named(moved, self.params), opt=opt)


def require_state(state: object) -> None:
    if not isinstance(state, TrainState):
        raise InputError(
            f"A TrainState is needed here, not a {type(state).__name__}. step.init(params) makes the first one, and a "
            "step returns (state, metrics)."
        )
