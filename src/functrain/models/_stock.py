"""How a family is described: a mapping from its stock config, and a table of its stock weight names."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from functrain.errors import InputError
from functrain.models._config import Config

StockConfig: TypeAlias = Mapping[str, Any]
"""The contents of a Hugging Face `config.json`."""


class Stored(NamedTuple):
    """One stock module, whose weight and bias stack ours along their output axis."""

    name: str
    parts: tuple[str, ...]
    transposed: bool = False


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
