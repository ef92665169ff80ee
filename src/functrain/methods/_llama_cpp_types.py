"""The types that `llama-quantize` (build 9222) gives each tensor. We need only their sizes, to match its files."""

from functrain.models import Config

MIXTURES = ("q3_k_s", "q3_k_m", "q3_k_l", "q4_k_s", "q4_k_m", "q5_k_s", "q5_k_m")
_WHERE_NO_K_FITS = {"q3_k": "q4_0", "q4_k": "q5_0", "q5_k": "q5_1", "q6_k": "q8_0"}


def llama_cpps_type(mixture: str, tensor: str, width: int, config: Config, is_head: bool) -> str:
    """`tensor` is its name in the file, such as `blk.3.attn_v.weight`."""
    type = "q6_k" if is_head else mixture[:4]
    if tensor.startswith("blk."):
        _, layer, kind, _ = tensor.split(".")
        type = _raised(mixture, kind.removesuffix("_exps"), int(layer), config.layers) or type
        if config.mixture and config.mixture.experts == 8:  # where attention is so small a part, it spends more
            output = "q5_k" if mixture[:4] == "q4_k" or mixture in ("q3_k_s", "q3_k_m") else mixture[:4]
            type = {"attn_k": "q8_0", "attn_v": "q8_0", "attn_output": output}.get(kind, type)
    return type if not width % 256 else _WHERE_NO_K_FITS.get(type, type) if not width % 32 else "f16"


def _raised(mixture: str, kind: str, layer: int, layers: int) -> str | None:
    eighth = layers // 8
    favoured = layer < eighth or layer >= 7 * layers // 8 or (layer - eighth) % 3 == 2
    is_value = kind in ("attn_v", "attn_qkv")
    match mixture:
        case "q3_k_m" if is_value or kind == "ffn_down":
            return "q5_k" if layer < (2 if is_value else layers // 16) else "q4_k"
        case "q3_k_m" if kind == "attn_output":
            return "q4_k"
        case "q3_k_l" if is_value or kind in ("ffn_down", "attn_output"):
            return "q5_k"
        case "q4_k_s" if (is_value and layer < 4) or (kind == "ffn_down" and layer < eighth):
            return "q5_k"
        case "q4_k_m" | "q5_k_m" if favoured and (is_value or kind == "ffn_down"):
            return "q6_k"
    return None
