"""The passes that remove single weights, and that refit what remains."""

from dataclasses import replace
from typing import Literal, TypeAlias, get_args

import torch

from functrain.errors import require_among
from functrain.passes._obs import sparsegpt, without_dead_inputs
from functrain.passes._site import Pass, Site
from functrain.passes._solver import by_row, factored, masked_ridges, refitted, solved, solved_on_mask
from functrain.sparse import Pattern

Method: TypeAlias = Literal["refit", "sparsegpt", "wanda", "sparse_magnitude"]


def sparsify(pattern: Pattern | str | float = "2:4", method: Method = "refit", *, ridge: float | None = None) -> Pass:
    """Remove weights by a `method` to a `pattern`, such as `"2:4"` or the share 0.7. Weights that are zero stay zero.

    `sparse_magnitude` and `wanda` only choose. `sparsegpt` also passes each removed weight's error on to the others.
    `refit` aims at the source model's outputs, and so makes up for the errors before it too. Its `ridge` is a share of
    H's mean diagonal; by default each matrix's is chosen on held-out windows.
    """
    require_among("method", method, get_args(Method))
    parsed = Pattern.parse(pattern)

    def by_score(site: Site) -> Site:
        scores = site.weight.abs() * site.statistics.squares.sqrt() if method == "wanda" else site.weight.abs()
        parts = scores.masked_fill(~site.live, -torch.inf).split(site.heights)
        return site.with_weight(site.weight, torch.cat([parsed.choose(x, by_row=method == "wanda") for x in parts]))

    def by_obs(site: Site) -> Site:
        weight, gram, cross = site.weight, site.statistics.gram, site.statistics.cross
        assert gram is not None
        if method == "sparsegpt" or cross is None:
            weight, gram = without_dead_inputs(weight, gram)
            return site.with_weight(*sparsegpt(weight, factored(gram).factor, parsed, site.live, site.heights))
        seen, heights, cross = site.statistics, site.heights, cross.to(gram.dtype)
        if ridge is None:  # on a mask that is quick to find
            trial = parsed.choose(
                (weight.abs() * gram.diagonal().sqrt()).masked_fill(~site.live, -torch.inf), by_row=True
            )
            ridges = masked_ridges(seen, weight, heights, trial)
            hessian, damping = factored(gram, ridges[0], seen.typical), by_row(ridges, heights, weight) * seen.typical
        else:
            damping = (hessian := factored(gram, ridge)).damping
        best = solved(hessian, cross, weight)
        start, live = sparsegpt(best, hessian.factor, parsed, site.live, heights)
        goal = cross + damping * weight
        if ridge is not None:  # its damping goes into H, so that a stopped run of 0.1 ends with the same bits
            gram, damping = gram.diagonal_scatter(gram.diagonal() + damping), gram.new_zeros(())
        found = solved_on_mask(gram, goal, start, live, damping)
        return replace(site, aim=best).with_weight(found, live)

    needs = {"sparsegpt": ["gram"], "refit": ["gram", "source", *["weighted", "held_out"] * (ridge is None)]}
    return Pass(
        by_obs if method in needs else by_score, needs.get(method, ()), f"sparsify({parsed!r}, {method}, {ridge})"
    )


def refit(*, ridge: float | None = None, drift: bool = True) -> Pass:
    """Refit matrices by least squares, so that they make up for what `cut` has removed.

    The writer of a cut branch is refitted to its own earlier outputs. With `drift`, every matrix then aims at the
    source model's outputs, and so makes up for the errors before it. `ridge` is a share of H's median diagonal entry.
    By default each matrix's is chosen on held-out windows, and a matrix stays as it is if no refit wins there.
    """

    def apply(site: Site) -> Site:
        # The drift is mostly noise and needs a large ridge, which would hold back the local refit. So that is first.
        for seen in ([site.before_cut()] if site.before_cut else []) + ([site.statistics] if drift else []):
            old, live = site.weight, site.live
            found, damping = best, _ = refitted(seen, old, site.heights, ridge)
            if (drift or ridge is None) and any(f"{name}.weight" in site.masks for name in site.matrices):
                assert seen.gram is not None and seen.cross is not None
                found = solved_on_mask(seen.gram, seen.cross.to(old.dtype) + damping * old, old * live, live, damping)
            site = replace(site, aim=best).with_weight(found)
        return site

    needs = ["gram", *["source", "weighted", "head"] * drift, *["held_out"] * (ridge is None)]
    return Pass(apply, needs, f"refit({ridge}, {drift})")
