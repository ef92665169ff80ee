"""The Optimal Brain Surgeon (OBS) update of SparseGPT and GPTQ (Frantar et al.).

The columns of a matrix get their final values one after the other, and the later ones make up for each one's error.
H is the Gram matrix of the inputs, and U is the upper Cholesky factor of the inverse of the damped H.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from functrain.quant import Quantizer
from functrain.quant._blocks import codebook_of, inverse_of
from functrain.quant._codebooks import Codebook
from functrain.sparse import Pattern
from functrain.sparse._select import share_of, smallest

_BLOCK = 128  # columns

Rounder: TypeAlias = Callable[[Tensor], Tensor]
Candidates: TypeAlias = Callable[[Tensor, int], tuple[Tensor, Tensor]]
"""This takes a group's weights as (rows, columns), and the group's index.

It returns the scales and the offsets to try, each as (candidates, rows).
"""


class Feedback(NamedTuple):
    """This is U, in the form in which the update reads it."""

    shares: Tensor
    """Column k is lowered by `shares[j, k]` times the error of column j. It is U with each row divided by its pivot."""
    pivots: Tensor
    """This is U's diagonal. An error e in column j adds (e / `pivots[j]`)^2 to the squared error of the outputs."""


def as_feedback(factor: Tensor) -> Feedback:
    """Convert U. It is overwritten, because a copy would be much of a wide model's memory."""
    pivots = factor.diagonal().clone()
    return Feedback(factor.div_(pivots[:, None]), pivots)


class _Update:
    """This is the update of one matrix. It holds tensors as (columns, rows), so that a column is contiguous."""

    def __init__(self, weight: Tensor, shares: Tensor) -> None:
        self.columns = weight.T.clone(memory_format=torch.contiguous_format)
        self._errors = torch.empty_like(self.columns)
        self._shares = shares

    def spans(self, size: int, within: slice | None = None) -> Iterator[slice]:
        """Yield spans of `size` columns, after updating each to compensate for the errors of all earlier columns.

        The caller must call `settle` on each span before it takes the next.

        With `within`, only that larger span is divided up. It must already compensate for the columns before it.
        """
        first, stop = (within.start, within.stop) if within else (0, len(self.columns))
        for start in range(first, stop, size):
            span = slice(start, min(start + size, stop))
            before = slice(first, start)
            self.columns[span].addmm_(self._shares[before, span].T, self._errors[before], alpha=-1)
            yield span

    def errors_under(self, span: slice, rounder: Rounder, live: Tensor | None, trials: int = 1) -> Tensor:
        """Run the update on copies of a span, and return the errors as (columns, trials, rows).

        `rounder` gives the final values of a column in all trials. Where `live` is false, they are zero instead.
        """
        shares = self._shares[span, span]
        columns = torch.stack([self.columns[span]] * trials, 1)
        flat = columns.flatten(1)
        for j, column in enumerate(columns):
            # If 2^k is the largest power of two that divides j, the last 2^k columns pass their errors on to the next
            # 2^k. So each error reaches each later column once, in far fewer passes over memory than one by one.
            if reach := j & -j:
                flat[j : j + reach].addmm_(shares[j - reach : j, j : j + reach].T, flat[j - reach : j], alpha=-1)
            final = rounder(column)
            if live is not None:
                final.mul_(live[j])
            column.sub_(final)  # from here on, the column holds its error
        return columns

    def errors_with_codebook(self, span: slice, codebook: Codebook, scales: Tensor, costs: Tensor) -> Tensor:
        """Do what `errors_under` does, an entry's columns at a time, with a trial for each row of `scales`.

        Each row takes the entry whose errors cost the least, where an error in column j costs `costs[j]` its square.
        """
        shares = self._shares[span, span]
        columns = torch.stack([self.columns[span]] * len(scales), 1)
        flat = columns.flatten(1)
        scale = scales.flatten()
        inverse_scale = inverse_of(scale)
        identity = torch.eye(codebook.size, dtype=flat.dtype, device=flat.device)
        is_odd: Tensor | bool = False
        for start in range(0, len(flat), codebook.size):
            entry = slice(start, start + codebook.size)
            rest_of_run = slice(start, start - start % codebook.run + codebook.run)
            x = (flat[rest_of_run] * inverse_scale).T.contiguous()
            signs = codebook.signs(x, costs[rest_of_run], is_odd)[:, : codebook.size]
            is_odd = entry.stop != rest_of_run.stop and signs.prod(1) < 0

            # Column by column, the update would turn the entry's differences from the weights into these errors.
            to_errors = torch.linalg.solve_triangular(shares[entry, entry], identity, upper=True)
            metric = (to_errors * costs[entry]) @ to_errors.T
            codes = codebook.nearest_under(metric, x[:, : codebook.size], signs)
            flat[entry] = to_errors.T @ (flat[entry] - codes.T * scale)
            flat[entry.stop :].addmm_(shares[entry, entry.stop :].T, flat[entry], alpha=-1)
        return columns

    def settle(self, span: slice, errors: Tensor, rounder: Rounder, live: Tensor | None) -> None:
        """Give a span the final values that belong to `errors`, which are one trial of `errors_under`."""
        self._errors[span] = errors
        values = self.columns[span].addmm_(self._shares[span, span].T, self._errors[span], alpha=-1)
        # These are the final values up to floating-point noise, which rounding once more removes.
        values.copy_(rounder(values))
        if live is not None:
            values.mul_(live)

    def finish(self) -> Tensor:
        """Return the final matrix as (rows, columns)."""
        del self._errors  # this makes room for the copy
        return self.columns.T.contiguous()


def gptq(
    weight: Tensor,
    feedback: Feedback,
    quantizer: Quantizer,
    candidates: Candidates,
    *,
    order: Tensor | None = None,
    live: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the rounded weights, and the scales and offsets of their groups as (rows, groups).

    The columns go in `order`, by default from left to right. It must keep each group together, and `feedback` must be
    in the same order. When the update reaches a group, each row takes the one of the `candidates` that leaves the least
    error. Weights outside of `live` become zero. With a codebook, `order` must also keep each of its runs as it is.
    """
    rows, width = weight.shape
    # Without groups, a row is one group. It is rounded a block at a time, so its one candidate must not change.
    group_size = quantizer.group or width
    span_size = quantizer.group or _BLOCK
    places = range(width) if order is None else order.tolist()
    if order is not None:
        weight = weight.index_select(1, order)
        live = None if live is None else live.index_select(1, order)
    live = None if live is None or live.all() else live.T.contiguous()

    codebook = codebook_of(quantizer)
    update = _Update(weight, feedback.shares)
    costs = (feedback.pivots.min() / feedback.pivots).square()
    chosen = weight.new_empty(2, rows, -(-width // group_size))
    for span in update.spans(span_size):
        group = places[span.start] // group_size
        span_live = None if live is None else live[span]
        values = update.columns[span] if span_live is None else update.columns[span] * span_live
        grids = torch.stack(candidates(values.T, group))  # (scale and offset, candidates, rows)

        if codebook:
            errors = update.errors_with_codebook(span, codebook, grids[0], costs[span])
        else:
            errors = update.errors_under(span, quantizer.rounder(*grids), span_live, trials=grids.shape[1])
        losses = (costs[span] @ errors.square().flatten(1)).view(-1, rows)
        best = losses.min(0).indices
        grid = grids.gather(1, best.expand(2, 1, -1))[:, 0]
        best_errors = errors.gather(1, best.expand(len(errors), 1, -1))[:, 0]
        rounder = partial(_by_rows, quantizer.rounder(*grid[..., None])) if codebook else quantizer.rounder(*grid)
        update.settle(span, best_errors, rounder, span_live)
        chosen[..., group] = grid

    rounded = update.finish()
    if order is not None:
        rounded = rounded.index_select(1, order.argsort())
    return rounded, chosen[0], chosen[1]


def _by_rows(rounder: Rounder, columns: Tensor) -> Tensor:
    """Round (columns, rows) with a `rounder` that needs neighbouring weights along its last axis."""
    return rounder(columns.T.contiguous()).T


def sparsegpt(
    weight: Tensor, feedback: Feedback, pattern: Pattern, allowed: Tensor, heights: Sequence[int]
) -> tuple[Tensor, Tensor]:
    """Return the sparse weights, and their mask within `allowed`. `weight` stacks matrices of these `heights`."""
    live = allowed.T.clone(memory_format=torch.contiguous_format)
    update = _Update(weight, feedback.shares)
    span_size = pattern.of or _BLOCK
    # The spans of an N:M pattern are tiny. They are grouped into blocks, so that one matmul applies the errors of all
    # earlier blocks to a whole block.
    for block in update.spans(span_size * max(1, _BLOCK // span_size)):
        for span in update.spans(span_size, within=block):
            scores = (update.columns[span] / feedback.pivots[span, None]).square_()
            scores.masked_fill_(~live[span], -torch.inf)
            if pattern.of:
                live[span] &= _best_of_group(scores, pattern.keep)
            else:
                by_matrix = scores.T.split(list(heights))
                live[span] &= torch.cat([_best_share(part, span, pattern.remove) for part in by_matrix]).T
            # A weight that stays is not rounded.
            errors = update.errors_under(span, torch.clone, live[span])[:, 0]
            update.settle(span, errors, torch.clone, live[span])
    return update.finish(), live.T.contiguous()


def _best_of_group(scores: Tensor, keep: int) -> Tensor:
    """Flag the `keep` highest scores of each row in one group, as `Pattern.choose` does. Both are (columns, rows)."""
    # Counting the scores that beat each one is much faster than many tiny sorts. Of equal ones, the later wins.
    later = torch.ones(len(scores), len(scores), dtype=torch.bool, device=scores.device).triu(1)[..., None]
    beaten_by = (scores[None] > scores[:, None]) | ((scores[None] == scores[:, None]) & later)
    return beaten_by.sum(1, dtype=torch.int16) < keep


def _best_share(scores: Tensor, span: slice, remove: float) -> Tensor:
    """Flag the scores that stay when one matrix's span, as (rows, columns), loses the share `remove`."""
    rows = len(scores)
    # The count runs from the matrix's first column, so that the shares of all spans add up to the exact whole.
    count = share_of(remove, span.stop * rows) - share_of(remove, span.start * rows)
    return ~smallest(scores, count)


def without_dead_inputs(weight: Tensor, gram: Tensor) -> tuple[Tensor, Tensor]:
    """Return the weights and H, with zero weights and a 1 on H's diagonal for each input that was always zero."""
    dead = gram.diagonal() == 0
    return weight.masked_fill(dead, 0), gram.diagonal_scatter(gram.diagonal() + dead)
