"""The OBS update of SparseGPT and GPTQ (Frantar et al.): settle a column, and let later ones make up for its error."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import TypeAlias

import torch
from torch import Tensor

from functrain.passes._solver import factored
from functrain.passes._statistics import Statistics
from functrain.quant import Quantizer
from functrain.quant._quantizer import in_bfloat16, nearest
from functrain.sparse import Pattern
from functrain.sparse._select import share_of, smallest

_BLOCK, _ROWS_AT_ONCE = 128, 4096
_DAMPING = 0.3  # a tenth of it, or three times it, gave 2% more error on other text

Settle: TypeAlias = Callable[[int, Tensor], Tensor]
"""A column's final values, from its place in its span and its values by then."""
Rule: TypeAlias = Callable[[slice, Tensor], Settle]
"""Called as the update reaches each span of columns, with their present values as (rows, columns)."""


def without_dead_inputs(weight: Tensor, gram: Tensor) -> tuple[Tensor, Tensor]:
    """An input that was always zero gets zero weights, and 1 on H's diagonal."""
    dead = gram.diagonal() == 0
    return weight.masked_fill(dead, 0), gram.diagonal_scatter(gram.diagonal() + dead)


def _by_columns(weight: Tensor, factor: Tensor, span: int, rule: Rule) -> Tensor:
    columns, width = weight.T.clone(memory_format=torch.contiguous_format), weight.shape[1]
    block = span * max(1, _BLOCK // span)
    for start, end in pairwise([*range(0, width, block), width]):
        errors = torch.empty_like(columns[start:end])
        for j in range(start, end):
            if j % span == 0:
                settle = rule(slice(j, min(j + span, width)), columns[j : j + span].T)
            final = settle(j % span, columns[j])
            error = torch.div(columns[j] - final, factor[j, j], out=errors[j - start])
            columns[j] = final
            columns[j + 1 : end].addr_(factor[j, j + 1 : end], error, alpha=-1)
        # Columns beyond the block take all of its errors at once.
        columns[end:].addmm_(factor[start:end, end:].T, errors, alpha=-1)
    return columns.T.contiguous()


def sparsegpt(
    weight: Tensor, factor: Tensor, pattern: Pattern, allowed: Tensor, heights: Sequence[int]
) -> tuple[Tensor, Tensor]:
    """The sparse weights, and their mask within `allowed`. `weight` stacks matrices of these `heights`."""
    live, pivots = allowed.T.clone(memory_format=torch.contiguous_format), factor.diagonal()

    def unstructured(span: slice, scores: Tensor) -> Tensor:
        # Counted from the matrix's start, so that the blocks' shares add up to the exact whole.
        going = share_of(pattern.remove, span.stop * len(scores)) - share_of(pattern.remove, span.start * len(scores))
        return ~smallest(scores, going)

    def rule(span: slice, values: Tensor) -> Settle:
        scores = (values / pivots[span]).square_().masked_fill_(~live[span].T, -torch.inf)
        if pattern.of:
            live[span] &= _best_of_group(scores.T.contiguous(), pattern.keep)
        else:
            live[span] &= torch.cat([unstructured(span, own) for own in scores.split(list(heights))]).T
        return lambda place, column: torch.where(live[span.start + place], column, 0)

    return _by_columns(weight, factor, pattern.of or _BLOCK, rule), live.T.contiguous()


def _best_of_group(scores: Tensor, keep: int) -> Tensor:
    """`Pattern.choose` for one group, as (columns, rows). Counting who is ahead is much faster than many tiny sorts."""
    later = torch.ones(len(scores), len(scores), dtype=torch.bool, device=scores.device).triu(1)[..., None]
    ahead = (scores[None] > scores[:, None]) | ((scores[None] == scores[:, None]) & later)
    return ahead.sum(1, dtype=torch.int16) < keep


def gptq(weight: Tensor, factor: Tensor, quantizer: Quantizer, scale: Tensor, live: Tensor) -> tuple[Tensor, Tensor]:
    """The rounded weights, zero outside `live`, and their (rows, groups) scale: a group's is taken as it is reached."""
    scale, live = scale.clone(), live.T.contiguous()

    def rule(span: slice, values: Tensor) -> Settle:
        own = scale[:, span.start // quantizer.group if quantizer.group else 0]
        if quantizer.group:
            own.copy_(quantizer.fit(values * live[span].T)[:, 0])
        return lambda place, column: torch.where(live[span.start + place], nearest(quantizer.number, column, own), 0)

    return _by_columns(weight, factor, quantizer.group or _BLOCK, rule), scale


def gptq_searching(
    weight: Tensor, seen: Statistics, quantizer: Quantizer, live: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The rounded weights, zero outside `live`, and the quantizer's leaf.

    The columns with the largest inputs go first, so that the most others remain to make up for them. A group's columns
    stay together, and it takes the scale under which its own update ends with the least error.
    """
    size = quantizer.group or weight.shape[1]
    order, factor = _ordered(seen, size)
    groups, back, factor = order[::size] // size, order.argsort(), factor.to(weight.dtype)
    alive = torch.ones_like(weight, dtype=torch.bool) if live is None else live.index_select(1, order)
    if not quantizer.group:
        scale = in_bfloat16(quantizer.fit(weight))
        rounded, _ = gptq(weight.index_select(1, order), factor, quantizer, scale.expand(len(weight), 1), alive)
        return rounded.index_select(1, back), scale
    found, pivots = [], factor.diagonal().clone()
    factor, costs = factor.div_(pivots[:, None]), (pivots.min() / pivots).square()
    for rows, flags in zip(weight.split(_ROWS_AT_ONCE), alive.split(_ROWS_AT_ONCE), strict=True):
        units = quantizer.units(rows)
        rounded, chosen = _searched(rows.index_select(1, order), factor, costs, quantizer, units[..., groups], flags)
        scale, offset = chosen[..., groups.argsort()]
        found.append((rounded.index_select(1, back), quantizer.assembled(scale, offset, units)))
    return torch.cat([rounded for rounded, _ in found]), torch.cat([leaf for _, leaf in found])


def share_left_by_gptq(seen: Statistics) -> Tensor:
    """For each column, the share of its rounding error's cost that the later columns cannot make up for."""
    order, factor = _ordered(seen, len(seen.squares))
    return (factor.diagonal()[order.argsort()] ** -2 / (seen.squares + _DAMPING * seen.typical)).nan_to_num(0, 0, 0)


def _ordered(seen: Statistics, group: int) -> tuple[Tensor, Tensor]:
    """The columns by falling H_jj, group by group, and U in that order."""
    assert seen.gram is not None
    energy = seen.gram.diagonal().view(-1, group)
    groups = energy.sum(1).argsort(descending=True, stable=True)
    order = (energy.argsort(descending=True, stable=True)[groups] + group * groups[:, None]).flatten()
    return order, factored(seen.gram[order].index_select(1, order), _DAMPING, seen.typical).factor


def _searched(
    weight: Tensor, factor: Tensor, costs: Tensor, quantizer: Quantizer, units: Tensor, alive: Tensor
) -> tuple[Tensor, Tensor]:
    """The rounded weights, and the scales and offsets as (2, rows, groups).

    `factor` is U with each row divided by its diagonal entry, and `costs` weighs each column's squared error.
    """
    columns, size = weight.T.clone(memory_format=torch.contiguous_format), quantizer.group
    live, errors, chosen = None if alive.all() else alive.T.contiguous(), torch.empty_like(columns), list[Tensor]()
    for start in range(0, len(columns), size):
        span = slice(start, start + size)
        values, own = columns[span].addmm_(factor[:start, span].T, errors[:start], alpha=-1), factor[span, span]
        flags = None if live is None else live[span]
        trials = torch.stack(
            quantizer.candidates((values if flags is None else values * flags).T, units[..., len(chosen)])
        )
        found = _errors_under(quantizer.rounder(*trials), torch.stack([values] * trials.shape[1], 1), own, flags)
        best = (costs[span] @ found.square().flatten(1)).view(found.shape[1:]).min(0).indices
        chosen.append(trials.gather(1, best.expand(2, 1, -1))[:, 0])
        errors[span] = found.gather(1, best.expand(size, 1, -1))[:, 0]
        # Less its errors, the group is on the grid but for the last bits.
        values.copy_(quantizer.rounder(*chosen[-1])(values.addmm_(own.T, errors[span], alpha=-1)))
        if flags is not None:
            values.mul_(flags)
    return columns.T.contiguous(), torch.stack(chosen, 2)


def _errors_under(rounded: Callable[[Tensor], Tensor], columns: Tensor, factor: Tensor, live: Tensor | None) -> Tensor:
    """The update within one group for all trials at once. It turns (columns, trials, rows) into their errors."""
    flat = columns.flatten(1)
    for j, now in enumerate(columns):
        # The last 2^k columns pass their errors on to the next 2^k, which takes a few passes over memory for each.
        if run := j & -j:
            flat[j : j + run].addmm_(factor[j - run : j, j : j + run].T, flat[j - run : j], alpha=-1)
        now.sub_(rounded(now) if live is None else rounded(now).mul_(live[j]))
    return columns
