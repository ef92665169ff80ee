"""The pass that gives matrices their quantizers."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from itertools import groupby, pairwise
from typing import Literal, TypeAlias, get_args

import torch
from torch import Tensor

from functrain import axes
from functrain.errors import InputError, require_among
from functrain.models import Decoder
from functrain.models._decoder.config import fresh_sizes
from functrain.models._decoder.export import hf_sized_config
from functrain.models._decoder.weights import stored_tensors
from functrain.models._overlay import Stack, matching
from functrain.passes._obs import gptq, gptq_searching
from functrain.passes._scaling import scaled
from functrain.passes._site import Pass, Site
from functrain.passes._solver import factored
from functrain.quant import FORMATS, BlockQuantizer, Format, Quantizer
from functrain.quant._blocks import require_type
from functrain.quant._folding import has_own_grid, replaced_methods
from functrain.quant._format import stack_named
from functrain.quant._quantizer import of_inputs, of_weights
from functrain.sparse._pattern import is_sparse
from functrain.tree import Params

Scheme: TypeAlias = str | Format | Quantizer | None
Rounding: TypeAlias = Literal["nearest", "gptq", "search"]
_TABLES = ("embed", "head")


def quantize(
    scheme: Scheme | Mapping[str, Scheme],
    *,
    rounding: Rounding | None = None,
    smooth_alpha: float = 1.0,
) -> Pass:
    """Give each matrix a `scheme`: a format, by its name or as a `Format`, or one `Quantizer`.

    A name is one of llama.cpp's types such as `"q4_0"`, a server format such as `"w4a16"`, or one of `quant.FORMATS`.
    In a mapping such as `{"*.down": "q8_0", "*": "q4_0"}`, the first glob that matches decides, and None leaves a
    matrix alone. The embedding and the head need the keys `"embed"` and `"head"`.

    With the `rounding` `gptq`, each weight makes up for the rounding of those before it. `search` does that with the
    largest inputs first, and tries several scales for each group. It is the default, but for `quant.FORMATS`, which
    round to the `nearest`. `smooth_alpha` is SmoothQuant's exponent.

    A subclass of `Quantizer` is used as it is written. With a `fit` of its own the default is `gptq`, and with a
    `round` of its own only `nearest` is possible.
    """
    schemes = dict(scheme) if isinstance(scheme, Mapping) else {"*": scheme}
    presets = any(isinstance(own, Format) or own in FORMATS for own in schemes.values())
    used = [q for own in schemes.values() for q in _stack(own, 128) if isinstance(q, Quantizer)]
    rounding = _rounding_for(used, rounding, default="nearest" if presets else "search")

    def scheme_of(name: str) -> Scheme:
        if name in _TABLES or name in schemes:
            return schemes.get(name)
        return next((own for glob, own in schemes.items() if fnmatchcase(name, glob)), None)

    def apply(site: Site) -> Site:
        matching(site.model.overlayable, schemes.keys() - {*site.model.overlayable, *_TABLES})  # raises for a typo
        group = usual_group_size(site.model, site.params) if str in map(type, schemes.values()) else 0
        stacks = {name: _stack(own, group) for name in site.matrices if (own := scheme_of(name))}
        for first in of_weights(sum(stacks.values(), ()))[:1]:
            site = scaled(site, first, smooth_alpha)
        if site.matrices == (site.branch.writer,):  # a fold has changed what the readers' later quantizers see
            site = site.with_leaves(_later_scales(site, site.branch.readers, site.model.overlaid(site.params)))
        for stack, names in groupby(stacks, stacks.__getitem__):
            site = _quantized(site, tuple(names), stack, rounding, fused=not presets)
        return site

    needs = ["ranges"] * any(q.scaling or q.per in ("input", "token") for q in used)
    needs += ["gram"] * (rounding != "nearest" or any(q.scaling == "awq" for q in used))
    needs += ["tables"] * any(map(schemes.get, _TABLES))
    return Pass(apply, needs, f"quantize({schemes}, {rounding}, {smooth_alpha})")


def _rounding_for(quantizers: Sequence[Quantizer], asked: Rounding | None, default: Rounding) -> Rounding:
    """GPTQ rounds to our own grids, and the search also chooses the scales, so either could pass over a subclass."""
    possible: list[Rounding] = list(get_args(Rounding))
    require_among("rounding", asked or default, possible)
    for quantizer in of_weights(tuple(quantizers)):
        replaced = replaced_methods(quantizer)
        has_own_fit = "fit" in replaced and "candidates" not in replaced
        if has_own_grid(quantizer) or (has_own_fit and isinstance(quantizer, BlockQuantizer)):
            possible = ["nearest"]
        elif has_own_fit:
            possible = possible[:2]
        if asked and asked not in possible:
            raise InputError(
                f"The `rounding` {asked} would pass over the {' and '.join(sorted(replaced))} of "
                f"{type(quantizer).__name__}. Use {' or '.join(possible)}."
            )
    return asked or (default if default in possible else possible[-1])


def usual_group_size(model: Decoder, params: Params) -> int:
    """Return the largest of 128, 64 and 32 that divides the stored widths, or else 32, to which `save` pads the MLP."""
    config = hf_sized_config(model.config, axes.sizes(model.axes, params))
    size_of = fresh_sizes(config)
    widths = [axes.shape(model.axes, f"{names[0]}.weight", size_of)[1] for names in model.matrices]
    return next((size for size in (128, 64, 32) if not any(width % size for width in widths)), 32)


def _stack(scheme: Scheme, group: int) -> Stack:
    if isinstance(scheme, str):
        return stack_named(scheme, group)
    return scheme.of("") if isinstance(scheme, Format) else (scheme,) if scheme else ()


def _quantized(site: Site, names: tuple[str, ...], stack: Stack, rounding: str, fused: bool) -> Site:
    """With `stack` on these of the site's matrices."""
    part, leaves = replace(site, matrices=names), Params()
    weight, heights = part.weight, part.heights
    for first in of_weights(stack)[:1]:
        blocks, live = first.type if isinstance(first, BlockQuantizer) else None, part.live
        if blocks:
            require_type(names[0], first.number, weight.shape[1], any(is_sparse(part.masks, name) for name in names))
        # An embedding of its own multiplies no inputs, and 8 bits gain too little to pay for another forward pass.
        looked_up = names == ("embed",) and not site.model.config.tied
        shared = site.expert is not None and first.per == "tensor"  # its grid is known only once all experts are done
        how = "nearest" if looked_up or shared or (names[0] in _TABLES and first.bits == 8) else rounding
        if how != "nearest" and (blocks or how == "search") and not weight.shape[1] % (first.group or 1):
            held = live if not blocks or blocks.has_zero else None
            weight, leaf = gptq_searching(weight, site.statistics, first, held)
            scales = [own.clone() for own in (leaf.split(heights) if leaf.ndim else [leaf] * len(names))]
        else:
            scales = _fitted(site.model, first, weight.split(heights), fused)
            if how != "nearest" and (gram := site.statistics.gram) is not None:
                by_row = torch.cat([x.expand(n, *x.shape[1:] or [1]) for x, n in zip(scales, heights, strict=True)])
                weight, by_row = gptq(weight, factored(gram).factor, first, by_row, live)
                scales = scales if first.per == "tensor" else [own.clone() for own in by_row.split(heights)]
        part = replace(part, aim=weight).with_weight(weight)
        leaves = {f"{name}.{first.leaf}": scale for name, scale in zip(names, scales, strict=True)}
    leaves |= _later_scales(replace(part, params=part.params | leaves), names, dict.fromkeys(names, stack))
    if inputs := of_inputs(stack):
        leaves |= {f"{name}.{inputs.leaf}": inputs.fit(site.statistics.peak) for name in names}
    site = site.with_leaves(part.params)
    for name in names:
        for overlay in stack:
            site = site.with_overlay(name, overlay, {leaf: leaves[f"{name}.{leaf}"] for leaf in overlay.axes})
    return site


def _later_scales(site: Site, names: Sequence[str], stacks: Mapping[str, Stack]) -> Params:
    """Those of a second quantizer of the weights, from what the first gives."""
    found: Params = {}
    for quantizers, same in groupby(names, lambda name: of_weights(stacks.get(name, ()))):
        own = list(same)
        for first, later in pairwise(quantizers):
            rounded = [first.round(site.params[f"{name}.weight"], site.params[f"{name}.{first.leaf}"]) for name in own]
            found |= {f"{n}.{later.leaf}": x for n, x in zip(own, _fitted(site.model, later, rounded), strict=True)}
    return found


def _fitted(model: Decoder, quantizer: Quantizer, weights: Sequence[Tensor], fused: bool = False) -> list[Tensor]:
    """Matrices share a whole-tensor scale if they will be `fused`, as in vLLM, or the family stores them as one."""
    together = quantizer.per == "tensor" and (fused or any(len(own.parts) > 1 for own in stored_tensors(model)))
    return [quantizer.fit(torch.cat(list(weights)) if together else weight) for weight in weights]
