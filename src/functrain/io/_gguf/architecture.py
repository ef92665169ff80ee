"""Which of llama.cpp's architectures computes what a decoder does, and its names for the tensors."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from einops import rearrange
from torch import Tensor

from functrain.axes import kind_of
from functrain.errors import InputError
from functrain.models import Config, Decoder, Rotary

RELU_SHARPNESS = 256.0
"""llama.cpp has no decoder with ReLU. `mpt` computes GELU(s x) / s, which is never 0.17 / s away from it."""

_NAMES = {
    "embed": "token_embd",
    "positions": "position_embd",
    "final_norm": "output_norm",
    "head": "output",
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
    """Whether q, k and v are one tensor, and so of one type."""
    interleaved: bool = False
    """Whether RoPE turns neighbouring channels together, and not the two halves of a head."""
    needs_head: bool = False
    """Whether a tied embedding must be stored twice."""


ARCHITECTURES = {
    each.name: each
    for each in (
        *(Architecture(name, interleaved=True) for name in ("llama", "deci", "smollm3", "granite", "granitemoe")),
        *(Architecture(name) for name in ("qwen2", "qwen3", "qwen3moe", "gemma3")),
        *(Architecture(name, fused=True) for name in ("openelm", "gpt2", "mpt", "phi3")),
        Architecture("gptneox", fused=True, needs_head=True),
        Architecture("olmo2", needs_head=True),
    )
}
OWN_ARCHITECTURES = {
    "gemma3_text": "gemma3",
    "olmo2": "olmo2",
    "smollm3": "smollm3",
    "granite": "granite",
    "granitemoe": "granitemoe",
    "qwen3_moe": "qwen3moe",
    "phi3": "phi3",
    "mixtral": "llama",
}
"""The families that only one architecture computes. The others take whichever holds their widths."""


def require_computable(config: Config) -> None:
    """Raise if llama.cpp would compute this model differently."""
    if obstacle := _obstacle(config):
        raise InputError(f"This {config.family} model cannot be a GGUF file: llama.cpp would not compute {obstacle}.")


def _obstacle(config: Config) -> str | None:
    gemma, rotary, gelu = config.family == "gemma3_text", config.rotary, config.activation.startswith("gelu")
    relu, layers = config.activation == "relu" and not rotary, [config.layer(i) for i in range(config.layers)]
    if not (config.activation in ("silu", "swish") if config.gated and not gemma else gelu or relu):
        return f"its activation, {config.activation}"
    if config.window and config.window < config.positions:
        return f"its sliding window of {config.window}. Lower max_position_embeddings to that in its config"
    if config.qk_norm and config.o_bias:
        return "its attention_bias"
    if rotary and rotary.band and (config.qk_norm or not config.gated or config.family == "smollm3"):
        return "its llama3 rope_scaling"
    if rotary and rotary.yarn and (gemma or rotary.yarn != type(rotary.yarn)(rotary.yarn.context)):
        return "its settings of YaRN"
    if gemma and any(own.window and own.rotary and own.rotary != Rotary(own.rotary.base) for own in layers):
        return "the rope scaling of its sliding layers"
    if gemma and any(bool(own.window) != bool((i + 1) % sliding_period(config)) for i, own in enumerate(layers)):
        return "its layer_types, which do not repeat"
    if config.family == "smollm3" and any(bool(own.rotary) != bool((i + 1) % 4) for i, own in enumerate(layers)):
        return "its no_rope_layers, which are not every fourth"
    if config.mixture and not all(own.routed for own in layers):
        return "its dense layers among the experts"
    return "its gates without norm_topk_prob" if config.mixture and not config.mixture.renormalize else None


def sliding_period(config: Config) -> int:
    """One in so many layers attends to all tokens."""
    return 1 + next((i for i in range(config.layers) if not config.layer(i).window), config.layers)


def allows_widths_by_layer(config: Config) -> bool:
    return config.gated and (config.tied or not config.qk_norm) and config.family not in OWN_ARCHITECTURES


def architecture_of(config: Config, size_of: Mapping[str, int]) -> Architecture:
    """For a model that `shaped` has made."""
    uneven = len({(kind_of(axis), size) for axis, size in size_of.items() if "." in axis}) > 3
    if name := OWN_ARCHITECTURES.get(config.family, ""):
        if name in ("phi3", "olmo2") and config.heads * config.head_dim != config.width:
            if name == "olmo2" or (config.rotary and config.rotary.share != 1):
                raise InputError(f"llama.cpp's {name} needs heads that make up the width, and this model has fewer.")
            name = "llama"
    elif not config.gated:
        name = "gptneox" if config.rotary else "mpt" if config.activation == "relu" else "gpt2"
    elif config.qk_norm:
        name = "openelm" if uneven else "qwen3"
    elif uneven:
        name = "deci"
    else:  # qwen2 cannot say that the heads are narrower than the stream, and llama takes its biases
        plain = config.heads * config.head_dim == config.width and config.rotary and not config.rotary.band
        name = "qwen2" if config.family == "qwen2" and plain else "llama"
    return ARCHITECTURES[name]


def tensor_names(model: Decoder, architecture: Architecture) -> dict[str, tuple[str, ...]]:
    """Each tensor's name without its suffix, with the modules of ours that it stacks."""
    found = {_NAMES[name]: (name,) for name in ("embed", "positions", "final_norm", "head")}
    names: dict[str, tuple[str, ...]] = dict(found)
    for index, block in enumerate(model.layout):
        attention, mlp = block.branches
        own = {theirs: (block.prefix + ours,) for ours, theirs in _NAMES.items() if theirs not in found}
        stacked = {"attn_qkv": attention.readers} if architecture.fused else {}
        stacked |= {"ffn_up": mlp.readers} if architecture.name == "phi3" else {}
        stacked |= {f"{name}_exps": own[name] for name in ("ffn_gate", "ffn_up", "ffn_down") if mlp.router}
        taken = {part for parts in stacked.values() for part in parts}
        apart = {theirs: parts for theirs, parts in own.items() if parts[0] not in taken}
        names |= {f"blk.{index}.{theirs}": parts for theirs, parts in (stacked | apart).items()}
    return {theirs: parts for theirs, parts in names.items() if f"{parts[0]}.weight" in model.axes.patterns}


def file_shape(config: Config, name: str, shapes: Sequence[Sequence[int]]) -> tuple[int, ...]:
    """Of the tensor `name`, which stacks leaves of these shapes."""
    rows, experts = (
        sum(shape[0] for shape in shapes),
        config.mixture and name.endswith("_exps") and config.mixture.experts,
    )
    return *((experts, rows // experts) if experts else (rows,)), *shapes[0][1:]


def gemma_score_scale(layers: int, width: int, heads: int, head_dim: int) -> float:
    """llama.cpp reads none from the file. It knows the 27B model by its depth."""
    return float((width // heads if layers == 62 else head_dim) ** -0.5)


def turned_rows(model: Decoder, architecture: Architecture) -> set[str]:
    """The modules whose rows `interleave` reorders."""
    return {name for block in model.layout for name in block.branches[0].readers[:2] if architecture.interleaved}


def interleave(rows: Tensor, head_dim: int, *, undo: bool = False) -> Tensor:
    halves, pairs = "(head half i) ...", "(head i half) ..."
    return rearrange(rows, f"{pairs} -> {halves}" if undo else f"{halves} -> {pairs}", half=2, i=head_dim // 2)
