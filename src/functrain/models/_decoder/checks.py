"""Checks of a config's fields, which name the field and say what it must be."""

import math
import reprlib
from numbers import Integral, Real

from functrain.errors import InputError


def require_field(config: object, name: str, is_sound: bool, wanted: str) -> None:
    if not is_sound:
        value = reprlib.repr(getattr(config, name))
        raise InputError(f"The model's {type(config).__name__} has {name} = {value}; it must be {wanted}.")


def require_counts(config: object, *names: str, least: int = 1) -> None:
    for name in names:
        value = getattr(config, name)
        is_count = isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= least
        require_field(config, name, is_count, f"a whole number of at least {least}")


def require_finite(config: object, *names: str) -> None:
    for name in names:
        value = getattr(config, name)
        require_field(config, name, isinstance(value, Real) and math.isfinite(value), "a finite number")


def require_positive(config: object, *names: str) -> None:
    require_finite(config, *names)
    for name in names:
        require_field(config, name, getattr(config, name) > 0, "above zero")
