"""A decoder is written as a llama.cpp architecture that computes the same function, with llama.cpp's tensor names."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from einops import rearrange
from torch import Tensor

from functrain.axes import kind_of
from functrain.errors import InputError
from functrain.models import Config, Decoder, Rotary
from functrain.models._decoder.config import Yarn

RELU_SHARPNESS = 256.0
"""llama.cpp has no decoder with ReLU, so such a model is written as `mpt`, which computes GELU(s x) / s. That is
within 0.17 / s of ReLU, and this constant is s."""

# Each of the decoder's modules has this name in llama.cpp.
_OUTSIDE_BLOCKS = {
    "embed": "token_embd",
    "positions": "position_embd",
    "final_norm": "output_norm",
    "head": "output",
}
_IN_BLOCKS = {
    "attention_norm": "attn_norm",
    "q": "attn_q",
    "k": "attn_k",
    "v": "attn_v",
    "o": "attn_output",
    "q_norm": "attn_q_norm",
    "k_norm": "attn_k_norm",
    "mlp_norm": "ffn_norm",
    "gate": "ffn_gate",
    "up": "ffn_up",
    "down": "ffn_down",
    "attention_post_norm": "post_attention_norm",
    "mlp_post_norm": "post_ffw_norm",
    "router": "ffn_gate_inp",
}


class Architecture(NamedTuple):
    name: str
    fused: bool = False
    """It is true if q, k and v are one tensor, and so of one type."""
    interleaved: bool = False
    """It is true if RoPE turns neighbouring channels together, and not the two halves of a head."""
    needs_head: bool = False
    """It is true if a tied embedding must be stored twice."""


ARCHITECTURES = {
    "llama": Architecture("llama", interleaved=True),
    "deci": Architecture("deci", interleaved=True),
    "smollm3": Architecture("smollm3", interleaved=True),
    "granite": Architecture("granite", interleaved=True),
    "granitemoe": Architecture("granitemoe", interleaved=True),
    "qwen2": Architecture("qwen2"),
    "qwen3": Architecture("qwen3"),
    "qwen3moe": Architecture("qwen3moe"),
    "gemma3": Architecture("gemma3"),
    "openelm": Architecture("openelm", fused=True),
    "gpt2": Architecture("gpt2", fused=True),
    "mpt": Architecture("mpt", fused=True),
    "phi3": Architecture("phi3", fused=True),
    "gptneox": Architecture("gptneox", fused=True, needs_head=True),
    "olmo2": Architecture("olmo2", needs_head=True),
}
FIXED_ARCHITECTURES = {
    "gemma3_text": "gemma3",
    "olmo2": "olmo2",
    "smollm3": "smollm3",
    "granite": "granite",
    "granitemoehybrid": "granite",
    "granitemoe": "granitemoe",
    "qwen3_moe": "qwen3moe",
    "phi3": "phi3",
    "mixtral": "llama",
}
"""Only one architecture computes each of these families. The other families take whichever holds their widths."""


def require_computable(config: Config) -> None:
    """Raise if llama.cpp would compute this model differently."""
    if obstacle := _obstacle(config):
        raise InputError(f"This {config.family} model cannot be a GGUF file: llama.cpp would not compute {obstacle}.")


def _obstacle(config: Config) -> str | None:
    if not _has_known_activation(config):
        return f"its activation, {config.activation}"
    if config.window and config.window < config.positions:
        return f"its sliding window of {config.window}. Lower max_position_embeddings to that in its config"
    if config.qk_norm and config.o_bias:
        return "its attention_bias"
    return _rope_obstacle(config) or _layer_obstacle(config) or _moe_obstacle(config)


def _has_known_activation(config: Config) -> bool:
    if config.gated and config.family != "gemma3_text":
        return config.activation in ("silu", "swish")
    return str(config.activation).startswith("gelu") or (config.activation == "relu" and not config.rotary)


def _rope_obstacle(config: Config) -> str | None:
    rotary = config.rotary
    if not rotary:
        return None
    if rotary.band and (config.qk_norm or not config.gated or config.family == "smollm3"):
        return "its llama3 rope_scaling"
    if rotary.yarn and (config.family == "gemma3_text" or rotary.yarn != Yarn(rotary.yarn.context)):
        return "its settings of YaRN"
    return None


def _layer_obstacle(config: Config) -> str | None:
    """Name what llama.cpp cannot compute in this model's pattern of layers, if anything.

    Gemma 3 and SmolLM3 have layers of different kinds, and llama.cpp supports only one pattern for each family.
    """
    layers = {number: config.layer(number - 1) for number in range(1, config.layers + 1)}
    if config.family == "gemma3_text":
        sliding_ropes = [layer.rotary for layer in layers.values() if layer.window and layer.rotary]
        if any(rotary != Rotary(rotary.base) for rotary in sliding_ropes):
            return "the rope scaling of its sliding layers"
        full_attention = [number for number, layer in layers.items() if not layer.window]
        if full_attention != [number for number in layers if number % sliding_period(config) == 0]:
            return "its layer_types, which do not repeat"
    if config.family == "smollm3":
        without_rope = [number for number, layer in layers.items() if not layer.rotary]
        if without_rope != [number for number in layers if number % 4 == 0]:
            return "its no_rope_layers, which are not every fourth"
    return None


def _moe_obstacle(config: Config) -> str | None:
    if not config.mixture:
        return None
    if not all(config.layer(index).routed for index in range(config.layers)):
        return "its dense layers among the experts"
    return None if config.mixture.renormalize else "its gates without norm_topk_prob"


def sliding_period(config: Config) -> int:
    """Return n, where every nth layer has full attention and the others have a sliding window."""
    for index in range(config.layers):
        if not config.layer(index).window:
            return index + 1
    return config.layers + 1


def allows_widths_by_layer(config: Config) -> bool:
    """Tell whether `deci` or `openelm` computes this model. With its norms on q and k, `openelm` needs a tied head."""
    return config.gated and (config.tied or not config.qk_norm) and config.family not in FIXED_ARCHITECTURES


def architecture_of(config: Config, size_of: Mapping[str, int]) -> Architecture:
    """Choose the architecture for a model that `shaped` has made, whose axes have these sizes."""
    return ARCHITECTURES[_architecture_name(config, size_of)]


def _architecture_name(config: Config, size_of: Mapping[str, int]) -> str:
    heads_fill_width = config.heads * config.head_dim == config.width
    if name := FIXED_ARCHITECTURES.get(config.family):
        if heads_fill_width or name not in ("phi3", "olmo2"):
            return name
        if name == "olmo2" or (config.rotary and config.rotary.share != 1):
            raise InputError(f"llama.cpp's {name} needs heads that make up the width, and this model has fewer.")
        return "llama"
    if not config.gated:
        if config.rotary:
            return "gptneox"
        return "mpt" if config.activation == "relu" else "gpt2"
    if _differs_by_layer(size_of):
        return "openelm" if config.qk_norm else "deci"
    if config.qk_norm:
        return "qwen3"
    # `qwen2` cannot say that the heads are narrower than the stream, and `llama` takes Qwen2's biases too.
    fits_qwen2 = heads_fill_width and config.rotary and not config.rotary.band
    return "qwen2" if config.family == "qwen2" and fits_qwen2 else "llama"


def _differs_by_layer(size_of: Mapping[str, int]) -> bool:
    """Tell whether a kind of axis that each layer has, such as `mlp`, comes in more than one size."""
    kinds_and_sizes = {(kind_of(axis), size) for axis, size in size_of.items() if "." in axis}
    return len(kinds_and_sizes) > len({kind for kind, _ in kinds_and_sizes})


def tensor_names(model: Decoder, architecture: Architecture) -> dict[str, tuple[str, ...]]:
    """Return the name of each of the file's tensors, without its suffix, and the decoder's modules that it stacks."""
    names: dict[str, tuple[str, ...]] = {name: (module,) for module, name in _OUTSIDE_BLOCKS.items()}
    for index, block in enumerate(model.layout):
        attention, mlp = block.branches
        in_block = {}
        if architecture.fused:
            in_block["attn_qkv"] = attention.readers
        if architecture.name == "phi3":
            in_block["ffn_up"] = mlp.readers
        if mlp.router:
            in_block |= {f"ffn_{module}_exps": (block.prefix + module,) for module in ("gate", "up", "down")}
        stacked = {module for modules in in_block.values() for module in modules}
        for module, name in _IN_BLOCKS.items():
            if block.prefix + module not in stacked:
                in_block[name] = (block.prefix + module,)
        names |= {f"blk.{index}.{name}": modules for name, modules in in_block.items()}
    return {name: modules for name, modules in names.items() if f"{modules[0]}.weight" in model.axes.patterns}


def file_shape(config: Config, name: str, shapes: Sequence[Sequence[int]]) -> tuple[int, ...]:
    """Return the shape of the tensor `name`, which stacks leaves of these shapes. Experts get a dimension there."""
    rows = sum(shape[0] for shape in shapes)
    rest = shapes[0][1:]
    if config.mixture and name.endswith("_exps"):
        experts = config.mixture.experts
        return (experts, rows // experts, *rest)
    return (rows, *rest)


def gemma_score_scale(layers: int, width: int, heads: int, head_dim: int) -> float:
    """Return the factor of Gemma 3's attention scores. llama.cpp reads none, and knows the 27B model by its depth."""
    return float((width // heads if layers == 62 else head_dim) ** -0.5)


def yarn_amplitude(factor: float) -> float:
    """Return the number by which llama.cpp multiplies a file's attn_factor, for this YaRN scaling `factor`."""
    return 1 + 0.1 * math.log(max(factor, 1))


def rotated_modules(model: Decoder) -> set[str]:
    """Return each block's q and k, whose outputs RoPE turns."""
    return {name for block in model.layout for name in block.branches[0].readers[:2]}


def interleaved_modules(model: Decoder, architecture: Architecture) -> set[str]:
    """Return the modules whose rows `interleave` must reorder for this architecture."""
    return rotated_modules(model) if architecture.interleaved else set()


def interleave(rows: Tensor, head_dim: int, *, undo: bool = False) -> Tensor:
    """Put the two channels of each of RoPE's pairs next to each other. The decoder has them half a head apart."""
    halves = "(head half i) ..."
    pairs = "(head i half) ..."
    return rearrange(rows, f"{pairs} -> {halves}" if undo else f"{halves} -> {pairs}", half=2, i=head_dim // 2)
