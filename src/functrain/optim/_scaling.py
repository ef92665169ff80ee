"""These transforms rescale or shift an update: they clip it, add weight decay, and apply the learning rate."""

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
    """Choose the leaves of rank 2 and more, which leaves out norm weights and biases."""
    return leaf.ndim >= 2


def every_leaf(name: str, leaf: Tensor) -> bool:
    """Choose all leaves."""
    return True


def clip_factor(norm: Tensor, limit: Scalar) -> Tensor:
    """Return min(1, limit / norm), with a finite derivative even where the norm is zero."""
    too_long = norm > limit
    return torch.where(too_long, limit / torch.where(too_long, norm, 1.0), 1.0)


def clip_by_norm(limit: Scalar) -> Transform:
    """Scale the whole tree down so that its L2 norm is at most `limit`."""

    def update(grads: Tree, state: Tree, params: Tree, *, step: Tensor, key: Key) -> tuple[Tree, Tree]:
        return tree.scale(clip_factor(tree.norm(grads), limit), grads), state

    return Transform(no_state, update, "clip")


def add_decay(rate: Scalar, where: LeafChoice = matrices) -> Transform:
    """Add `rate` times the parameter to the update, for the leaves that `where(name, leaf)` chooses."""

    def update(grads: Tree, state: Tree, params: Tree, *, step: Tensor, key: Key) -> tuple[Tree, Tree]:
        if not isinstance(rate, Tensor) and rate == 0:
            return grads, state
        chosen_params = {name: leaf for name, leaf in tree.named(params).items() if where(name, leaf)}
        grads_by_name = tree.named(grads)
        chosen_grads = {name: grads_by_name[name] for name in chosen_params}
        decayed = tree.axpy(rate, chosen_params, chosen_grads)
        return tree.map_named(lambda name, grad: decayed.get(name, grad), grads), state

    return Transform(no_state, update, "decay", leafwise=True)


class RateState(NamedTuple):
    lr: Tensor
    """This is the learning rate of the latest update, which the step reports."""


def scale_by_lr(lr: Scalar | Schedule) -> Transform:
    """Multiply the update by -lr. As a chain's last link, this turns a direction of ascent into a step of descent."""

    def init(params: Tree) -> RateState:
        return RateState(tree.leaves(params)[0].new_zeros((), dtype=torch.float64))

    def update(grads: Tree, state: RateState, params: Tree, *, step: Tensor, key: Key) -> tuple[Tree, Tree]:
        rate = schedules.value_at(lr, step)
        return tree.scale(-rate, grads), RateState(rate)

    return Transform(init, update, "rate", leafwise=True)
