"""The types that `llama-quantize` (build 9222) gives each tensor in a mixed precision such as Q4_K_M.

functrain chooses its own types. The types here only set the size limit for a file of that mixed precision.
"""

from collections.abc import Iterator

from functrain.io._gguf.layout import Entry, Layout

MIXED_PRECISIONS = ("q3_k_s", "q3_k_m", "q3_k_l", "q4_k_s", "q4_k_m", "q5_k_s", "q5_k_m")

# A K type needs rows of a multiple of 256. Other rows get these types.
_FALLBACKS = {"q3_k": "q4_0", "q4_k": "q5_0", "q5_k": "q5_1", "q6_k": "q8_0"}
_VALUES = ("attn_v", "attn_qkv", "attn_kv_b")
_NEVER_QUANTIZED = ("altup", "laurel", "per_layer_model_proj", "attn_rel_b")  # It also leaves what is in F32.


def llama_cpps_types(mixed_precision: str, layout: Layout, float_type: str) -> Iterator[str]:
    """Yield the type of each entry, for a file that had the `float_type` before."""
    settings = {key.removeprefix(f"{layout.architecture}."): field.value for key, field in layout.fields.items()}
    layers = settings["block_count"]
    has_head = any(entry.name == "output.weight" for entry in layout.entries)
    # llama.cpp counts the value matrices, which some layers lack, and goes by their place among them.
    values = sorted((entry.name for entry in layout.entries if _kind(entry.name) in _VALUES), key=_layer)
    downs = sorted((entry.name for entry in layout.entries if _kind(entry.name) == "ffn_down"), key=_layer)

    for entry in layout.entries:
        kind = _kind(entry.name)
        if not _is_quantized(entry):
            yield entry.unquantized_type(float_type)
            continue
        type = _base_type(mixed_precision)
        if kind == "output" or (kind in ("token_embd", "per_layer_token_embd") and not has_head):
            type = "q6_k"
        elif kind in _VALUES:
            type = _raised_type(mixed_precision, "attn_v", values.index(entry.name), len(values)) or type
        elif kind == "ffn_down" and settings.get("expert_count", 0) <= 1:
            type = _raised_type(mixed_precision, kind, downs.index(entry.name), layers) or type
        elif entry.name.startswith("blk."):
            type = _raised_type(mixed_precision, kind, _layer(entry.name), layers) or type
        if settings.get("expert_count") == 8:
            type = _type_beside_eight_experts(mixed_precision, kind) or type
        yield _that_fits(type, entry.shape[-1])


def _kind(tensor: str) -> str:
    """Return, for example, `attn_v` for `blk.3.attn_v.weight`. Experts count as the matrix that they stand for."""
    if not tensor.endswith(".weight"):
        return ""
    kind = tensor.split(".")[-2]
    return "ffn_down" if kind.startswith("ffn_down") else kind


def _layer(tensor: str) -> int:
    return int(tensor.split(".")[1]) if tensor.startswith("blk.") else -1


def _is_quantized(entry: Entry) -> bool:
    is_narrow = entry.data.type_name != "f32" if entry.data else not entry.is_f32
    is_matrix = len(entry.shape) > 1 and entry.name.endswith(".weight")
    return is_narrow and is_matrix and not any(word in entry.name for word in _NEVER_QUANTIZED)


def _that_fits(type: str, width: int) -> str:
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
    is_value = kind == "attn_v"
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
    if kind in ("attn_k", *_VALUES):
        return "q8_0"
    if kind == "attn_output":
        is_raised = mixed_precision in ("q3_k_s", "q3_k_m", "q4_k_s", "q4_k_m")
        return "q5_k" if is_raised else _base_type(mixed_precision)
    return None
