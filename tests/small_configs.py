"""A small config for each causal `model_type` of the installed transformers, made from its default one."""

import warnings
from copy import deepcopy

import torch
from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForCausalLM
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

MODEL_TYPES = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
VOCAB = 288
_LAYERS = 4
_MOST_PARAMETERS = 8_000_000

_SIZES = {
    VOCAB: "vocab_size vocab_size_per_layer_input unpadded_vocab_size text_vocab_size",
    256: "max_position_embeddings n_positions max_seq_len max_target_positions original_max_position_embeddings",
    128: "intermediate_size n_inner ffn_dim decoder_ffn_dim encoder_ffn_dim d_inner dff d_ff ffn_hidden_size dim_ff "
    "intermediate_size_mlp dense_intermediate_size prefix_dense_intermediate_size mlp_intermediate_size "
    "first_dense_intermediate_size",
    64: "hidden_size n_embd d_model emb_dim embedding_size word_embed_proj_dim lru_width embedding_dim "
    "attention_hidden_size input_embedding_size output_embedding_size",
    32: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size kv_lora_rank q_lora_rank "
    "moe_shared_expert_intermediate_size expert_ffn_hidden_size hidden_size_per_layer_input global_head_dim "
    "o_lora_rank mamba_head_dim mamba_d_head moe_latent_size",
    16: "head_dim v_head_dim linear_key_head_dim linear_value_head_dim linear_head_dim index_head_dim d_head dim_head "
    "kv_channels qk_head_dim swa_head_dim attention_head_dim mamba_chunk_size chunk_size",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_d_state ssm_state_size state_size sliding_window "
    "index_topk laurel_rank attention_window_size",
    4: "num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads encoder_attention_heads "
    "num_local_experts num_experts n_routed_experts moe_num_experts linear_num_value_heads linear_num_heads "
    "mamba_n_heads mamba_num_heads n_mamba_heads index_n_heads swa_num_attention_heads num_kv_heads "
    "num_decoder_attention_heads",
    2: "num_key_value_heads kv_n_heads num_experts_per_tok moe_topk moe_top_k moe_k linear_num_key_heads o_groups "
    "zero_expert_num swa_num_key_value_heads",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace num_dense_layers",
    0: "num_kv_shared_layers",
}
_DEPTHS = (
    "num_hidden_layers n_layer n_layers num_layers num_blocks decoder_layers encoder_layers num_decoder_layers depth"
)
_SIZE_OF = {name: size for size, names in _SIZES.items() for name in names.split()}
_SIZE_OF |= dict.fromkeys(_DEPTHS.split(), _LAYERS)

_EXPERTS = {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2}
_HINTS = {
    "cohere_compass_text": {"rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4}}},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_v2": _EXPERTS,
    "dots1": _EXPERTS,
    "falcon_h1": {"mamba_d_ssm": 128},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"head_dim": 32},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * 4},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"layers_block_type": ["mamba", "hybrid"] * 2, "attention_hidden_size": 128, "attention_head_dim": 32},
    "zamba2": {"attention_hidden_size": 128, "attention_head_dim": 32, "n_mamba_heads": 2, "mamba_headdim": 64},
    "zaya": {"num_experts_per_tok": 1},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
}
"""These are settings that a family's default config lacks, or that must agree with its other sizes."""


def _shrunk(config):
    depths = [config[name] for name in _DEPTHS.split() if isinstance(config.get(name), int)]
    small = {}
    for name, value in config.items():
        if name == "per_layer_config":  # It is derived again, for the new depth.
            continue
        if isinstance(value, dict) and name.endswith("config"):
            value = _shrunk(value)
        elif type(value) is int and value > 0 and name in _SIZE_OF:
            value = _SIZE_OF[name]
        elif (type(value) is int and name.endswith(("token_id", "token_index")) and value >= VOCAB) or (
            isinstance(value, list) and name.endswith("token_id")
        ):
            value = VOCAB - 1
        elif isinstance(value, list) and depths and len(value) == depths[0]:
            value = [_SIZE_OF[name]] * _LAYERS if name in _SIZE_OF else _first_of_each_kind(value)
        small[name] = value
    return small


def _first_of_each_kind(by_layer):
    kinds = [kind for place, kind in enumerate(by_layer) if kind not in by_layer[:place]][:_LAYERS]
    return [kinds[0]] * (_LAYERS - len(kinds)) + kinds


def candidates(model_type):
    """Some families need as many KV heads as heads, some need a flag to be causal, and some derive a size."""
    small = _shrunk(CONFIG_MAPPING[model_type]().to_dict()) | {"model_type": model_type} | _HINTS.get(model_type, {})
    if "is_decoder" in small:
        small["is_decoder"] = True
    if "causal" in small:
        small["causal"] = True
    yield small
    yield small | {"num_key_value_heads": 4}
    yield small | {"head_dim": 16}
    yield small | {"head_dim": 8}
    yield small | {"head_dim": 8, "num_key_value_heads": 4}
    yield small | {"head_dim": 32}
    yield {name: value for name, value in small.items() if not isinstance(value, list | dict)}


def built(config):
    """transformers' own model, with weights far from their start, so that each of them matters."""
    settings = AutoConfig.for_model(**deepcopy(config))
    with torch.device("meta"):
        size = sum(parameter.numel() for parameter in AutoModelForCausalLM.from_config(settings).parameters())
    if size > _MOST_PARAMETERS:
        raise ValueError(f"It has {size:,} parameters.")
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(settings, dtype=torch.float32).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.05 * torch.randn_like(parameter)
    return model


def runnable(model_type):
    """Return transformers' model on the first small config on which it gives finite logits, or the last error."""
    failure = None
    try:
        for config in candidates(model_type):
            try:
                with warnings.catch_warnings(action="ignore"), torch.no_grad():
                    model = built(config)
                    if model(input_ids=torch.arange(3, 27).view(2, 12), use_cache=False).logits.isfinite().all():
                        return model
            except Exception as error:
                failure = failure or error
    except Exception as error:
        failure = error
    return failure


def save(module, model_type, folder):
    """Write a model's folder, and tell whether transformers loads that as the same model."""
    module.save_pretrained(folder)
    if module.config.model_type != model_type:  # The class for text alone keeps only its part of the config.
        whole = CONFIG_MAPPING[model_type].from_dict(
            next(candidates(model_type)) | {"text_config": module.config.to_dict()}
        )
        whole.save_pretrained(folder)
    tokens = torch.arange(3, 27).view(2, 12)
    try:
        with torch.no_grad():
            loaded = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
            return torch.allclose(
                *(each(input_ids=tokens, use_cache=False).logits for each in (loaded, module)), atol=1e-4
            )
    except Exception:
        return False
