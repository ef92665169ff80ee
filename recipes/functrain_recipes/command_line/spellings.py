"""Other spellings of options, such as those of the original implementations. Each command has one table of them."""

import logging
import os
import re
from collections.abc import Callable, Mapping, Sequence
from itertools import takewhile
from typing import TypeAlias

Rule: TypeAlias = Callable[[str, list[str]], list[str]]
"""A rule takes a flag's value (empty for a bare switch) and the other words, and returns words that mean the same."""
Spellings: TypeAlias = Mapping[str, str | Rule]
"""This maps each flag to its usual name, or to a rule. Rules run in order. If a flag then occurs twice, the later
value wins."""


def respelled(spellings: Spellings, words: Sequence[str]) -> list[str]:
    """Return the words with each flag under its usual name, and with each rule applied."""
    renamed = {alias: flag for alias, flag in spellings.items() if isinstance(flag, str)}
    words = [renamed.get(word, word) for word in words]
    for flag, rule in spellings.items():
        if callable(rule) and flag in words:
            while flag in words:
                start = words.index(flag)
                values = list(takewhile(lambda word: not re.match(r"--|-[a-z]$", word), words[start + 1 :]))
                del words[start : start + 1 + len(values)]
            words = rule(" ".join(values), words)
    return words


def without_effect(reasons: Mapping[str, str]) -> dict[str, Rule]:
    """Return rules that accept and drop the flags in `reasons`, and log why each flag has no effect."""

    def rule(flag: str) -> Rule:
        def dropped(value: str, rest: list[str]) -> list[str]:
            logging.getLogger("functrain").info(f"{flag} has no effect: {reasons[flag]}.")
            return rest

        return dropped

    return {flag: rule(flag) for flag in reasons}


def value_of(words: Sequence[str], flag: str) -> str | None:
    """Return the word after the last `flag`, or None."""
    return next((words[place + 1] for place in reversed(range(len(words) - 1)) if words[place] == flag), None)


def launched_ranks(words: Sequence[str] = ()) -> int:
    """Return the value of `--ranks` in `words`, or else how many ranks torchrun started. It does not import torch."""
    planned = value_of(words, "--ranks") or ""
    return int(planned if planned.isdecimal() else os.environ.get("WORLD_SIZE", 1))
