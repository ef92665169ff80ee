"""The pass that removes single weights."""

from dataclasses import replace
from functools import partial
from typing import Literal, TypeAlias, get_args

import torch
from torch import Tensor

from functrain.errors import require_among
from functrain.passes._obs import as_feedback, sparsegpt, without_dead_inputs
from functrain.passes._site import Pass, Site
from functrain.passes._solver import by_row, factored, masked_ridges, solved, solved_on_mask
from functrain.sparse import Pattern

Method: TypeAlias = Literal["refit", "sparsegpt", "wanda", "sparse_magnitude"]


def sparsify(pattern: Pattern | str | float = "2:4", method: Method = "refit", *, ridge: float | None = None) -> Pass:
    """Return the pass that removes weights by a `method`, to a `pattern` such as `"2:4"` or the share 0.7.

    `sparse_magnitude` and `wanda` only choose which weights to remove. `sparsegpt` also updates the remaining weights
    to compensate. `refit` fits the original model's outputs, and so compensates for the errors of earlier matrices too.
    The `ridge` of `refit` is a fraction of the mean diagonal entry of H, the Gram matrix of the inputs. By default each
    matrix's ridge is chosen on held-out windows. Weights that are zero stay zero.

    Weights that are zero stay zero.
    """
    require_among("method", method, get_args(Method))
    pattern = Pattern.parse(pattern)
    name = f"sparsify({pattern!r}, {method}, {ridge})"
    if method == "sparse_magnitude":
        return Pass(partial(_by_magnitude, pattern=pattern), (), name)
    if method == "wanda":
        return Pass(partial(_by_wanda, pattern=pattern), (), name)
    if method == "sparsegpt":
        return Pass(partial(_by_sparsegpt, pattern=pattern), ["gram"], name)
    needs = ["gram", "source", "weighted", "held_out"] if ridge is None else ["gram", "source"]
    return Pass(partial(_by_refit, pattern=pattern, ridge=ridge), needs, name)


def _by_magnitude(site: Site, pattern: Pattern) -> Site:
    return _keep_highest(site, site.weight.abs(), pattern, by_row=False)


def _by_wanda(site: Site, pattern: Pattern) -> Site:
    return _keep_highest(site, site.weight.abs() * site.statistics.squares.sqrt(), pattern, by_row=True)


def _keep_highest(site: Site, scores: Tensor, pattern: Pattern, by_row: bool) -> Site:
    by_matrix = scores.masked_fill(~site.live, -torch.inf).split(site.heights)
    live = torch.cat([pattern.choose(matrix_scores, by_row=by_row) for matrix_scores in by_matrix])
    return site.with_weight(site.weight, live)


def _by_sparsegpt(site: Site, pattern: Pattern) -> Site:
    assert site.statistics.gram is not None
    weight, gram = without_dead_inputs(site.weight, site.statistics.gram)
    weight, live = sparsegpt(weight, as_feedback(factored(gram).factor), pattern, site.live, site.heights)
    return site.with_weight(weight, live)


def _by_refit(site: Site, pattern: Pattern, ridge: float | None) -> Site:
    """Find the best dense weights, let SparseGPT choose a mask for those, and then solve for the weights on it."""
    statistics = site.statistics
    gram = statistics.gram
    assert gram is not None
    if statistics.cross is None:  # the original model's outputs are not known at this site
        return _by_sparsegpt(site, pattern)
    cross = statistics.cross.to(gram.dtype)
    weight = site.weight

    if ridge is None:
        # The ridges are chosen on Wanda's mask, which is quick to find.
        scores = (weight.abs() * gram.diagonal().sqrt()).masked_fill(~site.live, -torch.inf)
        ridges = masked_ridges(statistics, weight, site.heights, pattern.choose(scores, by_row=True))
        hessian = factored(gram, ridges[0], statistics.typical)
        damping = by_row(ridges, site.heights, weight) * statistics.typical
    else:
        hessian = factored(gram, ridge)
        damping = hessian.damping
    dense = solved(hessian, cross, weight)
    start, live = sparsegpt(dense, as_feedback(hessian.factor), pattern, site.live, site.heights)
    sparse = solved_on_mask(gram, cross + damping * weight, start, live, damping)
    return replace(site, aim=dense).with_weight(sparse, live)
