"""Before it is quantized or written, a model gets the shapes that its GGUF file will have. It computes the same."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from functrain import axes, masks, models, parallel, quant
from functrain.axes import Axes, kind_of
from functrain.errors import InputError
from functrain.io._described import checked_config, refuse_own, require_declared_biases
from functrain.io._gguf.architecture import allows_widths_by_layer, require_computable, rotated_modules
from functrain.models import Config, Decoder, Model, ModuleLM
from functrain.models._bundle import Bundle, model_of
from functrain.models._decoder.config import fresh_sizes
from functrain.models._decoder.export import padded_masks, rescaled, sliced, widest_config
from functrain.models._wrapped.export import to_hf
from functrain.quant import BlockQuantizer
from functrain.quant._folding import fold
from functrain.quant._format import with_overlays
from functrain.quant._quantizer import of_inputs
from functrain.tree import Params

log = logging.getLogger("functrain")

_BLOCK = 32  # llama.cpp quantizes no row whose length is not a multiple of this.
_PRUNED_AND_TYPED = "This model was pruned and then given llama.cpp's types. Use `quantize`, which pads it first."


def quantizers_of(model: object, params: Params) -> dict[str, BlockQuantizer]:
    """Return the quantizer of each matrix that is in one of llama.cpp's types."""
    stacks = model.overlaid(params) if isinstance(model, Model) else {}
    return {name: last for name, (*_, last) in stacks.items() if isinstance(last, BlockQuantizer)}


def shaped(bundle: Bundle, multiple: int = _BLOCK) -> Bundle:
    """Slice out dead units, and pad each width with zeros to a multiple of 32 that the architecture allows.

    With a larger `multiple`, each width for which that is exact is padded further, as super-blocks need.

    A layout that comes from a converter's file takes the model's sizes as they are.
    """
    refuse_own(bundle, "A GGUF file")
    if bundle.gguf_layout is not None:
        if masks.live_indices(bundle.masks):
            raise InputError("This model has pruned units, so it no longer has the sizes of the converter's file.")
        return _with_block_types_only(fold(bundle))
    if isinstance(bundle.model, ModuleLM):
        return _shaped_module(_with_block_types_only(fold(bundle)), multiple)

    require_computable(bundle.decoder.config)
    checked_config(bundle.decoder, bundle.config)
    require_declared_biases(bundle.decoder, bundle.params)
    bundle = _with_block_types_only(fold(bundle))
    model = bundle.decoder
    quantizers = quantizers_of(model, bundle.params)

    params, weight_masks = sliced(model, bundle.params, bundle.masks)
    sizes = axes.sizes(model.axes, params)
    config, padded_sizes = _padded_sizes(model.config, sizes, multiple)
    if empty := [axis for axis, size in sizes.items() if not size]:
        raise InputError(f"The axis {empty[0]} has no units, and llama.cpp cannot run such a layer. Keep at least one.")
    changes_width = config.width != model.config.width or config.width != sizes["residual"]
    if quantizers and (changes_width or masks.live_indices(bundle.masks)):
        raise InputError(_PRUNED_AND_TYPED)

    has_norm_weights = config.gains
    if changes_width and has_norm_weights:  # RMSNorm will divide by the new width, and its weights make up for that.
        params = rescaled(model, params, math.sqrt(model.config.width / config.width))
    scales = {
        f"{name}.{quantizer.leaf}": _padded_scales(model, name, quantizer, params, sizes, padded_sizes)
        for name, quantizer in quantizers.items()
    }
    padded = replace(
        bundle,
        model=replace(model, config=config),
        params=axes.pad(model.axes, params, padded_sizes) | scales,
        masks=padded_masks(model, weight_masks, sizes, padded_sizes),
    )
    return padded if has_norm_weights else _as_gpt_neox(padded, model.config.width)


def _shaped_module(bundle: Bundle[Any], multiple: int) -> Bundle:
    """Do the work of `shaped` for one of transformers' own models, of which only the MLPs can be padded."""
    model = bundle.model
    weights = {name: bundle.params[name] for name in model.plain_leaves(bundle.params)}
    is_quantized = len(weights) < len(bundle.params)
    padded = to_hf(model, weights, bundle.masks, 1 if is_quantized else multiple)
    if not (padded.widths or masks.live_indices(bundle.masks)):
        return replace(bundle, model=padded.model)
    if is_quantized:
        raise InputError(_PRUNED_AND_TYPED)
    sizes = axes.sizes(padded.model.axes, padded.params)
    weight_masks = padded_masks(padded.model, padded.masks, sizes | padded.widths, sizes)
    return replace(bundle, model=padded.model, params=padded.params, masks=weight_masks)


def warn_of_lost_zeros(bundle: Bundle) -> None:
    if masks.weights(bundle.masks) and isinstance(bundle.model, Decoder) and not bundle.model.config.gains:
        log.warning("llama.cpp needs a connectome GPT's stream turned, so it keeps its function but not its zeros.")


def _with_block_types_only(bundle: Bundle) -> Bundle:
    """Keep the quantizers that are one of llama.cpp's types. Any other quantizer of weights is folded into them."""
    model = model_of(bundle)
    stacks = model.overlaid(bundle.params)
    kept = {name: stack for name, stack in stacks.items() if len(stack) == 1 and isinstance(stack[0], BlockQuantizer)}
    others = {name: stack for name, stack in stacks.items() if name not in kept}
    for name, stack in others.items():
        if of_inputs(stack):
            raise InputError(
                f"This model rounds the inputs of {name}, which llama.cpp would not. "
                "Run `functrain quantize` on this model, or better on its original."
            )
    params = quant.rounded(with_overlays(model, others), bundle.params) if others else bundle.params
    return replace(bundle, model=with_overlays(model, kept), params=params)


def _rounded_up(size: int, multiple: int = _BLOCK) -> int:
    return size + -size % multiple


def _padded_sizes(config: Config, sizes: dict[str, int], multiple: int) -> tuple[Config, dict[str, int]]:
    """Return the file's config, and the size of each axis there, for a model whose axes have these `sizes`."""
    has_partial_rope = config.rotary and config.rotary.share != 1
    heads_make_up_width = config.family == "olmo2" or (config.family == "phi3" and has_partial_rope)
    has_long_rope = config.rotary and config.rotary.long
    can_widen = config.norm == "rms" and config.gains and not (heads_make_up_width or has_long_rope)
    if can_widen and multiple > _BLOCK:
        sizes = sizes | _padded_heads(config, sizes, multiple)
    widest = replace(widest_config(config, sizes), family=config.family)
    width_of_heads = widest.heads * config.head_dim
    width = _rounded_up(sizes["residual"], multiple if can_widen else _BLOCK) if config.norm == "rms" else config.width
    if not config.gains:  # `_as_gpt_neox` needs a spare dimension, and heads that make up the width.
        width = _rounded_up(max(sizes["residual"] + 1, width_of_heads), math.lcm(_BLOCK, config.head_dim))
        widest = replace(widest, heads=width // config.head_dim, kv_heads=width // config.head_dim)
    if heads_make_up_width:  # llama.cpp needs that of these families.
        width = max(width, width_of_heads)
    moe = replace(widest.mixture, mlp=_rounded_up(widest.mixture.mlp, multiple)) if widest.mixture else None
    widest = replace(widest, width=width, mlp=_rounded_up(widest.mlp, multiple), mixture=moe)

    padded_sizes = fresh_sizes(widest)
    if allows_widths_by_layer(config):
        for axis, size in sizes.items():
            if "." in axis:  # The axis belongs to one layer, as `mlp.3` does.
                padded_sizes[axis] = _rounded_up(size, multiple) if kind_of(axis) == "mlp" else size
    return widest, padded_sizes


def _padded_heads(config: Config, sizes: dict[str, int], multiple: int) -> dict[str, int]:
    """Return the sizes that give each layer the fewest heads whose width is a `multiple`, and the least cache."""
    step = multiple // math.gcd(multiple, config.head_dim)  # The number of heads must be a multiple of this.
    padded = {}
    for layer in range(config.layers):
        kv_axis, group_axis = f"kv_heads.{layer}", f"group.{layer}"
        pairs = [
            (kv_heads, _rounded_up(sizes[group_axis], step // math.gcd(step, kv_heads)))
            for kv_heads in range(sizes[kv_axis], sizes[kv_axis] + step)
        ]
        padded[kv_axis], padded[group_axis] = min(pairs, key=math.prod)
    return padded


def _padded_scales(
    model: Decoder,
    name: str,
    quantizer: BlockQuantizer,
    params: Params,
    sizes: dict[str, int],
    padded_sizes: dict[str, int],
) -> Tensor:
    """Return a matrix's scales, padded as it will be.

    A scale of zero makes a block of zeros in every type. So padding is possible if it comes in whole blocks.
    """
    scales = params[f"{name}.{quantizer.leaf}"]
    row_axes, column_axes = model.axes.dims[f"{name}.weight"]
    row_count, column_count = params[f"{name}.weight"].shape
    rows = _numbers_after_padding(row_axes, row_count, sizes, padded_sizes)
    columns = _numbers_after_padding(column_axes, column_count, sizes, padded_sizes)
    if rows.all() and columns.all():
        return scales

    span = quantizer.type.span
    span_of_column = (columns + span - 1) // span  # Spans too are numbered from 1, with 0 for padding.
    spans = span_of_column[::span]
    if not torch.equal(span_of_column, spans.repeat_interleave(span)):
        raise InputError(
            f"llama.cpp needs {name} padded, which would split its blocks. Use `quantize`, which pads first."
        )
    by_span = parallel.whole(scales).unflatten(1, (-1, sum(quantizer.type.counts)))
    zeros_first = torch.nn.functional.pad(by_span, (0, 0, 1, 0, 1, 0))  # Row 0 and span 0 are now zeros.
    padded: Tensor = parallel.like(zeros_first[rows][:, spans].flatten(1), scales)
    return padded


def _numbers_after_padding(
    dimension: Sequence[str], count: int, sizes: dict[str, int], padded_sizes: dict[str, int]
) -> Tensor:
    """Return, for each entry of a padded dimension, its position before padding, counted from 1, or 0 for padding.

    `dimension` lists the axes that the dimension is made of, and `count` is its length before padding.
    """
    layout = Axes({"numbers": f"({' '.join(dimension)})"}, sizes)
    return axes.pad(layout, {"numbers": torch.arange(1, count + 1)}, padded_sizes)["numbers"]


def _as_gpt_neox(bundle: Bundle, divisor: int) -> Bundle:
    """Return a GPT-NeoX that computes what this connectome GPT does, whose RMSNorm divides by `divisor`.

    No architecture has RMSNorm with a plain GELU. But LayerNorm is RMSNorm on a stream whose mean is zero. The last
    dimension of the stream is spare, and so always zero, and a reflection turns that dimension into the mean.
    """
    model = bundle.decoder
    width = model.config.width
    params: Params = parallel.whole(quant.rounded(model, bundle.params))
    config = _gpt_neox_config(bundle, divisor)
    neox = replace(model, config=models.decoder(config).config)

    embedding = params["embed.weight"]
    normal = embedding.new_full((width, 1), width**-0.5)
    normal[-1] -= 1
    normal = normal * (2 / normal.square().sum()).sqrt()  # The reflection is I - normal normal'.
    branch_scales = {branch.writer: branch.scale for block in model.layout for branch in block.branches}
    rotated = rotated_modules(model)

    def leaf(name: str) -> Tensor:
        if name not in params:  # Only GPT-NeoX has this norm weight or bias.
            value = math.sqrt(divisor / width) if name.endswith(".weight") else 0.0
            return embedding.new_full(axes.shape(neox.axes, name, fresh_sizes(neox.config)), value)
        module = name.rpartition(".")[0]
        weight = params[name]
        if (
            module in rotated
        ):  # GPT-NeoX's RoPE turns the other way. A sign on the second half of each head undoes that.
            by_half = weight.unflatten(0, (-1, 2, model.config.head_dim // 2))
            weight = (by_half * embedding.new_tensor([1, -1])[:, None, None]).flatten(0, 2)
        if module in branch_scales:  # It writes to the stream, and every other matrix reads from it.
            return (weight - normal @ (normal.T @ weight)) * branch_scales[module]
        return weight - (weight @ normal) @ normal.T

    reflected = parallel.like({name: leaf(name) for name in neox.axes.patterns}, bundle.params["embed.weight"])
    return replace(bundle, model=neox, params=reflected, config=config, masks={}, frozen=())


def _gpt_neox_config(bundle: Bundle, divisor: int) -> dict[str, Any]:
    config = bundle.decoder.config
    token_ids = {name: bundle.config[name] for name in ("bos_token_id", "eos_token_id") if name in bundle.config}
    return token_ids | {
        "model_type": "gpt_neox",
        "vocab_size": config.vocab,
        "max_position_embeddings": config.positions,
        "num_hidden_layers": config.layers,
        "hidden_size": config.width,
        "num_attention_heads": config.heads,
        "intermediate_size": config.mlp,
        "rotary_pct": 1.0,
        "use_parallel_residual": False,
        "layer_norm_eps": config.eps * divisor / config.width,
    }
