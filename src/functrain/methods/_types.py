"""What the choice of types for a GGUF file and for a server's folder have in common.

A type is the number format of one matrix, such as `q4_k` or `w8a16`, or a float type such as `f16`.
"""

from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from functrain.io._gguf.write import FLOAT_TYPES
from functrain.models._overlay import matching
from functrain.quant import FORMATS, Grid

DTYPE_OF_FLOAT_TYPE = {short_name: dtype for dtype, short_name in FLOAT_TYPES.items()}


class ChosenTypes(NamedTuple):
    """`choose_types` returns this: the type of each matrix, and the size that results."""

    types: dict[str, str]
    """Each matrix that is quantized has its type here."""
    dtype: str
    """The other matrices are stored in this float type."""
    bytes: int
    """This is the size of the GGUF file, or of a folder's weights without their header."""
    is_guess: bool = False
    """If this is true, the types should be chosen again with windows."""
    grids: tuple[Grid, ...] = ()
    """If the types are the names of a user's own grids, these are the grids."""

    @property
    def is_gguf(self) -> bool:
        return not self.grids and all(FORMATS[type].family == "llama.cpp" for type in self.types.values())

    @property
    def schemes(self) -> dict[str, str | Grid]:
        """These are the `types`, with each of a user's grids in place of its name."""
        grid_of = {grid.number: grid for grid in self.grids}
        return {name: grid_of.get(type, type) for name, type in self.types.items()}


def kept_types(groups: Sequence[tuple[str, ...]], keep_precision: Mapping[str, str]) -> list[str | None]:
    """Return the type that the user has fixed for each group of matrices that must share one, or None.

    The first glob that matches any matrix of a group decides.
    """
    matching([name for names in groups for name in names], keep_precision)  # this refuses a glob that matches none

    def kept_type(names: tuple[str, ...]) -> str | None:
        for glob, type in keep_precision.items():
            if any(fnmatchcase(name, glob) for name in names):
                return type
        return None

    return [kept_type(names) for names in groups]
