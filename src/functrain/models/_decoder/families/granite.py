"""Granite, dense or MoE, is Llama with multipliers on the embedding, attention scores, branches and logits.

Granite 4 has the `model_type` of a hybrid with Mamba layers and experts. The decoder computes those that have neither.
"""

from dataclasses import replace
from typing import Any

from functrain.models._decoder.config import Config, Layer
from functrain.models._decoder.families import llama
from functrain.models._decoder.families._settings import (
    HFConfig,
    count,
    number,
    read_moe,
    sequence,
    setting,
    wrong_value,
)
from functrain.models._decoder.families.mixtral import write_like_mixtral


def _read_multiplier(hf: HFConfig, name: str) -> float:
    value = number(hf, name, 1)
    if value == 0:
        raise wrong_value(name, 0, "above zero")
    return value


def _read_like_granite(hf: HFConfig) -> Config:
    residual_multiplier = _read_multiplier(hf, "residual_multiplier")
    return replace(
        llama.read_like_llama(hf),
        embed_scale=_read_multiplier(hf, "embedding_multiplier"),
        score_scale=_read_multiplier(hf, "attention_multiplier"),
        attention_scale=residual_multiplier,
        mlp_scale=residual_multiplier,
        logit_scale=1 / _read_multiplier(hf, "logits_scaling"),
    )


def _read_config(hf: HFConfig) -> Config:
    config = _read_like_granite(hf)
    if config.family == "granite":
        return replace(config, mlp_bias=bool(hf.get("mlp_bias")))
    experts = count(hf, "num_local_experts", 8)
    return replace(config, mixture=read_moe(hf, experts, config.mlp))


def _read_granite_4(hf: HFConfig) -> Config:
    for layer_type in sequence(hf, "layer_types") or ["mamba"]:  # By default, all layers are Mamba's.
        setting({"layer_types": layer_type}, "layer_types", ["attention", "full_attention"])
    setting({"num_local_experts": 8, **hf}, "num_local_experts", [0])
    config = replace(_read_like_granite(hf), mlp=count(hf, "shared_intermediate_size", 1024))
    if setting(hf, "position_embedding_type", ["nope", "rope"]) == "rope":
        return config
    return replace(config, pattern=(Layer(window=None, rotary=None, routed=False),) * config.layers)


def _write_granite_4(hf: HFConfig, config: Config) -> dict[str, Any]:
    written = llama.write_like_llama(hf, config)
    written["shared_intermediate_size"] = config.mlp
    written["layer_types"] = ["attention"] * config.layers
    # transformers checks that the Mamba heads fit the width, even in a model that has no Mamba layer.
    mamba_width = count(hf, "mamba_expand", 2) * config.width
    mamba_heads = count(hf, "mamba_n_heads", 128)
    if mamba_width % mamba_heads or hf.get("mamba_d_head", "auto") not in ("auto", mamba_width // mamba_heads):
        written |= {"mamba_n_heads": 1, "mamba_d_head": mamba_width}
    return written


GRANITE = replace(llama.LLAMA, map_config=_read_config)
GRANITE_MOE = replace(
    GRANITE,
    write_config=write_like_mixtral,
    modules=(
        llama.EMBED,
        *llama.NORMS,
        *llama.ATTENTION,
        llama.in_layer("block_sparse_moe.router.layer", "router"),
        llama.in_layer("block_sparse_moe.input_linear", "gate", "up", expert="all"),
        llama.in_layer("block_sparse_moe.output_linear", "down", expert="all"),
        llama.FINAL_NORM,
        llama.HEAD,
    ),
)
GRANITE_4 = replace(
    GRANITE,
    map_config=_read_granite_4,
    write_config=_write_granite_4,
    modules=(
        llama.EMBED,
        *llama.NORMS,
        *llama.ATTENTION,
        llama.in_layer("shared_mlp.input_linear", "gate", "up"),
        llama.in_layer("shared_mlp.output_linear", "down"),
        llama.FINAL_NORM,
        llama.HEAD,
    ),
)
