"""A pruned decoder as the Hugging Face model that gives the same logits."""

import math
from dataclasses import replace
from typing import NamedTuple

from functrain import axes, masks
from functrain.axes import Axes, kind_of
from functrain.errors import InputError
from functrain.masks import Masks
from functrain.models._config import Config, fresh_sizes
from functrain.models._decoder import Decoder
from functrain.models._experts import require_enough
from functrain.tree import Params

_ALIGNED = 8  # transformers' kernel for experts needs rows of a multiple of 16 bytes


class HFModel(NamedTuple):
    model: Decoder
    params: Params
    """Padded with zeros to the widths of `model.config`."""
    widths: dict[str, int]
    """The true size of each padded axis."""
    masks: Params
    """Weight-level masks, at the true widths."""


def to_hf(model: Decoder, params: Params, alive: Masks) -> HFModel:
    """Slice out the dead units, fold the norm's divisor into the weights, and pad all layers to one width."""
    params, live = sliced(model, params, alive)
    size_of = axes.sizes(model.axes, params)
    config = hf_sized_config(model.config, size_of)
    if config.width != model.config.width:
        params = rescaled(model, params, math.sqrt(model.config.width / config.width))
    hf_sizes = fresh_sizes(config)
    return HFModel(
        Decoder(config),
        axes.pad(model.axes, params, hf_sizes),
        {axis: size for axis, size in size_of.items() if size != hf_sizes[axis]},
        live,
    )


def sliced(model: Decoder, params: Params, alive: Masks) -> tuple[Params, Params]:
    """The params and the weight-level masks, without the dead units."""
    take, live = axes.taker(model.axes, params, masks.live_indices(alive)), masks.weights(alive)
    params = masks.apply(model.axes, live, params)
    return {name: take(name, x) for name, x in params.items()}, {name: take(name, x) for name, x in live.items()}


def padded_masks(model: Decoder, live: Params, now: dict[str, int], size_of: dict[str, int]) -> Params:
    """Weight-level masks, from the sizes `now` to `size_of`. They leave the padding free."""
    dead = axes.pad(Axes(model.axes.patterns, now), {name: ~flags for name, flags in live.items()}, size_of)
    return {name: ~flags for name, flags in dead.items()}


def hf_sized_config(config: Config, size_of: dict[str, int]) -> Config:
    """The config of the smallest Hugging Face model that holds these sizes."""

    def widest(kind: str, routed: bool | None = None) -> int:
        layers = (i for i in range(config.layers) if routed in (None, config.layer(i).routed))
        return max((size_of[axis] for i in layers if (axis := f"{kind}.{i}") in size_of), default=0)

    config = replace(
        config, vocab=size_of["vocab"], mlp=widest("mlp", routed=False) or config.mlp * bool(config.mixture)
    )
    if config.mixture and (experts := widest("experts")):
        require_enough(config.mixture, experts)
        if any(size != experts for axis, size in size_of.items() if kind_of(axis) == "experts"):
            raise InputError("A config has one number of experts for all layers. Remove as many from each.")
        mlp = (mlp := widest("mlp", routed=True)) + -mlp % _ALIGNED
        mixture = replace(config.mixture, experts=experts, mlp=mlp)
        config = replace(config, mixture=mixture, mlp=config.mlp if config.pattern else mlp)
    if (config.rotary and config.rotary.long) and size_of["residual"] != config.width:
        Decoder(config).axes.require_cuttable("residual")
    if config.norm == "layer":  # these configs cannot say that there are fewer heads, so they are padded back
        if size_of["residual"] != config.width:
            raise InputError("A LayerNorm model whose residual width was cut has no Hugging Face equivalent.")
        return config
    heads, width = widest("kv_heads") * widest("group"), size_of["residual"]
    config = replace(config, kv_heads=widest("kv_heads"), heads=heads, width=width)
    if config.mixture:
        return replace(config, width=width + -width % _ALIGNED)
    if config.family == "gemma3_text":  # whose config insists that the heads divide the width
        return replace(config, width=width + -width % heads)
    if config.family == "llama" and width % heads:
        # Llama's config insists that the heads divide the width. Mistral's does not, but Mistral has no biases.
        biased = config.qkv_bias or config.mlp_bias
        return replace(config, width=width + -width % heads) if biased else replace(config, family="mistral")
    return config


def rescaled(model: Decoder, params: Params, ratio: float) -> Params:
    """Shrink the residual stream by `ratio` = sqrt(old divisor / new), so that RMSNorm sees the same mean square."""
    config, branches = model.config, [branch for block in model.layout for branch in block.branches]
    gains, embed = config.gains, 1.0 if isinstance(config.embed_scale, str) else 1 / ratio  # that scale shrinks itself
    factors = {"embed": embed} | dict.fromkeys((branch.writer for branch in branches), 1 / ratio)
    factors |= {name: ratio for b in branches for name in ((b.norm,) if gains and b.norm else b.readers)}
    # A tied model's last norm also makes up for the smaller embedding, which is the head.
    factors |= {"final_norm": ratio**2 if config.tied and embed != 1 else ratio} if gains else {"head": ratio}
    by_leaf = {f"{name}.{leaf}": factor for name, factor in factors.items() for leaf in ("weight", "bias")}
    return {name: leaf * by_leaf[name] if name in by_leaf else leaf for name, leaf in params.items()}
