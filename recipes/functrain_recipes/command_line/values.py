"""The types of options' values, and the checks that every value must pass."""

import math
import os
import re
from dataclasses import dataclass, replace
from decimal import Decimal, InvalidOperation
from typing import Annotated, Any, Literal, TypeAlias, TypeVar, get_args, get_type_hints

from functrain import InputError

Options = TypeVar("Options")

_FREE_TEXT = ("prompt", "prompts", "system", "add_tokens")
"""These options hold a user's text, and never a path."""
_LARGEST = 10**15
_UNITS = {"K": 10**3, "M": 10**6, "B": 10**9, "T": 10**12}


@dataclass(frozen=True)
class Range:
    """An annotation that limits a number; `high` itself is allowed only if `closed`."""

    low: float
    high: float = math.inf
    closed: bool = False

    def check(self, flag: str, value: float) -> None:
        if self.low <= value < self.high or (self.closed and value == self.high):
            return
        relation = "at most" if self.closed else "below"
        upper = "" if self.high == math.inf else f" and {relation} {self.high}"
        raise InputError(f"{flag} is {value}. It must be at least {self.low}{upper}.")


Count: TypeAlias = Annotated[int, Range(1)]
Whole: TypeAlias = Annotated[int, Range(0)]
Amount: TypeAlias = Annotated[float, Range(0)]
Share: TypeAlias = Annotated[float, Range(0, 1)]
StoredType: TypeAlias = Literal["float32", "bfloat16", "float16"]
OptimizerName: TypeAlias = str
ScheduleName: TypeAlias = Literal["cosine", "linear", "constant", "hold"]


def token_count(text: str, what: str = "tokens. Write it as in 50000, 2M or 1B") -> int:
    """Parse a count such as 2M. `what` ends the message about a mistake."""
    unit = text[-1:].upper()
    try:
        count = int(Decimal(text[:-1] if unit in _UNITS else text) * _UNITS.get(unit, 1))
    except (InvalidOperation, ValueError, OverflowError):
        count = -1
    if count < 0:
        raise InputError(f"{text!r} is not a number of {what}.")
    return count


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def option_types(options: type) -> dict[str, Any]:
    """Return the type of each option of this class, with its annotations."""
    return get_type_hints(options, include_extras=True)


def checked(options: Options) -> Options:
    """Raise if a value is out of its range. Return the options with the home folder in place of a leading ~."""
    expanded = {}
    for name, hint in option_types(type(options)).items():
        value = getattr(options, name)
        _require_sane(name, value)
        if value is not None:
            for limit in _ranges(hint):
                limit.check(flag_of(name), value)
        if name not in _FREE_TEXT:
            expanded[name] = at_home(value)
    return replace(options, **expanded)  # type: ignore[type-var]


def at_home(value: Any) -> Any:
    """Expand a leading ~ to the home folder, since a shell does not expand it in `--out=~/run`."""
    if isinstance(value, tuple):
        return tuple(map(at_home, value))
    return os.path.expanduser(value) if isinstance(value, str) and value.startswith("~/") else value  # noqa: PTH111


def _require_sane(name: str, value: Any) -> None:
    flag = flag_of(name)
    for each in value if isinstance(value, tuple) else (value,):
        if isinstance(each, int | float) and flag != "--seed" and _LARGEST <= abs(each) != math.inf:
            raise InputError(f"{flag} is {each}, which is beyond any run. It must be below {_LARGEST:.0e}.")
        if name in _FREE_TEXT and each and re.search("[\ud800-\udfff]", each):
            raise InputError(f"{flag} holds bytes that are not text in this terminal's encoding.")


def _ranges(hint: Any) -> list[Range]:
    if isinstance(hint, Range):
        return [hint]
    return [limit for inner in get_args(hint) for limit in _ranges(inner)]
