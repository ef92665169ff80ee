"""The order of a tensor's lines, which are its rows or its columns, is found by their nearest neighbours in a leaf.

Lines are compared by sketches of a few of their numbers, so a search costs the same for each weight at any width.
A line that is zero, that has a twin, or that training has moved far has no clear neighbour. It gets the place that the
pattern of the other lines leaves for it.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

SHORTEST_LINE = 8
"""Shorter lines, such as a convolution's, are too much alike to be searched for."""
CLEARLY_NEARER = 0.7
"""A neighbour is clear if its distance is below this share of the next one's."""

_UNKNOWN = -1
_SKETCH_LENGTH = 128
_SAMPLED_LINES = 256
_SAME = 4e-3  # Rounding to 16 bits leaves a sketch within this distance.
_MOST_DISTANCES = 2**24


def sketch(lines: Tensor) -> Tensor:
    """Return the same few numbers of each line, with a norm of 1, so that a factor does not matter."""
    places = torch.randperm(lines.shape[1], generator=torch.Generator().manual_seed(0))[:_SKETCH_LENGTH]
    return torch.nn.functional.normalize(lines[:, places].float(), dim=1, eps=1e-30)


def likely_leaves(lines: Tensor, leaves: Mapping[str, Tensor]) -> tuple[str, ...]:
    """Return the leaves that clearly hold some of the lines. All are given as sketches."""
    sample = lines[_sampled(lines)]
    if not leaves or not len(sample):
        return ()
    distances = torch.stack([_two_nearest(sample, pool)[0][:, 0] for pool in leaves.values()], 1)
    unrelated = torch.ones(len(sample), 1)
    nearest = torch.cat([distances, unrelated], 1).topk(2, largest=False)
    places = set(nearest.indices[_is_clear(nearest.values), 0].tolist())
    return tuple(name for place, name in enumerate(leaves) if place in places)


def order_by_slice(lines: Tensor, pool: Tensor, slices: int, *, any_twin: bool) -> Tensor | None:
    """Do what `order_of` does, where each of the `slices`, such as the experts, has its own part of the pool."""
    parts = list(zip(lines.chunk(slices), pool.chunk(slices), strict=True))
    orders: dict[int, Tensor] = {}
    # A slice of zeros tells nothing, so it comes last, and takes the order of the one before it.
    for index in sorted(range(slices), key=lambda index: -int(parts[index][0].any(1).sum())):
        order = order_of(*parts[index], list(orders.values())[-1:], any_twin=any_twin)
        if order is None:
            return None
        orders[index] = order
    return torch.cat([orders[index] + index * (len(pool) // slices) for index in range(slices)])


def order_of(lines: Tensor, pool: Tensor, earlier: Sequence[Tensor] = (), *, any_twin: bool) -> Tensor | None:
    """Return the place of each line in the pool, or None if that cannot be told. Both are given as sketches.

    The `earlier` orders are tried first. With `any_twin`, a line that no pattern places may take any equal line.
    """
    if len(lines) > len(pool):
        return None
    sample = _sampled(lines)
    places = _clear_places(lines[sample], pool)
    is_clear = places != _UNKNOWN
    runs = [torch.arange(len(lines)) + start for start in (places - sample)[is_clear][:1]]
    for order in (*earlier, *runs):
        if _is_valid(order, pool) and torch.equal(order[sample][is_clear], places[is_clear]):
            worst = (lines - pool[order]).norm(dim=1).topk(len(sample)).indices
            if _agree(order[worst], _clear_places(lines[worst], pool)):
                return order
    if not (is_clear.any() or any_twin):
        return None

    order = _completed(_clear_places(lines, pool), pool)
    if any_twin:
        order = _with_twins(order, lines, pool)
    return order if _is_valid(order, pool) else None


def _sampled(lines: Tensor) -> Tensor:
    """Return the places of some lines that are not zero. They are drawn, since a stride may follow the heads."""
    places = lines.any(1).nonzero()[:, 0]
    return places[torch.randperm(len(places), generator=torch.Generator().manual_seed(0))[:_SAMPLED_LINES]]


def _two_nearest(lines: Tensor, pool: Tensor) -> tuple[Tensor, Tensor]:
    """Return each line's distances to its two nearest lines of the pool, and the place of the nearer one."""
    distances = []
    places = []
    for part in lines.split(max(1, _MOST_DISTANCES // len(pool))):
        # The extra column stands for an unrelated line, so that the nearest one must also be near.
        nearest = torch.nn.functional.pad(torch.cdist(part, pool), (0, 1), value=1.0).topk(2, largest=False)
        distances.append(nearest.values)
        places.append(nearest.indices[:, 0])
    return torch.cat(distances), torch.cat(places)


def _is_clear(two_distances: Tensor) -> Tensor:
    nearest, second = two_distances.unbind(1)
    return nearest + _SAME < CLEARLY_NEARER * second.clamp(max=1.0)


def _clear_places(lines: Tensor, pool: Tensor) -> Tensor:
    distances, places = _two_nearest(lines, pool)
    return torch.where(_is_clear(distances) & lines.any(1), places, _UNKNOWN)


def _agree(order: Tensor, places: Tensor) -> bool:
    return bool(((order == places) | (places == _UNKNOWN)).all())


def _is_valid(order: Tensor, pool: Tensor) -> bool:
    return bool(order.min() >= 0 and order.max() < len(pool)) and len(order.unique()) == len(order)


def _completed(order: Tensor, pool: Tensor) -> Tensor:
    """Fill in unknown places wherever the known ones repeat a pattern, as they do from one head to the next."""
    for period in range(1, len(order)):
        if len(order) % period:
            continue
        if (order != _UNKNOWN).all():
            break
        repeats = order.view(-1, period)
        is_known = repeats != _UNKNOWN
        steps = (repeats[1:] - repeats[:-1])[is_known[1:] & is_known[:-1]]
        if len(steps) < max(2, len(order) // 8):
            continue
        starts = steps[0] * torch.arange(len(repeats))[:, None]
        pattern = torch.where(is_known, repeats - starts, -len(pool) * len(repeats)).amax(0)
        filled = torch.where(is_known.any(0), pattern + starts, _UNKNOWN).flatten()
        if _agree(filled, order) and _is_valid(filled[is_known.any(0).repeat(len(repeats))], pool):
            order = filled
    return order


def _with_twins(order: Tensor, lines: Tensor, pool: Tensor) -> Tensor:
    """Give each line whose place is unknown the first free line of the pool that equals it."""
    order = order.clone()
    free = torch.arange(len(pool))
    free = free[~torch.isin(free, order)]
    for line in (order == _UNKNOWN).nonzero()[:, 0].tolist():
        twins = free[(pool[free] - lines[line]).norm(dim=1) <= _SAME]
        # Lines that only look alike would give different files, and the choice among them would be a guess.
        if not len(twins) or (pool[twins] != pool[twins[0]]).any():
            break
        order[line] = twins[0]
        free = free[free != twins[0]]
    return order
