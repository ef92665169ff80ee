"""Qwen3 with experts, in all layers or in some."""

from dataclasses import replace
from typing import Any

from functrain.models._decoder.config import Config, Layer
from functrain.models._decoder.families import llama
from functrain.models._decoder.families._family import HFConfig, count, nested, read_mixture, require_few_layers

_DEFAULTS = {
    "vocab_size": 151936,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 24,
    "num_key_value_heads": 4,
    "max_position_embeddings": 32768,
    "num_experts_per_tok": 8,
    "sliding_window": 4096,
}
_COUNTS = ("num_experts", "num_local_experts")  # transformers 5 writes the second


def _read_config(given: HFConfig) -> Config:
    config = llama.read_like_llama(hf := {**_DEFAULTS, **given})
    require_few_layers(config.layers)
    experts, mlp = count(hf, _COUNTS[0], count(hf, _COUNTS[1], 128)), count(hf, "moe_intermediate_size", 768)
    window = llama.window_of(hf) if hf.get("use_sliding_window") else None
    dense, period = nested(hf, "mlp_only_layers", list), count(hf, "decoder_sparse_step", 1)
    pattern = (Layer(window, config.rotary, i not in dense and (i + 1) % period == 0) for i in range(config.layers))
    mixture = read_mixture(hf, experts, mlp, bool(hf.get("norm_topk_prob")))
    return replace(config, qk_norm=True, window=window, mixture=mixture, pattern=tuple(pattern))


def _write_config(hf: HFConfig, config: Config) -> dict[str, Any]:
    assert config.mixture
    counts = dict.fromkeys([name for name in _COUNTS if name in hf] or _COUNTS[:1], config.mixture.experts)
    return llama.write_like_llama(hf, config) | counts | {"moe_intermediate_size": config.mixture.mlp}


QWEN3_MOE = replace(
    llama.LLAMA,
    map_config=_read_config,
    write_config=_write_config,
    modules=(
        *llama.LLAMA.modules,
        llama.in_layer("mlp.gate", "router"),
        *(llama.in_layer(f"mlp.experts.{{e}}.{name}_proj", name, expert="each") for name in ("gate", "up", "down")),
    ),
)
