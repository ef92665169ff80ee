"""Gemma 3 has norms on both sides of a branch. Most of its layers have a sliding window, with a RoPE of their own."""

import re
from dataclasses import replace
from typing import Any

from functrain.models._decoder.config import Config, Layer, Rotary
from functrain.models._decoder.families import llama
from functrain.models._decoder.families._rope import read_rotary
from functrain.models._decoder.families._settings import (
    HFConfig,
    count,
    number,
    read_window,
    section,
    setting,
    setting_by_layer,
)
from functrain.tree import Params

_DEFAULTS = {
    "vocab_size": 262208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131072,
    "tie_word_embeddings": True,
    "sliding_window": 4096,
    "hidden_activation": "gelu_pytorch_tanh",
    "rope_theta": 1e6,
    "rope_local_base_freq": 1e4,
}
_FULL = "full_attention"
_SLIDING = "sliding_attention"


def _read_config(hf: HFConfig) -> Config:
    hf = {**_DEFAULTS, **hf}
    for name in ("final_logit_softcapping", "attn_logit_softcapping", "use_bidirectional_attention"):
        setting(hf, name, [None, False])
    layer_of_type = _read_layer_of_type(hf)
    config = llama.read_like_llama({**hf, "hidden_act": hf["hidden_activation"]}, rotary=layer_of_type[_FULL].rotary)
    layer_types = _read_layer_types(hf, config.layers)
    query_scalar = number(hf, "query_pre_attn_scalar", 256) or 256
    return replace(
        config,
        post_norm=True,
        qk_norm=True,
        embed_scale="sqrt(width)",
        pattern=tuple(layer_of_type[layer_type] for layer_type in layer_types),
        score_scale=None if query_scalar == config.head_dim else query_scalar**-0.5,
    )


def _read_layer_of_type(hf: HFConfig) -> dict[str, Layer]:
    """Read the window and the RoPE of the two types of layer."""

    def rotary(rope: HFConfig) -> Rotary:
        return read_rotary({"max_position_embeddings": hf["max_position_embeddings"], "rope_parameters": rope})

    # transformers 5 writes a RoPE section for each type. Version 4 wrote two bases, and scaled only the full layers.
    rope_of_type = section(hf, "rope_parameters")
    full_rope = {"rope_theta": hf["rope_theta"], **section(rope_of_type, _FULL), **section(hf, "rope_scaling")}
    sliding_rope = {"rope_theta": hf["rope_local_base_freq"], **section(rope_of_type, _SLIDING)}
    return {
        _FULL: Layer(window=None, rotary=rotary(full_rope), routed=False),
        _SLIDING: Layer(window=read_window(hf), rotary=rotary(sliding_rope), routed=False),
    }


def _read_layer_types(hf: HFConfig, layers: int) -> list[str]:
    """Read each layer's type. If the config lists none, the last layer of every period has full attention."""
    period = count(hf, "sliding_window_pattern", 6)
    listed = setting_by_layer(hf, "layer_types", layers, [_FULL, _SLIDING])
    return listed or [_FULL if (index + 1) % period == 0 else _SLIDING for index in range(layers)]


def _write_config(hf: HFConfig, config: Config) -> dict[str, Any]:
    written = llama.write_like_llama(hf, config)
    written["hidden_activation"] = written.pop("hidden_act")
    return written


_INHERITED = ("eos_token_id", "tie_word_embeddings", "dtype", "torch_dtype", "quantization_config")


def text_config(hf: HFConfig) -> dict[str, Any]:
    """Return the config of the text model inside a multimodal Gemma 3."""
    inherited = {name: hf[name] for name in _INHERITED if name in hf}
    return {**section(hf, "text_config"), **inherited, "model_type": "gemma3_text"}


def multimodal_config(hf: HFConfig, text: HFConfig) -> dict[str, Any]:
    """Return the config `hf` of a multimodal Gemma 3, with `text` as that of its text model."""
    not_of_text = {"architectures", *_INHERITED} - {"tie_word_embeddings", *section(hf, "text_config")}
    text = {name: value for name, value in text.items() if name not in not_of_text}
    return {**hf, "text_config": text, "tie_word_embeddings": text.get("tie_word_embeddings", True)}


def multimodal_name(name: str, text_goes_first: bool) -> str:
    """Return a text weight's name in a multimodal Gemma 3. In the published ones, the text model goes first."""
    return f"language_model.{name}" if text_goes_first else re.sub(r"^model\.", "model.language_model.", name)


def text_weights(weights: Params) -> Params:
    """Drop the vision weights of a multimodal Gemma 3, and name the others as a text-only model does."""
    return {text_only_name(name): weight for name, weight in weights.items() if not _is_for_vision(name)}


def _is_for_vision(name: str) -> bool:
    return name.removeprefix("model.").startswith(("vision_tower.", "multi_modal_projector."))


def text_only_name(name: str) -> str:
    name = re.sub(r"^(model\.language_model|language_model\.model)\.", "model.", name)
    return name.removeprefix("language_model.")


_MODULES = (
    llama.EMBED,
    llama.in_layer("input_layernorm", "attention_norm"),
    llama.in_layer("pre_feedforward_layernorm", "mlp_norm"),
    *llama.POST_NORMS,
    *llama.ATTENTION,
    *llama.MLP,
    llama.FINAL_NORM,
    llama.HEAD,
)

GEMMA3 = replace(
    llama.LLAMA,
    map_config=_read_config,
    write_config=_write_config,
    # Gemma's norms multiply by 1 + weight.
    modules=tuple(module._replace(less_one=module.name.endswith("norm")) for module in _MODULES),
)
