"""One table of the current families that the decoder does not compute, on small configs in their published shapes."""

from copy import deepcopy

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedTokenizerFast

VOCAB = 288
_TEXT = {
    "vocab_size": VOCAB,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "tie_word_embeddings": True,
    "bos_token_id": 257,
    "eos_token_id": 259,
    "pad_token_id": 257,
}
_QWEN_TEXT = _TEXT | {
    "head_dim": 32,
    "layer_types": ["linear_attention"] * 3 + ["full_attention"],
    "full_attention_interval": 4,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "mtp_num_hidden_layers": 1,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.25,
        "mrope_section": [2, 1, 1],
        "mrope_interleaved": True,
    },
}
_QWEN_EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 96,
}
_QWEN_TOWER = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 64}
_TOWER = {"num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "head_dim": 16}

FAMILIES = {
    "qwen3_5": {
        "model_type": "qwen3_5",
        "text_config": _QWEN_TEXT,
        "vision_config": _QWEN_TOWER | {"num_position_embeddings": 16, "patch_size": 4},
        "tie_word_embeddings": True,
    },
    "qwen3_5_moe": {
        "model_type": "qwen3_5_moe",
        "text_config": _QWEN_TEXT | _QWEN_EXPERTS | {"tie_word_embeddings": False},
        "vision_config": _QWEN_TOWER | {"num_position_embeddings": 16, "patch_size": 4},
        "tie_word_embeddings": False,
    },
    "gemma4": {
        "model_type": "gemma4",
        "text_config": _TEXT
        | {
            "head_dim": 16,
            "global_head_dim": 32,
            "layer_types": ["sliding_attention", "full_attention"] * 2,
            "sliding_window": 8,
            "num_kv_shared_layers": 2,
            "use_double_wide_mlp": True,
            "hidden_size_per_layer_input": 32,
            "vocab_size_per_layer_input": VOCAB,
            "final_logit_softcapping": 30.0,
        },
        "vision_config": _TOWER | {"num_key_value_heads": 2, "position_embedding_size": 16, "patch_size": 4},
        "tie_word_embeddings": True,
    },
    "lfm2": _TEXT
    | {
        "model_type": "lfm2",
        "layer_types": ["conv", "conv", "full_attention", "conv"],
        "intermediate_size": 192,
        "block_auto_adjust_ff_dim": True,
        "block_multiple_of": 32,
    },
    "gpt_oss": _TEXT
    | {
        "model_type": "gpt_oss",
        "head_dim": 16,
        "intermediate_size": 96,
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "sliding_window": 8,
        "tie_word_embeddings": False,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 1e4,
            "factor": 4.0,
            "original_max_position_embeddings": 64,
            "beta_fast": 32.0,
            "beta_slow": 1.0,
            "truncate": False,
        },
    },
    "granitemoehybrid": _TEXT
    | {
        "model_type": "granitemoehybrid",
        "layer_types": ["mamba", "mamba", "attention", "mamba"],
        "position_embedding_type": "nope",
        "intermediate_size": 64,
        "shared_intermediate_size": 96,
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "mamba_n_heads": 4,
        "mamba_d_head": 32,
        "mamba_d_state": 16,
        "mamba_chunk_size": 16,
        "embedding_multiplier": 3.0,
        "attention_multiplier": 0.2,
        "residual_multiplier": 0.5,
        "logits_scaling": 2.0,
    },
    "ministral3": {
        "model_type": "mistral3",
        "text_config": _TEXT
        | {
            "model_type": "ministral3",
            "head_dim": 16,
            "rope_parameters": {
                "rope_type": "yarn",
                "rope_theta": 1e4,
                "factor": 8.0,
                "original_max_position_embeddings": 32,
                "beta_fast": 32.0,
                "beta_slow": 1.0,
                "mscale": 1.0,
                "mscale_all_dim": 1.0,
                "llama_4_scaling_beta": 0.1,
            },
        },
        "vision_config": _TOWER | {"model_type": "pixtral", "image_size": 16, "patch_size": 4},
        "tie_word_embeddings": True,
    },
}

CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def published(family, folder, dtype=torch.float32, **changes):
    """Write a family's folder as its makers do, with any tower and prediction head. No weight is 0 or 1."""
    config = AutoConfig.for_model(**deepcopy(FAMILIES[family] if isinstance(family, str) else family) | changes)
    torch.manual_seed(0)
    module = (AutoModelForImageTextToText if hasattr(config, "vision_config") else AutoModelForCausalLM).from_config(
        config
    )
    with torch.no_grad():
        for tensor in {id(tensor): tensor for tensor in module.state_dict(keep_vars=True).values()}.values():
            tensor += 0.05 * torch.randn_like(tensor) if tensor.is_floating_point() else 0
    module.to(dtype).save_pretrained(folder)
    if config.model_type.startswith("qwen3_5"):
        head = {"mtp.fc.weight": torch.randn(64, 128).to(dtype), "mtp.norm.weight": torch.randn(64).to(dtype)}
        file = folder / "model.safetensors"
        save_file(load_file(file) | head, file, {"format": "pt"})
    tokenizer().save_pretrained(folder)
    return folder


def tokenizer():
    """This has a token for each byte, one merge, and ChatML's control tokens."""
    vocabulary = {token: place for place, token in enumerate([*sorted(pre_tokenizers.ByteLevel.alphabet()), "th"])}
    backend = Tokenizer(models.BPE(vocabulary, [("t", "h")]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|im_end|>", pad_token="<|endoftext|>", chat_template=CHAT_TEMPLATE
    )


def stock(folder, **settings):
    """Load a folder as a user of transformers would, in fp32."""
    is_causal = type(AutoConfig.from_pretrained(folder)) in AutoModelForCausalLM._model_mapping
    auto = AutoModelForCausalLM if is_causal else AutoModelForImageTextToText
    module, report = auto.from_pretrained(folder, output_loading_info=True, **{"dtype": torch.float32} | settings)
    assert not report["missing_keys"] and not report["mismatched_keys"]
    return module
