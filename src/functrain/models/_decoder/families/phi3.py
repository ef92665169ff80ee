"""Phi-3 and Phi-4 are Llama with fused matrices. They may use LongRoPE, and may rotate only part of each head."""

from dataclasses import replace
from typing import Any

from functrain.models._decoder.config import Config
from functrain.models._decoder.families import llama
from functrain.models._decoder.families._rope import read_phi3_rotary
from functrain.models._decoder.families._settings import HFConfig, count, read_window

_DEFAULTS = {
    "vocab_size": 32064,
    "hidden_size": 3072,
    "intermediate_size": 8192,
    "max_position_embeddings": 4096,
    "original_max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
    "partial_rotary_factor": 1.0,
}


def _read_config(hf: HFConfig) -> Config:
    hf = {**_DEFAULTS, **hf}
    width = count(hf, "hidden_size", 1)
    heads = count(hf, "num_attention_heads", 32)
    rotary = read_phi3_rotary(hf, head_dim=count(hf, "head_dim", width // heads))
    config = llama.read_like_llama(hf, reads_attention_bias=False, rotary=rotary)
    return replace(config, window=read_window(hf))


def _write_config(hf: HFConfig, config: Config) -> dict[str, Any]:
    written = llama.write_like_llama(hf, config)
    written.pop("auto_map", None)  # It names files of custom code, which are not saved with the model.
    return written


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
