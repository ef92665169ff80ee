"""How a family is described: a mapping from its stock config, and a table of its stock weight names."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from functrain.errors import InputError
from functrain.models._config import Config, Rotary

StockConfig: TypeAlias = Mapping[str, Any]
"""The contents of a Hugging Face `config.json`."""


class Stored(NamedTuple):
    """One stock module, whose weight and bias stack ours along their output axis."""

    name: str
    parts: tuple[str, ...]
    transposed: bool = False
    by_head: bool = False
    """Whether the parts alternate, one head of each at a time."""


@dataclass(frozen=True)
class Family:
    read_config: Callable[[StockConfig], Config]
    write_config: Callable[[StockConfig, Config], dict[str, Any]]
    """The source's stock config, changed to the widths of a `Config`."""
    modules: tuple[Stored, ...]
    """`{i}` stands for the layer."""
    trunk: str
    """The prefix that a model saved without its head lacks."""
    ignored: str
    """A regular expression for stored tensors that are constants, not weights."""


def setting(stock: StockConfig, name: str, supported: Collection[Any]) -> Any:
    """A value that must be one of `supported`, the first of which stands for a missing one."""
    value = stock.get(name)
    if value is None:
        return next(iter(supported))
    if value not in supported:
        choices = ", ".join(repr(choice) for choice in supported)
        raise InputError(f"The model's config has {name} = {value!r}, which functrain does not implement ({choices}).")
    return value


def count(stock: StockConfig, name: str, default: int) -> int:
    value = default if stock.get(name) is None else stock[name]
    if not isinstance(value, int) or value < 1:
        raise InputError(f"The model's config has {name} = {value!r}; it must be a positive whole number.")
    return value


def width_and_heads(stock: StockConfig, width_name: str, width: int, heads_name: str, heads: int) -> tuple[int, int]:
    """For families whose head size is the width over the heads."""
    width, heads = count(stock, width_name, width), count(stock, heads_name, heads)
    if width % heads:
        raise InputError(f"The config has {heads_name} = {heads}, which does not divide {width_name} = {width}.")
    return width, heads


def read_rotary(stock: StockConfig, *, partial: bool = False) -> Rotary:
    # transformers 5 writes `rope_parameters`; version 4 wrote `rope_theta` and `rope_scaling`, and once `type`.
    given = stock.get("rope_scaling") or stock.get("rope_parameters") or {}
    rope = {**stock, "rope_type": given.get("type"), **given}
    share = rope["partial_rotary_factor"] if partial else setting(rope, "partial_rotary_factor", [1.0])
    kind, base = setting(rope, "rope_type", ["default", "linear", "llama3"]), float(rope.get("rope_theta", 10_000))
    if kind == "default":
        return Rotary(base, share=share)
    try:
        if kind == "linear":
            return Rotary(base, rope["factor"], share=share)
        context = rope["original_max_position_embeddings"]
        band = context / rope["high_freq_factor"], context / rope["low_freq_factor"]
        return Rotary(base, rope["factor"], band, share)
    except KeyError as missing:
        raise InputError(f"The model's config has rope_type = {kind!r}, but not its {missing}.") from None
