"""Adafactor (Shazeer and Stern, 2018) saves memory by factoring the second moment into rows and columns."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from functrain import parallel, schedules, tree
from functrain.optim._moments import zero_count
from functrain.optim._scaling import LeafChoice, add_decay, matrices, scale_by_lr
from functrain.optim._transform import Transform, chain
from functrain.random import Key
from functrain.schedules import Schedule
from functrain.tree import Params, Scalar, Tree


class AdafactorState(NamedTuple):
    updates: Tensor
    """This counts the updates so far."""
    rows: Params
    """For each matrix, this holds the second moment's mean in each row."""
    columns: Params
    """For each matrix, this holds the second moment's mean in each column."""
    entries: Params
    """For each vector or scalar, this holds the whole second moment."""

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
    """Adafactor keeps only the row and column means of each matrix's second moment, as `torch.optim.Adafactor` does.

        v <- v + t^-power (g^2 - v), factored over a leaf's last two dimensions
        u = g / sqrt(v), scaled down to an RMS of at most clip
        Delta = -min(lr, t^-0.5) max(floor, RMS(x)) u - lr weight_decay x

    - `lr` is the learning rate, relative to the size of the weights.
    - `power` sets how fast the second moment's memory grows with t.
    - `floor` is the least size that a leaf counts as having, so that a leaf of zeros can move.
    - `clip` is the largest RMS of u.
    - `weight_decay` applies to the leaves that `decay(name, leaf)` chooses.

    >>> step = ft.make_step(lambda x, batch, key: (x.square().sum(), 1), adafactor(0.1))
    >>> state, metrics = step(step.init(torch.tensor([2.0, -2.0])), {})
    >>> state.params
    tensor([ 1.8000, -1.8000])
    """
    scaled = _scale_by_adafactor(lr, power, floor, clip)
    return chain(scaled, add_decay(weight_decay, decay), scale_by_lr(lr), name="adafactor")


def _scale_by_adafactor(lr: Scalar | Schedule, power: Scalar, floor: Scalar, clip: Scalar) -> Transform:
    def init(params: Tree) -> AdafactorState:
        by_name = tree.named(params)
        factored = {name: leaf for name, leaf in by_name.items() if leaf.ndim >= 2}
        entries = {name: torch.zeros_like(leaf) for name, leaf in by_name.items() if name not in factored}
        return AdafactorState(
            updates=zero_count(params),
            rows=tree.map(partial(_zero_means, dim=-1), factored),
            columns=tree.map(partial(_zero_means, dim=-2), factored),
            entries=entries,
        )

    def update(grads: Tree, state: AdafactorState, params: Tree, *, step: Tensor, key: Key) -> tuple[Tree, Tree]:
        new_state = AdafactorState(state.updates + 1, rows={}, columns={}, entries={})
        t = new_state.updates.double()
        rate = schedules.value_at(lr, step)
        share_of_new = t**-power
        # A later link multiplies by lr, and lr times this is min(lr, t^-0.5).
        rate_cap = 1 / (rate * t.sqrt()).clamp(min=1)

        def update_leaf(name: str, stored_grad: Tensor, stored_param: Tensor) -> Tree:
            """Return the leaf's update, and put its second moment into `new_state`. The arguments may be sharded."""
            grad = parallel.whole(stored_grad)
            param = parallel.whole(stored_param)
            tiny = torch.finfo(param.dtype).eps

            if name in state.entries:
                second_moment = tree.lerp(state.entries[name], grad.square(), share_of_new)
                new_state.entries[name] = second_moment
            else:
                means = (grad.square().mean(-1, keepdim=True), grad.square().mean(-2, keepdim=True))
                old_means = parallel.whole((state.rows[name], state.columns[name]))
                rows, columns = tree.lerp(old_means, means, share_of_new)
                new_state.rows[name], new_state.columns[name] = parallel.like((rows, columns), stored_grad)
                second_moment = rows * columns / rows.mean(-2, keepdim=True).clamp(min=tiny)

            direction = grad * second_moment.clamp(min=tiny**2).rsqrt()
            step_size = _rms(param).clamp(min=floor) * rate_cap / (_rms(direction) / clip).clamp(min=1)
            return parallel.like(tree.scale(step_size, direction), stored_grad)

        return tree.map_named(update_leaf, grads, params), new_state

    return Transform(init, update, "adafactor", leafwise=True)


def _zero_means(leaf: Tensor, dim: int) -> Tree:
    """Return zeros in the shape of the leaf's means along `dim`."""
    return parallel.on_whole(lambda whole: torch.zeros_like(whole.narrow(dim, 0, 1)), leaf)


def _rms(x: Tensor) -> Tensor:
    return torch.div(tree.norm(x), x.numel() ** 0.5)
