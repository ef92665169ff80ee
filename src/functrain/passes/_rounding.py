"""The two ways to run GPTQ. They differ in the order of the columns, and in the scales that a group may choose from.

| `rounding` | Order | Candidates of a group |
|---|---|---|
| `gptq` | From left to right, as published | The one scale that `fit` gives for the group's updated weights |
| `search` | The largest inputs first | All of the quantizer's `candidates` |
"""

import torch
from torch import Tensor

from functrain.passes._obs import Candidates, Feedback, as_feedback, gptq
from functrain.passes._solver import factored
from functrain.passes._statistics import Statistics
from functrain.quant import Quantizer
from functrain.quant._block_scales import exact_candidates
from functrain.quant._blocks import BlockQuantizer, ReorderedBlockQuantizer, codebook_of
from functrain.quant._quantizer import in_bfloat16

# With a tenth of this damping, or with three times as much, the error on other text was 2% higher.
_SEARCH_DAMPING = 0.3
_ROWS_AT_ONCE = 4096


def round_left_to_right(
    weight: Tensor, gram: Tensor, quantizer: Quantizer, scales: Tensor, live: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the rounded weights, which are zero outside of `live`, and their scales as (rows, groups).

    A quantizer without groups keeps the given `scales`, which are (rows, 1).
    """

    def fitted(values: Tensor, group: int) -> tuple[Tensor, Tensor]:
        scale = quantizer.fit(values).T
        return scale, torch.zeros_like(scale)

    candidates = fitted if quantizer.group else _fixed(scales)
    rounded, scales, _ = gptq(weight, as_feedback(factored(gram).factor), quantizer, candidates, live=live)
    return rounded, scales


def round_with_search(
    weight: Tensor, statistics: Statistics, quantizer: Quantizer, live: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Return the rounded weights, which are zero outside of `live`, and the quantizer's leaf.

    That leaf is the tensor that the quantizer stores in the params: its scales, with any offsets.
    """
    if isinstance(quantizer, ReorderedBlockQuantizer):  # In the file's order, its blocks are runs of columns.
        statistics = statistics.of_channels(quantizer.order(weight.device))
        live = None if live is None else quantizer.in_file_order(live)
        weight, leaf = round_with_search(quantizer.in_file_order(weight), statistics, quantizer.plain, live)
        return quantizer.in_model_order(weight), leaf

    codebook = codebook_of(quantizer)
    run = codebook.run if codebook else 1
    order, factor = _largest_inputs_first(statistics, quantizer.group or weight.shape[1], run)
    feedback = as_feedback(factor.to(weight.dtype))
    if not quantizer.group:
        scale = in_bfloat16(quantizer.fit(weight))
        candidates = _fixed(scale.expand(len(weight), 1))
        return gptq(weight, feedback, quantizer, candidates, order=order, live=live)[0], scale

    rounded, leaves = [], []
    for start in range(0, len(weight), _ROWS_AT_ONCE):
        rows = slice(start, start + _ROWS_AT_ONCE)
        part, leaf = _search_rows(weight[rows], feedback, quantizer, order, None if live is None else live[rows])
        rounded.append(part)
        leaves.append(leaf)
    return torch.cat(rounded), torch.cat(leaves)


def share_left_by_gptq(statistics: Statistics) -> Tensor:
    """Return, for each column, the share of its rounding error's cost that the later columns cannot make up for."""
    order, factor = _largest_inputs_first(statistics, len(statistics.squares))
    cost_with_gptq = factor.diagonal()[order.argsort()] ** -2
    cost_without = statistics.squares + _SEARCH_DAMPING * statistics.typical
    return (cost_with_gptq / cost_without).nan_to_num(0, 0, 0)


def _search_rows(
    weight: Tensor, feedback: Feedback, quantizer: Quantizer, order: Tensor, live: Tensor | None
) -> tuple[Tensor, Tensor]:
    units = quantizer.units(weight)  # the super-blocks' scales, of which each group's scale is a multiple
    kind = quantizer.type if isinstance(quantizer, BlockQuantizer) else None

    def candidates(values: Tensor, group: int) -> tuple[Tensor, Tensor]:
        scales, offsets = quantizer.candidates(values, units[..., group])
        if kind is None or kind.has_zero or kind.bits >= 4:
            return scales, offsets
        # The column with the least pivot is the one whose error costs the most.
        costliest = feedback.pivots[order // kind.block == group].argmin(0, keepdim=True)
        weights = values.index_select(1, costliest)[:, 0]
        more_scales, more_offsets = exact_candidates(kind, values, weights, units[..., group])
        return torch.cat([scales, more_scales]), torch.cat([offsets, more_offsets])

    rounded, scales, offsets = gptq(weight, feedback, quantizer, candidates, order=order, live=live)
    return rounded, quantizer.assembled(scales, offsets, units)


def _fixed(scales: Tensor) -> Candidates:
    """Make these (rows, 1) scales the only candidate."""
    offsets = torch.zeros_like(scales)
    return lambda values, group: (scales.T, offsets.T)


def _largest_inputs_first(statistics: Statistics, group_size: int, run: int = 1) -> tuple[Tensor, Tensor]:
    """Return the columns by falling diagonal of the Gram matrix H, with each group kept together.

    Within a group, each `run` of neighbours moves as one.

    The second result is U, the upper Cholesky factor of the damped inverse of H, in that order.

    The most important columns are then rounded first, while the most columns remain to compensate for their errors.
    """
    gram = statistics.gram
    assert gram is not None
    energies = gram.diagonal().view(-1, group_size)
    groups = energies.sum(1).argsort(descending=True, stable=True)
    runs = energies.unflatten(1, (-1, run)).sum(2).argsort(descending=True, stable=True)[groups]
    within_groups = (run * runs[..., None] + torch.arange(run, device=runs.device)).flatten(1)
    order = (group_size * groups[:, None] + within_groups).flatten()
    return order, factored(gram[order].index_select(1, order), _SEARCH_DAMPING, statistics.typical).factor
