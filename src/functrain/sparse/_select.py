"""Choosing an exact number of weights, also when their scores tie."""

import math
from fractions import Fraction
from typing import Literal

import torch
from torch import Tensor

from functrain import masks as masking
from functrain.errors import InputError
from functrain.masks import Masks
from functrain.tree import Params


def share_of(share: float, count: int) -> int:
    """floor(share x count), through a decimal string, since 0.29 x 100 is below 29 in floating point."""
    return math.floor(Fraction(f"{share:.12f}") * count)


def smallest(scores: Tensor, count: int) -> Tensor:
    """Flags for the `count` smallest entries. Among equal ones, the earlier are flagged."""
    if not count:
        return torch.zeros_like(scores, dtype=torch.bool)
    flat = scores.flatten()
    threshold = flat.kthvalue(count).values
    flags = flat < threshold
    flags[(flat == threshold).nonzero()[: count - int(flags.sum()), 0]] = True
    return flags.view(scores.shape)


def prune_smallest(
    params: Params, masks: Masks, share: float, *, scope: Literal["matrix", "global"] = "matrix"
) -> Params:
    """A mask for every matrix, without the floor(share n) live weights of least magnitude; vectors are exempt.

    n counts the live weights of each matrix, or with `scope="global"` those of all together.

    >>> prune_smallest({"w": torch.tensor([[1.0, -1.0, 0.0, 3.0]])}, {}, 0.5)
    {'w': tensor([[False,  True, False,  True]])}
    """
    if not 0 <= share < 1:
        raise InputError(f"The share to remove must be at least 0 and below 1, not {share}.")
    known = masking.weights(masks)
    live = {
        name: known.get(name, torch.ones_like(leaf, dtype=torch.bool))
        for name, leaf in sorted(params.items())
        if leaf.ndim >= 2
    }
    pruned = {}
    for names in [list(live)] if scope == "global" else [[name] for name in live]:
        sizes = [params[name][live[name]].abs() for name in names]
        together = torch.cat(sizes)
        gone = smallest(together, share_of(share, len(together))).split([len(own) for own in sizes])
        for name, own in zip(names, gone, strict=True):
            pruned[name] = live[name].masked_scatter(live[name], ~own)
    return pruned
