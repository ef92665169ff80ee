"""The scores that need no calibration, and so serve any model that has `Axes`.

Each gives one number for each stored unit of each axis of a kind. The lowest go first.
"""

from torch import Tensor

from functrain import random
from functrain.axes import Axes, reduce, require_fitting, sizes
from functrain.masks import Masks, units_of_kind
from functrain.random import Key
from functrain.tree import Params, named


def attribution(axes: Axes, kind: str, params: Params, grads: Params) -> dict[str, Tensor]:
    """Return |sum of g w| over all of a unit's weights: to first order, how much the loss changes if the unit goes.

    `grads` is a gradient, or an average of them. The result has a score for each unit of each axis of that `kind`.
    """
    params = named(params)
    grads = named(grads)
    require_fitting(axes, params)
    products = {name: grads[name] * params[name] for name in axes.leaves_on(kind) if name in grads}
    return {axis: total.abs() for axis, total in reduce(axes, products, kind).items()}


def magnitude(axes: Axes, kind: str, params: Params) -> dict[str, Tensor]:
    """Return the L2 norm of all of a unit's weights, for each unit of each axis of that `kind`."""
    params = named(params)
    require_fitting(axes, params)
    size_of = sizes(axes, params)
    totals: dict[str, Tensor] = {}
    # It squares one leaf at a time, since the model may be on disk and larger than the memory.
    for name in axes.leaves_on(kind):
        if name not in params:
            continue
        leaf_axes = Axes({name: axes.patterns[name]}, known=size_of)
        for axis, squares in reduce(leaf_axes, {name: params[name].square()}, kind).items():
            totals[axis] = totals.get(axis, 0) + squares
    return {axis: total.sqrt() for axis, total in totals.items()}


def random_scores(axes: Axes, kind: str, params: Params, key: Key, masks: Masks | None = None) -> dict[str, Tensor]:
    """Return a uniform draw for each unit of each axis of that `kind`.

    With `masks` the draws go by original index, so that slicing does not change a unit's draw.
    """
    scores = {}
    for axis, units in units_of_kind(axes, masks or {}, params, kind).items():
        draws = random.uniform(random.fold_in(key, axis), units.removed_at.shape)
        scores[axis] = draws[units.original]
    return scores
