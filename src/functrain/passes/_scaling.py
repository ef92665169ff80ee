"""Channel scaling, as in SmoothQuant (Xiao et al.) and AWQ (Lin et al.): x / s and W s round better than x and W."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from functrain import axes
from functrain.passes._site import Site
from functrain.passes._solver import output_energy
from functrain.passes._statistics import Statistics
from functrain.quant import Grid, Quantizer
from functrain.quant._quantizer import in_groups, of_weights

_LARGEST_SCALE = 1e4


def with_scaled_channels(site: Site, quantizer: Quantizer, smooth_alpha: float) -> Site:
    """Return the site with W s, and with 1 / s folded into the norm or the matrix that makes its inputs.

    The site stays as it is if the quantizer asks for no scaling, or if nothing linear comes before it.
    """
    producer = site.group.folds_into
    if not (quantizer.scaling and producer and _can_absorb_scales(site, producer)):
        return site

    weight = site.weight
    shape = _channel_shape(site, producer)
    if quantizer.scaling == "awq":
        scales = _awq_scales(weight, site.statistics, shape, quantizer)
    else:
        scales = _smoothquant_scales(weight, site.statistics, shape, smooth_alpha)

    scaled_inputs = site.statistics.of_channels(scales=scales)
    site = _with_outputs_divided(site, producer, scales.view(shape)[:, 0].flatten())
    site = replace(site, aim=site.aim * scales, observe=lambda: scaled_inputs, before_cut=None)
    return site.with_weight(weight * scales)


def _channel_shape(site: Site, producer: str) -> list[int]:
    """Return the inputs' shape as (KV groups, heads in a group, channels of a head), with ones for absent axes.

    The heads of a KV group read the same rows of v, so they must share their scales.
    """
    channel_axes = site.group.channel_axes
    if not channel_axes:
        return [1, 1, site.aim.shape[1]]
    names = (*site.model.group_of(producer).matrices, *site.matrices)
    size_of = axes.sizes(site.model.axes, {f"{name}.weight": site.params[f"{name}.weight"] for name in names})
    return [size_of[axis] for axis in channel_axes]


def _can_absorb_scales(site: Site, producer: str) -> bool:
    """Tell whether each output of a norm or a matrix can be divided by its own scale, with no other change."""
    stack = tuple(overlay for overlay, _ in site.model.overlays.active(site.params, producer))
    if f"{producer}.weight" not in site.params or not all(overlay.quantizes for overlay in stack):
        return False
    quantizers = of_weights(stack)
    if any(isinstance(quantizer, Grid) for quantizer in quantizers):  # It could not store the divided scales.
        return False
    return not quantizers or quantizers[0].per != "tensor"


def _with_outputs_divided(site: Site, producer: str, scales: Tensor) -> Site:
    # Dividing a row and its quantizer's scales alike leaves its codes as they are.
    stack = tuple(overlay for overlay, _ in site.model.overlays.active(site.params, producer))
    row_scales = [quantizer.leaf for quantizer in of_weights(stack) if quantizer.per != "tensor"]
    divided = {}
    for short_name in ("weight", "bias", *row_scales):
        name = f"{producer}.{short_name}"
        if name in site.params:
            leaf = site.params[name]
            divided[name] = leaf / (scales if leaf.ndim == 1 else scales[:, None])
    return site.with_leaves(divided)


def _smoothquant_scales(weight: Tensor, inputs: Statistics, shape: list[int], alpha: float) -> Tensor:
    """Balance the largest magnitude of each input channel against that of its column."""
    input_sizes = _shared_in_group(inputs.peak, shape, torch.amax)
    weight_sizes = _shared_in_group(weight.abs().amax(0), shape, torch.amax)
    return _balancing_scales(input_sizes, weight_sizes, alpha)


def _awq_scales(weight: Tensor, inputs: Statistics, shape: list[int], quantizer: Quantizer) -> Tensor:
    """Balance the inputs' mean magnitudes against the columns' relative sizes, with the best of eleven exponents."""
    gram = inputs.gram
    assert gram is not None
    magnitudes = in_groups(weight.abs(), quantizer.group)
    relative = (magnitudes / magnitudes.amax(2, keepdim=True)).nan_to_num(0).flatten(1)[:, : weight.shape[1]]
    input_sizes = _shared_in_group(inputs.mean_magnitude, shape, torch.mean)
    weight_sizes = _shared_in_group(relative.mean(0), shape, torch.mean)

    def output_error(scales: Tensor) -> float:
        scaled = weight * scales
        rounded = quantizer.round(scaled, quantizer.fit(scaled)) / scales
        return float(output_energy(rounded - weight, gram).sum())

    candidates = [_balancing_scales(input_sizes, weight_sizes, tenths / 10) for tenths in range(11)]
    centred = [scales / (scales.max() * scales.min()).sqrt() for scales in candidates]
    return min(centred, key=output_error)


def _shared_in_group(values: Tensor, shape: list[int], reduce: Callable[..., Tensor]) -> Tensor:
    """Give each channel the `reduce` of its values over the heads of its KV group."""
    return reduce(values.view(shape), 1, keepdim=True).expand(shape).flatten()


def _balancing_scales(input_sizes: Tensor, weight_sizes: Tensor, alpha: float) -> Tensor:
    """Return s = a^alpha / w^(1 - alpha), for inputs of size a and columns of size w."""
    scales = _without_zeros(input_sizes) ** alpha / _without_zeros(weight_sizes) ** (1 - alpha)
    return scales.clamp(1 / _LARGEST_SCALE, _LARGEST_SCALE)


def _without_zeros(sizes: Tensor) -> Tensor:
    """Replace the zeros by the mean size. An input or a column that is all zeros says nothing about its scale."""
    return torch.where(sizes > 0, sizes, sizes.mean() if sizes.any() else 1.0)
