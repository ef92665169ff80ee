"""How a family is described: a mapping from its Hugging Face config, and a table of its Hugging Face weight names."""

import math
import reprlib
import sys
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, TypeAlias

from functrain import limits
from functrain.errors import InputError
from functrain.models._decoder.config import Config, LongRope, Mixture, Rotary, Yarn

HFConfig: TypeAlias = Mapping[str, Any]
"""The contents of a Hugging Face `config.json`."""


class UnimplementedError(InputError):
    """A value that may be sound, and that the decoder lacks."""


class Stored(NamedTuple):
    """One Hugging Face module, whose weight and bias stack ours along their output axis."""

    name: str
    parts: tuple[str, ...]
    transposed: bool = False
    by_head: bool = False
    """Whether the parts alternate, one head of each at a time."""
    expert: int | Literal["each", "all"] | None = None
    """Whether it holds one expert's rows, with `{e}` in its name, or those of all as (experts, outputs, inputs)."""
    less_one: bool = False
    """Whether it holds a norm's gain minus 1."""


@dataclass(frozen=True)
class Family:
    map_config: Callable[[HFConfig], Config]
    write_config: Callable[[HFConfig, Config], dict[str, Any]]
    """The source's Hugging Face config, changed to the widths of a `Config`."""
    modules: tuple[Stored, ...]
    """`{i}` stands for the layer."""
    trunk: str
    """The prefix that a model saved without its head lacks."""
    ignored: str
    """A regular expression for stored tensors that are constants, not weights."""

    def read_config(self, hf: HFConfig) -> Config:
        config = self.map_config(hf)
        _require_within_limits(config)
        return config


def _require_within_limits(config: Config) -> None:
    """Before anything is built for each layer, or allocated."""
    require_few_layers(config.layers)
    mlp = max(config.mlp, config.mixture.experts * config.mixture.mlp if config.mixture else 0)
    block = 2 * (config.heads + config.kv_heads) * config.head_dim + (2 + config.gated) * mlp
    tables = (2 - config.tied) * config.vocab + (0 if config.rotary else config.positions)
    if (weights := config.width * (config.layers * block + tables)) > limits.PARAMETERS:
        raise InputError(
            f"The sizes in the model's config come to {weights:,} parameters, and the limit is {limits.PARAMETERS:,}."
        )


def require_few_layers(layers: int) -> None:
    if layers > limits.LAYERS:
        raise InputError(f"The model's config claims {layers:,} layers, and the limit is {limits.LAYERS:,}.")


def by_layer(hf: HFConfig, name: str, layers: int, supported: Collection[Any]) -> list[Any]:
    """A list with one of `supported` for each layer, or an empty one if it is missing."""
    require_few_layers(layers)
    if (values := nested(hf, name, list)) and len(values) < layers:
        raise _wrong(name, values, f"a list with an entry for each of the {layers} layers")
    return [setting({name: value}, name, supported) for value in values[:layers]]


def read_mixture(hf: HFConfig, experts: int, mlp: int, renormalize: bool = True) -> Mixture:
    if (chosen := count(hf, "num_experts_per_tok", 2)) > experts:
        raise _wrong("num_experts_per_tok", chosen, f"from 1 to the number of experts, {experts}")
    return Mixture(experts, chosen, mlp, renormalize, number(hf, "router_aux_loss_coef", 0.001))


def setting(hf: HFConfig, name: str, supported: Collection[Any]) -> Any:
    """A value that must be one of `supported`, the first of which stands for a missing one."""
    value = hf.get(name)
    if value is None:
        return next(iter(supported))
    if value not in supported:
        choices = ", ".join(repr(choice) for choice in supported)
        raise UnimplementedError(
            f"The model's config has {name} = {value!r}, which functrain does not implement ({choices})."
        )
    return value


def count(hf: HFConfig, name: str, default: int) -> int:
    value = default if hf.get(name) is None else hf[name]
    if type(value) is not int or not 1 <= value <= limits.DIMENSION:
        raise _wrong(name, value, f"a positive whole number, of at most {limits.DIMENSION:,}")
    return value


def number(hf: HFConfig, name: str, default: float | None = None) -> float:
    """One that is finite and not negative."""
    value = default if hf.get(name) is None else hf[name]
    if not isinstance(value, int | float) or not 0 <= value <= sys.float_info.max:
        raise _wrong(name, value, "a finite number that is not negative")
    return float(value)


def nested(hf: HFConfig, name: str, kind: type[list[Any] | dict[str, Any]]) -> Any:
    """A list or an object, which is empty if it is missing."""
    value = hf.get(name) or kind()
    if not isinstance(value, list | tuple if kind is list else Mapping):
        raise _wrong(name, value, "a list" if kind is list else "an object")
    return value


def _wrong(name: str, value: Any, wanted: str) -> InputError:
    return InputError(f"The model's config has {name} = {reprlib.repr(value)}; it must be {wanted}.")


def width_and_heads(hf: HFConfig, width_name: str, width: int, heads_name: str, heads: int) -> tuple[int, int]:
    """For families whose head size is the width over the heads."""
    width, heads = count(hf, width_name, width), count(hf, heads_name, heads)
    if width % heads:
        raise InputError(f"The config has {heads_name} = {heads}, which does not divide {width_name} = {width}.")
    return width, heads


def read_rotary(hf: HFConfig, *, partial: bool = False, head_dim: int = 0) -> Rotary:
    """Long RoPE is for the families that give `head_dim`."""
    # transformers 5 writes `rope_parameters`; version 4 wrote `rope_theta` and `rope_scaling`, and once `type`.
    given = nested(hf, "rope_scaling", dict) or nested(hf, "rope_parameters", dict)
    rope = {**hf, "rope_type": given.get("type"), **given}
    kinds = ["default", "longrope", "su", "yarn"] if head_dim else ["default", "linear", "llama3", "yarn"]
    kind = setting(rope, "rope_type", kinds)

    def positive(name: str, default: float | None = None) -> float:
        if default is None and name not in rope:
            raise InputError(f"The model's config has rope_type = {kind!r}, but not its {name!r}.")
        if not (value := number(rope, name, default)):
            raise _wrong(name, value, "above zero")
        return value

    share = number(rope, "partial_rotary_factor") if partial else setting(rope, "partial_rotary_factor", [1.0])
    if share > 1:
        raise _wrong("partial_rotary_factor", share, "at most 1")
    base = positive("rope_theta", 10_000)
    if kind == "default":
        return Rotary(base, share=share)
    if kind == "linear":
        return Rotary(base, positive("factor"), share=share)
    if kind != "llama3":  # transformers lets the config's own value win over that of its RoPE
        name, longest = "original_max_position_embeddings", positive("max_position_embeddings", 2048)
        context = number(hf, name, 0) or positive(name, longest)
        factor = positive("factor", longest / context)
        if head_dim:
            return _long_rope(rope, Rotary(base, share=share), int(context), factor, int(head_dim * share) // 2)
        above, below = (number(rope, name, 0) for name in ("mscale", "mscale_all_dim"))
        above, below = (1 + 0.1 * x * math.log(max(factor, 1)) for x in ((above, below) if above and below else (1, 0)))
        yarn = Yarn(context, positive("beta_fast", 32), positive("beta_slow", 1), bool(rope.get("truncate", True)))
        if base == 1:
            raise _wrong("rope_theta", base, "other than 1")
        return Rotary(base, factor, share=share, yarn=yarn, amplitude=positive("attention_factor", above / below))
    context = positive("original_max_position_embeddings")
    high, low = positive("high_freq_factor"), positive("low_freq_factor")
    if high <= low:
        raise _wrong("high_freq_factor", high, "above low_freq_factor")
    return Rotary(base, positive("factor"), (context / high, context / low), share)


def _long_rope(rope: HFConfig, plain: Rotary, context: int, factor: float, pairs: int) -> Rotary:
    def slowdowns(name: str) -> tuple[float, ...]:
        found = tuple(number({name: value}, name) for value in nested(rope, name, list))
        if len(found) != pairs or not all(found):
            raise _wrong(name, rope.get(name), f"a list of {pairs} numbers above zero")
        return found

    usual = math.sqrt(1 + math.log(max(factor, 1)) / math.log(max(context, 2)))
    long = LongRope(context, slowdowns("short_factor"), slowdowns("long_factor"))
    return replace(plain, long=long, amplitude=number(rope, "attention_factor", usual))
