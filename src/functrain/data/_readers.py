"""These functions read plain text, tables and data sets. Parquet, Arrow and the Hub go through `datasets`."""

import glob
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, TypeAlias

from functrain.data._csv import csv_rows
from functrain.data._documents import Document
from functrain.data._json import json_rows
from functrain.data._local import blaming, codec, format_of, opened
from functrain.data._xlsx import xlsx_rows
from functrain.errors import InputError
from functrain.io._hub import hub_errors

log = logging.getLogger("functrain")

Row: TypeAlias = dict[str, Any]

PIECE = 1 << 22  # characters


def plain_text(file: Path, encoding: str) -> Iterator[Document]:
    """Yield the file as one document, in pieces of about `PIECE` characters."""
    with opened(file, encoding) as stream:
        rest = ""
        continues = False
        while True:
            block = stream.read(PIECE)
            if block.count("\0") > len(block) / 100:  # Text from a PDF has a few.
                raise InputError(
                    f"{file} holds NUL characters, so it is not text. If it is UTF-16, say so with `encoding`; or else "
                    "leave it out with a glob."
                )
            text = rest + block
            if not text:
                return
            is_last = len(block) < PIECE
            end = len(text) if is_last else _end_of_piece(text)
            yield Document(text[:end], continues=continues)
            rest = text[end:]
            continues = True


def _end_of_piece(text: str) -> int:
    """Return where to end a piece of `text`: after its last newline, or else before its last space, or at its end."""
    if "\n" in text:
        return text.rindex("\n") + 1
    last_space = text.rfind(" ")
    return last_space if last_space > 0 else len(text)


def table(
    file: Path | str, encoding: str, wanted: Sequence[str], advice: str = "Name one of them with `column`"
) -> Iterator[Row]:
    """Yield the rows of a local file, which is a `Path`, or of the files at an `hf://` address."""
    encoding = codec(encoding)
    if isinstance(file, str):
        with hub_errors(f"Cannot read {file}"):
            yield from _rows_on_hub(file, encoding)
    else:
        with blaming(file):
            yield from _local_rows(file, encoding, wanted, advice)


def placed_rows(file: Path, encoding: str, wanted: Sequence[str], advice: str) -> Iterator[tuple[str, Row]]:
    """Yield the rows of a local table, each with its place in the file."""
    kind = format_of(file.name)
    with blaming(file):
        if kind == "csv":
            yield from csv_rows(file, codec(encoding), wanted, advice)
        elif kind == "xlsx":
            yield from xlsx_rows(file, wanted, advice)
        else:
            for number, row in enumerate(table(file, encoding, wanted, advice), 1):
                yield f"{file}, record {number}", row


def _local_rows(file: Path, encoding: str, wanted: Sequence[str], advice: str) -> Iterator[Row]:
    if not file.stat().st_size:
        return
    kind = format_of(file.name)
    literal_pattern = glob.escape(str(file.absolute()))
    if kind == "json":
        for _, row in json_rows(file, encoding):
            yield row if isinstance(row, dict) else {"text": row}
    elif kind == "parquet":
        yield from _streamed("parquet", literal_pattern, **_readable_columns(file))
    elif kind == "arrow":
        yield from _streamed("arrow", literal_pattern)
    else:
        for _, row in placed_rows(file, encoding, wanted, advice):
            yield row


def _rows_on_hub(pattern: str, encoding: str) -> Iterator[Row]:
    kind = format_of(pattern)
    if kind == "json":
        # Without `on_mixed_types=None`, "007" can become 7.
        yield from _streamed("json", pattern, encoding=encoding, on_mixed_types=None)
    elif kind in ("parquet", "arrow"):
        yield from _streamed(kind, pattern)
    else:
        raise InputError(f"{pattern} must end in .parquet, .json or .jsonl. Download other files first.")


def _streamed(builder: str, pattern: str, **settings: Any) -> Any:
    """Open the files that match `pattern` with `datasets`. Streaming leaves no copy of them in the cache."""
    import datasets

    # Even for a local file, datasets would send a request that counts a download.
    was_counting = datasets.config.HF_UPDATE_DOWNLOAD_COUNTS
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    try:
        return datasets.load_dataset(builder, data_files=[pattern], split="train", streaming=True, **settings)
    finally:
        datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = was_counting


def _readable_columns(file: Path) -> dict[str, Any]:
    """Return the settings that leave out the columns of types that `datasets` refuses, such as a map."""
    import datasets
    import pyarrow.parquet

    schema = pyarrow.parquet.read_schema(file)
    features = datasets.Features()
    for column in schema:
        try:
            features |= datasets.Features.from_arrow_schema(pyarrow.schema([column], schema.metadata))
        except (ValueError, TypeError, NotImplementedError):
            log.info(f"{file}: leaving out the column {column.name!r}, whose type is {column.type}.")
    return {"columns": list(features), "features": features} if len(features) < len(schema) else {}


def saved_to_disk(folder: Path) -> bool:
    """Tell whether `save_to_disk` wrote this folder, be it for one split or for several."""
    has_one_split = (folder / "state.json").exists() and (folder / "dataset_info.json").exists()
    return has_one_split or (folder / "dataset_dict.json").exists()


def dataset(
    name: str, config: str | None, split: str | None, usual_splits: Sequence[str], streaming: bool, revision: str | None
) -> Callable[[], Iterator[Row]]:
    """Open a Hub data set, or a folder that is laid out like one or is from `save_to_disk`.

    It returns a function that reads the rows of `split`, or else those of the first of the `usual_splits` that exists.
    """
    import datasets

    is_local = Path(name).exists()

    def naming_the_source() -> AbstractContextManager[None]:
        if is_local:
            return blaming(name)
        return hub_errors(f"Cannot read {name}, which is no local path, as a Hub data set")

    with naming_the_source():
        if saved_to_disk(Path(name)):
            loaded = datasets.load_from_disk(name)
        else:
            loaded = datasets.load_dataset(name, config, streaming=streaming or is_local, revision=revision)
        splits = loaded if isinstance(loaded, dict) else {"train": loaded}
        chosen = split or next(choice for choice in (*usual_splits, *splits) if choice in splits)
    if chosen not in splits:
        raise InputError(f"{name} has no split {chosen!r}. It has: {', '.join(map(str, splits))}.")
    if not split and len(splits) > 1:
        log.info(f"Reading the {chosen} split of {name}.")

    def rows() -> Iterator[Row]:
        with naming_the_source():
            yield from splits[chosen].with_format(None)  # A saved data set remembers `set_format`.

    return rows
