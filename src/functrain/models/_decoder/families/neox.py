"""This is the GPT-NeoX family, which includes Pythia. The defaults are those of transformers' config class."""

from typing import Any

from functrain.errors import InputError
from functrain.models._decoder.config import Config
from functrain.models._decoder.families._family import Family, Stored
from functrain.models._decoder.families._rope import read_rotary
from functrain.models._decoder.families._settings import HFConfig, count, number, read_activation, read_width_and_heads


def _read_config(hf: HFConfig) -> Config:
    width, heads = read_width_and_heads(hf, "hidden_size", 6144, "num_attention_heads", 64)
    # NeoX has its own names for these two. A RoPE section, which transformers 5 writes, wins over them.
    renamed = {"rope_theta": hf.get("rotary_emb_base", 10_000), "partial_rotary_factor": hf.get("rotary_pct", 0.25)}
    rotary = read_rotary({**hf, **renamed}, partial=True)
    rotated_channels = int(width // heads * rotary.share)
    if rotated_channels == 0 or rotated_channels % 2:
        raise InputError(f"The model's config has rotary_pct = {rotary.share}, which turns no whole pairs of channels.")
    attention_bias = bool(hf.get("attention_bias", True))
    return Config(
        family="gpt_neox",
        vocab=count(hf, "vocab_size", 50432),
        positions=count(hf, "max_position_embeddings", 2048),
        layers=count(hf, "num_hidden_layers", 44),
        width=width,
        heads=heads,
        kv_heads=heads,
        head_dim=width // heads,
        mlp=count(hf, "intermediate_size", 24576),
        gated=False,
        activation=read_activation(hf, "hidden_act", "gelu"),
        norm="layer",
        eps=number(hf, "layer_norm_eps", 1e-5),
        rotary=rotary,
        parallel=bool(hf.get("use_parallel_residual", True)),
        qkv_bias=attention_bias,
        o_bias=attention_bias,
        mlp_bias=True,
        tied=bool(hf.get("tie_word_embeddings")),
        init_std=number(hf, "initializer_range", 0.02),
    )


def _write_config(hf: HFConfig, config: Config) -> dict[str, Any]:
    return {
        **hf,
        "architectures": ["GPTNeoXForCausalLM"],
        "vocab_size": config.vocab,
        "intermediate_size": config.mlp,
        "tie_word_embeddings": config.tied,
        "num_hidden_layers": config.layers,
        "hidden_act": config.activation,
        "layer_norm_eps": config.eps,
    }


_LAYER = "gpt_neox.layers.{i}."

NEOX = Family(
    _read_config,
    _write_config,
    modules=(
        Stored("gpt_neox.embed_in", ("embed",)),
        Stored(_LAYER + "input_layernorm", ("blocks.{i}.attention_norm",)),
        Stored(_LAYER + "attention.query_key_value", ("blocks.{i}.q", "blocks.{i}.k", "blocks.{i}.v"), by_head=True),
        Stored(_LAYER + "attention.dense", ("blocks.{i}.o",)),
        Stored(_LAYER + "post_attention_layernorm", ("blocks.{i}.mlp_norm",)),
        Stored(_LAYER + "mlp.dense_h_to_4h", ("blocks.{i}.up",)),
        Stored(_LAYER + "mlp.dense_4h_to_h", ("blocks.{i}.down",)),
        Stored("gpt_neox.final_layer_norm", ("final_norm",)),
        Stored("embed_out", ("head",)),
    ),
    trunk="gpt_neox.",
    ignored=r"\.attention\.(masked_)?bias$|rotary_emb\.inv_freq$",
)
