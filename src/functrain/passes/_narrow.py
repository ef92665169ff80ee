"""The pass that removes heads and neurons. It ranks a branch's channels, which are the inputs of its writer."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache

import torch
from torch import Tensor

from functrain import masks, parallel, quant, random, tree
from functrain.axes import Axes, kind_of
from functrain.errors import InputError, require_among
from functrain.masks import Masks
from functrain.models import Model
from functrain.models._decoder.model import as_decoder
from functrain.models._overlay import patterns_of
from functrain.models._wrapped.mlps import HALVES
from functrain.passes._channels import head_scores, shape_of
from functrain.passes._scores import (
    SCORES,
    Need,
    Score,
    ScoreFunction,
    Scores,
    require_score,
    require_unit_scores,
    untrained_state,
)
from functrain.passes._site import Pass, Site, branch_at, name_of
from functrain.passes._statistics import Statistics
from functrain.random import Key
from functrain.sparse import find_pattern

_LACKING_AT_A_SITE = {
    Need.GRADIENTS: "A pass sees one branch at a time. Use `prune.shrink`, or give the pass the finished scores.",
    Need.GRADIENT_AVERAGE: "Use `prune.gradual`, or give the pass the finished scores.",
}


def narrow(widths: Mapping[str, int], score: Score | Mapping[str, Tensor] = "acts", *, key: Key | int = 0) -> Pass:
    """Return the pass that keeps the best units of each branch, in their order.

    `widths` says how many stay, for a kind of axis (`mlp`, `kv_heads`, `group`) or for one layer's (`mlp.3`). Each
    expert of a MoE layer keeps its own best neurons. The places of the channels that stay are noted under the branch's
    first axis.

    `score` is a name, or a function of `(axes, kind, state)` as in `prune.shrink`. The pass sees one branch at a time,
    so a function gets only the axes and leaves of that branch, and the only possible names are `acts`, `magnitude` and
    `random`. `key` seeds the `random` score. For any other score, give precomputed scores by axis, such as the result
    of `prune.taylor`.
    """
    if isinstance(score, Mapping):
        score_name = tree.fingerprint({axis: values.flatten().argsort() for axis, values in score.items()})
    else:
        require_score(score, _LACKING_AT_A_SITE)
        score_name = name_of(score) if callable(score) else score
    for axis, width in widths.items():
        require_among("axis that `narrow` can cut", kind_of(axis), ("mlp", "kv_heads", "group"))
        if width < 1:
            raise InputError(f"The width of {axis} is {width}. Keep at least one unit.")

    def apply(site: Site) -> Site:
        if site.matrices[0] == site.model.in_blocks[0]:
            _require_known(site.model, widths)
        branch = site.branch
        if branch is None or site.matrices != (branch.writer,):
            return site
        sizes = dict(zip(branch.axes, shape_of(site.model.axes, branch, site.params), strict=True))
        new_sizes = {axis: min(size, widths.get(axis, widths.get(kind_of(axis), size))) for axis, size in sizes.items()}
        narrowed = [axis for axis in sizes if new_sizes[axis] < sizes[axis]]
        if not narrowed:
            return site
        for axis in narrowed:
            site.model.axes.require_cuttable(kind_of(axis))

        shape = list(sizes.values())
        scores = _channel_scores(score, site, shape, narrowed, random.key(key, site.aim.device))
        return _with_only(site, _best_channels(scores, list(new_sizes.values())), shape)

    # The name stays "cut", because resuming compares it with the name in the blocks that a stopped run saved.
    return Pass(apply, (), f"cut({dict(widths)}, {score_name}, {random.key(key).tolist()})")


def _require_known(model: Model, widths: Mapping[str, int]) -> None:
    """Raise if the model has no axis of a kind that is to be cut, since no site would then act on that."""
    for kind in {kind_of(axis) for axis in widths}:
        if not model.axes.has(kind) or not any(map(model.branch_of, model.in_blocks)):
            model.axes.require_cuttable(kind)
            as_decoder(model, f"Cutting the {kind} axis")


def _channel_scores(
    score: Score | Mapping[str, Tensor], site: Site, shape: list[int], narrowed: Sequence[str], key: Key
) -> Tensor:
    """Return a score for each of the branch's channels, in their `shape`. `narrowed` has the axes that lose units."""
    if isinstance(score, str):
        at_site = SCORES[score].channels_at_site
        assert at_site
        return at_site(site, key).view(shape)

    given = dict(score) if isinstance(score, Mapping) else _call_on_branch(score, site, narrowed, key)
    first_axis = branch_at(site).axes[0]
    if first_axis in given:
        if site.expert is not None and given[first_axis].ndim == 2:  # each expert has scores of its own
            given[first_axis] = given[first_axis][site.expert]
        if given[first_axis].numel() == math.prod(shape) and not given[first_axis].isnan().any():
            return given[first_axis].view(shape)

    # These are scores of whole units. A channel gets the sum of its units' ranks, which keeps the order on each axis.
    total = torch.zeros(shape, device=site.aim.device)
    for axis in narrowed:
        dim = branch_at(site).axes.index(axis)
        require_unit_scores(given, axis, shape[dim])
        ranks = given[axis].argsort(stable=True).argsort()
        total.movedim(dim, -1).add_(ranks.to(total))
    return total


def _call_on_branch(score: ScoreFunction, site: Site, narrowed: Sequence[str], key: Key) -> Scores:
    """Call a user's function as if the site's branch were the whole model."""
    axes = site.model.axes
    prefixes = tuple(f"{name}." for name in (*branch_at(site).readers, branch_at(site).writer))
    params = {name: leaf for name, leaf in site.params.items() if name.startswith(prefixes) and name in axes.patterns}
    known_sizes = dict(axes.known)
    if site.expert is not None:  # the site holds the rows of one expert
        known_sizes[branch_at(site).axes[0].replace("mlp", "experts")] = 1
    branch_axes = Axes({name: axes.patterns[name] for name in params}, known_sizes)
    state = untrained_state(params, {name: live for name, live in site.masks.items() if name in params}, key)
    scores: Scores = {}
    for axis in narrowed:
        scores |= score(branch_axes, kind_of(axis), state)
    return scores


def _best_channels(scores: Tensor, new_shape: list[int]) -> Tensor:
    """Return the places of the channels that stay. In attention the best KV groups stay, each with its best heads."""
    if scores.ndim == 1:
        return _highest(scores, new_shape[0])
    heads = head_scores(scores)
    kept_groups = _highest(heads.sum(1), new_shape[0])
    kept_heads = _highest(heads[kept_groups], new_shape[1])
    places = torch.arange(scores.numel(), device=scores.device).view(scores.shape)
    return places[kept_groups[:, None], kept_heads].flatten()


def _highest(scores: Tensor, count: int) -> Tensor:
    """Return the places of the `count` highest along the last axis, in order. Of equal ones, the later stays."""
    return scores.argsort(stable=True)[..., -count:].sort().values


def _with_only(site: Site, channels: Tensor, shape: list[int]) -> Site:
    """Return the site with these channels alone, in every leaf that has them."""
    branch = branch_at(site)
    dims = _dims_with_overlays(site)
    size_of = dict(zip(branch.axes, shape, strict=True))
    coordinates = dict(zip(branch.axes, torch.unravel_index(channels, shape), strict=True))

    def sliced(name: str, leaf: Tensor) -> Tensor:
        for dim, dim_axes in enumerate(dims.get(name, ())):
            if branch.axes[0] not in dim_axes:
                continue
            # The key and value matrices have no `group` axis, so several channels map to the same row of them. An
            # `experts` axis is ignored, since a site has only one expert.
            places = torch.zeros_like(channels)
            for axis in dim_axes:
                if axis in coordinates:
                    places = places * size_of[axis] + coordinates[axis]
                elif axis == HALVES:  # A channel has a row in each half.
                    places = torch.stack([2 * places, 2 * places + 1])
            leaf = leaf.index_select(dim, places.unique())
        return leaf

    narrower = replace(
        site,
        params={name: sliced(name, leaf) for name, leaf in site.params.items()},
        masks={name: sliced(name, live) for name, live in site.masks.items()},
        aim=site.aim[:, channels],
        observe=cache(lambda: site.statistics.of_channels(channels)),
        before_cut=lambda: _statistics_for_earlier_outputs(site, channels),
    )
    return narrower.with_notes({branch.axes[0]: channels})


def _dims_with_overlays(site: Site) -> dict[str, list[list[str]]]:
    """Return the axes of each dimension of each leaf, with the leaves of the overlays that are on."""
    axes = site.model.axes
    patterns = dict(axes.patterns)
    for name, stack in site.model.overlaid(site.params).items():
        for overlay in stack:
            if name == branch_at(site).writer and overlay.quantizes:
                raise InputError(f"{name} is quantized, so a cut would break its groups. Cut first, and then quantize.")
            patterns |= patterns_of(name, overlay, axes.dims[f"{name}.weight"])
    return Axes(patterns).dims


def _statistics_for_earlier_outputs(site: Site, channels: Tensor) -> Statistics:
    """Return the statistics of the channels that stay, whose target is what the writer gave with all its channels."""
    before = site.statistics
    after = before.of_channels(channels)
    for narrower, wider in ((after, before), (after.held_out, before.held_out)):
        if narrower and wider and wider.gram is not None:
            # The targets are `Y = X @ W.T`, so `Y.T @ X` equals `W @ H`, where H is the Gram matrix of the inputs.
            narrower.cross = site.aim.double() @ wider.gram[:, channels].double()
    return after


def require_sliceable(model: Model, alive: Masks) -> None:
    """Raise if removing inputs would shift the groups of an N:M pattern or of a quantizer.

    `alive` are the model's masks.
    """
    advice = "so slicing would break its groups. Slice the original first, and then compress it"
    quantizers = [overlay for name in model.overlayable for overlay in model.overlays.of(name) if overlay.quantizes]
    if quantizers:
        format = quant.format_of(model)
        description = format.name if format else getattr(quantizers[0], "number", quantizers[0])
        raise InputError(f"This model is quantized ({description}), {advice}.")
    in_blocks = {f"{name}.weight" for name in model.in_blocks}
    for name, live in masks.weights(alive).items():
        pattern = find_pattern(parallel.whole(live)) if name in in_blocks else None
        if pattern and pattern.of:
            raise InputError(f"This model has a {pattern} pattern, {advice}.")
