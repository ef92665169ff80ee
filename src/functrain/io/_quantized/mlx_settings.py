"""The `config.json` of a folder for mlx-lm.

mlx-lm has its own code for each family. That code has other defaults than transformers, reads RoPE's settings under
their older names, and passes over what it does not know. So every value is written out, and a model with a setting that
would be passed over is refused.
"""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from functrain.errors import InputError, first_line
from functrain.io._sharing import without_paths
from functrain.models._wrapped.quiet import quietly
from functrain.models._wrapped.stock import with_infinities


class _Computes(NamedTuple):
    """This says which settings mlx-lm's code for a family follows."""

    head_size: bool = True
    """If false, the heads must fill the width."""
    scaled_rope: bool = True
    window: bool = False
    activation: str = "silu"


_GELU = "gelu_pytorch_tanh"
_FAMILIES = {
    "llama": _Computes(),
    "mistral": _Computes(),
    "ministral3": _Computes(),
    "qwen2": _Computes(head_size=False),
    "qwen3": _Computes(),
    "qwen3_moe": _Computes(scaled_rope=False),
    "qwen3_5_text": _Computes(),
    "qwen3_5_moe_text": _Computes(),
    "gemma3_text": _Computes(window=True, activation=_GELU),
    "gemma4_text": _Computes(window=True, activation=_GELU),
    "gpt_oss": _Computes(window=True),
    "phi3": _Computes(head_size=False, scaled_rope=False),
    "olmo2": _Computes(),
    "smollm3": _Computes(),
    "granite": _Computes(head_size=False),
    "granitemoe": _Computes(head_size=False),
    "granitemoehybrid": _Computes(head_size=False, scaled_rope=False),
    "mixtral": _Computes(head_size=False, scaled_rope=False),
    "lfm2": _Computes(head_size=False, scaled_rope=False),
}
"""These are the families whose text models have been compared with mlx-lm's."""

_GRANITE_LAYERS = {"full_attention": "attention", "linear_attention": "mamba"}
_FULL = "full_attention"
_SLIDING = "sliding_attention"


def _text_family(config: Mapping[str, Any]) -> str:
    return str((config.get("text_config") or config).get("model_type") or f"{config.get('model_type')}_text")


def family_obstacle(config: Mapping[str, Any]) -> str:
    if _text_family(config) in _FAMILIES:
        return ""
    known = ", ".join(family.removesuffix("_text") for family in _FAMILIES)
    return f"functrain knows mlx-lm's layout of {known}, and not of {config.get('model_type')}"


def for_mlx(config: Mapping[str, Any]) -> tuple[dict[str, Any], str]:
    """Return a Hugging Face config as mlx-lm needs it, and what of it mlx-lm would not compute, if anything."""
    from transformers import AutoConfig

    if obstacle := family_obstacle(config):
        return dict(config), obstacle
    settings = json.loads(json.dumps(config), object_hook=with_infinities)
    try:
        with quietly():
            whole = without_paths(AutoConfig.for_model(**settings).to_dict())
    except Exception as error:  # transformers' checks raise errors of many classes.
        raise InputError(f"transformers does not accept the model's config: {first_line(error)}.") from error
    family = _text_family(whole)
    text = whole.get("text_config") or whole
    text |= _older_names(family, text)
    if family.startswith("qwen3_5") and text is whole:  # mlx-lm knows this text model only within the multimodal one.
        tied = text["tie_word_embeddings"]
        whole = {"model_type": family.removesuffix("_text"), "text_config": text, "tie_word_embeddings": tied}
    text["tie_word_embeddings"] = whole["tie_word_embeddings"]
    if family == "gemma4_text":  # mlx-lm takes this from the top of the config.
        whole["vocab_size"] = text["vocab_size"]
    setting = _passed_over(family, text)
    return whole, setting and f"mlx-lm would not compute {setting} of this {config['model_type']} model"


def _older_names(family: str, text: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings that mlx-lm reads under other names than transformers writes."""
    rope = text.get("rope_parameters") or {}
    settings: dict[str, Any] = {}
    if family == "gemma3_text":
        settings = {"rope_local_base_freq": rope[_SLIDING]["rope_theta"], "sliding_window_pattern": _period(text)}
        rope = rope[_FULL]
    elif family == "gemma4_text":
        of_full_layers: Mapping[str, int] = next(iter((text.get("per_layer_config") or {}).values()), {})
        settings["global_head_dim"] = of_full_layers.get("head_dim", text["head_dim"])
        settings["num_global_key_value_heads"] = of_full_layers.get("num_key_value_heads")
    elif family == "granitemoehybrid":
        settings["layer_types"] = [_GRANITE_LAYERS.get(kind, kind) for kind in text["layer_types"]]
        settings["position_embedding_type"] = text.get("position_embedding_type") or "nope"
    elif family == "qwen3_moe":
        settings["num_experts"] = text.get("num_experts") or text["num_local_experts"]
        settings["head_dim"] = text.get("head_dim") or text["hidden_size"] // text["num_attention_heads"]
    elif family.startswith("qwen3_5"):
        settings["full_attention_interval"] = _period(text)
    elif family == "lfm2":
        settings = {"block_dim": text["hidden_size"], "block_ff_dim": text["intermediate_size"]}

    settings |= {name: rope[name] for name in ("rope_theta", "partial_rotary_factor") if name in rope}
    if rope.get("rope_type", "default") != "default":
        settings["rope_scaling"] = rope
    return settings


def _period(text: Mapping[str, Any]) -> int:
    """Return the number of the first layer with full attention, counted from 1."""
    return [*text["layer_types"], _FULL].index(_FULL) + 1


def _passed_over(family: str, text: Mapping[str, Any]) -> str:
    computes = _FAMILIES[family]
    activation = text.get("hidden_activation") or text.get("hidden_act") or computes.activation
    if activation != computes.activation:
        return f"the activation {activation}"
    heads, width = text["num_attention_heads"], text["hidden_size"]
    if not computes.head_size and heads * (text.get("head_dim") or width // heads) != width:
        return "the heads that do not fill the width"
    window = text.get("sliding_window")
    if window and window < text["max_position_embeddings"] and not computes.window:
        return "the sliding window"
    if family in ("qwen3", "qwen3_moe") and text.get("attention_bias"):
        return "the attention's biases"
    rope = text.get("rope_scaling") or {}
    if family == "gpt_oss":  # Like llama.cpp, mlx-lm rounds the ends of YaRN's ramp in every gpt-oss.
        rope = rope | {"truncate": True}
    return _passed_over_rope(computes, rope) or _passed_over_layers(family, text)


def _passed_over_rope(computes: _Computes, rope: Mapping[str, Any]) -> str:
    kind = rope.get("rope_type")
    if kind and (not computes.scaled_rope or kind not in ("linear", "llama3", "yarn")):
        return f"the RoPE scaling {kind}"
    has_one_mscale = bool(rope.get("mscale")) != bool(rope.get("mscale_all_dim"))
    if kind == "yarn" and (rope.get("attention_factor") or not rope.get("truncate", True) or has_one_mscale):
        return "the settings of YaRN"
    return ""


def _passed_over_layers(family: str, text: Mapping[str, Any]) -> str:
    """In these families mlx-lm takes the last layer of every period to have full attention, whatever the list says."""
    if family == "gemma3_text":
        period = text["sliding_window_pattern"]
        if text["rope_parameters"][_SLIDING].get("rope_type", "default") != "default":
            return "the RoPE scaling of the sliding layers"
    elif family.startswith("qwen3_5"):
        period = text["full_attention_interval"]
    else:
        return ""
    is_full = [kind == _FULL for kind in text["layer_types"]]
    is_periodic = is_full == [number % period == 0 for number in range(1, len(is_full) + 1)]
    return "" if is_periodic and 1 < period <= len(is_full) else "the order of the layers"
