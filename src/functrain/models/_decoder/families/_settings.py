"""These functions read one value of a Hugging Face config, and name it in the error if it is wrong or not implemented.

A value of None counts as missing.
"""

import reprlib
import sys
from collections.abc import Collection, Mapping, Sequence
from typing import Any, TypeAlias

from functrain import limits
from functrain.errors import InputError
from functrain.models._decoder.activations import ACTIVATIONS
from functrain.models._decoder.config import Mixture

HFConfig: TypeAlias = Mapping[str, Any]
"""This is the contents of a Hugging Face `config.json`."""


class UnimplementedError(InputError):
    """The config has a value that may well be valid, but that the decoder does not implement."""


def wrong_value(name: str, value: Any, requirement: str) -> InputError:
    return InputError(f"The model's config has {name} = {reprlib.repr(value)}; it must be {requirement}.")


def setting(hf: HFConfig, name: str, supported: Collection[Any]) -> Any:
    """Read a value that must be one of `supported`. The first of those is the default."""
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
    """Read a positive whole number."""
    value = default if hf.get(name) is None else hf[name]
    if type(value) is not int or not 1 <= value <= limits.DIMENSION:
        raise wrong_value(name, value, f"a positive whole number, of at most {limits.DIMENSION:,}")
    return value


def number(hf: HFConfig, name: str, default: float | None = None) -> float:
    """Read a number that is finite and not negative."""
    value = default if hf.get(name) is None else hf[name]
    if not isinstance(value, int | float) or not 0 <= value <= sys.float_info.max:
        raise wrong_value(name, value, "a finite number that is not negative")
    return float(value)


def sequence(hf: HFConfig, name: str) -> Sequence[Any]:
    """Read a list. A missing one is empty."""
    value = hf.get(name) or []
    if not isinstance(value, list | tuple):
        raise wrong_value(name, value, "a list")
    return value


def section(hf: HFConfig, name: str) -> HFConfig:
    """Read a nested object. A missing one is empty."""
    value = hf.get(name) or {}
    if not isinstance(value, Mapping):
        raise wrong_value(name, value, "an object")
    return value


def setting_by_layer(hf: HFConfig, name: str, layers: int, supported: Collection[Any]) -> list[Any]:
    """Read a list that has one of `supported` for each layer. A missing one is empty."""
    require_layers_within_limit(layers)
    values = sequence(hf, name)
    if values and len(values) < layers:
        raise wrong_value(name, values, f"a list with an entry for each of the {layers} layers")
    return [setting({name: value}, name, supported) for value in values[:layers]]


def require_layers_within_limit(layers: int) -> None:
    """Call this before building anything for each layer, since a config can claim any number of them."""
    if layers > limits.LAYERS:
        raise InputError(f"The model's config claims {layers:,} layers, and the limit is {limits.LAYERS:,}.")


def read_activation(hf: HFConfig, name: str, default: str) -> str:
    others = [activation for activation in ACTIVATIONS if activation != default]
    activation: str = setting(hf, name, [default, *others])
    return activation


def read_width_and_heads(
    hf: HFConfig, width_name: str, default_width: int, heads_name: str, default_heads: int
) -> tuple[int, int]:
    """Read both for a family whose head size is the width divided by the number of heads."""
    width = count(hf, width_name, default_width)
    heads = count(hf, heads_name, default_heads)
    if width % heads:
        raise InputError(f"The config has {heads_name} = {heads}, which does not divide {width_name} = {width}.")
    return width, heads


def read_window(hf: HFConfig) -> int | None:
    """Read the length of the sliding window, which is None for full attention."""
    return None if hf.get("sliding_window") is None else count(hf, "sliding_window", 1)


def read_moe(hf: HFConfig, experts: int, mlp: int, renormalize: bool = True) -> Mixture:
    """Read the routing of a mixture of experts, each of which is `mlp` wide."""
    chosen = count(hf, "num_experts_per_tok", 2)
    if chosen > experts:
        raise wrong_value("num_experts_per_tok", chosen, f"from 1 to the number of experts, {experts}")
    return Mixture(experts, chosen, mlp, renormalize, balance=number(hf, "router_aux_loss_coef", 0.001))
