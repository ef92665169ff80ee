"""The families, and the built-in sizes."""

from typing import Any

from functrain.errors import InputError, require_among
from functrain.models._decoder.families._family import Family, HFConfig, UnimplementedError, setting
from functrain.models._decoder.families.connectome import CONNECTOME, MODEL_TYPE
from functrain.models._decoder.families.gemma3 import GEMMA3
from functrain.models._decoder.families.gpt2 import GPT2
from functrain.models._decoder.families.granite import GRANITE, GRANITE_MOE
from functrain.models._decoder.families.llama import LLAMA
from functrain.models._decoder.families.mixtral import MIXTRAL
from functrain.models._decoder.families.neox import NEOX
from functrain.models._decoder.families.olmo2 import OLMO2
from functrain.models._decoder.families.opt import OPT
from functrain.models._decoder.families.phi3 import PHI3
from functrain.models._decoder.families.qwen3_moe import QWEN3_MOE
from functrain.models._decoder.families.smollm3 import SMOLLM3
from functrain.models._decoder.model import Decoder

FAMILIES: dict[str, Family] = {
    "llama": LLAMA,
    "mistral": LLAMA,
    "qwen2": LLAMA,
    "qwen3": LLAMA,
    "gpt2": GPT2,
    "opt": OPT,
    "gpt_neox": NEOX,
    "gemma3_text": GEMMA3,
    "phi3": PHI3,
    "olmo2": OLMO2,
    "smollm3": SMOLLM3,
    "granite": GRANITE,
    "mixtral": MIXTRAL,
    "qwen3_moe": QWEN3_MOE,
    "granitemoe": GRANITE_MOE,
    MODEL_TYPE: CONNECTOME,
}

_BYTES = {"vocab_size": 256, "bos_token_id": 0, "eos_token_id": 0}


def _llama(layers: int, width: int, heads: int, mlp: int, positions: int) -> dict[str, Any]:
    return _BYTES | {
        "model_type": "llama",
        "num_hidden_layers": layers,
        "hidden_size": width,
        "intermediate_size": mlp,
        "num_attention_heads": heads,
        "num_key_value_heads": heads // 2,
        "max_position_embeddings": positions,
        "tie_word_embeddings": True,
    }


def _kin(family: str, **settings: Any) -> dict[str, Any]:
    return _llama(2, 32, 4, 48, 64) | {"model_type": family, "pad_token_id": None} | settings


def _gpt2(layers: int, width: int, heads: int, positions: int) -> dict[str, Any]:
    no_dropout = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
    sizes = {"n_layer": layers, "n_embd": width, "n_head": heads, "n_positions": positions}
    return {"model_type": "gpt2", **sizes, **no_dropout}


def _connectome(layers: int, width: int, heads: int, positions: int) -> dict[str, Any]:
    return {"model_type": MODEL_TYPE, "n_layer": layers, "n_embd": width, "n_head": heads, "block_size": positions}


_TINY = _BYTES | {"num_hidden_layers": 2, "hidden_size": 32, "num_attention_heads": 4, "max_position_embeddings": 64}

SIZES: dict[str, dict[str, Any]] = {
    "tiny-llama": _llama(2, 32, 4, 48, 64),
    "mini-llama": _llama(4, 128, 4, 384, 256),
    "small-llama": _llama(8, 384, 6, 1024, 1024),
    "tiny-gpt2": _gpt2(2, 32, 4, 64) | _BYTES,
    "mini-gpt2": _gpt2(4, 128, 4, 256) | _BYTES,
    "small-gpt2": _gpt2(6, 384, 6, 1024) | _BYTES,
    "base-gpt2": _gpt2(12, 768, 12, 1024),
    "tiny-mistral": _llama(2, 32, 4, 48, 64) | {"model_type": "mistral", "sliding_window": 16},
    "tiny-qwen2": _llama(2, 32, 4, 48, 64) | {"model_type": "qwen2"},
    "tiny-qwen3": _llama(2, 32, 4, 48, 64) | {"model_type": "qwen3", "head_dim": 16},
    "tiny-gemma3": _kin(
        "gemma3_text", head_dim=8, query_pre_attn_scalar=8, sliding_window=16, sliding_window_pattern=2
    ),
    "tiny-phi3": _kin("phi3"),
    "tiny-olmo2": _kin("olmo2"),
    "tiny-smollm3": _kin("smollm3"),
    "tiny-granite": _kin("granite", attention_multiplier=0.25),
    "tiny-mixtral": _kin("mixtral", num_local_experts=4),
    "tiny-qwen3-moe": _kin(
        "qwen3_moe", num_experts=4, num_experts_per_tok=2, moe_intermediate_size=48, norm_topk_prob=True
    ),
    "tiny-granitemoe": _kin("granitemoe", attention_multiplier=0.25, num_local_experts=4),
    "tiny-opt": _TINY | {"model_type": "opt", "ffn_dim": 128, "pad_token_id": None},
    "tiny-neox": _TINY | {"model_type": "gpt_neox", "intermediate_size": 128, "rotary_pct": 0.5},
    "tiny-connectome": _connectome(2, 32, 4, 64) | _BYTES,
    "mini-connectome": _connectome(4, 128, 4, 256) | _BYTES,
    "small-connectome": _connectome(6, 384, 6, 1024) | _BYTES,
    "base-connectome": _connectome(12, 768, 12, 1024),
}
"""Hugging Face configs for fresh weights. The `base` sizes are the published models; the others read bytes."""


def decoder(config: str | HFConfig) -> Decoder:
    """The decoder for a built-in size, or for the contents of a Hugging Face `config.json`."""
    if isinstance(config, str):
        require_among("built-in size", config, SIZES)
        config = SIZES[config]
    if config.get("model_type") not in FAMILIES:
        raise InputError(
            f"The model's config has model_type = {config.get('model_type')!r}, and functrain's decoder implements "
            f"{', '.join(FAMILIES)}. Other architectures work with diagnose, eval and from_module."
        )
    setting(config, "quantization_config", [None])
    if config["model_type"] != "phi3":  # whose published configs still name the code that transformers has taken in
        setting(config, "auto_map", [None])
    return Decoder(FAMILIES[config["model_type"]].read_config(config))


def is_implemented(config: HFConfig) -> bool:
    """False if only transformers' own class computes this model. A config that is wrong raises."""
    if config.get("model_type") not in FAMILIES:
        return False
    try:
        FAMILIES[config["model_type"]].read_config(config)
    except UnimplementedError:
        return False
    return True


def family_of(model: Decoder) -> Family:
    """A `Config` may have any name as its family, until its weights or its config are to be stored."""
    require_among("family", model.config.family, FAMILIES)
    return FAMILIES[model.config.family]


def hf_config(model: Decoder, source: HFConfig) -> dict[str, Any]:
    """The Hugging Face config that `model` came from, with its present family and sizes."""
    return family_of(model).write_config(source, model.config)
