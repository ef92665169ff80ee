"""Gemma 4 has wider heads in its global layers, and may have shared keys, per-layer embeddings or experts."""

from typing import Any

import torch

from functrain.io._gguf.families.table import ATTENTION, ENDS, MLP, Table, by_layer
from functrain.io._gguf.layout import constant

_TENSORS = {
    **ENDS,
    **ATTENTION,
    **MLP,
    "input_layernorm": "attn_norm",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
    "layer_scalar": "layer_output_scale.weight",
    # These serve the embedding for each layer.
    "embed_tokens_per_layer": "per_layer_token_embd",
    "per_layer_model_projection": "per_layer_model_proj",
    "per_layer_projection_norm": "per_layer_proj_norm",
    "per_layer_input_gate": "inp_gate",
    "per_layer_projection": "proj",
    "post_per_layer_input_norm": "post_norm",
    # These serve the experts, which run beside the MLP.
    "router.proj": "ffn_gate_inp",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "experts.gate_up_proj": "ffn_gate_up_exps",
    "experts.down_proj": "ffn_down_exps",
    "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
    "post_feedforward_layernorm_1": "post_ffw_norm_1",
    "post_feedforward_layernorm_2": "post_ffw_norm_2",
}
_STANDSTILL = 1e30  # llama.cpp turns every pair of a head, so those that should stay are slowed down by this.


def gemma4(config: Any) -> Table:
    layers = [config.per_layer_config[index] for index in range(config.num_hidden_layers)]
    is_sliding = [kind == "sliding_attention" for kind in config.layer_types]
    head_dims = {sliding: layer.head_dim for sliding, layer in zip(is_sliding, layers, strict=True)}
    global_dim = head_dims[False]  # transformers makes the last layer a global one.
    sliding_dim = head_dims.get(True, global_dim)
    global_rope = config.rope_parameters["full_attention"]
    sliding_rope = config.rope_parameters["sliding_attention"]
    unshared = config.num_hidden_layers - config.num_kv_shared_layers

    settings = {
        "embedding_length_per_layer_input": config.hidden_size_per_layer_input or 0,
        "attention.head_count_kv": by_layer([layer.num_key_value_heads for layer in layers]),
        "attention.shared_kv_layers": config.num_kv_shared_layers,
        "attention.layer_norm_rms_epsilon": float(config.rms_norm_eps),
        "attention.sliding_window": config.sliding_window,
        "attention.sliding_window_pattern": is_sliding,
        "rope.freq_base": float(global_rope["rope_theta"]),
        "rope.freq_base_swa": float(sliding_rope["rope_theta"]),
        "final_logit_softcapping": float(config.final_logit_softcapping or 0),  # Without the key, llama.cpp takes 30.
    }
    for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
        settings |= {key: global_dim, f"{key}_swa": sliding_dim}
    if config.enable_moe_block:
        settings |= {
            "expert_count": config.num_experts,
            "expert_used_count": config.top_k_experts,
            "expert_feed_forward_length": config.moe_intermediate_size,
        }

    turning_pairs = int(global_dim * global_rope.get("partial_rotary_factor", 1.0)) // 2
    slowdowns = torch.where(torch.arange(global_dim // 2) < turning_pairs, global_rope.get("factor", 1.0), _STANDSTILL)
    # In llama.cpp, the layers that share take keys from the last unshared layer if global, or the one before it.
    has_usual_sources = not config.num_kv_shared_layers or is_sliding[max(unshared - 2, 0) : unshared] == [True, False]
    obstacles = {
        f"its activation, {config.hidden_activation}": config.hidden_activation != "gelu_pytorch_tanh",
        "its scaling of RoPE": (global_rope["rope_type"], sliding_rope["rope_type"]) != ("proportional", "default"),
        "its shared keys, which do not come from a sliding layer and the global one after it": not has_usual_sources,
    }
    return Table("gemma4", _TENSORS, settings, obstacles, constants=[constant("rope_freqs.weight", slowdowns)])
