"""Gemma 3: norms on both sides of a branch, and sliding windows with a RoPE of their own in most layers."""

import re
from dataclasses import replace
from typing import Any

from functrain.models._decoder.config import Config, Layer
from functrain.models._decoder.families import llama
from functrain.models._decoder.families._family import HFConfig, by_layer, count, nested, number, read_rotary, setting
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
_FULL, _SLIDING = "full_attention", "sliding_attention"


def _read_config(given: HFConfig) -> Config:
    hf: dict[str, Any] = {**_DEFAULTS, **given}
    for name in ("final_logit_softcapping", "attn_logit_softcapping", "use_bidirectional_attention"):
        setting(hf, name, [None, False])
    ropes, shared = nested(hf, "rope_parameters", dict), {"max_position_embeddings": hf["max_position_embeddings"]}
    full = {"rope_theta": hf["rope_theta"], **nested(ropes, _FULL, dict), **nested(hf, "rope_scaling", dict)}
    local = {"rope_theta": hf["rope_local_base_freq"], **nested(ropes, _SLIDING, dict)}
    kinds = {
        name: Layer(window, read_rotary(shared | {"rope_parameters": rope}), False)
        for name, window, rope in ((_FULL, None, full), (_SLIDING, llama.window_of(hf), local))
    }
    config = llama.read_like_llama(hf | {"hidden_act": hf["hidden_activation"]}, rotary=kinds[_FULL].rotary)
    period, types = count(hf, "sliding_window_pattern", 6), by_layer(hf, "layer_types", config.layers, list(kinds))
    types = types or [_SLIDING if (index + 1) % period else _FULL for index in range(config.layers)]
    scalar = number(hf, "query_pre_attn_scalar", 256) or 256
    return replace(
        config,
        post_norm=True,
        qk_norm=True,
        embed_scale="sqrt(width)",
        pattern=tuple(kinds[name] for name in types),
        score_scale=None if scalar == config.head_dim else scalar**-0.5,
    )


def _write_config(hf: HFConfig, config: Config) -> dict[str, Any]:
    written = llama.write_like_llama(hf, config)
    return written | {"hidden_activation": written.pop("hidden_act")}


def text_config(hf: HFConfig) -> dict[str, Any]:
    """That of the text model in a Gemma 3 that also sees."""
    shared = ("eos_token_id", "tie_word_embeddings", "dtype", "torch_dtype", "quantization_config")
    return {**nested(hf, "text_config", dict), **{k: hf[k] for k in shared if k in hf}, "model_type": "gemma3_text"}


def text_weights(weights: Params) -> Params:
    """Those of the text model, under the names that they have in one that does not see."""
    return {
        re.sub(r"^(model\.language_model|language_model\.model)\.", "model.", name).removeprefix("language_model."): x
        for name, x in weights.items()
        if not re.match(r"(model\.)?(vision_tower|multi_modal_projector)\.", name)
    }


_NORMS = llama.NORMS[0], llama.in_layer("pre_feedforward_layernorm", "mlp_norm"), *llama.POST_NORMS
_MODULES = llama.EMBED, *_NORMS, *llama.ATTENTION, *llama.MLP, llama.FINAL_NORM, llama.HEAD

GEMMA3 = replace(
    llama.LLAMA,
    map_config=_read_config,
    write_config=_write_config,
    modules=tuple(module._replace(less_one=module.name.endswith("norm")) for module in _MODULES),
)
