"""Ministral 3 is a Llama with YaRN, whose queries grow with their position."""

from typing import Any

from functrain.io._gguf.families.table import (
    ENDS,
    MLP,
    Table,
    interleaved_attention,
    rope_obstacles,
    rope_settings,
    silu_obstacle,
)


def ministral3(config: Any) -> Table:
    rope = config.rope_parameters
    tensors = {
        **ENDS,
        **interleaved_attention(config, config.head_dim),
        **MLP,
        "input_layernorm": "attn_norm",
        "post_attention_layernorm": "ffn_norm",
    }
    settings = rope_settings(config, log_multiplier=rope.get("mscale_all_dim") or 0.0) | {
        "vocab_size": config.vocab_size,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": config.head_dim,
        "attention.value_length": config.head_dim,
        "attention.layer_norm_rms_epsilon": float(config.rms_norm_eps),
        "attention.temperature_scale": float(rope["llama_4_scaling_beta"]),
        "rope.scaling.original_context_length": rope["original_max_position_embeddings"],
        "rope.dimension_count": config.head_dim,
    }
    has_window = config.sliding_window and config.sliding_window < config.max_position_embeddings
    obstacles = {"its sliding window": has_window} | rope_obstacles(config) | silu_obstacle(config)
    return Table("mistral3", tensors, settings, obstacles)
