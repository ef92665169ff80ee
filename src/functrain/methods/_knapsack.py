"""The cheapest choices that fit a budget, by dynamic programming. A greedy choice misjudges the embedding."""

import math
from collections.abc import Sequence

import torch

_SLOTS = 1 << 17


def cheapest(sizes: Sequence[Sequence[int]], costs: Sequence[Sequence[float]], budget: int) -> list[int]:
    """For each item, the place of its choice. The smallest choices must fit."""
    extras = [[size - min(own) for size in own] for own in sizes]
    spare = min(budget - sum(map(min, sizes)), sum(map(max, extras)))
    unit = math.gcd(*(extra for own in extras for extra in own)) or 1
    unit *= max(1, math.ceil(spare / unit / _SLOTS))
    slots = [[math.ceil(extra / unit) for extra in own] for own in extras]  # up, so that the result fits
    room = spare // unit if spare < sum(map(max, extras)) else sum(map(max, slots))
    best, choices = torch.zeros(room + 1, dtype=torch.float64), []
    for own, prices in zip(slots, costs, strict=True):
        totals = best.new_full((len(own), room + 1), math.inf)
        for total, taken, price in zip(totals, own, prices, strict=True):
            total[taken:] = best[: max(0, room + 1 - taken)] + price
        best, choice = totals.min(0)
        choices.append(choice.to(torch.uint8))
    found = []
    for own, choice in zip(reversed(slots), reversed(choices), strict=True):
        found.append(int(choice[room]))
        room -= own[found[-1]]
    return found[::-1]
