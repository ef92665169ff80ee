"""An export is laid out as the folder that the model came from. A `Source` remembers what the config does not tell."""

import json
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from functrain import limits
from functrain.errors import InputError

SOURCE_FILE = "functrain.source"
"""A bundle has its source among its files under this name. Checkpoints store that file, and exports do not."""

_INDEX = re.compile(r"(?<![^.])\d+(?![^.])")


class Source(NamedTuple):
    names: tuple[str, ...] = ()
    """The folder had these tensors. Of those that differ only in their indices, one stands for all."""
    float32: tuple[str, ...] | None = None
    """The leaves with these patterns were in fp32, beside weights of 16 bits. It is None if all were in fp32."""
    depth: int = 0
    width: int = 0
    """The carried tensors were made for so many blocks, and for a residual stream of this width."""
    config: Mapping[str, Any] | None = None
    """This is the config of the multimodal model, if the bundle's own is that of the text model within it."""

    @classmethod
    def of(cls, files: Mapping[str, bytes]) -> "Source":
        """Return the source in a bundle's files. A model that came from no folder has an empty one."""
        try:
            return cls(**limits.parse_json(Path(SOURCE_FILE), files.get(SOURCE_FILE, b"{}")))
        except TypeError as error:
            raise InputError(f"The model's {SOURCE_FILE} is damaged.") from error

    def as_files(self) -> dict[str, bytes]:
        return {SOURCE_FILE: json.dumps(self._asdict()).encode()} if self != Source() else {}


def pattern_of(name: str) -> str:
    """Return a tensor's name with `{}` in place of each index, such as that of its layer."""
    return _INDEX.sub("{}", name)


def indices_in(name: str) -> list[str]:
    return _INDEX.findall(name)


def examples_of(names: Iterable[str]) -> tuple[str, ...]:
    return tuple({pattern_of(name): name for name in sorted(names, reverse=True)}.values())
