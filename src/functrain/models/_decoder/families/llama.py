"""Llama, and the families that differ from it in a few settings. Defaults are those of transformers' config classes."""

from dataclasses import replace
from typing import Any

from functrain.errors import InputError
from functrain.models._decoder.activations import ACTIVATIONS
from functrain.models._decoder.config import Config, Rotary
from functrain.models._decoder.families._family import (
    Family,
    HFConfig,
    Stored,
    count,
    nested,
    number,
    read_rotary,
    setting,
)

_QWEN = {"vocab_size": 151936, "max_position_embeddings": 32768, "intermediate_size": 22016, "num_key_value_heads": 32}
_DEFAULTS: dict[str, dict[str, int]] = {
    "llama": {},
    "mistral": {
        "max_position_embeddings": 131072,
        "intermediate_size": 14336,
        "num_key_value_heads": 8,
        "sliding_window": 4096,
    },
    "qwen2": _QWEN,
    "qwen3": _QWEN | {"head_dim": 128},
}


_CLASSES = {
    "gemma3_text": "Gemma3",
    "smollm3": "SmolLM3",
    "granitemoe": "GraniteMoe",
    "qwen3_moe": "Qwen3Moe",
}


def _read_config(given: HFConfig) -> Config:
    family = given["model_type"]
    hf = {**_DEFAULTS[family], **given}
    setting(hf, "use_sliding_window", [False])
    for kind in nested(hf, "layer_types", list):
        setting({"layer_types": kind}, "layer_types", [None] if family == "mistral" else ["full_attention"])
    config = read_like_llama(hf, biased=family in ("llama", "qwen3"))
    return replace(
        config,
        qk_norm=family == "qwen3",
        window=window_of(hf) if family == "mistral" else None,
        qkv_bias=config.qkv_bias or family == "qwen2",
        mlp_bias=family == "llama" and bool(hf.get("mlp_bias")),
    )


def window_of(hf: HFConfig) -> int | None:
    return None if hf.get("sliding_window") is None else count(hf, "sliding_window", 1)


def read_like_llama(hf: HFConfig, *, biased: bool = True, rotary: Rotary | None = None) -> Config:
    """What all of Llama's kin share. `biased` says whether the family heeds `attention_bias`."""
    for name in ("rope_interleaved", "use_mrope"):
        setting(hf, name, [False])
    width, heads = count(hf, "hidden_size", 4096), count(hf, "num_attention_heads", 32)
    kv_heads = count(hf, "num_key_value_heads", heads)
    if heads % kv_heads:
        raise InputError(
            f"The model's config has num_key_value_heads = {kv_heads}, which does not divide {heads} heads."
        )
    biased = biased and bool(hf.get("attention_bias"))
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
        qkv_bias=biased,
        o_bias=biased,
        tied=bool(hf.get("tie_word_embeddings")),
        init_std=number(hf, "initializer_range", 0.02),
    )


def write_like_llama(hf: HFConfig, config: Config) -> dict[str, Any]:
    written = {
        **hf,
        "model_type": config.family,
        "architectures": [f"{_CLASSES.get(config.family, config.family.capitalize())}ForCausalLM"],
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
    written |= {"layer_types": hf["layer_types"][: config.layers]} if hf.get("layer_types") else {}
    # Left out, Mistral's window would be 4,096.
    return written | {"sliding_window": config.window} if config.family == "mistral" else written


def in_layer(theirs: str, *ours: str, **how: Any) -> Stored:
    return Stored("model.layers.{i}." + theirs, tuple("blocks.{i}." + name for name in ours), **how)


EMBED, FINAL_NORM, HEAD = (
    Stored("model.embed_tokens", ("embed",)),
    Stored("model.norm", ("final_norm",)),
    Stored("lm_head", ("head",)),
)
NORMS = in_layer("input_layernorm", "attention_norm"), in_layer("post_attention_layernorm", "mlp_norm")
POST_NORMS = (
    in_layer("post_attention_layernorm", "attention_post_norm"),
    in_layer("post_feedforward_layernorm", "mlp_post_norm"),
)
ATTENTION = (
    *(in_layer(f"self_attn.{name}_proj", name) for name in "qkvo"),
    *(in_layer(f"self_attn.{name}_norm", f"{name}_norm") for name in "qk"),
)
MLP = tuple(in_layer(f"mlp.{name}_proj", name) for name in ("gate", "up", "down"))

LLAMA = Family(
    _read_config,
    write_like_llama,
    modules=(EMBED, *NORMS, *ATTENTION, *MLP, FINAL_NORM, HEAD),
    trunk="model.",
    ignored=r"rotary_emb\.inv_freq$",
)
