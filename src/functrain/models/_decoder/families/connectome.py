"""This is the connectome GPT of Kotar and Tuckute. transformers lacks it, so the names are from their checkpoints."""

import math
from typing import Any

from functrain.errors import InputError
from functrain.models._decoder.config import Config, Rotary
from functrain.models._decoder.families._family import Family, Stored
from functrain.models._decoder.families._settings import HFConfig, count, number, setting

MODEL_TYPE = "connectome_gpt"


def _read_config(hf: HFConfig) -> Config:
    setting(hf, "bias", [False])
    layers = count(hf, "n_layer", 12)
    width = count(hf, "n_embd", 768)
    heads = count(hf, "n_head", 12)
    if "head_dim" not in hf and width % (2 * heads):
        raise InputError(f"The model's config has n_head = {heads}, which gives n_embd = {width} no even head size.")
    return Config(
        family=MODEL_TYPE,
        vocab=count(hf, "vocab_size", 50304),
        positions=count(hf, "block_size", 1024),
        layers=layers,
        width=width,
        heads=heads,
        kv_heads=heads,
        head_dim=count(hf, "head_dim", width // heads),
        mlp=count(hf, "n_inner", 4 * width),
        gated=False,
        activation="gelu",
        norm="rms",
        gains=False,
        eps=1e-6,
        rotary=Rotary(backwards=True),
        attention_scale=number(hf, "attention_scale", 1 / math.sqrt(2 * layers)),
        tied=False,
        depth_scaled_init=True,
    )


def _write_config(hf: HFConfig, config: Config) -> dict[str, Any]:
    written = {
        **hf,
        "vocab_size": config.vocab,
        "n_embd": config.width,
        "n_head": config.heads,
        "n_inner": config.mlp,
        "n_layer": config.layers,
        "head_dim": config.head_dim,
    }
    # The default scale depends on the depth, but a model that has lost blocks keeps the scale that it was trained with.
    if config.attention_scale != _read_config(written).attention_scale:
        written["attention_scale"] = config.attention_scale
    return written


CONNECTOME = Family(
    _read_config,
    _write_config,
    modules=(
        Stored("transformer.wte", ("embed",)),
        Stored("transformer.h.{i}.attn.c_attn", ("blocks.{i}.q", "blocks.{i}.k", "blocks.{i}.v")),
        Stored("transformer.h.{i}.attn.c_proj", ("blocks.{i}.o",)),
        Stored("transformer.h.{i}.mlp.c_fc", ("blocks.{i}.up",)),
        Stored("transformer.h.{i}.mlp.c_proj", ("blocks.{i}.down",)),
        Stored("lm_head", ("head",)),
    ),
    trunk="transformer.",
    ignored=r"rotary\.inv_freq$",
)
