"""What a decoder computes, and the axes of its parameters."""

import math
from dataclasses import dataclass, fields
from typing import Literal, NamedTuple

from functrain.axes import Axes
from functrain.models._decoder.activations import ACTIVATIONS
from functrain.models._decoder.checks import require_counts, require_field, require_finite, require_positive


class Yarn(NamedTuple):
    """Pairs that turn more than `fast` times within `context` keep their speed, and those below `slow` get `factor`."""

    context: float
    fast: float = 32.0
    slow: float = 1.0
    truncate: bool = True


class LongRope(NamedTuple):
    """How much each pair is slowed down: by `short` while the text fits in `context`, and else by `long`."""

    context: int
    short: tuple[float, ...]
    long: tuple[float, ...]


@dataclass(frozen=True)
class Rotary:
    """RoPE: pair i of a head's d channels turns by position / base^(2 i / d)."""

    base: float = 10_000.0
    factor: float = 1.0
    """How much the slow frequencies are slowed down; all of them, unless `band` or `yarn` is set."""
    band: tuple[float, float] | None = None
    """Llama 3's two wavelengths: those below the first are left alone, and those above the second get `factor`."""
    share: float = 1.0
    """The leading share of each head's channels that turns."""
    backwards: bool = False
    """Whether pairs turn the opposite way to Llama's."""
    yarn: Yarn | None = None
    long: LongRope | None = None
    amplitude: float = 1.0
    """What the turning channels are multiplied by."""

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
    """An MLP of `experts` small ones, each `mlp` wide. A router sends each token to `chosen` of them."""

    experts: int
    chosen: int
    mlp: int
    renormalize: bool = True
    """Whether the chosen experts' gates are scaled to add up to 1."""
    balance: float = 0.0
    """The weight of the load-balancing loss that the model was trained with."""

    def __post_init__(self) -> None:
        require_counts(self, "experts", "chosen")
        require_counts(self, "mlp", least=0)
        require_finite(self, "balance")
        require_field(self, "chosen", self.chosen <= self.experts, f"at most the number of experts, {self.experts}")


class Layer(NamedTuple):
    """What can differ between the layers of one model."""

    window: int | None
    rotary: Rotary | None
    routed: bool
    """Whether its MLP is the model's mixture."""


@dataclass(frozen=True, kw_only=True)
class Config:
    """The widths here are those of fresh weights. `apply` reads widths from the parameters, which may be narrower."""

    family: str
    vocab: int
    positions: int
    layers: int
    width: int
    """Also what RMSNorm divides by, however many residual dimensions have been sliced out."""
    heads: int
    kv_heads: int
    head_dim: int
    mlp: int
    gated: bool
    activation: str
    norm: Literal["rms", "layer"]
    gains: bool = True
    """False for an RMSNorm with no parameters."""
    eps: float
    rotary: Rotary | None
    """None for learned positions."""
    position_offset: int = 0
    """Unused leading rows of the table of learned positions."""
    parallel: bool = False
    """Whether the MLP reads the block's input, and not the stream after attention."""
    pre_norm: bool = True
    """Whether a branch's input goes through a norm."""
    post_norm: bool = False
    """Whether its output does."""
    qk_norm: bool = False
    """Whether queries and keys go through an RMSNorm."""
    qk_norm_spans_heads: bool = False
    """Whether that takes all heads together, and not each by itself."""
    window: int | None = None
    mixture: Mixture | None = None
    pattern: tuple[Layer, ...] = ()
    """Each layer's own window, RoPE and kind of MLP, in a family whose layers can differ."""
    score_scale: float | None = None
    """What q . k is multiplied by, if not by 1 / sqrt(head_dim)."""
    embed_scale: float | Literal["sqrt(width)"] = 1.0
    logit_scale: float = 1.0
    mlp_scale: float = 1.0
    """As `attention_scale`, for the MLP."""
    attention_scale: float = 1.0
    """What the attention branch is multiplied by before it joins the residual stream."""
    qkv_bias: bool = False
    o_bias: bool = False
    mlp_bias: bool = False
    tied: bool = True
    init_std: float = 0.02
    depth_scaled_init: bool = False
    """Whether the two matrices that write to the residual stream start smaller, by sqrt(2 layers)."""

    def __post_init__(self) -> None:
        _check_sizes(self)
        _check_choices(self)
        _check_scales(self)
        object.__setattr__(self, "pattern", self.pattern[: self.layers])

    def layer(self, index: int) -> Layer:
        return self.pattern[index] if self.pattern else Layer(self.window, self.rotary, self.mixture is not None)

    @property
    def attention_kinds(self) -> list[tuple[int | None, Rotary | None]]:
        """Each pair of a window and a RoPE that some layer has."""
        return list(dict.fromkeys(layer[:2] for layer in self.pattern or [self.layer(0)]))

    @property
    def head_name(self) -> str:
        """The matrix that gives the logits."""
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
    is_known = config.activation in tuple(ACTIVATIONS)
    require_field(config, "activation", is_known, f"one of {', '.join(ACTIVATIONS)}")
    require_field(config, "norm", config.norm in ("rms", "layer"), "rms or layer")
    for name in (field.name for field in fields(config) if field.type is bool):
        require_field(config, name, getattr(config, name) in (True, False), "True or False")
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
    """Every leaf of the decoder, with its axes. Shapes, fresh weights and pruning all derive from this."""
    layer_norm = config.norm == "layer"

    def norms(*names: str) -> dict[str, str]:
        return _with_biases(dict.fromkeys(names, "residual"), layer_norm) if config.gains else {}

    block = norms(*("attention_norm", "mlp_norm") * config.pre_norm)
    block |= norms(*("attention_post_norm", "mlp_post_norm") * config.post_norm)
    block |= _with_biases(_QKV, config.qkv_bias) | _with_biases(_OUTPUT, config.o_bias)
    for name in "qk" * config.qk_norm:
        block[f"{name}_norm.weight"] = (
            _QKV[name].removesuffix(" residual") if config.qk_norm_spans_heads else "head_dim"
        )
    dense = _with_biases({name: _MLP[name] for name in _MLP if config.gated or name != "gate"}, config.mlp_bias)

    patterns = {"embed.weight": "vocab residual"}
    if config.rotary is None:
        patterns["positions.weight"] = "positions residual"
    for i in range(config.layers):
        own = block | (_with_biases(_EXPERTS, False) if config.layer(i).routed else dense)
        patterns |= {f"blocks.{i}.{name}": pattern.format(i=i) for name, pattern in own.items()}
    patterns |= norms("final_norm")
    if not config.tied:
        patterns["head.weight"] = "vocab residual"

    uncuttable = {"head_dim": "the head size is fixed by the config"}
    if layer_norm:
        uncuttable["residual"] = "LayerNorm counts zeros in its mean, so no narrower model gives the same output"
    if config.qk_norm_spans_heads:
        uncuttable |= dict.fromkeys(("kv_heads", "group"), "one norm spans all heads, and would change with them")
    if config.rotary and config.rotary.long:
        reason = "a config with long RoPE needs heads that make up the width"
        uncuttable |= dict.fromkeys(("kv_heads", "group", "residual"), reason)
    return Axes(patterns, {"head_dim": config.head_dim}, uncuttable)


def _with_biases(weights: dict[str, str], biased: bool) -> dict[str, str]:
    patterns = {f"{name}.weight": pattern for name, pattern in weights.items()}
    if biased:
        outputs = {name: p[: p.index(")") + 1] if p[0] == "(" else p.split()[0] for name, p in weights.items()}
        patterns |= {f"{name}.bias": pattern for name, pattern in outputs.items()}
    return patterns


def fresh_sizes(config: Config) -> dict[str, int]:
    """The size of every axis before any pruning."""
    found = {"vocab": config.vocab, "positions": config.positions + config.position_offset, "residual": config.width}
    each_layer = {"kv_heads": config.kv_heads, "group": config.heads // config.kv_heads, "mlp": config.mlp}
    found |= {f"{kind}.{i}": size for i in range(config.layers) for kind, size in each_layer.items()}
    for i in range(config.layers):
        if config.mixture and config.layer(i).routed:
            found |= {f"experts.{i}": config.mixture.experts, f"mlp.{i}": config.mixture.mlp}
    return found | {"head_dim": config.head_dim}
