"""This module keeps sums and averages of a metric over the steps."""

from typing import NamedTuple

import torch
from torch import Tensor

from functrain import tree
from functrain.tree import Tree


class Running(NamedTuple):
    """This holds a weighted sum of the values so far, and the sum of their weights."""

    total: Tensor
    weight: Tensor

    def add(self, value: Tensor, decay: float = 1.0) -> "Running":
        """Add a value if it is finite. With a decay below 1, `mean` is a bias-corrected exponential average."""
        added = Running(decay * self.total + value, decay * self.weight + 1)
        result: Running = tree.where(value.isfinite(), added, self)
        return result

    @property
    def mean(self) -> Tensor:
        return self.total / self.weight


def zero(params: Tree) -> Tensor:
    """Return an fp64 zero on the parameters' device."""
    return torch.zeros((), dtype=torch.float64, device=tree.leaves(params)[0].device)


def running(params: Tree) -> Running:
    """Return a sum of no values yet, on the parameters' device."""
    return Running(zero(params), zero(params))
