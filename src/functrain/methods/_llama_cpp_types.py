"""The types that `llama-quantize` (build 9222) gives each tensor in a mixed precision such as Q4_K_M.

functrain chooses its own types. The types here only set the size limit for a file of that mixed precision.
"""

from functrain.models import Config

MIXED_PRECISIONS = ("q3_k_s", "q3_k_m", "q3_k_l", "q4_k_s", "q4_k_m", "q5_k_s", "q5_k_m")

# A K type needs rows of a multiple of 256. Other rows get these types.
_FALLBACKS = {"q3_k": "q4_0", "q4_k": "q5_0", "q5_k": "q5_1", "q6_k": "q8_0"}


def llama_cpps_type(mixed_precision: str, tensor: str, width: int, config: Config, is_head: bool) -> str:
    """Return the type of a tensor. `tensor` is its name in the file, such as `blk.3.attn_v.weight`."""
    type = "q6_k" if is_head else _base_type(mixed_precision)
    if tensor.startswith("blk."):
        _, layer, kind, _ = tensor.split(".")
        type = _raised_type(mixed_precision, kind.removesuffix("_exps"), int(layer), config.layers) or type
        if config.mixture and config.mixture.experts == 8:
            type = _type_beside_eight_experts(mixed_precision, kind) or type

    if width % 256 == 0:
        return type
    if width % 32 == 0:
        return _FALLBACKS.get(type, type)
    return "f16"


def _base_type(mixed_precision: str) -> str:
    return mixed_precision.rpartition("_")[0]


def _raised_type(mixed_precision: str, kind: str, layer: int, layers: int) -> str | None:
    """Return the type of a tensor that gets more bits than the base type, or None."""
    eighth = layers // 8
    # llama.cpp favours the first and the last eighth of the layers, and every third one between them.
    is_favoured = layer < eighth or layer >= 7 * layers // 8 or (layer - eighth) % 3 == 2
    is_value = kind in ("attn_v", "attn_qkv")
    match mixed_precision:
        case "q3_k_m" if is_value:
            return "q5_k" if layer < 2 else "q4_k"
        case "q3_k_m" if kind == "ffn_down":
            return "q5_k" if layer < layers // 16 else "q4_k"
        case "q3_k_m" if kind == "attn_output":
            return "q4_k"
        case "q3_k_l" if is_value or kind in ("ffn_down", "attn_output"):
            return "q5_k"
        case "q4_k_s" if (is_value and layer < 4) or (kind == "ffn_down" and layer < eighth):
            return "q5_k"
        case "q4_k_m" | "q5_k_m" if is_favoured and (is_value or kind == "ffn_down"):
            return "q6_k"
    return None


def _type_beside_eight_experts(mixed_precision: str, kind: str) -> str | None:
    """Return the type of an attention tensor in a model with eight experts, or None if no special rule applies.

    Attention is a small part of such a model, so llama.cpp gives it more bits.
    """
    if kind in ("attn_k", "attn_v"):
        return "q8_0"
    if kind == "attn_output":
        is_raised = mixed_precision in ("q3_k_s", "q3_k_m", "q4_k_s", "q4_k_m")
        return "q5_k" if is_raised else _base_type(mixed_precision)
    return None
