"""Other spellings of options, such as those of the original implementations. Each command has one table of them."""

import logging
import os
import re
from collections.abc import Callable, Mapping, Sequence
from itertools import takewhile
from typing import TypeAlias

from functrain import InputError

Rule: TypeAlias = Callable[[str, list[str]], list[str]]
"""From a flag's value, which is empty for a bare switch, and the other words, to the words that mean the same."""
Spellings: TypeAlias = Mapping[str, str | Rule]
"""Each flag leads to its usual name, or to a rule. Rules run in order, and of two equal flags the later wins."""


def respelled(spellings: Spellings, words: Sequence[str]) -> list[str]:
    words = [usual if isinstance(usual := spellings.get(word), str) else word for word in words]
    for flag, rule in spellings.items():
        if callable(rule) and flag in words:
            while flag in words:
                start = words.index(flag)
                values = list(takewhile(lambda word: not re.match(r"--|-[a-z]$", word), words[start + 1 :]))
                del words[start : start + 1 + len(values)]
            words = rule(" ".join(values), words)
    return words


def without_effect(reasons: Mapping[str, str]) -> dict[str, Rule]:
    """The rules for flags that are accepted, each with a line that says what happens in its place."""

    def rule(flag: str) -> Rule:
        def dropped(value: str, rest: list[str]) -> list[str]:
            logging.getLogger("functrain").info(f"{flag} has no effect: {reasons[flag]}.")
            return rest

        return dropped

    return {flag: rule(flag) for flag in reasons}


def value_of(words: Sequence[str], flag: str) -> str | None:
    """The word after the last `flag`."""
    return next((words[place + 1] for place in reversed(range(len(words) - 1)) if words[place] == flag), None)


def launched_ranks(words: Sequence[str] = ()) -> int:
    """How many ranks torchrun started, or the words' `--ranks` plans for. It needs no torch."""
    planned = value_of(words, "--ranks") or ""
    return int(planned if planned.isdecimal() else os.environ.get("WORLD_SIZE", 1))


def weighted(source: str) -> tuple[str, float | None]:
    """A source apart from its weight, as in `general.txt:0.2`. A path that exists is literal."""
    found = re.fullmatch(r"(.+):(-?[\d.]+(?:e-?\d+)?)", source)
    if not found or os.path.exists(source):  # noqa: PTH110  (a name may be too long for `Path.exists`)
        return source, None
    try:
        return found[1], float(found[2])
    except ValueError:
        raise InputError(f"The weight in {source} is not a number.") from None
