"""Qwen3-MoE is Qwen3 with a mixture of experts in all layers or in some."""

from dataclasses import replace
from typing import Any

from functrain.errors import InputError
from functrain.models._decoder.config import Config, Layer
from functrain.models._decoder.families import llama
from functrain.models._decoder.families._settings import (
    HFConfig,
    count,
    read_moe,
    read_window,
    require_layers_within_limit,
    sequence,
)

_DEFAULTS = {
    "vocab_size": 151936,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 24,
    "num_key_value_heads": 4,
    "max_position_embeddings": 32768,
    "num_experts_per_tok": 8,
    "sliding_window": 4096,
}


def _read_config(hf: HFConfig) -> Config:
    hf = {**_DEFAULTS, **hf}
    config = llama.read_like_llama(hf)
    # transformers 5 writes `num_local_experts` where version 4 wrote `num_experts`.
    experts = count(hf, "num_experts", default=count(hf, "num_local_experts", 128))
    expert_width = count(hf, "moe_intermediate_size", 768)
    window = read_window(hf) if hf.get("use_sliding_window") else None
    pattern = tuple(Layer(window, config.rotary, routed) for routed in _which_layers_have_experts(hf, config.layers))
    mixture = read_moe(hf, experts, expert_width, renormalize=bool(hf.get("norm_topk_prob")))
    return replace(config, qk_norm=True, window=window, mixture=mixture, pattern=pattern)


def _which_layers_have_experts(hf: HFConfig, layers: int) -> list[bool]:
    """The last layer of every period has experts, unless the config lists it as dense."""
    require_layers_within_limit(layers)
    dense_layers = sequence(hf, "mlp_only_layers")
    period = count(hf, "decoder_sparse_step", 1)
    return [index not in dense_layers and (index + 1) % period == 0 for index in range(layers)]


def _write_config(hf: HFConfig, config: Config) -> dict[str, Any]:
    if config.mixture is None:
        raise InputError(f"A {config.family} model must have experts.")
    written = llama.write_like_llama(hf, config)
    # The number of experts goes under whichever of its names the config already uses.
    names_in_use = [name for name in ("num_experts", "num_local_experts") if name in hf]
    for name in names_in_use or ["num_experts"]:
        written[name] = config.mixture.experts
    written["moe_intermediate_size"] = config.mixture.mlp
    return written


QWEN3_MOE = replace(
    llama.LLAMA,
    map_config=_read_config,
    write_config=_write_config,
    modules=(
        *llama.LLAMA.modules,
        llama.in_layer("mlp.gate", "router"),
        llama.in_layer("mlp.experts.{e}.gate_proj", "gate", expert="each"),
        llama.in_layer("mlp.experts.{e}.up_proj", "up", expert="each"),
        llama.in_layer("mlp.experts.{e}.down_proj", "down", expert="each"),
    ),
)
