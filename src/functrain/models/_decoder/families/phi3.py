"""Phi-3 and Phi-4: Llama with fused matrices, and with a RoPE that may be long or turn only part of a head."""

from dataclasses import replace
from typing import Any

from functrain.models._decoder.config import Config
from functrain.models._decoder.families import llama
from functrain.models._decoder.families._family import HFConfig, count, read_rotary

_DEFAULTS = {
    "vocab_size": 32064,
    "hidden_size": 3072,
    "intermediate_size": 8192,
    "max_position_embeddings": 4096,
    "original_max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
    "partial_rotary_factor": 1.0,
}


def _read_config(given: HFConfig) -> Config:
    hf = {**_DEFAULTS, **given}
    head_dim = count(hf, "head_dim", count(hf, "hidden_size", 1) // count(hf, "num_attention_heads", 32))
    config = llama.read_like_llama(hf, biased=False, rotary=read_rotary(hf, partial=True, head_dim=head_dim))
    return replace(config, window=llama.window_of(hf))


def _write_config(hf: HFConfig, config: Config) -> dict[str, Any]:
    return llama.write_like_llama({name: value for name, value in hf.items() if name != "auto_map"}, config)


PHI3 = replace(
    llama.LLAMA,
    map_config=_read_config,
    write_config=_write_config,
    modules=(
        llama.EMBED,
        *llama.NORMS,
        llama.in_layer("self_attn.qkv_proj", "q", "k", "v"),
        llama.in_layer("self_attn.o_proj", "o"),
        llama.in_layer("mlp.gate_up_proj", "gate", "up"),
        llama.in_layer("mlp.down_proj", "down"),
        llama.FINAL_NORM,
        llama.HEAD,
    ),
)
