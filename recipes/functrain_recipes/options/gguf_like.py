"""What `quantize` and `export` share of --gguf-like."""

from __future__ import annotations

import hashlib
import logging
from collections.abc import Iterator
from pathlib import Path

import functrain as ft

log = logging.getLogger("functrain")


def with_layout(bundle: ft.Bundle, file: str, source: str) -> ft.Bundle:
    """Return the model, which was loaded from `source`, with the layout and metadata of the GGUF `file`."""
    with ft.progress.phase(f"Finding the model's weights in {Path(file).name}", routine=True):
        return ft.io.gguf_like(bundle, file, bases=_bases(Path(source), isinstance(bundle.model, ft.models.ModuleLM)))


def _bases(source: Path, wrap: bool) -> Iterator[ft.Bundle]:
    """Yield the model that the run of `source` started from, then the one that that model's run did, and so on."""
    visited = set()
    while True:
        # The source may be a run, its model/, or one of its checkpoints/.
        folders = [source, *source.resolve().parents[:2]] if source.exists() else []
        options = next(filter(None, map(ft.run.first_options, folders)), {})
        name = options.get("model")
        if not isinstance(name, str) or name in visited:
            return
        visited.add(name)
        source = Path(name)
        try:
            yield ft.load(name, revision=options.get("commit"), key=options.get("seed", 0), wrap=wrap, paged=True)
        except ft.InputError as error:
            log.info(f"The run started from {name}, which cannot be loaded: {error}")


def fingerprint(file: str | None) -> dict[str, str]:
    """Return what identifies the file in a run's config, so that it may move but not change."""
    if file is None:
        return {}
    with Path(file).expanduser().open("rb") as stream:
        return {"file of --gguf-like": hashlib.file_digest(stream, "sha256").hexdigest()[:16]}
