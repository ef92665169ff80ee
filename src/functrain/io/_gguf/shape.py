"""A model with the shapes that its GGUF file will have. It computes the same, and is what gets quantized."""

import logging
import math
from dataclasses import replace

import torch
from torch import Tensor

from functrain import axes, masks, models, parallel, quant
from functrain.axes import Axes, kind_of
from functrain.errors import InputError
from functrain.io._described import checked_config, require_declared_biases
from functrain.io._gguf.architecture import allows_widths_by_layer, require_computable
from functrain.models import Config, Decoder
from functrain.models._bundle import Bundle
from functrain.models._decoder.config import fresh_sizes
from functrain.models._decoder.export import padded_masks, rescaled, sliced, widest_config
from functrain.quant import BlockQuantizer
from functrain.quant._folding import fold
from functrain.quant._format import with_overlays
from functrain.quant._quantizer import of_inputs
from functrain.tree import Params

log = logging.getLogger("functrain")

_BLOCK = 32  # llama.cpp quantizes no row that is not a multiple of this


def quantizers_of(model: object, params: Params) -> dict[str, BlockQuantizer]:
    """Those of llama.cpp's types, by matrix."""
    stacks = model.overlaid(params) if isinstance(model, Decoder) else {}
    return {name: own for name, (*_, own) in stacks.items() if isinstance(own, BlockQuantizer)}


def shaped(bundle: Bundle) -> Bundle:
    """Dead units are sliced out, and zeros pad each width to a multiple of 32 that the architecture allows."""
    require_computable(bundle.decoder.config)
    checked_config(bundle.decoder, bundle.config)
    require_declared_biases(bundle.decoder, bundle.params)
    bundle = _with_block_types_only(fold(bundle))
    model, quantizers = bundle.decoder, quantizers_of(bundle.model, bundle.params)
    params, alive = sliced(model, bundle.params, bundle.masks)
    config, size_of = _sizes(model.config, now := axes.sizes(model.axes, params))
    if empty := [axis for axis, size in now.items() if not size]:
        raise InputError(f"The axis {empty[0]} has no units, and llama.cpp cannot run such a layer. Keep at least one.")
    moved = config.width != model.config.width or config.width != now["residual"]
    if quantizers and (moved or masks.live_indices(bundle.masks)):
        raise InputError("This model was pruned and then given llama.cpp's types. Use `quantize`, which pads it first.")
    if moved and config.gains:
        params = rescaled(model, params, math.sqrt(model.config.width / config.width))
    scales = {
        f"{name}.{own.leaf}": _padded_scales(model, name, own, params, now, size_of) for name, own in quantizers.items()
    }
    params, alive = axes.pad(model.axes, params, size_of) | scales, padded_masks(model, alive, now, size_of)
    bundle = replace(bundle, model=replace(model, config=config), params=params, masks=alive)
    return bundle if config.gains else _as_gpt_neox(bundle, model.config.width)


def warn_of_lost_zeros(bundle: Bundle) -> None:
    if masks.weights(bundle.masks) and not bundle.decoder.config.gains:
        log.warning("llama.cpp needs a connectome GPT's stream turned, so it keeps its function but not its zeros.")


def _with_block_types_only(bundle: Bundle) -> Bundle:
    """Any other quantizer of the weights is folded into them."""
    stacks, params = bundle.decoder.overlaid(bundle.params), bundle.params
    others = {name: own for name, own in stacks.items() if len(own) > 1 or not isinstance(own[0], BlockQuantizer)}
    mend = "Run `functrain quantize` on this model, or better on its source"
    if rounding := [name for name, stack in others.items() if of_inputs(stack)]:
        raise InputError(f"This model rounds the inputs of {rounding[0]}, which llama.cpp would not. {mend}.")
    if others:
        params = quant.rounded(with_overlays(bundle.decoder, others), params)
    model = with_overlays(bundle.decoder, {name: own for name, own in stacks.items() if name not in others})
    return replace(bundle, model=model, params=params)


def _sizes(config: Config, size_of: dict[str, int]) -> tuple[Config, dict[str, int]]:
    def padded(size: int, multiple: int = _BLOCK) -> int:
        return size + -size % multiple

    widest = replace(widest_config(config, size_of), family=config.family)
    width = padded(size_of["residual"]) if config.norm == "rms" else config.width
    if not config.gains:  # see `_as_gpt_neox`, whose heads make up its width
        width = padded(max(size_of["residual"] + 1, widest.heads * config.head_dim), math.lcm(_BLOCK, config.head_dim))
        widest = replace(widest, heads=width // config.head_dim, kv_heads=width // config.head_dim)
    if config.family == "olmo2" or (config.family == "phi3" and config.rotary and config.rotary.share != 1):
        width = max(width, widest.heads * config.head_dim)
    mixture = widest.mixture and replace(widest.mixture, mlp=padded(widest.mixture.mlp))
    widest = replace(widest, width=width, mlp=padded(widest.mlp), mixture=mixture)
    own = {axis: padded(size) if kind_of(axis) == "mlp" else size for axis, size in size_of.items() if "." in axis}
    return widest, fresh_sizes(widest) | (own if allows_widths_by_layer(config) else {})


def _padded_scales(
    model: Decoder, name: str, quantizer: BlockQuantizer, params: Params, now: dict[str, int], size_of: dict[str, int]
) -> Tensor:
    """A scale of zero makes a block of zeros in every type, so padding must come in whole blocks."""
    step, places = params[f"{name}.{quantizer.leaf}"], list[Tensor]()
    for dim, size in zip(model.axes.dims[f"{name}.weight"], params[f"{name}.weight"].shape, strict=True):
        along = Axes({"places": f"({' '.join(dim)})"}, now)
        places.append(axes.pad(along, {"places": torch.arange(1, size + 1)}, size_of)["places"])
    if all(own.all() for own in places):
        return step
    rows, columns, span = *places, quantizer.type.span
    if len(columns) % span or not ((spans := (columns + span - 1).view(-1, span) // span) == spans[:, :1]).all():
        raise InputError(
            f"llama.cpp needs {name} padded, which would split its blocks. Use `quantize`, which pads first."
        )
    by_span = parallel.whole(step).unflatten(1, (-1, sum(quantizer.type.counts)))
    grown = torch.nn.functional.pad(by_span, (0, 0, 1, 0, 1, 0))[rows][:, spans[:, 0]].flatten(1)
    found: Tensor = parallel.like(grown, step)
    return found


def _as_gpt_neox(bundle: Bundle, divisor: int) -> Bundle:
    """No architecture has the connectome GPT's RMSNorm with a plain GELU.

    But LayerNorm is RMSNorm on a stream whose mean is zero. A reflection turns a spare dimension into that mean.
    """
    model, old = bundle.decoder, bundle.decoder.config
    params: Params = parallel.whole(quant.rounded(model, bundle.params))
    config = {name: bundle.config[name] for name in ("bos_token_id", "eos_token_id") if name in bundle.config} | {
        "model_type": "gpt_neox",
        "vocab_size": old.vocab,
        "max_position_embeddings": old.positions,
        "num_hidden_layers": old.layers,
        "hidden_size": old.width,
        "num_attention_heads": old.heads,
        "intermediate_size": old.mlp,
        "rotary_pct": 1.0,
        "use_parallel_residual": False,
        "layer_norm_eps": old.eps * divisor / old.width,
    }
    neox, like = replace(model, config=models.decoder(config).config), params["embed.weight"]
    normal: Tensor = like.new_full((old.width, 1), old.width**-0.5) - (torch.arange(old.width) == old.width - 1)[
        :, None
    ].to(like)
    normal = normal * (2 / normal.square().sum()).sqrt()
    writers = {branch.writer: branch.scale for block in model.layout for branch in block.branches}
    turning = {name for block in model.layout for name in block.branches[0].readers[:2]}

    def leaf(name: str) -> Tensor:
        module, weight = name.rpartition(".")[0], params.get(name)
        if weight is None:
            gain = math.sqrt(divisor / old.width) * name.endswith(".weight")
            return like.new_full(axes.shape(neox.axes, name, fresh_sizes(neox.config)), gain)
        if module in turning:  # its RoPE turns the other way, which a sign on half of each head undoes
            weight = (
                weight.unflatten(0, (-1, 2, old.head_dim // 2)) * like.new_tensor([1, -1])[:, None, None]
            ).flatten(0, 2)
        if module in writers:
            return (weight - normal @ (normal.T @ weight)) * writers[module]
        return weight - (weight @ normal) @ normal.T

    turned = parallel.like({name: leaf(name) for name in neox.axes.patterns}, bundle.params["embed.weight"])
    return replace(bundle, model=neox, params=turned, config=config, masks={}, frozen=())
