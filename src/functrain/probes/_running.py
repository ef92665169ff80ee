"""Sums and averages of a metric over steps."""

from typing import NamedTuple

import torch
from torch import Tensor

from functrain import tree
from functrain.tree import Tree


class Running(NamedTuple):
    total: Tensor
    weight: Tensor

    def add(self, value: Tensor, decay: float = 1.0) -> "Running":
        """With a decay below 1, `mean` is a bias-corrected exponential average. A non-finite value is left out."""
        added = Running(decay * self.total + value, decay * self.weight + 1)
        kept: Running = tree.where(value.isfinite(), added, self)
        return kept

    @property
    def mean(self) -> Tensor:
        return self.total / self.weight


def zero(params: Tree) -> Tensor:
    return torch.zeros((), dtype=torch.float64, device=tree.leaves(params)[0].device)


def running(params: Tree) -> Running:
    return Running(zero(params), zero(params))
