"""Connectomes (Kotar and Tuckute, 2025): which weights exist, and with what sign. Also the controls for them."""

from typing import NamedTuple

import torch
from torch import Tensor

from functrain import parallel, random, tree
from functrain.errors import InputError
from functrain.random import Key
from functrain.sparse._select import prune_smallest, smallest
from functrain.tree import Params

MAGNITUDE = 0.02
"""The size of every live weight of a connectome."""

_TOLERANCE = 1e-5
_EMBEDDINGS = ("embed.weight", "positions.weight", "head.weight")


class Wiring(NamedTuple):
    """Starting weights, and the masks to hold while training them."""

    params: Params
    masks: Params


def _signed(live: Tensor, negative: Tensor, like: Tensor) -> Tensor:
    return torch.full_like(like, MAGNITUDE).masked_fill(negative, -MAGNITUDE).masked_fill(~live, 0)


def to_signs(params: Params, masks: Params) -> Wiring:
    """Each live weight of a masked leaf becomes 0.02 x its sign, which for zero is plus. It returns a `Wiring`."""
    return Wiring(params | {name: _signed(live, params[name] < 0, params[name]) for name, live in masks.items()}, masks)


def keep_largest(params: Params, share: float) -> Wiring:
    """The connectome of the largest `share` of each matrix of a trained model. It returns a `Wiring`."""
    return to_signs(params, prune_smallest(params, {}, 1 - share))


def from_values(params: Params) -> Wiring:
    """The connectome in weights that come with no mask: those within 1e-5 of +-0.02 live; the others become zero.

    It returns a `Wiring`.
    """
    masks = {name: (leaf.abs() - MAGNITUDE).abs() <= _TOLERANCE for name, leaf in params.items() if leaf.ndim >= 2}
    live, nonzero = tree.nonzeros(masks), tree.nonzeros([params[name] for name in masks])
    if not live or 2 * live < nonzero:
        raise InputError(f"It has no mask, and only {live:,} of its {nonzero:,} non-zero weights are +-{MAGNITUDE}.")
    return to_signs(params, masks)


def random_wiring(wiring: Wiring, key: Key) -> Wiring:
    """A control: as many weights in each matrix, at random places and with random signs."""
    params, masks = dict(wiring.params), {}
    for name, live in wiring.masks.items():
        places, signs = random.split(random.fold_in(key.to(live.device), name), 2)
        masks[name] = parallel.like(smallest(random.uniform(places, live.shape), tree.nonzeros(live)), live)
        params[name] = _signed(masks[name], parallel.like(random.uniform(signs, live.shape) < 0.5, live), params[name])
    return Wiring(params, masks)


def shuffled_signs(wiring: Wiring, key: Key) -> Wiring:
    """A control: the same masks, with each matrix's signs dealt out again among its live weights."""
    params = dict(wiring.params)
    for name, live in wiring.masks.items():
        draws = random.uniform(random.fold_in(key.to(live.device), name), live.shape)
        negative = smallest(
            draws.masked_fill(~parallel.whole(live), torch.inf), tree.nonzeros(live & (params[name] < 0))
        )
        params[name] = _signed(live, parallel.like(negative, live), params[name])
    return Wiring(params, wiring.masks)


def dense_embeddings(wiring: Wiring, key: Key) -> Wiring:
    """The embeddings and the head without masks, drawn afresh from N(0, 0.02^2)."""

    def drawn(name: str, leaf: Tensor) -> Tensor:
        return MAGNITUDE * random.normal(random.fold_in(key.to(leaf.device), name), leaf.shape).to(leaf.dtype)

    fresh = {name: parallel.like(drawn(name, x), x) for name, x in wiring.params.items() if name in _EMBEDDINGS}
    return Wiring(wiring.params | fresh, {name: live for name, live in wiring.masks.items() if name not in fresh})
