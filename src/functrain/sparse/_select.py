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
    """Return the exact share that a float stands for. In floating point, 0.29 x 100 is below 29."""
    return Fraction(share).limit_denominator(10**9)


def share_of(share: float, count: int) -> int:
    """Return floor(share x count)."""
    return math.floor(as_fraction(share) * count)


def smallest(scores: Tensor, count: int) -> Tensor:
    """Flag the `count` smallest entries. Among equal ones, the earlier are flagged."""
    if not count:
        return torch.zeros_like(scores, dtype=torch.bool)
    flat = scores.flatten()
    threshold = flat.kthvalue(count).values
    flags = flat < threshold
    ties = (flat == threshold).nonzero()[:, 0]
    flags[ties[: count - int(flags.sum())]] = True
    return flags.view(scores.shape)


def prune_smallest(
    params: Params, masks: Masks, share: float, *, scope: Literal["matrix", "global"] = "matrix"
) -> Params:
    """Return a mask for every matrix, which also removes the floor(`share` x n) live weights of least magnitude.

    n counts the live weights of each matrix, or with `scope="global"` those of all together. No router loses any.

    >>> prune_smallest({"w": torch.tensor([[1.0, -1.0, 0.0, 3.0]])}, {}, 0.5)
    {'w': tensor([[False,  True, False,  True]])}
    """
    if not 0 <= share < 1:
        raise InputError(f"The share to remove must be at least 0 and below 1, not {share}.")
    old_masks = masking.weights(masks)
    live_of = {
        name: old_masks.get(name, torch.ones_like(leaf, dtype=torch.bool))
        for name, leaf in sorted(params.items())
        if leaf.ndim >= 2
    }
    # A router stays dense: functrain takes a row of zeros for a dead expert, and other tools for a logit of 0.
    prunable = {name: live for name, live in live_of.items() if not is_router(name, live)}
    if scope == "global":
        counts = _counts_by_matrix(params, prunable, share_of(share, tree.nonzeros(prunable)))
    else:
        counts = {name: share_of(share, tree.nonzeros(live)) for name, live in prunable.items()}

    def pruned(leaf: Tensor, live: Tensor, count: int) -> Tensor:
        return live.masked_scatter(live, ~smallest(leaf[live].abs(), count))

    return {name: parallel.on_whole(pruned, params[name], live, counts.get(name, 0)) for name, live in live_of.items()}


def _counts_by_matrix(params: Params, live_of: Params, count: int) -> dict[str, int]:
    """Return how many of the `count` smallest live weights each matrix has.

    It bisects for the threshold by counting, so that no rank needs all the weights.
    """
    # Positive floats sort in the same order as their bit patterns read as integers, so the bisection uses integers.
    magnitudes = [
        leaf[live].abs().view(torch.int64 if leaf.itemsize == 8 else torch.int32)
        for leaf, live in parallel.local([(params[name], live) for name, live in live_of.items()])
    ]

    def counts_up_to(bits: int) -> list[int]:
        counts = torch.stack([(of_matrix <= bits).count_nonzero() for of_matrix in magnitudes])
        return list((parallel.total(counts) if parallel.is_sharded(params) else counts).tolist())

    all_bits = range(torch.iinfo(magnitudes[0].dtype).max)
    threshold = bisect_left(all_bits, count, key=lambda bits: sum(counts_up_to(bits)))
    counts = counts_up_to(threshold - 1)
    # The remaining weights tie at the threshold. They are taken from the earlier matrices first.
    for place, with_ties in enumerate(counts_up_to(threshold)):
        missing = count - sum(counts)
        counts[place] = min(with_ties, counts[place] + missing)
    return dict(zip(live_of, counts, strict=True))
