"""Connectomes (Kotar and Tuckute, 2025) and their controls. A connectome says which weights exist, with what sign."""

from typing import NamedTuple

import torch
from torch import Tensor

from functrain import parallel, random, tree
from functrain.errors import InputError
from functrain.random import Key
from functrain.sparse._select import prune_smallest, smallest
from functrain.tree import Params

MAGNITUDE = 0.02
"""Every live weight of a connectome has this magnitude."""

_TOLERANCE = 1e-5
_EMBEDDINGS = ("embed.weight", "positions.weight", "head.weight")


class Wiring(NamedTuple):
    """A wiring is starting weights, with the masks to hold while training them."""

    params: Params
    masks: Params


def to_signs(params: Params, masks: Params) -> Wiring:
    """Return the `Wiring` in which each live weight of a masked leaf is 0.02 x its sign. Zero counts as positive."""
    signed = {name: _signed(live, params[name] < 0, like=params[name]) for name, live in masks.items()}
    return Wiring(params | signed, masks)


def keep_largest(params: Params, share: float) -> Wiring:
    """Return the connectome of the largest `share` of each matrix of a trained model, as a `Wiring`."""
    return to_signs(params, prune_smallest(params, {}, 1 - share))


def from_values(params: Params) -> Wiring:
    """Return the `Wiring` of a connectome that comes with no masks.

    The weights within 1e-5 of +-0.02 live, and the others become zero.
    """
    masks = {name: (leaf.abs() - MAGNITUDE).abs() <= _TOLERANCE for name, leaf in params.items() if leaf.ndim >= 2}
    live = tree.nonzeros(masks)
    nonzero = tree.nonzeros([params[name] for name in masks])
    if not live or 2 * live < nonzero:
        raise InputError(f"It has no mask, and only {live:,} of its {nonzero:,} non-zero weights are +-{MAGNITUDE}.")
    return to_signs(params, masks)


def random_wiring(wiring: Wiring, key: Key) -> Wiring:
    """Return a control with as many weights in each matrix as `wiring` has, at random places and with random signs."""
    params = dict(wiring.params)
    masks = {}
    for name, live in wiring.masks.items():
        place_key, sign_key = random.split(_key_for(key, name, live), 2)
        new_live = smallest(random.uniform(place_key, live.shape), tree.nonzeros(live))
        negative = random.uniform(sign_key, live.shape) < 0.5
        masks[name] = parallel.like(new_live, live)
        params[name] = _signed(masks[name], parallel.like(negative, live), like=params[name])
    return Wiring(params, masks)


def shuffled_signs(wiring: Wiring, key: Key) -> Wiring:
    """Return a control with the masks of `wiring`, in which each matrix's signs are shuffled among its live weights."""
    params = dict(wiring.params)
    for name, live in wiring.masks.items():
        draws = random.uniform(_key_for(key, name, live), live.shape)
        draws = draws.masked_fill(~parallel.whole(live), torch.inf)
        negative = smallest(draws, tree.nonzeros(live & (params[name] < 0)))
        params[name] = _signed(live, parallel.like(negative, live), like=params[name])
    return Wiring(params, wiring.masks)


def dense_embeddings(wiring: Wiring, key: Key) -> Wiring:
    """Return the `wiring` with its embeddings and its head unmasked, and drawn afresh from N(0, 0.02^2)."""
    fresh = {}
    for name, leaf in wiring.params.items():
        if name in _EMBEDDINGS:
            draws = random.normal(_key_for(key, name, leaf), leaf.shape).to(leaf.dtype)
            fresh[name] = parallel.like(MAGNITUDE * draws, leaf)
    masks = {name: live for name, live in wiring.masks.items() if name not in fresh}
    return Wiring(wiring.params | fresh, masks)


def _signed(live: Tensor, negative: Tensor, like: Tensor) -> Tensor:
    return torch.full_like(like, MAGNITUDE).masked_fill(negative, -MAGNITUDE).masked_fill(~live, 0)


def _key_for(key: Key, name: str, leaf: Tensor) -> Key:
    return random.fold_in(key.to(leaf.device), name)
