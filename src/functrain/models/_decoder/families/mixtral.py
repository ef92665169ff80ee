"""Mixtral is Mistral with a mixture of experts in place of each MLP."""

from dataclasses import replace
from typing import Any

from functrain.errors import InputError
from functrain.models._decoder.config import Config
from functrain.models._decoder.families import llama
from functrain.models._decoder.families._settings import HFConfig, count, read_moe, read_window

_DEFAULTS = {
    "intermediate_size": 14336,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e6,
}


def _read_config(hf: HFConfig) -> Config:
    hf = {**_DEFAULTS, **hf}
    config = llama.read_like_llama(hf, reads_attention_bias=False)
    experts = count(hf, "num_local_experts", 8)
    return replace(config, mixture=read_moe(hf, experts, config.mlp), window=read_window(hf))


def write_like_mixtral(hf: HFConfig, config: Config) -> dict[str, Any]:
    if config.mixture is None:
        raise InputError(f"A {config.family} model must have experts.")
    return llama.write_like_llama(hf, config) | {"num_local_experts": config.mixture.experts}


MIXTRAL = replace(
    llama.LLAMA,
    map_config=_read_config,
    write_config=write_like_mixtral,
    modules=(
        llama.EMBED,
        *llama.NORMS,
        *llama.ATTENTION,
        llama.in_layer("block_sparse_moe.gate", "router"),
        llama.in_layer("block_sparse_moe.experts.{e}.w1", "gate", expert="each"),
        llama.in_layer("block_sparse_moe.experts.{e}.w3", "up", expert="each"),
        llama.in_layer("block_sparse_moe.experts.{e}.w2", "down", expert="each"),
        llama.FINAL_NORM,
        llama.HEAD,
    ),
)
