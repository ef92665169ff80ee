"""LFM2 has short gated convolutions between its attention layers."""

from typing import Any

from functrain.io._gguf.families.table import ATTENTION, ENDS, Table, rope_obstacles, rope_settings

_TENSORS = {
    **ENDS,
    **ATTENTION,
    "embedding_norm": "token_embd_norm",  # In spite of both names, it is the last norm.
    "operator_norm": "attn_norm",
    "self_attn.out_proj": "attn_output",
    "self_attn.q_layernorm": "attn_q_norm",
    "self_attn.k_layernorm": "attn_k_norm",
    "conv.in_proj": "shortconv.in_proj",
    "conv.conv": "shortconv.conv",
    "conv.out_proj": "shortconv.out_proj",
    "ffn_norm": "ffn_norm",
    "feed_forward.w1": "ffn_gate",
    "feed_forward.w3": "ffn_up",
    "feed_forward.w2": "ffn_down",
}


def lfm2(config: Any) -> Table:
    kv_heads = [config.num_key_value_heads if kind == "full_attention" else 0 for kind in config.layer_types]
    settings = rope_settings(config) | {
        "vocab_size": config.vocab_size,
        "attention.head_count_kv": kv_heads,
        "attention.layer_norm_rms_epsilon": float(config.norm_eps),
        "shortconv.l_cache": config.conv_L_cache,
    }
    return Table("lfm2", _TENSORS, settings, rope_obstacles(config))
