"""Reading plain text, tables and data sets. Parquet, Arrow and all that is on the Hub go through `datasets`."""

import glob
import logging
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, TypeAlias

from functrain.data._csv import csv_rows
from functrain.data._documents import Document
from functrain.data._json import json_rows
from functrain.data._local import blaming, codec, format_of, opened
from functrain.data._xlsx import xlsx_rows
from functrain.errors import InputError

log = logging.getLogger("functrain")

Row: TypeAlias = dict[str, Any]

PIECE = 1 << 22  # characters


def saved_to_disk(folder: Path) -> bool:
    return (folder / "dataset_dict.json").exists() or all(
        (folder / n).exists() for n in ("state.json", "dataset_info.json")
    )


def _load(builder: str, file: Path | str, **settings: Any) -> Any:
    import datasets

    pattern = glob.escape(str(file.absolute())) if isinstance(file, Path) else file
    # Even for a local file, datasets would send a request that counts a download.
    counting, datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = datasets.config.HF_UPDATE_DOWNLOAD_COUNTS, False
    try:
        # Streaming leaves no copy in the cache.
        return datasets.load_dataset(builder, data_files=[pattern], split="train", streaming=True, **settings)
    finally:
        datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = counting


def plain_text(file: Path, encoding: str) -> Iterator[Document]:
    """One document, in pieces that end at a line end or, in a very long line, before a space if it has one."""
    with opened(file, encoding) as stream:
        rest, continues = "", False
        while text := rest + (block := stream.read(PIECE)):
            if block.count("\0") > len(block) / 100:  # text from a PDF has a few
                raise InputError(
                    f"{file} holds NUL characters, so it is not text. If it is UTF-16, say so with `encoding`; or else "
                    "leave it out with a glob."
                )
            end = len(text) if len(block) < PIECE else text.rfind("\n") + 1 or max(0, text.rfind(" ")) or len(text)
            yield Document(text[:end], continues=continues)
            rest, continues = text[end:], True


def table(
    file: Path | str, encoding: str, wanted: Sequence[str], mend: str = "Name one of them with `column`"
) -> Iterator[Row]:
    kind, encoding = format_of(str(file)), codec(encoding)
    with blaming(file):
        if isinstance(file, Path) and not file.stat().st_size:
            return
        if kind in ("csv", "xlsx") and isinstance(file, Path):
            yield from (row for _, row in placed_rows(file, encoding, wanted, mend))
        elif kind == "json" and isinstance(file, Path):
            yield from (row if isinstance(row, dict) else {"text": row} for _, row in json_rows(file, encoding))
        elif kind == "json":
            # Without `on_mixed_types=None`, "007" can become 7.
            yield from _load("json", file, encoding=encoding, on_mixed_types=None)
        elif kind == "parquet" and isinstance(file, Path):
            yield from _load(kind, file, **_readable_columns(file))
        elif kind in ("parquet", "arrow"):
            yield from _load(kind, file)
        else:
            raise InputError(f"{file} must end in .parquet, .json or .jsonl. Download other files first.")


def _readable_columns(file: Path) -> dict[str, Any]:
    """The settings that leave out each column of a type for which `datasets` would refuse the file, such as a map."""
    import datasets
    import pyarrow.parquet

    schema, known = pyarrow.parquet.read_schema(file), datasets.Features()
    for column in schema:
        try:
            known |= datasets.Features.from_arrow_schema(pyarrow.schema([column], schema.metadata))
        except (ValueError, TypeError, NotImplementedError):
            log.info(f"{file}: leaving out the column {column.name!r}, whose type is {column.type}.")
    return {"columns": list(known), "features": known} if len(known) < len(schema) else {}


def placed_rows(file: Path, encoding: str, wanted: Sequence[str], mend: str) -> Iterator[tuple[str, Row]]:
    """The rows of `table`, each with its place in the file."""
    with blaming(file):
        if (kind := format_of(file.name)) == "csv":
            yield from csv_rows(file, codec(encoding), wanted, mend)
        elif kind == "xlsx":
            yield from xlsx_rows(file, wanted, mend)
        else:
            yield from ((f"{file}, record {n}", row) for n, row in enumerate(table(file, encoding, wanted, mend), 1))


def dataset(
    name: str, config: str | None, split: str | None, usual: Sequence[str], streaming: bool, revision: str | None
) -> Callable[[], Iterator[Row]]:
    """What reads the rows of a Hub data set, or of a folder that is laid out like one or is from `save_to_disk`."""
    import datasets

    local = Path(name).exists()
    blamed = name if local else f"{name}, which is no local path, as a Hub data set"
    with blaming(blamed):
        if saved_to_disk(Path(name)):
            found = datasets.load_from_disk(name)
        else:
            found = datasets.load_dataset(name, config, streaming=streaming or local, revision=revision)
        splits = found if isinstance(found, dict) else {"train": found}
        chosen = split or next(choice for choice in chain(usual, splits) if choice in splits)
        if chosen not in splits:
            raise InputError(f"{name} has no split {chosen!r}. It has: {', '.join(map(str, splits))}.")
        if not split and len(splits) > 1:
            log.info(f"Reading the {chosen} split of {name}.")

    def rows() -> Iterator[Row]:
        with blaming(blamed):
            yield from splits[chosen].with_format(None)  # a saved one remembers `set_format`

    return rows
