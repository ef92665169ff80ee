"""The types that `llama-quantize` (build 9222) gives each tensor in a mixed precision such as Q4_K_M.

functrain chooses its own types. The types here only set the size limit for a file of that mixed precision. Where
an importance matrix changes them, they are those with one.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from functrain.io._gguf.layout import Entry, Layout
from functrain.quant._block_types import TYPES

MIXED_PRECISIONS = {
    **dict.fromkeys(("Q5_K_M", "Q5_K_S"), "q5_k"),
    **dict.fromkeys(("Q4_K_M", "Q4_K_S"), "q4_k"),
    **dict.fromkeys(("Q3_K_L", "Q3_K_M", "Q3_K_S"), "q3_k"),
    **dict.fromkeys(("IQ3_M", "IQ3_S", "IQ3_XS"), "iq3_s"),
    "IQ3_XXS": "iq3_xxs",
    **dict.fromkeys(("Q2_K", "Q2_K_S"), "q2_k"),
    "IQ2_M": "iq2_s",
    **dict.fromkeys(("IQ2_S", "IQ2_XS"), "iq2_xs"),
    "IQ2_XXS": "iq2_xxs",
}
"""Each mixed precision has here the type that llama.cpp gives most of its tensors."""
MXFP4_MOE = "MXFP4_MOE"
"""This mixture leaves no choice: the experts are in MXFP4, and all else is in Q8_0."""
MIXTURES = (*MIXED_PRECISIONS, MXFP4_MOE)

# Super-blocks need rows of a multiple of 256. Other rows get these types, or `iq4_nl` in place of a codebook.
_FALLBACKS = {"q2_k": "q4_0", "q3_k": "q4_0", "q4_k": "q5_0", "q5_k": "q5_1", "q6_k": "q8_0"}
_VALUES = ("attn_v", "attn_qkv", "attn_kv_b")
_NEVER_QUANTIZED = ("altup", "laurel", "per_layer_model_proj", "attn_rel_b")  # It also leaves what is in F32.


def canonical(format: str) -> str:
    """Return a mixture's name in capitals, and any other in lower case.

    A name such as `Q2_K` is both a mixture and a single type. It then means the mixture only if it is all in capitals.
    """
    is_single_type = format.lower() in TYPES and not format.isupper()
    return format.upper() if format.upper() in MIXTURES and not is_single_type else format.lower()


def llama_cpps_types(mixed_precision: str, layout: Layout, float_type: str) -> Iterator[str]:
    """Yield the type of each entry, for a file that had the `float_type` before."""
    settings = {key.removeprefix(f"{layout.architecture}."): field.value for key, field in layout.fields.items()}
    layers = settings["block_count"]
    experts = settings.get("expert_count", 0)
    shares_values = _queries_for_each_value(settings) >= 4
    has_head = any(entry.name == "output.weight" for entry in layout.entries)
    # llama.cpp counts the value matrices, which some layers lack, and goes by their place among them.
    values = sorted((entry.name for entry in layout.entries if _kind(entry.name) == "attn_v"), key=_layer)
    downs = sorted((entry.name for entry in layout.entries if _kind(entry.name) == "ffn_down"), key=_layer)

    def special_type(entry: Entry) -> str | None:
        kind = _kind(entry.name)
        is_embedding = kind in ("token_embd", "per_layer_token_embd")
        if kind == "output" or (is_embedding and not has_head):
            return _head_type(mixed_precision, entry.shape[-1])
        if is_embedding:
            return _embedding_type(mixed_precision)
        if not entry.name.startswith("blk."):
            return None
        if mixed_precision.startswith("IQ2"):
            is_early = entry.name in downs[: layers // 8]
            return _type_in_iq2(mixed_precision, kind, is_early, experts, shares_values)
        if experts == 8 and kind in ("attn_k", "attn_v", "attn_output"):
            return _type_beside_eight_experts(mixed_precision, kind)
        if kind == "attn_v":
            return _type_of_values(mixed_precision, values.index(entry.name), len(values), shares_values)
        if kind == "ffn_down":
            place = downs.index(entry.name) if experts <= 1 else _layer(entry.name)
            return _type_of_down(mixed_precision, place, layers, experts)
        return _type_of_others(mixed_precision, kind, _layer(entry.name), layers)

    for entry in layout.entries:
        if _is_quantized(entry):
            yield _that_fits(special_type(entry) or MIXED_PRECISIONS[mixed_precision], entry.shape[-1])
        else:
            yield entry.unquantized_type(float_type)


def _kind(tensor: str) -> str:
    """Return, for example, `attn_v` for `blk.3.attn_v.weight`. Experts count as the matrix that they stand for."""
    if not tensor.endswith(".weight"):
        return ""
    kind = tensor.split(".")[-2]
    if kind in _VALUES:
        return "attn_v"
    return next((matrix for matrix in ("ffn_down", "ffn_gate", "ffn_up") if kind.startswith(matrix)), kind)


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
        return "iq4_nl" if TYPES[type].codebook else _FALLBACKS.get(type, type)
    return "f16"


def _queries_for_each_value(settings: Mapping[str, Any]) -> int:
    """Return how many heads share their keys and values. llama.cpp goes by the first layer, which may have none."""
    heads = settings.get("attention.head_count", 0)
    counts = (heads, settings.get("attention.head_count_kv", heads))
    queries, values = (count[0] if isinstance(count, list | tuple) else count for count in counts)
    return int(queries // values) if values else 0


def _head_type(mixed_precision: str, width: int) -> str:
    if width % 256:
        return "q8_0"
    return "q5_k" if mixed_precision.startswith("IQ2") or mixed_precision == "IQ3_XXS" else "q6_k"


def _embedding_type(mixed_precision: str) -> str | None:
    if mixed_precision in ("IQ2_XXS", "IQ2_XS"):
        return "q2_k"
    return "iq3_s" if mixed_precision in ("IQ2_S", "IQ2_M", "IQ3_XXS") else None


def _type_in_iq2(mixed_precision: str, kind: str, is_early: bool, experts: int, shares_values: bool) -> str | None:
    """Return the type of a block's tensor in one of the IQ2 mixtures, or None for the base type."""
    is_larger_mixture = mixed_precision in ("IQ2_S", "IQ2_M")
    raised = "iq3_s" if is_larger_mixture else "q2_k"
    match kind:
        case "attn_v":
            return "q4_k" if shares_values or experts >= 4 else raised
        case "attn_k" if experts == 8:
            return "q4_k"
        case "ffn_down" if is_early:
            return raised
        case "attn_output" if experts == 8:
            return "q5_k"
        case "attn_output" if is_larger_mixture:
            return raised
    return None


def _is_favoured(layer: int, layers: int) -> bool:
    """llama.cpp favours the first and the last eighth of the layers, and every third one between them."""
    return not _is_in_middle(layer, layers) or (layer - layers // 8) % 3 == 2


def _is_in_middle(layer: int, layers: int) -> bool:
    return layers // 8 <= layer < 7 * layers // 8


def _type_of_values(mixed_precision: str, layer: int, layers: int, shares_values: bool) -> str | None:
    match mixed_precision:
        case "Q2_K" | "Q2_K_S" | "IQ3_XXS" | "IQ3_XS" | "IQ3_S" if shares_values:
            return "q4_k"
        case "Q2_K":
            return "q3_k"
        case "IQ3_M":
            return "q4_k"
        case "Q3_K_M":
            return "q5_k" if layer < 2 else "q4_k"
        case "Q3_K_L":
            return "q5_k"
        case "Q4_K_S" if layer < 4:
            return "q5_k"
        case "Q4_K_M" | "Q5_K_M" if _is_favoured(layer, layers):
            return "q6_k"
    return None


def _type_of_down(mixed_precision: str, layer: int, layers: int, experts: int) -> str | None:
    is_early = layer < layers // 8
    match mixed_precision:
        case "Q2_K":
            return "q3_k"
        case "Q2_K_S" | "IQ3_M" if is_early:
            return "q4_k"
        case "IQ3_M" if experts == 8 and _is_favoured(layer, layers):
            return "q4_k"
        case "Q3_K_M":
            return "q5_k" if layer < layers // 16 else "q4_k"
        case "Q3_K_L":
            return "q5_k"
        case "Q4_K_S" if is_early:
            return "q5_k"
        case "Q4_K_M" | "Q5_K_M" if _is_favoured(layer, layers):
            return "q6_k"
    return None


def _type_of_others(mixed_precision: str, kind: str, layer: int, layers: int) -> str | None:
    match kind:
        case "attn_output":
            types = {"Q2_K": "q3_k", "IQ3_XXS": "iq3_s", "IQ3_M": "q4_k", "Q3_K_M": "q4_k", "Q3_K_L": "q5_k"}
            return types.get(mixed_precision)
        case "attn_q" | "attn_k":
            return {"IQ3_XS": "iq3_xxs", "IQ3_XXS": "iq2_s"}.get(mixed_precision)
        case "ffn_gate" | "ffn_up" if mixed_precision == "IQ3_XS" and _is_in_middle(layer, layers):
            return "iq3_xxs"
    return None


def _type_beside_eight_experts(mixed_precision: str, kind: str) -> str | None:
    """Attention is a small part of a model with eight experts, so llama.cpp gives its keys, values and output more."""
    if kind != "attn_output":
        return "q8_0"
    return None if mixed_precision in ("Q2_K_S", "Q3_K_L") else "q5_k"
