"""The Llama and Mistral families. Defaults are those of transformers' config classes."""

from typing import Any

from functrain.errors import InputError
from functrain.models._config import Config, Rotary
from functrain.models._layers import ACTIVATIONS
from functrain.models._stock import Family, StockConfig, Stored, count, setting


def _read_config(stock: StockConfig) -> Config:
    mistral = stock["model_type"] == "mistral"
    setting(stock, "rope_interleaved", [False])
    setting(stock, "layer_types", [None])
    width, heads = count(stock, "hidden_size", 4096), count(stock, "num_attention_heads", 32)
    kv_heads = count(stock, "num_key_value_heads", 8 if mistral and "num_key_value_heads" not in stock else heads)
    if heads % kv_heads:
        raise InputError(
            f"The model's config has num_key_value_heads = {kv_heads}, which does not divide {heads} heads."
        )
    return Config(
        family=stock["model_type"],
        vocab=count(stock, "vocab_size", 32000),
        positions=count(stock, "max_position_embeddings", 131072 if mistral else 2048),
        layers=count(stock, "num_hidden_layers", 32),
        width=width,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=count(stock, "head_dim", width // heads),
        mlp=count(stock, "intermediate_size", 14336 if mistral else 11008),
        gated=True,
        activation=setting(stock, "hidden_act", list(ACTIVATIONS)),
        norm="rms",
        eps=stock.get("rms_norm_eps", 1e-6),
        rotary=_read_rotary(stock),
        window=stock.get("sliding_window", 4096) if mistral else None,
        attention_bias=not mistral and bool(stock.get("attention_bias")),
        mlp_bias=not mistral and bool(stock.get("mlp_bias")),
        tied=bool(stock.get("tie_word_embeddings")),
        init_std=stock.get("initializer_range", 0.02),
    )


def _read_rotary(stock: StockConfig) -> Rotary:
    # transformers 5 writes `rope_parameters`; version 4 wrote `rope_theta` and `rope_scaling`, and once `type`.
    given = stock.get("rope_scaling") or stock.get("rope_parameters") or {}
    rope = {**stock, "rope_type": given.get("type"), **given}
    setting(rope, "partial_rotary_factor", [1.0])
    kind, base = setting(rope, "rope_type", ["default", "linear", "llama3"]), float(rope.get("rope_theta", 10_000))
    if kind == "default":
        return Rotary(base)
    try:
        if kind == "linear":
            return Rotary(base, rope["factor"])
        context = rope["original_max_position_embeddings"]
        return Rotary(base, rope["factor"], (context / rope["high_freq_factor"], context / rope["low_freq_factor"]))
    except KeyError as missing:
        raise InputError(f"The model's config has rope_type = {kind!r}, but not its {missing}.") from None


def _write_config(stock: StockConfig, config: Config) -> dict[str, Any]:
    written = {
        **stock,
        "model_type": config.family,
        "architectures": [f"{config.family.capitalize()}ForCausalLM"],
        "vocab_size": config.vocab,
        "max_position_embeddings": config.positions,
        "hidden_size": config.width,
        "intermediate_size": config.mlp,
        "num_attention_heads": config.heads,
        "num_key_value_heads": config.kv_heads,
        "head_dim": config.head_dim,
        "tie_word_embeddings": config.tied,
    }
    # Left out, Mistral's window would be 4,096.
    return written | {"sliding_window": config.window} if config.family == "mistral" else written


LLAMA = Family(
    _read_config,
    _write_config,
    modules=(
        Stored("model.embed_tokens", ("embed",)),
        Stored("model.layers.{i}.input_layernorm", ("blocks.{i}.attention_norm",)),
        Stored("model.layers.{i}.post_attention_layernorm", ("blocks.{i}.mlp_norm",)),
        *(Stored(f"model.layers.{{i}}.self_attn.{name}_proj", (f"blocks.{{i}}.{name}",)) for name in "qkvo"),
        *(Stored(f"model.layers.{{i}}.mlp.{name}_proj", (f"blocks.{{i}}.{name}",)) for name in ("gate", "up", "down")),
        Stored("model.norm", ("final_norm",)),
        Stored("lm_head", ("head",)),
    ),
    trunk="model.",
    ignored=r"rotary_emb\.inv_freq$",
)
