"""A user's own optimizer or probe, named as FILE.py:NAME."""

import runpy
from pathlib import Path

from functrain import InputError


def defined_in(flag: str, file: Path, name: str) -> object:
    """Return what the user's Python `file` calls `name`, or None."""
    if not file.is_file():
        raise InputError(f"{flag}: there is no file {file}.")
    return runpy.run_path(str(file)).get(name)
