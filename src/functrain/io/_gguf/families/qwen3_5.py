"""Qwen3.5 has gated delta nets between its attention layers, and either dense MLPs or experts."""

from typing import Any

import torch
from torch import Tensor

from functrain.io._gguf.families.table import (
    ATTENTION,
    ENDS,
    MLP,
    NEGATIVE_EXP,
    Table,
    Target,
    gate_and_up,
    rope_obstacles,
    rope_settings,
    silu_obstacle,
)
from functrain.io._gguf.layout import Conversion

_NORMS = {
    "norm": "output_norm",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "post_attention_norm",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
}
"""These multiply by 1 plus their weight, and llama.cpp's by the weight alone."""


def qwen3_5(config: Any) -> Table:
    has_experts = config.model_type == "qwen3_5_moe_text"
    is_attention = [kind == "full_attention" for kind in config.layer_types]
    interval = [*is_attention, True].index(True) + 1
    rope = config.rope_parameters

    norms = {module: Target(name, conversion=Conversion(shift=1.0)) for module, name in _NORMS.items()}
    tensors: dict[str, Any] = {**ENDS, **ATTENTION, **MLP, **norms, **_delta_net(config)}
    settings = rope_settings(config) | {
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": config.head_dim,
        "attention.value_length": config.head_dim,
        "attention.layer_norm_rms_epsilon": float(config.rms_norm_eps),
        "rope.dimension_count": int(config.head_dim * rope.get("partial_rotary_factor", 1.0)),
        "rope.dimension_sections": [*rope.get("mrope_section", (11, 11, 10)), 0][:4],
        "full_attention_interval": interval,
        "ssm.conv_kernel": config.linear_conv_kernel_dim,
        "ssm.state_size": config.linear_key_head_dim,
        "ssm.group_count": config.linear_num_key_heads,
        "ssm.time_step_rank": config.linear_num_value_heads,
        "ssm.inner_size": config.linear_num_value_heads * config.linear_value_head_dim,
    }
    if has_experts:
        tensors |= {
            "mlp.gate": "ffn_gate_inp",
            "mlp.experts.gate_up_proj": gate_and_up("_exps", config.moe_intermediate_size, config.num_experts),
            "mlp.experts.down_proj": "ffn_down_exps",
            "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
            **{f"mlp.shared_expert.{kind}_proj": f"ffn_{kind}_shexp" for kind in ("gate", "up", "down")},
        }
        settings |= {
            "expert_count": config.num_experts,
            "expert_used_count": config.num_experts_per_tok,
            "expert_feed_forward_length": config.moe_intermediate_size,
            "expert_shared_feed_forward_length": config.shared_expert_intermediate_size,
        }
    repeating = [number % interval == 0 for number in range(1, len(is_attention) + 1)]
    obstacles = {
        "its layer_types, which do not repeat": is_attention != repeating,
        "keys and values of different sizes": config.linear_key_head_dim != config.linear_value_head_dim,
    }
    obstacles |= rope_obstacles(config) | silu_obstacle(config)
    return Table("qwen35moe" if has_experts else "qwen35", tensors, settings, obstacles)


def _delta_net(config: Any) -> dict[str, str | Target]:
    heads = _value_order(config, 1)
    channels = _value_order(config, config.linear_value_head_dim)
    queries_and_keys = 2 * config.linear_num_key_heads * config.linear_key_head_dim
    with_queries_and_keys = torch.cat([torch.arange(queries_and_keys), queries_and_keys + channels])
    is_reordered = not torch.equal(heads, heads.sort().values)
    return {
        "linear_attn.in_proj_qkv": Target("attn_qkv", with_queries_and_keys),
        "linear_attn.conv1d": Target("ssm_conv1d", with_queries_and_keys),
        "linear_attn.in_proj_z": Target("attn_gate", channels),
        "linear_attn.in_proj_b": Target("ssm_beta", heads),
        "linear_attn.in_proj_a": Target("ssm_alpha", heads),
        "linear_attn.dt_bias": Target("ssm_dt.bias", heads),
        "linear_attn.A_log": Target("ssm_a", heads, conversion=NEGATIVE_EXP),
        "linear_attn.norm": "ssm_norm",
        "linear_attn.out_proj": Target("ssm_out", columns=tuple(channels.tolist()) if is_reordered else ()),
    }


def _value_order(config: Any, head_size: int) -> Tensor:
    """transformers keeps the value heads of a key head together. llama.cpp has each key head's first, and so on."""
    places = torch.arange(config.linear_num_value_heads * head_size)
    return places.view(config.linear_num_key_heads, -1, head_size).transpose(0, 1).flatten()
