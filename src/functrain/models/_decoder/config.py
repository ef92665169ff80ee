"""A config says what a decoder computes, and gives the axes of its parameters."""

import math
from dataclasses import dataclass, fields
from typing import Literal, NamedTuple

import torch

from functrain.axes import Axes
from functrain.models._decoder.activations import ACTIVATIONS, Activation
from functrain.models._decoder.checks import require_counts, require_field, require_finite, require_positive


class Yarn(NamedTuple):
    """These are the settings of YaRN, which scales RoPE's frequencies for a longer context.

    A pair of channels that rotates more than `fast` times within `context` positions keeps its frequency. A pair that
    rotates fewer than `slow` times has its frequency divided by `Rotary.factor`.
    """

    context: float
    fast: float = 32.0
    slow: float = 1.0
    truncate: bool = True


class LongRope(NamedTuple):
    """These are the settings of LongRoPE, which divides the frequency of each pair of channels by its own factor.

    The factors are `short` while the sequence fits in `context` positions, and `long` otherwise.
    """

    context: int
    short: tuple[float, ...]
    long: tuple[float, ...]


@dataclass(frozen=True)
class Rotary:
    """In RoPE, pair i of a head's d channels turns by position / base^(2 i / d)."""

    base: float = 10_000.0
    factor: float = 1.0
    """All frequencies are divided by this, or only the low ones if `band` or `yarn` is set."""
    band: tuple[float, float] | None = None
    """This is Llama 3's scaling. Wavelengths below `band[0]` stay, and those above `band[1]` grow by `factor`."""
    share: float = 1.0
    """RoPE rotates this fraction of each head's channels, starting from the first channel."""
    backwards: bool = False
    """With this, pairs turn the opposite way to Llama's."""
    yarn: Yarn | None = None
    long: LongRope | None = None
    amplitude: float = 1.0
    """The turning channels are multiplied by this."""

    def __post_init__(self) -> None:
        require_positive(self, "base", "factor")
        require_finite(self, "share", "amplitude")
        require_field(self, "share", 0 <= self.share <= 1, "from 0 to 1")
        if self.band is not None:
            is_band = isinstance(self.band, tuple) and len(self.band) == 2 and 0 < self.band[0] < self.band[1]
            require_field(self, "band", is_band, "a tuple of two wavelengths, the shorter one first")
        require_field(self, "yarn", isinstance(self.yarn, Yarn | None), "a Yarn or None")
        require_field(self, "long", isinstance(self.long, LongRope | None), "a LongRope or None")


@dataclass(frozen=True)
class Mixture:
    """A MoE layer has `experts` small MLPs, each `mlp` wide. A router sends each token to `chosen` of them."""

    experts: int
    chosen: int
    mlp: int
    renormalize: bool = True
    """With this, the chosen experts' gates are scaled to add up to 1."""
    balance: float = 0.0
    """The model was trained with this weight on the load-balancing loss."""

    def __post_init__(self) -> None:
        require_counts(self, "experts", "chosen")
        require_counts(self, "mlp", least=0)
        require_finite(self, "balance")
        require_field(self, "chosen", self.chosen <= self.experts, f"at most the number of experts, {self.experts}")


class Layer(NamedTuple):
    """These settings can differ between the layers of one model."""

    window: int | None
    rotary: Rotary | None
    routed: bool
    """A routed layer has the config's `mixture` for its MLP."""


@dataclass(frozen=True, kw_only=True)
class Config:
    """The widths here are those of fresh weights. `apply` reads widths from the parameters, which may be narrower."""

    family: str
    vocab: int
    positions: int
    layers: int
    width: int
    """RMSNorm divides by this, however many residual dimensions have been sliced out."""
    heads: int
    kv_heads: int
    head_dim: int
    mlp: int
    gated: bool
    activation: str | Activation
    """This is one of transformers' names, or a function that is applied to each entry by itself."""
    norm: Literal["rms", "layer"]
    gains: bool = True
    """This says whether the norms have weights. Only an RMSNorm can lack them."""
    eps: float
    rotary: Rotary | None
    """It is None for learned positions."""
    position_offset: int = 0
    """So many leading rows of the table of learned positions are unused."""
    parallel: bool = False
    """With this, the MLP reads the block's input, and not the stream after attention."""
    pre_norm: bool = True
    """With this, a branch's input goes through a norm."""
    post_norm: bool = False
    """With this, a branch's output goes through a norm."""
    qk_norm: bool = False
    """With this, queries and keys go through an RMSNorm."""
    qk_norm_spans_heads: bool = False
    """With this, the RMSNorm of queries and keys normalizes over all heads together, and not over each head."""
    window: int | None = None
    mixture: Mixture | None = None
    pattern: tuple[Layer, ...] = ()
    """This has each layer's window, RoPE and kind of MLP, in a family whose layers can differ."""
    score_scale: float | None = None
    """The scores q . k are multiplied by this, or by default by 1 / sqrt(head_dim)."""
    embed_scale: float | Literal["sqrt(width)"] = 1.0
    logit_scale: float = 1.0
    mlp_scale: float = 1.0
    """The MLP branch is multiplied by this before it joins the residual stream."""
    attention_scale: float = 1.0
    """The attention branch is multiplied by this before it joins the residual stream."""
    qkv_bias: bool = False
    o_bias: bool = False
    mlp_bias: bool = False
    tied: bool = True
    init_std: float = 0.02
    depth_scaled_init: bool = False
    """With this, the two matrices that write to the residual stream start smaller, by sqrt(2 layers)."""

    def __post_init__(self) -> None:
        _check_sizes(self)
        _check_choices(self)
        _check_scales(self)
        object.__setattr__(self, "pattern", self.pattern[: self.layers])

    def layer(self, index: int) -> Layer:
        return self.pattern[index] if self.pattern else Layer(self.window, self.rotary, self.mixture is not None)

    @property
    def attention_kinds(self) -> list[tuple[int | None, Rotary | None]]:
        """These are the pairs of a window and a RoPE that some layer has."""
        return list(dict.fromkeys((layer.window, layer.rotary) for layer in self.pattern or [self.layer(0)]))

    @property
    def head_name(self) -> str:
        """This matrix gives the logits."""
        return "embed" if self.tied else "head"

    @property
    def embed_factor(self) -> float:
        return math.sqrt(self.width) if isinstance(self.embed_scale, str) else self.embed_scale


def _check_sizes(config: Config) -> None:
    require_counts(config, "vocab", "positions", "layers", "width", "heads", "kv_heads", "head_dim")
    require_counts(config, "mlp", "position_offset", least=0)
    require_field(config, "kv_heads", config.heads % config.kv_heads == 0, f"a divisor of the {config.heads} heads")
    if config.window is not None:
        require_counts(config, "window")


def _check_choices(config: Config) -> None:
    activation = config.activation
    is_function = callable(activation) and not isinstance(activation, type)
    is_known = is_function or activation in tuple(ACTIVATIONS)
    require_field(config, "activation", is_known, f"one of {', '.join(ACTIVATIONS)}, or a function")
    if isinstance(activation, torch.nn.Module):
        require_field(config, "activation", not activation.state_dict(), "a function with no weights of its own")
    require_field(config, "norm", config.norm in ("rms", "layer"), "rms or layer")
    for field in fields(config):
        if field.type is bool:
            require_field(config, field.name, getattr(config, field.name) in (True, False), "True or False")
    require_field(config, "gains", config.gains or config.norm == "rms", "True where the norm is a LayerNorm")
    require_field(config, "rotary", isinstance(config.rotary, Rotary | None), "a Rotary or None")
    require_field(config, "mixture", isinstance(config.mixture, Mixture | None), "a Mixture or None")
    if config.rotary and config.rotary.share == 1:
        require_field(config, "head_dim", config.head_dim % 2 == 0, "another size, since RoPE needs an even one")

    pattern = config.pattern
    are_layers = isinstance(pattern, tuple) and all(isinstance(layer, Layer) for layer in pattern)
    is_whole = are_layers and (not pattern or len(pattern) >= config.layers)
    require_field(config, "pattern", is_whole, f"empty, or a tuple with a Layer for each of the {config.layers} layers")
    if any(layer.routed for layer in pattern):
        require_field(config, "mixture", config.mixture is not None, "a Mixture, since the pattern has routed layers")


def _check_scales(config: Config) -> None:
    require_finite(config, "eps", "init_std", "logit_scale", "mlp_scale", "attention_scale")
    for name in ("eps", "init_std"):
        require_field(config, name, getattr(config, name) >= 0, "at least zero")
    if config.score_scale is not None:
        require_finite(config, "score_scale")
    if config.embed_scale != "sqrt(width)":
        require_finite(config, "embed_scale")


_QKV = {
    "q": "(kv_heads.{i} group.{i} head_dim) residual",
    "k": "(kv_heads.{i} head_dim) residual",
    "v": "(kv_heads.{i} head_dim) residual",
}
_OUTPUT = {"o": "residual (kv_heads.{i} group.{i} head_dim)"}
_MLP = {"gate": "mlp.{i} residual", "up": "mlp.{i} residual", "down": "residual mlp.{i}"}

_EXPERTS = {
    "router": "experts.{i} residual",
    "gate": "(experts.{i} mlp.{i}) residual",
    "up": "(experts.{i} mlp.{i}) residual",
    "down": "(experts.{i} residual) mlp.{i}",
}


def declare_axes(config: Config) -> Axes:
    """Return every leaf of the decoder with its axes. Shapes, fresh weights and pruning all derive from this."""
    patterns = {"embed.weight": "vocab residual"}
    if config.rotary is None:
        patterns["positions.weight"] = "positions residual"
    for i in range(config.layers):
        block = _block_patterns(config, config.layer(i).routed)
        patterns |= {f"blocks.{i}.{name}": pattern.format(i=i) for name, pattern in block.items()}
    patterns |= _norm_patterns(config, "final_norm")
    if not config.tied:
        patterns["head.weight"] = "vocab residual"
    return Axes(patterns, {"head_dim": config.head_dim}, _uncuttable(config))


def _block_patterns(config: Config, routed: bool) -> dict[str, str]:
    """Return the leaves of one block, without its prefix, and with `{i}` for its number."""
    patterns: dict[str, str] = {}
    if config.pre_norm:
        patterns |= _norm_patterns(config, "attention_norm", "mlp_norm")
    if config.post_norm:
        patterns |= _norm_patterns(config, "attention_post_norm", "mlp_post_norm")
    patterns |= _with_biases(_QKV, config.qkv_bias)
    patterns |= _with_biases(_OUTPUT, config.o_bias)
    if config.qk_norm:
        for name in ("q", "k"):
            patterns[f"{name}_norm.weight"] = _row_axes(_QKV[name]) if config.qk_norm_spans_heads else "head_dim"
    if routed:
        return patterns | _with_biases(_EXPERTS, False)
    mlp = {name: pattern for name, pattern in _MLP.items() if config.gated or name != "gate"}
    return patterns | _with_biases(mlp, config.mlp_bias)


def _norm_patterns(config: Config, *names: str) -> dict[str, str]:
    return _with_biases(dict.fromkeys(names, "residual"), config.norm == "layer") if config.gains else {}


def _uncuttable(config: Config) -> dict[str, str]:
    uncuttable = {"head_dim": "the head size is fixed by the config"}
    if config.norm == "layer":
        uncuttable["residual"] = "LayerNorm counts zeros in its mean, so no narrower model gives the same output"
    if config.qk_norm_spans_heads:
        uncuttable |= dict.fromkeys(("kv_heads", "group"), "one norm spans all heads, and would change with them")
    if config.rotary and config.rotary.long:
        reason = "a config with long RoPE needs heads that make up the width"
        uncuttable |= dict.fromkeys(("kv_heads", "group", "residual"), reason)
    return uncuttable


def _with_biases(weights: dict[str, str], biased: bool) -> dict[str, str]:
    patterns = {f"{name}.weight": pattern for name, pattern in weights.items()}
    if biased:
        patterns |= {f"{name}.bias": _row_axes(pattern) for name, pattern in weights.items()}
    return patterns


def _row_axes(pattern: str) -> str:
    """Return the first dimension of a pattern."""
    return pattern[: pattern.index(")") + 1] if pattern.startswith("(") else pattern.split()[0]


def fresh_sizes(config: Config) -> dict[str, int]:
    """Return the size of every axis before any pruning."""
    sizes = {"vocab": config.vocab, "positions": config.positions + config.position_offset, "residual": config.width}
    each_layer = {"kv_heads": config.kv_heads, "group": config.heads // config.kv_heads, "mlp": config.mlp}
    sizes |= {f"{kind}.{i}": size for i in range(config.layers) for kind, size in each_layer.items()}
    for i in range(config.layers):
        if config.mixture and config.layer(i).routed:
            sizes |= {f"experts.{i}": config.mixture.experts, f"mlp.{i}": config.mixture.mlp}
    return sizes | {"head_dim": config.head_dim}
