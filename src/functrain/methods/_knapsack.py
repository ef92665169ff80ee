"""This solves the multiple-choice knapsack problem by dynamic programming.

It is used to choose a type for each tensor within a file size, where a greedy choice misjudges the embedding.
"""

import math
from collections.abc import Sequence

import torch

_MOST_SLOTS = 1 << 17


def cheapest(sizes: Sequence[Sequence[int]], costs: Sequence[Sequence[float]], budget: int) -> list[int]:
    """Choose one option for each item, so that the sizes fit the budget and the sum of the costs is least.

    `sizes[item][option]` and `costs[item][option]` describe the options. The smallest ones must fit together. It
    returns the place of each item's choice.
    """
    slots, capacity = _in_slots(sizes, budget)

    # `least_cost[room]` is the least cost of the items so far, within `room` slots.
    least_cost = torch.zeros(capacity + 1, dtype=torch.float64)
    best_options = []
    for item_slots, item_costs in zip(slots, costs, strict=True):
        totals = least_cost.new_full((len(item_slots), capacity + 1), math.inf)
        for total, taken, cost in zip(totals, item_slots, item_costs, strict=True):
            total[taken:] = least_cost[: max(0, capacity + 1 - taken)] + cost
        least_cost, best_option = totals.min(0)
        best_options.append(best_option.to(torch.uint8))

    # From the last item back, each takes its best option for the room that the later ones have left.
    room = capacity
    choices = []
    for item_slots, best_option in zip(reversed(slots), reversed(best_options), strict=True):
        choice = int(best_option[room])
        choices.append(choice)
        room -= item_slots[choice]
    return choices[::-1]


def _in_slots(sizes: Sequence[Sequence[int]], budget: int) -> tuple[list[list[int]], int]:
    """Return how many slots each option takes beyond its item's smallest, and how many the budget has for that.

    A slot is a unit of size, chosen large enough to keep the dynamic program's table small. Sizes are rounded up to
    whole slots, so that the result never exceeds the budget.
    """
    extras = [[size - min(item_sizes) for size in item_sizes] for item_sizes in sizes]
    most_needed = sum(map(max, extras))
    spare = min(budget - sum(map(min, sizes)), most_needed)
    slot_size = math.gcd(*(extra for item_extras in extras for extra in item_extras)) or 1
    slot_size *= max(1, math.ceil(spare / slot_size / _MOST_SLOTS))
    slots = [[math.ceil(extra / slot_size) for extra in item_extras] for item_extras in extras]
    if spare == most_needed:  # the largest options fit, and rounding must not change that
        return slots, sum(map(max, slots))
    return slots, spare // slot_size
