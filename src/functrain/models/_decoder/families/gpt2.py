"""This is the GPT-2 family. The defaults are those of transformers' config class."""

from typing import Any

from functrain.models._decoder.config import Config
from functrain.models._decoder.families._family import Family, Stored
from functrain.models._decoder.families._settings import (
    HFConfig,
    count,
    number,
    read_activation,
    read_width_and_heads,
    setting,
)


def _read_config(hf: HFConfig) -> Config:
    setting(hf, "scale_attn_weights", [True])
    for name in ("scale_attn_by_inverse_layer_idx", "reorder_and_upcast_attn", "add_cross_attention"):
        setting(hf, name, [False])
    width, heads = read_width_and_heads(hf, "n_embd", 768, "n_head", 12)
    return Config(
        family="gpt2",
        vocab=count(hf, "vocab_size", 50257),
        positions=count(hf, "n_positions", 1024),
        layers=count(hf, "n_layer", 12),
        width=width,
        heads=heads,
        kv_heads=heads,
        head_dim=width // heads,
        mlp=count(hf, "n_inner", 4 * width),
        gated=False,
        activation=read_activation(hf, "activation_function", "gelu_new"),
        norm="layer",
        eps=number(hf, "layer_norm_epsilon", 1e-5),
        rotary=None,
        qkv_bias=True,
        o_bias=True,
        mlp_bias=True,
        tied=bool(hf.get("tie_word_embeddings", True)),
        init_std=number(hf, "initializer_range", 0.02),
        depth_scaled_init=True,
    )


def _write_config(hf: HFConfig, config: Config) -> dict[str, Any]:
    return {
        **hf,
        "architectures": ["GPT2LMHeadModel"],
        "vocab_size": config.vocab,
        "n_inner": config.mlp,
        "tie_word_embeddings": config.tied,
        "n_layer": config.layers,
        "activation_function": config.activation,
        "layer_norm_epsilon": config.eps,
    }


GPT2 = Family(
    _read_config,
    _write_config,
    modules=(
        Stored("transformer.wte", ("embed",)),
        Stored("transformer.wpe", ("positions",)),
        Stored("transformer.h.{i}.ln_1", ("blocks.{i}.attention_norm",)),
        Stored("transformer.h.{i}.attn.c_attn", ("blocks.{i}.q", "blocks.{i}.k", "blocks.{i}.v"), transposed=True),
        Stored("transformer.h.{i}.attn.c_proj", ("blocks.{i}.o",), transposed=True),
        Stored("transformer.h.{i}.ln_2", ("blocks.{i}.mlp_norm",)),
        Stored("transformer.h.{i}.mlp.c_fc", ("blocks.{i}.up",), transposed=True),
        Stored("transformer.h.{i}.mlp.c_proj", ("blocks.{i}.down",), transposed=True),
        Stored("transformer.ln_f", ("final_norm",)),
        Stored("lm_head", ("head",)),
    ),
    trunk="transformer.",
    ignored=r"\.attn\.(masked_)?bias$",
)
