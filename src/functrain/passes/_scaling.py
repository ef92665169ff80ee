"""Channel scaling, as in SmoothQuant (Xiao et al.) and AWQ (Lin et al.): x / s and W s round better than x and W."""

from dataclasses import replace

import torch
from torch import Tensor

from functrain.passes._cut import shape_of
from functrain.passes._site import Site
from functrain.passes._solver import output_energy
from functrain.passes._statistics import Statistics
from functrain.quant import Quantizer
from functrain.quant._quantizer import in_groups, of_weights

_LIMIT = 1e4


def scaled(site: Site, quantizer: Quantizer, smooth_alpha: float) -> Site:
    """With W s, and with 1 / s folded into the norm or reader before. Where nothing linear comes before, s is 1."""
    branch, weight = site.branch, site.weight
    source = branch.linear_in if site.matrices == (branch.writer,) else branch.norm
    stack = tuple(overlay for overlay, _ in site.model.overlays.active(site.params, source or ""))
    foldable = all(overlay.quantizes for overlay in stack) and all(q.per != "tensor" for q in of_weights(stack)[:1])
    if not (quantizer.scaling and f"{source}.weight" in site.params and foldable):
        return site
    # Along the middle axis, which is a group's heads, channels come from one output and so share an s.
    shape = shape_of(site.model.axes, branch, site.params) if source != branch.norm else [weight.shape[1]]
    shape, inputs = [1, 1, *shape][-3:], site.statistics
    if quantizer.scaling == "awq":
        scales = awq(weight, inputs, shape, quantizer)
    else:
        scales = smoothquant(weight, inputs, shape, smooth_alpha)
    # Dividing a row and its quantizer's scales alike leaves its codes as they are.
    own, by_row = scales.view(shape)[:, 0].flatten(), [q.leaf for q in of_weights(stack) if q.per != "tensor"]
    leaves = {n: site.params[n] for leaf in ("weight", "bias", *by_row) if (n := f"{source}.{leaf}") in site.params}
    site = site.with_leaves({name: x / (own if x.ndim == 1 else own[:, None]) for name, x in leaves.items()})
    inputs = inputs.of_channels(scales=scales)
    return replace(site, aim=site.aim * scales, observe=lambda: inputs, before_cut=None).with_weight(weight * scales)


def smoothquant(weight: Tensor, inputs: Statistics, shape: list[int], alpha: float) -> Tensor:
    """s = a^alpha / w^(1 - alpha), from the largest magnitudes of each input channel and each column."""
    a, w = (x.view(shape).amax(1, keepdim=True).expand(shape).flatten() for x in (inputs.peak, weight.abs().amax(0)))
    return _scales(a, w, alpha)


def awq(weight: Tensor, inputs: Statistics, shape: list[int], quantizer: Quantizer) -> Tensor:
    """Of eleven s between the columns' relative sizes and the inputs' mean magnitudes, that with the least error."""
    assert inputs.gram is not None
    sizes, gram = in_groups(weight.abs(), quantizer.group), inputs.gram
    relative = (sizes / sizes.amax(2, keepdim=True)).nan_to_num(0).flatten(1)[:, : weight.shape[1]].mean(0)
    x, w = (x.view(shape).mean(1, keepdim=True).expand(shape).flatten() for x in (inputs.mean_magnitude, relative))

    def error(scales: Tensor) -> float:
        scaled = weight * scales
        return float(output_energy(quantizer.round(scaled, quantizer.fit(scaled)) / scales - weight, gram).sum())

    candidates = (_scales(x, w, tenths / 10) for tenths in range(11))
    return min((s / (s.max() * s.min()).sqrt() for s in candidates), key=error)


def _scales(inputs: Tensor, weights: Tensor, alpha: float) -> Tensor:
    # A silent input or an empty column tells nothing, so it is taken for an average one.
    inputs, weights = (torch.where(x > 0, x, x.mean() if x.any() else 1.0) for x in (inputs, weights))
    return (inputs**alpha / weights ** (1 - alpha)).clamp(1 / _LIMIT, _LIMIT)
