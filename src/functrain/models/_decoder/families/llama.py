"""This is Llama, with Mistral, Qwen2 and Qwen3, which differ from it in a few settings.

Most other families are built from the pieces here. The defaults are those of transformers' config classes.
"""

from dataclasses import replace
from typing import Any

from functrain.errors import InputError
from functrain.models._decoder.activations import ACTIVATIONS
from functrain.models._decoder.config import Config, Rotary
from functrain.models._decoder.families._family import Family, Stored
from functrain.models._decoder.families._rope import read_rotary
from functrain.models._decoder.families._settings import HFConfig, count, number, read_window, sequence, setting

_QWEN_DEFAULTS = {
    "vocab_size": 151936,
    "max_position_embeddings": 32768,
    "intermediate_size": 22016,
    "num_key_value_heads": 32,
}
_DEFAULTS: dict[str, dict[str, int]] = {
    "llama": {},
    "mistral": {
        "max_position_embeddings": 131072,
        "intermediate_size": 14336,
        "num_key_value_heads": 8,
        "sliding_window": 4096,
    },
    "qwen2": _QWEN_DEFAULTS,
    "qwen3": _QWEN_DEFAULTS | {"head_dim": 128},
}

# transformers' class is named after the capitalized `model_type`, except in these families.
_CLASS_PREFIXES = {
    "gemma3_text": "Gemma3",
    "smollm3": "SmolLM3",
    "granitemoe": "GraniteMoe",
    "granitemoehybrid": "GraniteMoeHybrid",
    "qwen3_moe": "Qwen3Moe",
}


def _read_config(hf: HFConfig) -> Config:
    family = hf["model_type"]
    hf = {**_DEFAULTS[family], **hf}
    setting(hf, "use_sliding_window", [False])
    # Mistral's window is the same in every layer, so it may not name a type for any. The others have no window.
    supported_layer_types = [None] if family == "mistral" else ["full_attention"]
    for layer_type in sequence(hf, "layer_types"):
        setting({"layer_types": layer_type}, "layer_types", supported_layer_types)
    config = read_like_llama(hf, reads_attention_bias=family in ("llama", "qwen3"))
    return replace(
        config,
        qk_norm=family == "qwen3",
        window=read_window(hf) if family == "mistral" else None,
        qkv_bias=config.qkv_bias or family == "qwen2",
        mlp_bias=family == "llama" and bool(hf.get("mlp_bias")),
    )


def read_like_llama(hf: HFConfig, *, reads_attention_bias: bool = True, rotary: Rotary | None = None) -> Config:
    """Read the settings that all families like Llama share. A family that reads its own RoPE passes `rotary`."""
    for name in ("rope_interleaved", "use_mrope"):
        setting(hf, name, [False])
    width = count(hf, "hidden_size", 4096)
    heads = count(hf, "num_attention_heads", 32)
    kv_heads = count(hf, "num_key_value_heads", heads)
    if heads % kv_heads:
        raise InputError(
            f"The model's config has num_key_value_heads = {kv_heads}, which does not divide {heads} heads."
        )
    attention_bias = reads_attention_bias and bool(hf.get("attention_bias"))
    return Config(
        family=hf["model_type"],
        vocab=count(hf, "vocab_size", 32000),
        positions=count(hf, "max_position_embeddings", 2048),
        layers=count(hf, "num_hidden_layers", 32),
        width=width,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=count(hf, "head_dim", width // heads),
        mlp=count(hf, "intermediate_size", 11008),
        gated=True,
        activation=setting(hf, "hidden_act", list(ACTIVATIONS)),
        norm="rms",
        eps=number(hf, "rms_norm_eps", 1e-6),
        rotary=rotary or read_rotary({"max_position_embeddings": 2048, **hf}),
        qkv_bias=attention_bias,
        o_bias=attention_bias,
        tied=bool(hf.get("tie_word_embeddings")),
        init_std=number(hf, "initializer_range", 0.02),
    )


def write_like_llama(hf: HFConfig, config: Config) -> dict[str, Any]:
    """Return `hf` with the values that all families like Llama share taken from `config`."""
    class_prefix = _CLASS_PREFIXES.get(config.family, config.family.capitalize())
    written = {
        **hf,
        "model_type": config.family,
        "architectures": [f"{class_prefix}ForCausalLM"],
        "vocab_size": config.vocab,
        "max_position_embeddings": config.positions,
        "hidden_size": config.width,
        "intermediate_size": config.mlp,
        "num_attention_heads": config.heads,
        "num_key_value_heads": config.kv_heads,
        "head_dim": config.head_dim,
        "tie_word_embeddings": config.tied,
        "num_hidden_layers": config.layers,
        "hidden_act": config.activation,
        "rms_norm_eps": config.eps,
    }
    if hf.get("layer_types"):
        written["layer_types"] = hf["layer_types"][: config.layers]
    if config.family == "mistral":  # Even None is written, since a missing window would be read as 4,096.
        written["sliding_window"] = config.window
    return written


def in_layer(hf_name: str, *parts: str, **options: Any) -> Stored:
    """Describe a module that every layer has, by its names within the layer. The `options` are those of `Stored`."""
    return Stored("model.layers.{i}." + hf_name, tuple("blocks.{i}." + part for part in parts), **options)


EMBED = Stored("model.embed_tokens", ("embed",))
FINAL_NORM = Stored("model.norm", ("final_norm",))
HEAD = Stored("lm_head", ("head",))
NORMS = (
    in_layer("input_layernorm", "attention_norm"),
    in_layer("post_attention_layernorm", "mlp_norm"),
)
# In a family that normalizes the branches' outputs, `post_attention_layernorm` names another norm than it does above.
POST_NORMS = (
    in_layer("post_attention_layernorm", "attention_post_norm"),
    in_layer("post_feedforward_layernorm", "mlp_post_norm"),
)
ATTENTION = (
    in_layer("self_attn.q_proj", "q"),
    in_layer("self_attn.k_proj", "k"),
    in_layer("self_attn.v_proj", "v"),
    in_layer("self_attn.o_proj", "o"),
    in_layer("self_attn.q_norm", "q_norm"),
    in_layer("self_attn.k_norm", "k_norm"),
)
MLP = (
    in_layer("mlp.gate_proj", "gate"),
    in_layer("mlp.up_proj", "up"),
    in_layer("mlp.down_proj", "down"),
)

LLAMA = Family(
    _read_config,
    write_like_llama,
    modules=(EMBED, *NORMS, *ATTENTION, *MLP, FINAL_NORM, HEAD),
    trunk="model.",
    ignored=r"rotary_emb\.inv_freq$",
)
