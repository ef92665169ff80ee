"""The pass that removes heads and neurons. A branch's channels are its writer's inputs, laid out along its axes."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from typing import Literal, TypeAlias, get_args

import torch
from torch import Tensor

from functrain import masks, parallel, quant, random, tree
from functrain.axes import Axes, kind_of, sizes
from functrain.errors import InputError, require_among
from functrain.masks import Masks
from functrain.models import Branch, Decoder
from functrain.models._overlay import patterns_of
from functrain.passes._site import Pass, Site
from functrain.passes._statistics import Statistics
from functrain.random import Key
from functrain.sparse import find_pattern
from functrain.tree import Params

Score: TypeAlias = Literal["acts", "magnitude", "random"]


def cut(widths: Mapping[str, int], score: Score | Mapping[str, Tensor] = "acts", *, key: Key | int = 0) -> Pass:
    """Keep the best units of each branch, in their order, and note their channels' places under its first axis.

    `widths` says how many, for a kind of axis (`mlp`, `kv_heads`, `group`) or for one layer's (`mlp.3`). `score` is the
    norm of a channel's activations or of its weights, a draw from `key`, or your own for each branch's first axis. Each
    expert of a mixture keeps its own best neurons, and your scores for them may be (experts, neurons). The first three
    are called `acts`, `magnitude` and `random`.
    """
    if isinstance(score, str):
        require_among("score", score, get_args(Score))
    for axis, width in widths.items():
        require_among("axis that `cut` can narrow", kind_of(axis), ("mlp", "kv_heads", "group"))
        if width < 1:
            raise InputError(f"The width of {axis} is {width}. Keep at least one unit.")

    def apply(site: Site) -> Site:
        branch, axes = site.branch, site.model.axes
        shape = shape_of(axes, branch, site.params)
        wanted = [min(n, widths.get(a, widths.get(kind_of(a), n))) for a, n in zip(branch.axes, shape, strict=True)]
        if site.matrices != (branch.writer,) or wanted == shape:
            return site
        for axis in (axis for axis, a, b in zip(branch.axes, wanted, shape, strict=True) if a < b):
            axes.require_cuttable(kind_of(axis))
        if score == "acts":
            scores = site.statistics.squares.sqrt()
        elif score == "magnitude":
            scores = by_channel(axes, branch, {name: site.params[name].square() for name in weights_of(branch)}).sqrt()
        elif score == "random":
            own = random.fold_in(random.key(key, site.aim.device), branch.axes[0])
            scores = random.uniform(own if site.expert is None else random.fold_in(own, site.expert), shape)
        else:
            scores = score[branch.axes[0]]
            scores = scores[site.expert] if site.expert is not None and scores.ndim == 2 else scores
        return _only(site, _survivors(scores.view(shape), wanted), shape)

    name = score if isinstance(score, str) else tree.fingerprint({k: x.flatten().argsort() for k, x in score.items()})
    return Pass(apply, (), f"cut({dict(widths)}, {name}, {random.key(key).tolist()})")


def weights_of(branch: Branch) -> list[str]:
    return [f"{name}.weight" for name in (*branch.readers, branch.writer)]


def shape_of(axes: Axes, branch: Branch, params: Params) -> list[int]:
    size_of = sizes(axes, {name: params[name] for name in weights_of(branch)})
    return [size_of[axis] for axis in branch.axes]


def by_channel(axes: Axes, branch: Branch, like_params: Params) -> Tensor:
    """Each channel's sum over its rows and its column. A row that heads share is split evenly among them."""
    shape, like_params = shape_of(axes, branch, like_params), parallel.whole(like_params)
    if branch.router:  # as (experts, neurons)
        read: Tensor = torch.stack([like_params[name].sum(1).view(-1, *shape) for name in weights_of(branch)[:-1]]).sum(
            0
        )
        return read.add(like_params[f"{branch.writer}.weight"].view(len(read), -1, *shape).sum(1))
    total: Tensor = like_params[f"{branch.writer}.weight"].sum(0).view(shape)
    for name in weights_of(branch)[:-1]:
        own = [n if axis in axes.dims[name][0] else 1 for axis, n in zip(branch.axes, shape, strict=True)]
        rows = like_params[name].sum(1).view(own)
        total = total + rows * (rows.numel() / total.numel())
    return total


def _best(scores: Tensor, count: int) -> Tensor:
    """The places of the `count` highest along the last axis, in order. Of equal ones, the earlier goes."""
    return scores.argsort(stable=True)[..., scores.shape[-1] - count :].sort().values


def _survivors(scores: Tensor, shape: list[int]) -> Tensor:
    """The places of the channels that remain. A head scores mean + (10 / d) max over its d channels."""
    if scores.ndim == 1:
        return _best(scores, shape[0])
    heads = scores.mean(-1) + 10 / scores.shape[-1] * scores.amax(-1)
    groups = _best(heads.sum(1), shape[0])
    places = torch.arange(scores.numel(), device=scores.device).view(scores.shape)
    return places[groups[:, None], _best(heads[groups], shape[1])].flatten()


def _only(site: Site, channels: Tensor, shape: list[int]) -> Site:
    """The site with these channels alone, in every leaf that has them."""
    branch, dims, patterns = site.branch, site.model.axes.dims, dict(site.model.axes.patterns)
    for name, stack in site.model.overlaid(site.params).items():
        for overlay in stack:
            if name == branch.writer and overlay.quantizes:
                raise InputError(f"{name} is quantized, so a cut would break its groups. Cut first, and then quantize.")
            patterns |= patterns_of(name, overlay, dims[f"{name}.weight"])
    dims, along = Axes(patterns).dims, dict(zip(branch.axes, torch.unravel_index(channels, shape), strict=True))

    def taken(name: str, leaf: Tensor) -> Tensor:
        for place, dim in enumerate(dims.get(name, ())):
            if branch.axes[0] in dim:  # keys and values lack the axis of a group's heads, which share them
                places = torch.zeros_like(channels)
                for axis in (axis for axis in dim if axis in along):  # a site has one expert
                    places = places * shape[branch.axes.index(axis)] + along[axis]
                leaf = leaf.index_select(place, places.unique())
        return leaf

    def own_outputs() -> Statistics:
        found = site.statistics.of_channels(channels)
        for narrow, wide in ((found, site.statistics), (found.held_out, site.statistics.held_out)):
            if narrow and wide and wide.gram is not None:
                narrow.cross = site.aim.double() @ wide.gram[:, channels].double()
        return found

    params, cut_masks = ({name: taken(name, leaf) for name, leaf in own.items()} for own in (site.params, site.masks))
    narrower = replace(site, params=params, masks=cut_masks, aim=site.aim[:, channels], before_cut=own_outputs)
    narrower = replace(narrower, observe=cache(lambda: site.statistics.of_channels(channels)))
    return narrower.with_notes({branch.axes[0]: channels})


def require_sliceable(model: Decoder, alive: Masks) -> None:
    """Raise if removing inputs would shift the groups of an N:M pattern or of a quantizer.

    `alive` are the model's masks.
    """
    mend = "so slicing would break its groups. Slice the original first, and then compress it"
    if quantizers := [each for name in model.overlayable for each in model.overlays.of(name) if each.quantizes]:
        name = getattr(quant.format_of(model), "name", None) or getattr(quantizers[0], "number", quantizers[0])
        raise InputError(f"This model is quantized ({name}), {mend}.")
    in_blocks = {f"{name}.weight" for name in model.in_blocks}
    for name, live in masks.weights(alive).items():
        pattern = find_pattern(parallel.whole(live)) if name in in_blocks else None
        if pattern and pattern.of:
            raise InputError(f"This model has a {pattern} pattern, {mend}.")
