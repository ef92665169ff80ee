"""Mixtral: Mistral with experts."""

from dataclasses import replace
from typing import Any

from functrain.models._decoder.config import Config
from functrain.models._decoder.families import llama
from functrain.models._decoder.families._family import HFConfig, count, read_mixture

_DEFAULTS = {
    "intermediate_size": 14336,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e6,
}


def _read_config(given: HFConfig) -> Config:
    config = llama.read_like_llama(hf := {**_DEFAULTS, **given}, biased=False)
    mixture = read_mixture(hf, count(hf, "num_local_experts", 8), config.mlp)
    return replace(config, window=llama.window_of(hf), mixture=mixture)


def write_mixture(hf: HFConfig, config: Config) -> dict[str, Any]:
    assert config.mixture
    return llama.write_like_llama(hf, config) | {"num_local_experts": config.mixture.experts}


MIXTRAL = replace(
    llama.LLAMA,
    map_config=_read_config,
    write_config=write_mixture,
    modules=(
        llama.EMBED,
        *llama.NORMS,
        *llama.ATTENTION,
        llama.in_layer("block_sparse_moe.gate", "router"),
        *(
            llama.in_layer("block_sparse_moe.experts.{e}." + theirs, ours, expert="each")
            for theirs, ours in (("w1", "gate"), ("w3", "up"), ("w2", "down"))
        ),
        llama.FINAL_NORM,
        llama.HEAD,
    ),
)
