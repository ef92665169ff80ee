"""The pass that gives matrices their quantizers."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from itertools import groupby, pairwise
from typing import Literal, TypeAlias, get_args

import torch
from torch import Tensor

from functrain.errors import InputError, require_among
from functrain.models import Model
from functrain.models._overlay import Stack, matching
from functrain.passes._rounding import round_left_to_right, round_with_search
from functrain.passes._scaling import with_scaled_channels
from functrain.passes._site import Pass, Site
from functrain.quant import BlockQuantizer, Format, Grid, Quantizer, format_names
from functrain.quant._block_types import require_type
from functrain.quant._folding import has_own_grid, replaced_methods
from functrain.quant._quantizer import of_inputs, of_weights
from functrain.quant._table import DEFAULT_GROUP_SIZE, quantizers_named
from functrain.sparse._pattern import is_sparse
from functrain.tree import Params

Scheme: TypeAlias = str | Format | Quantizer | None
Rounding: TypeAlias = Literal["nearest", "gptq", "search"]

_TABLES = ("embed", "head")
_WEIGHTS_OF_TABLE_AT_ONCE = 1 << 22


def quantize(
    scheme: Scheme | Mapping[str, Scheme],
    *,
    rounding: Rounding | None = None,
    smooth_alpha: float = 1.0,
) -> Pass:
    """Return the pass that gives each matrix a `scheme`: a name from `quant.FORMATS`, a `Format`, or one `Quantizer`.

    In a mapping such as `{"*.down": "q8_0", "*": "q4_0"}`, the first glob that matches decides, and None leaves a
    matrix alone. No glob matches a table: the embedding and the head need the keys `"embed"` and `"head"`.

    With the `rounding` `gptq`, each weight makes up for the rounding of those before it. `search` does that with the
    largest inputs first, and tries several scales for each group. It is the default, except for Model Optimizer's
    presets, which round to the `nearest`. `smooth_alpha` is SmoothQuant's exponent.

    A subclass of `Quantizer` is used as it is written. With a `fit` of its own the default is `gptq`, and with a
    `round` of its own only `nearest` is possible.
    """
    schemes = dict(scheme) if isinstance(scheme, Mapping) else {"*": scheme}
    has_names = any(isinstance(scheme, str) for scheme in schemes.values())
    has_presets = any(isinstance(scheme, Format) or scheme in format_names("modelopt") for scheme in schemes.values())
    overlays = [overlay for scheme in schemes.values() for overlay in _stack_of(scheme, DEFAULT_GROUP_SIZE)]
    quantizers = [overlay for overlay in overlays if isinstance(overlay, Quantizer)]
    rounding = _choose_rounding(quantizers, rounding, default="nearest" if has_presets else "search")

    def apply(site: Site) -> Site:
        _require_matches(schemes, site.model)
        group_size = usual_group_size(site.model, site.params) if has_names else DEFAULT_GROUP_SIZE
        stacks: dict[str, Stack] = {}
        for name in site.matrices:
            if stack := _stack_of(_scheme_for(name, schemes, site.model), group_size):
                stacks[name] = stack

        if weight_quantizers := [quantizer for stack in stacks.values() for quantizer in of_weights(stack)]:
            site = with_scaled_channels(site, weight_quantizers[0], smooth_alpha)
        producer = site.group.folds_into
        if producer and producer in site.model.in_blocks:
            # Channel scales may have been folded into the producer's rows. If it has a second weight quantizer, as in
            # W4A8, that quantizer's scale must be fitted again.
            earlier = site.model.group_of(producer).matrices
            site = site.with_leaves(_later_scales(site, earlier, site.model.overlaid(site.params)))
        for stack, names in groupby(stacks, key=lambda name: stacks[name]):
            site = _with_quantizers(site, tuple(names), stack, rounding, fused=not has_presets)
        return site

    needs = []
    if any(quantizer.scaling or quantizer.per in ("input", "token") for quantizer in quantizers):
        needs.append("ranges")
    if rounding != "nearest" or any(quantizer.scaling == "awq" for quantizer in quantizers):
        needs.append("gram")
    if any(scheme and _may_name_table(key) for key, scheme in schemes.items()):
        needs.append("tables")
    return Pass(apply, needs, f"quantize({schemes}, {rounding}, {smooth_alpha})")


def usual_group_size(model: Model, params: Params) -> int:
    """Return the largest of 128, 64 and 32 that divides the stored widths, or else 32, to which `save` pads the MLP."""
    widths = model.stored_widths(params)
    for size in (128, 64):
        if all(width % size == 0 for width in widths):
            return size
    return 32


def _require_matches(schemes: Mapping[str, Scheme], model: Model) -> None:
    """Raise for a glob that matches no matrix, since that is a typo."""
    names = model.overlayable
    matching(names, schemes.keys() - {*names, *_TABLES})


def _may_name_table(key: str) -> bool:
    """Beside `embed` and `head`, a model may have more tables, such as Gemma 4's embedding for each layer."""
    return not key.startswith("blocks.") and not set(key) & set("*?[")


def _scheme_for(name: str, schemes: Mapping[str, Scheme], model: Model) -> Scheme:
    if name in model.tables or name in schemes:
        return schemes.get(name)
    return next((scheme for glob, scheme in schemes.items() if fnmatchcase(name, glob)), None)


def _stack_of(scheme: Scheme, group_size: int) -> Stack:
    if not scheme:
        return ()
    if isinstance(scheme, str):
        return quantizers_named(scheme, group_size)
    return scheme.quantizers if isinstance(scheme, Format) else (scheme,)


def _choose_rounding(quantizers: Sequence[Quantizer], asked: Rounding | None, default: Rounding) -> Rounding:
    """Return a rounding that runs all methods that a user's subclass of `Quantizer` has replaced.

    GPTQ rounds to the built-in grids, so it would ignore a subclass's `round`. The rounding `search` also chooses the
    scales itself, so it would ignore the subclass's `fit` too.
    """
    possible: list[Rounding] = list(get_args(Rounding))
    require_among("rounding", asked or default, possible)
    for quantizer in of_weights(tuple(quantizers)):
        replaced = replaced_methods(quantizer)
        has_own_fit = "fit" in replaced and "candidates" not in replaced
        if has_own_grid(quantizer) or (has_own_fit and isinstance(quantizer, BlockQuantizer | Grid)):
            possible = ["nearest"]
        elif has_own_fit:
            possible = [rounding for rounding in possible if rounding != "search"]
        if asked and asked not in possible:
            raise InputError(
                f"The `rounding` {asked} would pass over the {' and '.join(sorted(replaced))} of "
                f"{type(quantizer).__name__}. Use {' or '.join(possible)}."
            )
    return asked or (default if default in possible else possible[-1])


def _with_quantizers(site: Site, names: tuple[str, ...], stack: Stack, rounding: Rounding, fused: bool) -> Site:
    """Return the site with the quantizers `stack` on its matrices `names`."""
    part = replace(site, matrices=names)
    scales: Params = {}
    if weight_quantizers := of_weights(stack):
        first = weight_quantizers[0]
        if _keeps_stored_table(part, first, rounding):
            first_scales = [_fit_table(part, first)]
        else:
            weight, first_scales = _round(part, first, rounding, fused)
            part = replace(part, aim=weight).with_weight(weight)
        scales = {f"{name}.{first.leaf}": scale for name, scale in zip(names, first_scales, strict=True)}
    scales |= _later_scales(replace(part, params=part.params | scales), names, dict.fromkeys(names, stack))
    if input_quantizer := of_inputs(stack):
        scales |= {f"{name}.{input_quantizer.leaf}": input_quantizer.fit(site.statistics.peak) for name in names}

    site = site.with_leaves(part.params)
    for name in names:
        for overlay in stack:
            site = site.with_overlay(name, overlay, {leaf: scales[f"{name}.{leaf}"] for leaf in overlay.axes})
    return site


def _keeps_stored_table(site: Site, quantizer: Quantizer, rounding: Rounding) -> bool:
    """Tell whether the site is a table that only needs scales, which can be fitted to some of its rows at a time."""
    name = site.matrices[0]
    is_plain_table = name in site.model.tables and f"{name}.weight" not in site.masks
    is_fitted_by_rows = quantizer.per != "tensor" and not replaced_methods(quantizer)
    is_nearest = rounding == "nearest" or _gains_nothing_from_gptq(site, quantizer)
    return is_plain_table and is_fitted_by_rows and is_nearest and not site.model.overlays.active(site.params, name)


def _fit_table(site: Site, quantizer: Quantizer) -> Tensor:
    """Return the quantizer's leaf for a table. No copy of the table is made, since it may take gigabytes."""
    table = site.params[f"{site.matrices[0]}.weight"]
    if not torch.stack(table.aminmax()).isfinite().all():
        raise InputError(f"{site.matrices[0]} has weights that are not finite.")
    quantizer = _checked(site, quantizer, table)
    rows_at_once = max(1, _WEIGHTS_OF_TABLE_AT_ONCE // table.shape[1])
    return torch.cat([quantizer.fit(rows) for rows in table.split(rows_at_once)])


def _checked(site: Site, quantizer: Quantizer, weight: Tensor) -> Quantizer:
    """Return the quantizer that fits scales to the site's stacked `weight`. It raises if that cannot hold them."""
    width = weight.shape[1]
    if isinstance(quantizer, BlockQuantizer):
        sparse = any(is_sparse(site.masks, name) for name in site.matrices)
        require_type(site.matrices[0], quantizer.number, width, sparse)
    if isinstance(quantizer, Grid):
        if obstacle := quantizer.obstacle(width, any(is_sparse(site.masks, name) for name in site.matrices)):
            raise InputError(f"{site.matrices[0]} {obstacle}.")
        return quantizer.for_matrices(weight)
    return quantizer


def _round(site: Site, quantizer: Quantizer, rounding: Rounding, fused: bool) -> tuple[Tensor, list[Tensor]]:
    """Return the site's stacked weights to store, and the quantizer's leaf for each of its matrices.

    With the rounding `nearest` the weights stay as they are, since the quantizer rounds them whenever they are used.
    """
    weight = site.weight
    heights = site.heights
    width = weight.shape[1]
    block_type = quantizer.type if isinstance(quantizer, BlockQuantizer) else None
    quantizer = _checked(site, quantizer, weight)
    if rounding == "nearest" or _gains_nothing_from_gptq(site, quantizer):
        return weight, _fit_scales(site.model, quantizer, weight.split(heights), fused)

    if isinstance(quantizer, Grid):
        weight, leaf = round_with_search(weight, site.statistics, quantizer, site.live if quantizer.has_zero else None)
        return weight, [part.clone() for part in leaf.split(heights)]

    # llama.cpp's types always take the search. It needs whole groups, which those types always have.
    has_whole_groups = not quantizer.group or width % quantizer.group == 0
    if (block_type or rounding == "search") and has_whole_groups:
        can_hold_zeros = not block_type or block_type.has_zero
        weight, leaf = round_with_search(weight, site.statistics, quantizer, site.live if can_hold_zeros else None)
        leaves = leaf.split(heights) if leaf.ndim else [leaf] * len(heights)
        return weight, [leaf.clone() for leaf in leaves]

    scales = _fit_scales(site.model, quantizer, weight.split(heights), fused)
    gram = site.statistics.gram
    assert gram is not None
    by_row = torch.cat(
        [scale.expand(rows, -1 if scale.ndim else 1) for scale, rows in zip(scales, heights, strict=True)]
    )
    weight, by_row = round_left_to_right(weight, gram, quantizer, by_row, site.live)
    if quantizer.per == "tensor":
        return weight, scales
    return weight, [scale.clone() for scale in by_row.split(heights)]


def _gains_nothing_from_gptq(site: Site, quantizer: Quantizer) -> bool:
    is_table = site.matrices[0] in site.model.tables
    # An embedding that is not also the head multiplies no inputs.
    is_only_looked_up = is_table and site.matrices[0] != site.model.head_name
    # A scale that all experts share is known only once they are all done.
    has_unknown_grid = site.expert is not None and quantizer.per == "tensor"
    # The head's statistics cost another forward pass, and at 8 bits GPTQ gains too little to justify it.
    is_fine_table = is_table and quantizer.bits == 8
    return is_only_looked_up or has_unknown_grid or is_fine_table


def _later_scales(site: Site, names: Sequence[str], stacks: Mapping[str, Stack]) -> Params:
    """Return the scales of each weight quantizer that follows another, as FP8 follows int4 in W4A8.

    They are fitted to what the quantizer before gives.
    """
    scales: Params = {}
    for quantizers, alike in groupby(names, key=lambda name: of_weights(stacks.get(name, ()))):
        matrices = list(alike)
        for earlier, later in pairwise(quantizers):
            rounded = [
                earlier.round(site.params[f"{name}.weight"], site.params[f"{name}.{earlier.leaf}"]) for name in matrices
            ]
            for name, scale in zip(matrices, _fit_scales(site.model, later, rounded), strict=True):
                scales[f"{name}.{later.leaf}"] = scale
    return scales


def _fit_scales(model: Model, quantizer: Quantizer, weights: Sequence[Tensor], fused: bool = False) -> list[Tensor]:
    """Return the quantizer's leaf for each of the matrices.

    They share a whole-tensor scale if they will be `fused`, as in vLLM, or if the model's family stores them as one.
    """
    if quantizer.per == "tensor" and (fused or model.fuses_matrices):
        together = torch.cat(list(weights))
        return [quantizer.fit(together) for _ in weights]
    return [quantizer.fit(weight) for weight in weights]
