"""Looking at a command line before it is parsed."""

import os
from collections.abc import Sequence


def launched_ranks(words: Sequence[str] = ()) -> int:
    """How many ranks torchrun started, or the words' `--ranks` plans for. It needs no torch."""
    planned = value_of(words, "--ranks") or ""
    return int(planned if planned.isdecimal() else os.environ.get("WORLD_SIZE", 1))


def value_of(words: Sequence[str], flag: str) -> str | None:
    """The word after the last `flag`."""
    return next((words[place + 1] for place in reversed(range(len(words) - 1)) if words[place] == flag), None)


def without(words: Sequence[str], flag: str) -> list[str]:
    """The words without `flag`, and without its value if it has one."""
    before = ["", *words]
    return [w for w, last in zip(words, before, strict=False) if w != flag and (last != flag or w.startswith("-"))]
