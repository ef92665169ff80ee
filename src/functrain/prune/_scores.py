"""Scores: for each axis of a kind, one number for each stored unit. The lowest go first."""

from torch import Tensor

from functrain import random
from functrain.axes import Axes, reduce, require_fitting
from functrain.masks import Masks, units_of_kind
from functrain.random import Key
from functrain.tree import Params, named


def attribution(axes: Axes, kind: str, params: Params, grads: Params) -> dict[str, Tensor]:
    """|sum of g w| over all of a unit's weights: to first order, how much the loss changes if the unit goes.

    `grads` is a gradient, or an average of them. The result has a score for each unit of each axis of that `kind`.
    """
    params, grads = named(params), named(grads)
    require_fitting(axes, params)
    products = {name: grads[name] * params[name] for name in axes.leaves_on(kind) if name in grads}
    return {axis: total.abs() for axis, total in reduce(axes, products, kind).items()}


def magnitude(axes: Axes, kind: str, params: Params) -> dict[str, Tensor]:
    """The L2 norm of all of a unit's weights. The result has a score for each unit of each axis of that `kind`."""
    require_fitting(axes, params := named(params))
    squares = {name: params[name].square() for name in axes.leaves_on(kind) if name in params}
    return {axis: total.sqrt() for axis, total in reduce(axes, squares, kind).items()}


def random_scores(axes: Axes, kind: str, params: Params, key: Key, masks: Masks | None = None) -> dict[str, Tensor]:
    """Uniform draws. With `masks` they go by original index, so that slicing does not change a unit's draw.

    The result has a score for each unit of each axis of that `kind`.
    """
    return {
        axis: random.uniform(random.fold_in(key, axis), units.removed_at.shape)[units.original]
        for axis, units in units_of_kind(axes, masks or {}, params, kind).items()
    }
