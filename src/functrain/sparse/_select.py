"""Choosing an exact number of weights, also when their scores tie."""

import math
from bisect import bisect_left
from fractions import Fraction
from typing import Literal

import torch
from torch import Tensor

from functrain import masks as masking
from functrain import parallel, tree
from functrain.errors import InputError
from functrain.masks import Masks
from functrain.optim._partition import is_router
from functrain.tree import Params


def as_fraction(share: float) -> Fraction:
    """The share that was meant. In floating point, 0.29 x 100 is below 29."""
    return Fraction(share).limit_denominator(10**9)


def share_of(share: float, count: int) -> int:
    """floor(share x count)"""
    return math.floor(as_fraction(share) * count)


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
    """A mask for every matrix, without the floor(share n) live weights of least magnitude; no router loses any.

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
    # A router stays dense: a row of zeros is a dead expert here, and a logit of 0 anywhere else.
    chosen = {name: own for name, own in live.items() if not is_router(name)}
    if scope == "global":
        counts = _counts_by_matrix(params, chosen, share_of(share, tree.nonzeros(chosen)))
    else:
        counts = {name: share_of(share, tree.nonzeros(own)) for name, own in chosen.items()}

    def pruned(leaf: Tensor, live: Tensor, count: int) -> Tensor:
        return live.masked_scatter(live, ~smallest(leaf[live].abs(), count))

    return {name: parallel.on_whole(pruned, params[name], own, counts.get(name, 0)) for name, own in live.items()}


def _counts_by_matrix(params: Params, live: Params, count: int) -> dict[str, int]:
    """How many of the `count` smallest live weights each matrix has. It counts, so that no rank needs them all."""
    # Positive floats are in the order of their bits.
    sizes = [
        leaf[own].abs().view(torch.int64 if leaf.itemsize == 8 else torch.int32)
        for leaf, own in parallel.local([(params[name], own) for name, own in live.items()])
    ]

    def up_to(bits: int) -> list[int]:
        counts = torch.stack([(own <= bits).count_nonzero() for own in sizes])
        return list((parallel.total(counts) if parallel.is_sharded(params) else counts).tolist())

    threshold = bisect_left(range(torch.iinfo(sizes[0].dtype).max), count, key=lambda bits: sum(up_to(bits)))
    counts, with_ties = up_to(threshold - 1), up_to(threshold)
    for place, most in enumerate(with_ties):
        counts[place] = min(most, counts[place] + count - sum(counts))
    return dict(zip(live, counts, strict=True))
