"""The whole state of training is one tree of tensors."""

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
    """The state holds all that a step reads and writes.

    Every leaf is a tensor, no two leaves share storage, and a part that is absent is `{}`.
    """

    step: Tensor
    """This counts the steps taken, skipped ones included."""
    skipped: Tensor
    key: Key
    """The run's key never changes. Each step folds its own number into it."""
    params: Tree
    buffers: Params
    opt: Tree
    masks: Masks
    probes: dict[str, Tree]

    def __repr__(self) -> str:
        return tree.short_repr(self)

    def averaged(self) -> "TrainState":
        """Return the state with the weights to evaluate and export: their average, if the optimizer keeps one."""
        offsets = tree.named(tree.find(self.opt, "to_average", {}))
        if not offsets:
            return self

        def average(name: str, param: Tensor) -> Tensor:
            if name not in offsets:
                return param
            if not self.masks:
                return param + offsets[name]
            # The optimizer averaged its updates before they were masked, so pruned weights must be kept at zero here.
            return torch.where(param == 0, param, param + offsets[name])

        def without_offset(name: str, leaf: Tensor) -> Tensor:
            return torch.zeros_like(leaf) if "to_average" in name.split("/") else leaf

        opt = tree.map_named(without_offset, self.opt)
        return self._replace(params=tree.map_named(average, self.params), opt=opt)


def require_state(state: object) -> None:
    """Raise unless `state` is a `TrainState`."""
    if not isinstance(state, TrainState):
        raise InputError(
            f"A TrainState is needed here, not a {type(state).__name__}. step.init(params) makes the first one, and a "
            "step returns (state, metrics)."
        )
