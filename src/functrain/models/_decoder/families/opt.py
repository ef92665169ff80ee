"""This is the OPT family. The defaults are those of transformers' config class."""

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
    width, heads = read_width_and_heads(hf, "hidden_size", 768, "num_attention_heads", 12)
    for name in ("do_layer_norm_before", "layer_norm_elementwise_affine"):
        setting(hf, name, [True])
    setting(hf, "_remove_final_layer_norm", [False])
    setting(hf, "word_embed_proj_dim", [width])
    has_biases = bool(hf.get("enable_bias", True))
    return Config(
        family="opt",
        vocab=count(hf, "vocab_size", 50272),
        positions=count(hf, "max_position_embeddings", 2048),
        position_offset=2,
        layers=count(hf, "num_hidden_layers", 12),
        width=width,
        heads=heads,
        kv_heads=heads,
        head_dim=width // heads,
        mlp=count(hf, "ffn_dim", 3072),
        gated=False,
        activation=read_activation(hf, "activation_function", "relu"),
        norm="layer",
        eps=1e-5,
        rotary=None,
        qkv_bias=has_biases,
        o_bias=has_biases,
        mlp_bias=has_biases,
        tied=bool(hf.get("tie_word_embeddings", True)),
        init_std=number(hf, "init_std", 0.02),
    )


def _write_config(hf: HFConfig, config: Config) -> dict[str, Any]:
    return {
        **hf,
        "architectures": ["OPTForCausalLM"],
        "vocab_size": config.vocab,
        "ffn_dim": config.mlp,
        "tie_word_embeddings": config.tied,
        "num_hidden_layers": config.layers,
        "activation_function": config.activation,
    }


_LAYER = "model.decoder.layers.{i}."

OPT = Family(
    _read_config,
    _write_config,
    modules=(
        Stored("model.decoder.embed_tokens", ("embed",)),
        Stored("model.decoder.embed_positions", ("positions",)),
        Stored(_LAYER + "self_attn_layer_norm", ("blocks.{i}.attention_norm",)),
        Stored(_LAYER + "self_attn.q_proj", ("blocks.{i}.q",)),
        Stored(_LAYER + "self_attn.k_proj", ("blocks.{i}.k",)),
        Stored(_LAYER + "self_attn.v_proj", ("blocks.{i}.v",)),
        Stored(_LAYER + "self_attn.out_proj", ("blocks.{i}.o",)),
        Stored(_LAYER + "final_layer_norm", ("blocks.{i}.mlp_norm",)),
        Stored(_LAYER + "fc1", ("blocks.{i}.up",)),
        Stored(_LAYER + "fc2", ("blocks.{i}.down",)),
        Stored("model.decoder.final_layer_norm", ("final_norm",)),
        Stored("lm_head", ("head",)),
    ),
    trunk="model.",
    ignored=r"decoder\.version$",
)
