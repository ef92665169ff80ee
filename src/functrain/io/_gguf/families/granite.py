"""Granite 4 may have Mamba layers between its attention layers, and experts beside its shared MLP."""

import math
from typing import Any

from functrain.io._gguf.families.table import (
    ATTENTION,
    ENDS,
    NEGATIVE_EXP,
    Table,
    Target,
    gate_and_up,
    interleaved_attention,
    rope_obstacles,
    rope_settings,
    silu_obstacle,
)


def granite(config: Any) -> Table:
    is_attention = [kind in ("attention", "full_attention") for kind in config.layer_types]
    experts = config.num_local_experts
    head_dim = config.hidden_size // config.num_attention_heads
    shared = "_shexp" if experts else ""
    tensors: dict[str, Any] = {
        **ENDS,
        **interleaved_attention(config, head_dim),
        "input_layernorm": "attn_norm",
        "post_attention_layernorm": "ffn_norm",
        "shared_mlp.input_linear": gate_and_up(shared, config.shared_intermediate_size),
        "shared_mlp.output_linear": f"ffn_down{shared}",
        "block_sparse_moe.router": "ffn_gate_inp",
        "block_sparse_moe.experts.gate_up_proj": gate_and_up("_exps", config.intermediate_size, experts),
        "block_sparse_moe.experts.down_proj": "ffn_down_exps",
        "mamba.in_proj": "ssm_in",
        "mamba.conv1d": "ssm_conv1d",
        "mamba.dt_bias": "ssm_dt.bias",
        "mamba.A_log": Target("ssm_a", conversion=NEGATIVE_EXP, shape=(config.mamba_n_heads, 1)),
        "mamba.D": Target("ssm_d", shape=(config.mamba_n_heads, 1)),
        "mamba.norm": Target("ssm_norm", shape=(config.mamba_n_groups, _inner_size(config) // config.mamba_n_groups)),
        "mamba.out_proj": "ssm_out",
    }
    settings = rope_settings(config) | {
        "vocab_size": config.vocab_size,
        "attention.head_count_kv": [config.num_key_value_heads if attends else 0 for attends in is_attention],
        "attention.layer_norm_rms_epsilon": float(config.rms_norm_eps),
        "attention.scale": float(config.attention_multiplier),
        "embedding_scale": float(config.embedding_multiplier),
        "residual_scale": float(config.residual_multiplier),
        "logit_scale": float(config.logits_scaling),
        "rope.dimension_count": head_dim,
        "rope.scaling.finetuned": config.position_embedding_type == "rope",  # This is llama.cpp's switch for RoPE.
        "feed_forward_length": config.intermediate_size if experts else config.shared_intermediate_size,
        "expert_shared_feed_forward_length": config.shared_intermediate_size,
        "expert_count": experts,
        "expert_used_count": config.num_experts_per_tok if experts else 0,
        "ssm.conv_kernel": config.mamba_d_conv,
        "ssm.state_size": config.mamba_d_state,
        "ssm.group_count": config.mamba_n_groups,
        "ssm.time_step_rank": config.mamba_n_heads,
        "ssm.inner_size": _inner_size(config),
    }
    obstacles = rope_obstacles(config) | silu_obstacle(config)
    if all(is_attention):
        architecture = "granitemoe" if experts else "granite"
    else:
        architecture = "granitehybrid"
        obstacles["its mamba_expand, which is not 2"] = config.mamba_expand != 2
        obstacles["its time_step_limit"] = tuple(config.time_step_limit or (0, math.inf)) != (0, math.inf)
    return Table(architecture, tensors, settings, obstacles, biases=(*ATTENTION.values(), "ssm_conv1d"))


def _inner_size(config: Any) -> int:
    return int(config.mamba_expand * config.hidden_size)
