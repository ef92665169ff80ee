"""Transforms that rescale or shift an update: clipping, weight decay and the learning rate."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from functrain import schedules, tree
from functrain.optim._transform import Transform, no_state
from functrain.random import Key
from functrain.schedules import Schedule
from functrain.tree import Scalar, Tree

LeafChoice: TypeAlias = Callable[[str, Tensor], bool]


def matrices(name: str, leaf: Tensor) -> bool:
    """Choose the leaves of rank 2 and more: no gains and no biases."""
    return leaf.ndim >= 2


def every_leaf(name: str, leaf: Tensor) -> bool:
    """Choose all leaves."""
    return True


def clip_factor(norm: Tensor, limit: Scalar) -> Tensor:
    """min(1, limit / norm)"""
    over = norm > limit
    return torch.where(over, limit / torch.where(over, norm, 1.0), 1.0)


def clip_by_norm(limit: Scalar) -> Transform:
    """Scale the whole tree down so that its L2 norm is at most `limit`."""

    def update(grads: Tree, state: Tree, params: Tree, *, step: Tensor, key: Key) -> tuple[Tree, Tree]:
        return tree.scale(clip_factor(tree.norm(grads), limit), grads), state

    return Transform(no_state, update, "clip")


def add_decay(rate: Scalar, where: LeafChoice = matrices) -> Transform:
    """u + rate x, on the leaves that `where(name, leaf)` chooses."""

    def update(grads: Tree, state: Tree, params: Tree, *, step: Tensor, key: Key) -> tuple[Tree, Tree]:
        if not isinstance(rate, Tensor) and rate == 0:
            return grads, state
        chosen, before = {name: x for name, x in tree.named(params).items() if where(name, x)}, tree.named(grads)
        decayed = tree.axpy(rate, chosen, {name: before[name] for name in chosen})
        return tree.map_named(decayed.get, grads), state

    return Transform(no_state, update, "decay", leafwise=True)


class RateState(NamedTuple):
    lr: Tensor
    """The learning rate of the latest update, which the step reports."""


def scale_by_lr(lr: Scalar | Schedule) -> Transform:
    """-lr u: the last link of a chain, which turns a direction of ascent into a step of descent."""

    def init(params: Tree) -> RateState:
        return RateState(tree.leaves(params)[0].new_zeros((), dtype=torch.float64))

    def update(grads: Tree, state: RateState, params: Tree, *, step: Tensor, key: Key) -> tuple[Tree, Tree]:
        rate = schedules.value_at(lr, step)
        return tree.scale(-rate, grads), RateState(rate)

    return Transform(init, update, "rate", leafwise=True)
