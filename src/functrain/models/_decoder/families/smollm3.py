"""SmolLM3 is Llama without RoPE in some layers."""

from dataclasses import replace
from typing import Any

from functrain.models._decoder.config import Config, Layer
from functrain.models._decoder.families import llama
from functrain.models._decoder.families._settings import HFConfig, count, setting, setting_by_layer

_DEFAULTS = {
    "vocab_size": 128256,
    "hidden_size": 2048,
    "num_hidden_layers": 36,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "max_position_embeddings": 32768,
    "tie_word_embeddings": True,
    "rope_theta": 2e6,
}


def _read_config(hf: HFConfig) -> Config:
    hf = {**_DEFAULTS, **hf}
    config = llama.read_like_llama(hf)
    setting(hf, "use_sliding_window", [False])
    setting_by_layer(hf, "layer_types", config.layers, ["full_attention"])
    pattern = tuple(
        Layer(window=None, rotary=config.rotary if has_rope else None, routed=False)
        for has_rope in _which_layers_have_rope(hf, config.layers)
    )
    return replace(config, pattern=pattern, mlp_bias=bool(hf.get("mlp_bias")))


def _which_layers_have_rope(hf: HFConfig, layers: int) -> list[bool]:
    """Unless the config lists them, all layers have RoPE but the last of every period."""
    period = count(hf, "no_rope_layer_interval", 4)
    # Despite its name, this list has 1 for the layers that do have RoPE.
    if listed := setting_by_layer(hf, "no_rope_layers", layers, [1, 0]):
        return [bool(flag) for flag in listed]
    return [(index + 1) % period != 0 for index in range(layers)]


def _write_config(hf: HFConfig, config: Config) -> dict[str, Any]:
    written = llama.write_like_llama(hf, config)
    written["no_rope_layers"] = [1 if layer.rotary else 0 for layer in config.pattern]
    return written


SMOLLM3 = replace(llama.LLAMA, map_config=_read_config, write_config=_write_config)
