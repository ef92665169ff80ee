"""The pass that refits matrices by least squares."""

from dataclasses import replace

from functrain.passes._site import Pass, Site
from functrain.passes._solver import refitted, solved_on_mask
from functrain.passes._statistics import Statistics


def refit(*, ridge: float | None = None, drift: bool = True) -> Pass:
    """Return the pass that refits matrices by least squares, so that they make up for what `narrow` has removed.

    The writer of a narrowed branch is refitted to its own earlier outputs. With `drift`, every matrix is then fitted to
    the original model's outputs, and so makes up for the errors before it.

    `ridge` is a fraction of the median diagonal entry of H, the Gram matrix of the inputs. By default each matrix's
    ridge is chosen on held-out windows, and a matrix stays as it is if no refit lowers its error on those windows.
    """

    def fitted(site: Site, statistics: Statistics) -> Site:
        old = site.weight
        dense, damping = refitted(statistics, old, site.heights, ridge)
        weight = dense
        is_masked = any(f"{name}.weight" in site.masks for name in site.matrices)
        # A local refit with a given ridge only applies the masks to the dense solution.
        if is_masked and (drift or ridge is None):
            assert statistics.gram is not None and statistics.cross is not None
            live = site.live
            target = statistics.cross.to(old.dtype) + damping * old
            weight = solved_on_mask(statistics.gram, target, old * live, live, damping)
        return replace(site, aim=dense).with_weight(weight)

    def apply(site: Site) -> Site:
        # The local refit, to the writer's outputs before the cut, runs first and separately. The drift (the error from
        # earlier layers) is mostly noise and needs a large ridge, which would over-regularize the local refit.
        if site.before_cut:
            site = fitted(site, site.before_cut())
        if drift:
            site = fitted(site, site.statistics)
        return site

    needs = ["gram"]
    if drift:
        needs += ["source", "weighted", "head"]
    if ridge is None:
        needs.append("held_out")
    return Pass(apply, needs, f"refit({ridge}, {drift})")
