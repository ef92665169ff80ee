"""gpt-oss has sinks in its attention, a sliding window in every other layer, and experts with biases."""

from typing import Any

from functrain.io._gguf.families.table import ATTENTION, ENDS, Table, gate_and_up, rope_obstacles, rope_settings

_BIASES = (*ATTENTION.values(), "ffn_gate_inp", "ffn_gate_exps", "ffn_up_exps", "ffn_down_exps")


def gpt_oss(config: Any) -> Table:
    experts = config.num_local_experts
    tensors: dict[str, Any] = {
        **ENDS,
        **ATTENTION,
        "input_layernorm": "attn_norm",
        "self_attn.sinks": "attn_sinks.weight",
        "post_attention_layernorm": "post_attention_norm",
        "mlp.router": "ffn_gate_inp",
        "mlp.experts.gate_up_proj": gate_and_up("_exps", config.intermediate_size, experts, alternating=True),
        "mlp.experts.down_proj": "ffn_down_exps",
    }
    settings = rope_settings(config) | {
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": config.head_dim,
        "attention.value_length": config.head_dim,
        "attention.layer_norm_rms_epsilon": float(config.rms_norm_eps),
        "attention.sliding_window": config.sliding_window,
        "feed_forward_length": config.intermediate_size,
        "expert_feed_forward_length": config.intermediate_size,
        "expert_count": experts,
        "expert_used_count": config.num_experts_per_tok,
    }
    is_sliding = [kind == "sliding_attention" for kind in config.layer_types]
    alternating = [index % 2 == 0 for index in range(len(is_sliding))]
    swiglu = (getattr(config, "swiglu_alpha", 1.702), getattr(config, "swiglu_limit", 7.0))
    obstacles = rope_obstacles(config) | {
        "its layer_types, which do not alternate": is_sliding != alternating,
        "its swiglu_alpha and swiglu_limit": swiglu != (1.702, 7.0),
        "its attention without biases": not config.attention_bias,
    }
    return Table("gpt-oss", tensors, settings, obstacles, _BIASES, needs_head=True)
