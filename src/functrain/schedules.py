"""A schedule is a function from the step, counted from 1, to a value.

Step t of a warm-up of U steps has t / U of the peak. The decay starts from the peak at step U + 1, and would reach
`end` one step after the last, so no step has a learning rate of zero.

>>> [linear(1.0, steps=6, warmup=2)(step).item() for step in range(1, 7)]
[0.5, 1.0, 1.0, 0.75, 0.5, 0.25]
"""

import math
from collections.abc import Callable
from typing import TypeAlias

import torch
from torch import Tensor

from functrain.tree import Scalar

__all__ = ["Schedule", "constant", "cosine", "hold", "linear"]

Schedule: TypeAlias = Callable[[Tensor], Scalar]


def constant(peak: Scalar, *, warmup: Scalar = 0) -> Schedule:
    """Stay at the peak from the end of the warm-up on."""
    return _warm_up_then(torch.ones_like, peak, steps=1, warmup=warmup, end=0.0)


def linear(peak: Scalar, steps: Scalar, *, warmup: Scalar = 0, end: Scalar = 0.0) -> Schedule:
    """Decay along a line: the value is end + (peak - end) (1 - d), where d is the share of the decay that is done."""
    return _warm_up_then(_linear_decay, peak, steps, warmup, end)


def cosine(peak: Scalar, steps: Scalar, *, warmup: Scalar = 0, end: Scalar = 0.0) -> Schedule:
    """Decay along half a cosine wave.

    The value is end + (peak - end) (1 + cos(pi d)) / 2, where d is the share of the decay that is done.
    """
    return _warm_up_then(_cosine_decay, peak, steps, warmup, end)


def hold(peak: Scalar, steps: Scalar, *, warmup: Scalar = 0, warmdown: Scalar, end: Scalar = 0.0) -> Schedule:
    """Stay at the peak until the last `warmdown` steps, and then decay along a line to `end`.

    If the warm-up reaches into those steps, the decay starts after it.
    """
    return _warm_up_then(_linear_decay, peak, steps, warmup, end, hold_until=steps - warmdown)


def _linear_decay(done: Tensor) -> Tensor:
    return 1 - done


def _cosine_decay(done: Tensor) -> Tensor:
    return (1 + torch.cos(math.pi * done)) / 2


def _warm_up_then(
    decay: Callable[[Tensor], Tensor], peak: Scalar, steps: Scalar, warmup: Scalar, end: Scalar, hold_until: Scalar = 0
) -> Schedule:
    def schedule(step: Tensor) -> Tensor:
        t = torch.as_tensor(step).double()
        decay_start = _larger(warmup, hold_until)
        decay_done = ((t - 1 - decay_start) / _larger(steps - decay_start, 1)).clamp(0, 1)
        warmup_done = (t / _larger(warmup, 1)).clamp(max=1)
        return warmup_done * (end + (peak - end) * decay(decay_done))

    return schedule


def _larger(a: Scalar, b: Scalar) -> Scalar:
    """Return `max(a, b)` without branching on a tensor's value. In a sweep, a number of steps may be a tensor."""
    if isinstance(a, Tensor):
        return a.clamp(min=b)
    if isinstance(b, Tensor):
        return b.clamp(min=a)
    return max(a, b)


def value_at(value: Scalar | Schedule, step: Tensor) -> Tensor:
    """Return the value of a number, a tensor or a schedule at `step`, as an fp64 tensor."""
    current = value(step) if callable(value) else value
    if isinstance(current, Tensor):
        return current.to(step.device, torch.float64)
    return torch.full_like(step, current, dtype=torch.float64)
