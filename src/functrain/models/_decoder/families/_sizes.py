"""The built-in sizes are Hugging Face configs, for models that start from fresh weights."""

from typing import Any

from functrain.models._decoder.families.connectome import MODEL_TYPE as CONNECTOME_GPT

_BYTE_VOCAB = {"vocab_size": 256, "bos_token_id": 0, "eos_token_id": 0}
_TINY = _BYTE_VOCAB | {
    "num_hidden_layers": 2,
    "hidden_size": 32,
    "num_attention_heads": 4,
    "max_position_embeddings": 64,
}


def _llama(layers: int, width: int, heads: int, mlp: int, positions: int) -> dict[str, Any]:
    return _BYTE_VOCAB | {
        "model_type": "llama",
        "num_hidden_layers": layers,
        "hidden_size": width,
        "intermediate_size": mlp,
        "num_attention_heads": heads,
        "num_key_value_heads": heads // 2,
        "max_position_embeddings": positions,
        "tie_word_embeddings": True,
    }


def _tiny_like_llama(model_type: str, **settings: Any) -> dict[str, Any]:
    return _llama(layers=2, width=32, heads=4, mlp=48, positions=64) | {"model_type": model_type} | settings


def _gpt2(layers: int, width: int, heads: int, positions: int) -> dict[str, Any]:
    return {
        "model_type": "gpt2",
        "n_layer": layers,
        "n_embd": width,
        "n_head": heads,
        "n_positions": positions,
        "attn_pdrop": 0.0,
        "embd_pdrop": 0.0,
        "resid_pdrop": 0.0,
    }


def _connectome(layers: int, width: int, heads: int, positions: int) -> dict[str, Any]:
    return {"model_type": CONNECTOME_GPT, "n_layer": layers, "n_embd": width, "n_head": heads, "block_size": positions}


SIZES: dict[str, dict[str, Any]] = {
    "tiny-llama": _llama(layers=2, width=32, heads=4, mlp=48, positions=64),
    "mini-llama": _llama(layers=4, width=128, heads=4, mlp=384, positions=256),
    "small-llama": _llama(layers=8, width=384, heads=6, mlp=1024, positions=1024),
    "tiny-gpt2": _gpt2(layers=2, width=32, heads=4, positions=64) | _BYTE_VOCAB,
    "mini-gpt2": _gpt2(layers=4, width=128, heads=4, positions=256) | _BYTE_VOCAB,
    "small-gpt2": _gpt2(layers=6, width=384, heads=6, positions=1024) | _BYTE_VOCAB,
    "base-gpt2": _gpt2(layers=12, width=768, heads=12, positions=1024),
    "tiny-mistral": _tiny_like_llama("mistral", sliding_window=16),
    "tiny-qwen2": _tiny_like_llama("qwen2"),
    "tiny-qwen3": _tiny_like_llama("qwen3", head_dim=16),
    "tiny-gemma3": _tiny_like_llama(
        "gemma3_text",
        pad_token_id=None,
        head_dim=8,
        query_pre_attn_scalar=8,
        sliding_window=16,
        sliding_window_pattern=2,
    ),
    "tiny-phi3": _tiny_like_llama("phi3", pad_token_id=None),
    "tiny-olmo2": _tiny_like_llama("olmo2", pad_token_id=None),
    "tiny-smollm3": _tiny_like_llama("smollm3", pad_token_id=None),
    "tiny-granite": _tiny_like_llama("granite", pad_token_id=None, attention_multiplier=0.25),
    "tiny-granite4": _tiny_like_llama(
        "granitemoehybrid",
        pad_token_id=None,
        attention_multiplier=0.25,
        layer_types=["attention"] * 2,
        position_embedding_type="rope",
        shared_intermediate_size=48,
        num_local_experts=0,
        num_experts_per_tok=0,
        mamba_n_heads=4,
    ),
    "tiny-mixtral": _tiny_like_llama("mixtral", pad_token_id=None, num_local_experts=4),
    "tiny-qwen3-moe": _tiny_like_llama(
        "qwen3_moe",
        pad_token_id=None,
        num_experts=4,
        num_experts_per_tok=2,
        moe_intermediate_size=48,
        norm_topk_prob=True,
    ),
    "tiny-granitemoe": _tiny_like_llama(
        "granitemoe", pad_token_id=None, attention_multiplier=0.25, num_local_experts=4
    ),
    "tiny-opt": _TINY | {"model_type": "opt", "ffn_dim": 128, "pad_token_id": None},
    "tiny-neox": _TINY | {"model_type": "gpt_neox", "intermediate_size": 128, "rotary_pct": 0.5},
    "tiny-connectome": _connectome(layers=2, width=32, heads=4, positions=64) | _BYTE_VOCAB,
    "mini-connectome": _connectome(layers=4, width=128, heads=4, positions=256) | _BYTE_VOCAB,
    "small-connectome": _connectome(layers=6, width=384, heads=6, positions=1024) | _BYTE_VOCAB,
    "base-connectome": _connectome(layers=12, width=768, heads=12, positions=1024),
}
"""These are configs for fresh weights. The `base` sizes are the published models, and the others read bytes."""
