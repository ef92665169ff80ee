"""Adafactor (Shazeer and Stern, 2018): a second moment that is factored into rows and columns."""

from typing import NamedTuple

import torch
from torch import Tensor

from functrain import parallel, schedules, tree
from functrain.optim._moments import no_updates
from functrain.optim._scaling import LeafChoice, add_decay, matrices, scale_by_lr
from functrain.optim._transform import Transform, chain
from functrain.random import Key
from functrain.schedules import Schedule
from functrain.tree import Params, Scalar, Tree


class AdafactorState(NamedTuple):
    updates: Tensor
    rows: Params
    columns: Params
    entries: Params
    """Of the leaves that are no matrices."""

    @staticmethod
    def axes() -> dict[str, tuple[object, ...]]:
        return {"rows": (..., -2, None), "columns": (..., None, -1)}


def adafactor(
    lr: Scalar | Schedule = 0.01,
    *,
    power: Scalar = 0.8,
    floor: Scalar = 1e-3,
    clip: Scalar = 1.0,
    weight_decay: Scalar = 0.0,
    decay: LeafChoice = matrices,
) -> Transform:
    """`torch.optim.Adafactor`: Delta = -min(lr, t^-0.5) max(floor, RMS(x)) u - lr weight_decay x.

    u is g / sqrt(v), scaled down to an RMS of at most `clip`. v averages g^2 with the decay 1 - t^-power, and is
    factored over a leaf's last two dimensions. `lr` is relative to the size of the weights.
    """

    def init(params: Tree) -> AdafactorState:
        named = tree.named(params)

        def zeros(dim: int) -> Params:
            return {
                k: parallel.on_whole(lambda x: torch.zeros_like(x.narrow(dim, 0, 1)), x)
                for k, x in named.items()
                if x.ndim > 1
            }

        small = {name: torch.zeros_like(x) for name, x in named.items() if x.ndim < 2}
        return AdafactorState(no_updates(params), zeros(-1), zeros(-2), small)

    def update(grads: Tree, state: AdafactorState, params: Tree, *, step: Tensor, key: Key) -> tuple[Tree, Tree]:
        new = AdafactorState(state.updates + 1, {}, {}, {})
        t, rate = new.updates.double(), schedules.value_at(lr, step)
        share, limit = t**-power, 1 / (rate * t.sqrt()).clamp(min=1)

        def one(name: str, sharded: Tensor, x: Tensor) -> Tree:
            g, x, tiny = parallel.whole(sharded), parallel.whole(x), torch.finfo(x.dtype).eps
            if name in state.entries:
                v = new.entries[name] = tree.lerp(state.entries[name], g.square(), share)
            else:
                means = tuple(g.square().mean(dim, keepdim=True) for dim in (-1, -2))
                rows, columns = tree.lerp(parallel.whole((state.rows[name], state.columns[name])), means, share)
                new.rows[name], new.columns[name] = parallel.like((rows, columns), sharded)
                v = rows * columns / rows.mean(-2, keepdim=True).clamp(min=tiny)
            u = g * v.clamp(min=tiny**2).rsqrt()
            size = _rms(x).clamp(min=floor) * limit / (_rms(u) / clip).clamp(min=1)
            return parallel.like(tree.scale(size, u), sharded)

        return tree.map_named(one, grads, params), new

    scaled = Transform(init, update, "adafactor", leafwise=True)
    return chain(scaled, add_decay(weight_decay, decay), scale_by_lr(lr), name="adafactor")


def _rms(x: Tensor) -> Tensor:
    return torch.div(tree.norm(x), x.numel() ** 0.5)
