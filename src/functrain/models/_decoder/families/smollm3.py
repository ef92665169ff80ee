"""SmolLM3: Llama, with no RoPE in some layers."""

from dataclasses import replace
from typing import Any

from functrain.models._decoder.config import Config, Layer
from functrain.models._decoder.families import llama
from functrain.models._decoder.families._family import HFConfig, by_layer, count, setting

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


def _read_config(given: HFConfig) -> Config:
    config = llama.read_like_llama(hf := {**_DEFAULTS, **given})
    setting(hf, "use_sliding_window", [False])
    by_layer(hf, "layer_types", config.layers, ["full_attention"])
    # Despite its name, the list has 1 for the layers that do have RoPE.
    period, turns = count(hf, "no_rope_layer_interval", 4), by_layer(hf, "no_rope_layers", config.layers, [1, 0])
    turns = turns or [(index + 1) % period for index in range(config.layers)]
    pattern = tuple(Layer(None, config.rotary if own else None, False) for own in turns)
    return replace(config, pattern=pattern, mlp_bias=bool(hf.get("mlp_bias")))


def _write_config(hf: HFConfig, config: Config) -> dict[str, Any]:
    return llama.write_like_llama(hf, config) | {"no_rope_layers": [int(bool(own.rotary)) for own in config.pattern]}


SMOLLM3 = replace(llama.LLAMA, map_config=_read_config, write_config=_write_config)
