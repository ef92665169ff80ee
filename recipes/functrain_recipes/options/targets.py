"""The files that `quantize` is asked for: each has a format or a size, and a name."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from decimal import Decimal
from pathlib import Path
from typing import NamedTuple, TypeAlias

import functrain as ft

OneOrSeveral: TypeAlias = str | tuple[str, ...] | None

_SIZE = re.compile(r"(?P<number>\d+\.?\d*|\.\d+) ?(?:(?P<percent>%)|(?P<prefix>[KMG]?)(?P<binary>I?)B?)")
_LONGEST_MODEL_NAME = 100


class Target(NamedTuple):
    format: str | None
    max_size: int | None


def simplest(flag: str, given: str | Sequence[str] | None) -> OneOrSeveral:
    """Return a list of one value as that value, which is how a run with one file records it."""
    if given is None or isinstance(given, str):
        return given
    if not given:
        raise ft.InputError(f"{flag} needs at least one value.")
    return given[0] if len(given) == 1 else tuple(given)


def listed(given: OneOrSeveral) -> tuple[str | None, ...]:
    return given if isinstance(given, tuple) else (given,)


def by_label(format: OneOrSeveral, max_size: OneOrSeveral, source_bytes: Callable[[], int]) -> dict[str, Target]:
    """Return each target under the words that asked for it. A run with one target gives it an empty label."""
    formats = listed(format)
    sizes = listed(max_size)
    if len(formats) > 1 and len(sizes) > 1:
        raise ft.InputError("Give several values to --format or to --max-size, and at most one to the other.")
    if len(formats) == len(sizes) == 1:
        return {"": Target(formats[0], _in_bytes(sizes[0], source_bytes))}

    targets: dict[str, Target] = {}
    for each_format in formats:
        for size in sizes:
            label = "-".join(word for word in (each_format, size) if word)
            target = Target(each_format, _in_bytes(size, source_bytes))
            if target in targets.values():
                raise ft.InputError(f"{label} is asked for twice.")
            targets[label] = target
    return targets


def _in_bytes(text: str | None, source_bytes: Callable[[], int]) -> int | None:
    if text is None:
        return None
    size = _SIZE.fullmatch(text.strip().upper())
    if not size:
        raise ft.InputError(f"--max-size {text!r} is not a size. Write it as in 80MB, 1.5GB or 30%.")
    number = Decimal(size["number"])
    if size["percent"]:
        return int(number * source_bytes() / 100)
    thousand = 1024 if size["binary"] else 1000
    return int(number * thousand ** ["", "K", "M", "G"].index(size["prefix"]))


def file_names(model: str, chosen: dict[str, ft.methods.ChosenTypes]) -> dict[str, str]:
    """Return the name of each label's file or folder, without `.gguf`."""
    if len(chosen) == 1:
        return dict.fromkeys(chosen, "model")
    names = {}
    for label in chosen:
        # Some file systems ignore case, and a mixture in capitals may be spelt as a single type is in lower case.
        twins = [other for other in chosen if other != label and other.lower() == label.lower()]
        if any(chosen[twin] == chosen[label] or twin.islower() == label.islower() for twin in twins):
            raise ft.InputError(f"{label} is asked for twice.")
        suffix = "-mixed" if twins and not label.islower() else ""
        names[label] = f"{_short_name(model)}-{''.join(label.split()).replace('%', 'pct')}{suffix}"
    return names


def _short_name(model: str) -> str:
    """Return the last part of a model's name or path. A run's model is called after its run."""
    path = Path(model).absolute()
    name = re.sub(r"\.(gguf|json|safetensors|pth?|ckpt)$", "", path.name, flags=re.IGNORECASE)
    if name == "model":
        name = path.parent.name
    return re.sub(r"[^\w.+-]+", "-", name, flags=re.ASCII)[:_LONGEST_MODEL_NAME].strip(".+-") or "model"
