"""A pruned decoder as the Hugging Face model that gives the same logits."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from functrain import axes, masks
from functrain.axes import Axes, kind_of
from functrain.errors import InputError
from functrain.masks import Masks
from functrain.models._decoder.config import Config, fresh_sizes
from functrain.models._decoder.experts import require_enough
from functrain.models._decoder.model import Decoder
from functrain.models._protocol import Model
from functrain.tree import Params

_ALIGNED = 8  # transformers' kernel for experts needs rows of a multiple of 16 bytes


class HFModel(NamedTuple):
    model: Decoder
    params: Params
    """They are padded with zeros to the widths of `model.config`."""
    widths: dict[str, int]
    """This has the true size of each padded axis."""
    masks: Params
    """These are the weight-level masks, at the true widths."""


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


def sliced(model: Model, params: Params, alive: Masks) -> tuple[Params, Params]:
    """Return the params and the weight-level masks, without the dead units."""
    take = axes.taker(model.axes, params, masks.live_indices(alive))
    live = masks.weights(alive)
    params = masks.apply(model.axes, live, params)
    return {name: take(name, x) for name, x in params.items()}, {name: take(name, x) for name, x in live.items()}


def padded_masks(model: Decoder, live: Params, now: dict[str, int], size_of: dict[str, int]) -> Params:
    """Return weight-level masks padded from the sizes `now` to `size_of`. The added entries are not masked."""
    dead = axes.pad(Axes(model.axes.patterns, now), {name: ~flags for name, flags in live.items()}, size_of)
    return {name: ~flags for name, flags in dead.items()}


def hf_sized_config(config: Config, size_of: Mapping[str, int]) -> Config:
    """Return the config of the smallest Hugging Face model that holds these sizes, and that servers load."""
    config = widest_config(config, size_of)
    if config.norm == "layer":
        return config
    if config.family == "granitemoe":
        return _with_heads_that_fill_the_width(config)
    if config.family == "granitemoehybrid" and config.heads * config.head_dim != config.width:
        # vLLM ignores `head_dim` here too. It reads that of a plain Granite, which computes the same but needs RoPE.
        return replace(config, family="granite") if config.layer(0).rotary else _with_heads_that_fill_the_width(config)
    if config.mixture:
        return replace(config, width=_next_multiple(config.width, _ALIGNED))
    if config.family in ("gemma3_text", "llama") and config.width % config.heads:
        # Their configs insist that the heads divide the width. Mistral's does not, but Mistral has no biases.
        if config.family == "llama" and not (config.qkv_bias or config.mlp_bias):
            return replace(config, family="mistral")
        return replace(config, width=_next_multiple(config.width, config.heads))
    return config


def widest_config(config: Config, size_of: Mapping[str, int]) -> Config:
    """Return the config in which every layer is as wide as the widest of these sizes."""

    def widest(kind: str, routed: bool | None = None) -> int:
        axis_names = [f"{kind}.{i}" for i in range(config.layers) if routed in (None, config.layer(i).routed)]
        return max((size_of[axis] for axis in axis_names if axis in size_of), default=0)

    dense_mlp = widest("mlp", routed=False)
    if config.mixture and not dense_mlp:  # no layer is dense
        dense_mlp = config.mlp
    config = replace(config, vocab=size_of["vocab"], mlp=dense_mlp)
    experts = widest("experts")
    if config.mixture and experts:
        require_enough(config.mixture, experts)
        if any(size != experts for axis, size in size_of.items() if kind_of(axis) == "experts"):
            raise InputError("A config has one number of experts for all layers. Remove as many from each.")
        expert_mlp = _next_multiple(widest("mlp", routed=True), _ALIGNED)
        mixture = replace(config.mixture, experts=experts, mlp=expert_mlp)
        config = replace(config, mixture=mixture, mlp=config.mlp if config.pattern else expert_mlp)

    width = size_of["residual"]
    if config.rotary and config.rotary.long and width != config.width:
        Decoder(config).axes.require_cuttable("residual")
    # The configs of LayerNorm families cannot describe fewer heads, so removed heads come back as zeros.
    if config.norm == "layer":
        if width != config.width:
            raise InputError("A LayerNorm model whose residual width was cut has no Hugging Face equivalent.")
        return config
    kv_heads = widest("kv_heads")
    return replace(config, kv_heads=kv_heads, heads=kv_heads * widest("group"), width=width)


def _with_heads_that_fill_the_width(config: Config) -> Config:
    """Return the config with its heads and width padded until width = heads x `head_dim`.

    vLLM's Granite MoE ignores `head_dim`, and computes the head size as width / heads.
    """
    group = config.heads // config.kv_heads
    heads = max(config.heads, math.ceil(config.width / config.head_dim))
    while True:
        width = heads * config.head_dim
        for kv_heads in range(config.kv_heads, heads // group + 1):
            if heads % kv_heads == 0 and width % _ALIGNED == 0:
                return replace(config, heads=heads, kv_heads=kv_heads, width=width)
        heads += 1


def _next_multiple(size: int, multiple: int) -> int:
    return size + -size % multiple


def rescaled(model: Decoder, params: Params, ratio: float) -> Params:
    """Return params that compute the same logits when RMSNorm divides by the new width instead of the old one.

    `ratio` is sqrt(old width / new width). The residual stream is divided by `ratio`, so that RMSNorm sees the same
    mean square. The weights that follow each normalization are multiplied by `ratio` to compensate.
    """
    config = model.config
    # An embedding that is scaled by sqrt(width) shrinks by itself.
    factors = {"embed": 1.0 if isinstance(config.embed_scale, str) else 1 / ratio}
    for block in model.layout:
        for branch in block.branches:
            factors[branch.writer] = 1 / ratio
            makes_up = (branch.norm,) if config.gains and branch.norm else branch.readers
            factors |= dict.fromkeys(makes_up, ratio)
    if not config.gains:
        factors["head"] = ratio
    # The tied head was divided by `ratio` with the embedding, so the final norm compensates for that too.
    elif config.tied and factors["embed"] != 1:
        factors["final_norm"] = ratio**2
    else:
        factors["final_norm"] = ratio
    by_leaf = {f"{name}.{leaf}": factor for name, factor in factors.items() for leaf in ("weight", "bias")}
    return {name: leaf * by_leaf[name] if name in by_leaf else leaf for name, leaf in params.items()}
