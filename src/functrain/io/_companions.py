"""A model's card, its licence and its generation settings go along to its export. They are its companions."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from functrain import limits
from functrain.errors import InputError
from functrain.io._card import Card, inherited, texts_in
from functrain.io._sharing import (
    CARD,
    COMPANIONS,
    GENERATION_CONFIG,
    PROCESSOR_CONFIGS,
    is_model_file,
    json_without_paths,
)
from functrain.io._source import SOURCE_FILE

log = logging.getLogger("functrain")

_MOST_NAMED = 5
_LARGEST = 1 << 22  # bytes. No card or licence comes near it.


def companions(folder: Path, repository: str | None = None) -> dict[str, bytes]:
    """Read the card, licence and generation settings in `folder`, cleaned so that an export may include them.

    `repository` is the model's name on the Hub, if it came from there.
    """
    files = {
        file.name: file.read_bytes()
        for file in sorted(folder.iterdir())
        if file.name in (*COMPANIONS, SOURCE_FILE) and file.is_file() and file.stat().st_size <= _LARGEST
    }
    card = Card.parse(files.get(CARD, b""))
    # A README without front matter is somebody's notes, and a trainer's card is made of its folders' names and scores.
    is_notes = not card.metadata and not repository
    if is_notes or "generated_from_trainer" in texts_in(card.metadata.get("tags")):
        card = replace(card, text="")
    files[CARD] = str(inherited(card).with_base_model(repository)).encode()
    return shareable(files)


def log_other_files(folder: Path) -> None:
    """Name the files that an export will leave out. One may be a licence under an unusual name, and be needed."""
    names = sorted(file.name for file in folder.iterdir() if file.is_file() and not file.name.startswith("."))
    if others := [name for name in names if not is_model_file(name)]:
        more = f" and {len(others) - _MOST_NAMED:,} more" if len(others) > _MOST_NAMED else ""
        log.info(f"An export will leave out {', '.join(others[:_MOST_NAMED])}{more}: they are no part of the model.")


def shareable(files: Mapping[str, bytes]) -> dict[str, bytes]:
    """Return a bundle's files with no local path in them, and with no scores in the card."""
    files = dict(files)
    if card := str(inherited(Card.parse(files.pop(CARD, b"")))):
        files[CARD] = card.encode()
    for name in files.keys() & {GENERATION_CONFIG, *PROCESSOR_CONFIGS}:
        files[name] = json_without_paths(files[name], _settings_in(files, name))
    return files


def generation_settings(files: Mapping[str, bytes]) -> dict[str, Any]:
    return _settings_in(files, GENERATION_CONFIG)


def _settings_in(files: Mapping[str, bytes], name: str) -> dict[str, Any]:
    settings = limits.parse_json(Path(name), files.get(name, b"{}"))
    if not isinstance(settings, dict):
        raise InputError(f"The model's {name} does not hold a JSON object.")
    return settings
