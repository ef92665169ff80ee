"""Reading files and Hub data sets, through `datasets` and `pyarrow.csv`."""

import codecs
import csv
import glob
import io
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, groupby, islice
from pathlib import Path, PurePath
from typing import Any, TypeAlias

from functrain.data._documents import Document, match_column, missing_column
from functrain.errors import InputError, first_line

log = logging.getLogger("functrain")

Row: TypeAlias = dict[str, Any]

_FORMATS = {
    ".txt": "text", ".md": "text", ".py": "text", ".json": "json", ".jsonl": "json", ".ndjson": "json",
    ".parquet": "parquet", ".arrow": "arrow", ".csv": "csv", ".tsv": "csv",
}  # fmt: skip
_COMPRESSED = (".gz", ".bz2", ".xz", ".zst")

# A tokenizer needs about a hundred times its input in memory, so a larger file goes in pieces that end at line ends.
PIECE = 1 << 22
_HEADER_WITHIN = 50
_LONGEST_CSV_ROW = 1 << 25


def format_of(name: str) -> str | None:
    path = PurePath(name.lower())
    return _FORMATS.get((path.with_suffix("") if path.suffix in _COMPRESSED else path).suffix)


def saved_to_disk(folder: Path) -> bool:
    return (folder / "dataset_dict.json").exists() or all(
        (folder / n).exists() for n in ("state.json", "dataset_info.json")
    )


@contextmanager
def _blaming(name: object) -> Iterator[None]:
    """Readers raise a dozen kinds of error for a bad file. Turn each into one message that names it."""
    try:
        yield
    except InputError:
        raise
    except UnicodeError as error:
        raise InputError(
            f"{name} is not {getattr(error, 'encoding', 'readable')} text. Name its encoding, as in --encoding utf-16 "
            "or --encoding cp1252; if it is not text at all, leave it out with a glob."
        ) from error
    except Exception as error:
        raise InputError(f"Cannot read {name}: {first_line(error)}.") from error


def _codec(encoding: str) -> str:
    try:
        return "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding
    except LookupError:
        raise InputError(f"There is no encoding called {encoding!r}. Try utf-8, utf-16 or cp1252.") from None


def _load(builder: str, files: Sequence[Path | str], **settings: Any) -> Any:
    import datasets

    patterns = [glob.escape(str(file.absolute())) if isinstance(file, Path) else file for file in files]
    # Even for a local file, datasets would send a request that counts a download.
    counting, datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = datasets.config.HF_UPDATE_DOWNLOAD_COUNTS, False
    try:
        # Streaming leaves no copy in the cache.
        return datasets.load_dataset(builder, data_files=patterns, split="train", streaming=True, **settings)
    finally:
        datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = counting


def plain_text(files: list[Path], encoding: str) -> Iterator[Document]:
    """One document a file."""
    for whole, group in groupby(files, lambda file: file.stat().st_size <= PIECE and file.suffix not in _COMPRESSED):
        yield from (_whole_files if whole else _files_in_pieces)(list(group), _codec(encoding))


def _whole_files(files: list[Path], encoding: str) -> Iterator[Document]:
    with _blaming(files[0]):
        rows = iter(_load("text", files, sample_by="document", encoding=encoding))
    for file in files:
        with _blaming(file):
            text = next(rows)["text"]
        if text:
            yield Document(text)


def _files_in_pieces(files: list[Path], encoding: str) -> Iterator[Document]:
    for file in files:
        with _blaming(file):
            lines = _load("text", [file], keep_linebreaks=True, chunksize=1 << 18, encoding=encoding)
            piece, continues = "", False
            for batch in lines.iter(batch_size=1000):
                piece += "".join(batch["text"])
                if len(piece) >= PIECE:
                    yield Document(piece, continues=continues)
                    piece, continues = "", True
            if piece:
                yield Document(piece, continues=continues)


@contextmanager
def opened(file: Path, encoding: str) -> Iterator[io.TextIOWrapper]:
    """As text, decompressed if its name says so."""
    import pyarrow

    with _blaming(file), io.TextIOWrapper(pyarrow.input_stream(file), _codec(encoding)) as stream:
        yield stream


def table(
    file: Path | str, encoding: str, wanted: Sequence[str], mend: str = "Name one of them with --text-column"
) -> Iterator[Row]:
    kind, encoding = format_of(str(file)), _codec(encoding)
    with _blaming(file):
        if isinstance(file, Path) and not file.stat().st_size:
            return
        if kind == "csv" and isinstance(file, Path):
            yield from _csv(file, encoding, wanted, mend)
        elif kind == "json":
            # Without `on_mixed_types=None`, "007" can become 7.
            yield from _load("json", [file], encoding=encoding, on_mixed_types=None)
        elif kind in ("parquet", "arrow"):
            yield from _load(kind, [file])
        else:
            raise InputError(f"{file} must end in .parquet, .json or .jsonl. Download other files first.")


def _csv(file: Path, encoding: str, wanted: Sequence[str], mend: str) -> Iterator[Row]:
    """Every cell is a string, so `NA` and `007` stay as they are."""
    import pyarrow
    import pyarrow.csv

    with opened(file, encoding) as lines:
        skip, separator, header = _header(file, list(islice(lines, _HEADER_WITHIN)), wanted, mend)
    with opened(file, encoding) as lines:
        _require_paired_quotes(file, lines, skip, separator)
    try:
        for batch in pyarrow.csv.open_csv(
            file,
            pyarrow.csv.ReadOptions(skip_rows=skip, encoding=encoding, block_size=_LONGEST_CSV_ROW),
            pyarrow.csv.ParseOptions(delimiter=separator, newlines_in_values=True, invalid_row_handler=_skip_blank),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(header, pyarrow.string())),
        ):
            for row in batch.to_pylist():
                yield {column: cell.replace("\r\n", "\n") for column, cell in row.items()}
    except pyarrow.ArrowInvalid as error:
        mend = f"Each row needs {len(header)} cells, and a cell that holds {separator!r} needs double quotes around it"
        raise InputError(f"Cannot read {file}: {first_line(error)}. {mend}.") from error


def _skip_blank(row: Any) -> str:
    return "error" if row.text.strip() else "skip"


def _require_paired_quotes(file: Path, lines: Iterator[str], skip: int, separator: str) -> None:
    """pyarrow lets a quote that is never closed swallow the rows after it."""
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_CSV_ROW))
    rows, start = csv.reader(islice(lines, skip, None), delimiter=separator, strict=True), 0
    try:
        for _ in rows:
            start = rows.line_num
    except csv.Error:
        raise InputError(
            f"Cannot read {file}: a cell on line {skip + start + 1} opens with a double quote and does not end with "
            "one. Put quotes around the whole cell, and double those inside it."
        ) from None


def _header(file: Path, lines: list[str], wanted: Sequence[str], mend: str) -> tuple[int, str, list[str]]:
    """The line that holds a wanted column tells where the table starts, and what separates its cells."""
    separators = "\t,;|" if ".tsv" in file.name.lower() else ",;\t|"

    def readings(line: str) -> list[tuple[str, list[str]]]:
        found = [(sep, next(csv.reader([line[:100_000]], delimiter=sep), [])) for sep in separators]
        return sorted(found, key=lambda reading: -len(reading[1]))

    for number, line in enumerate(lines):
        for separator, cells in readings(line):
            if column := match_column(wanted, cells):
                if cells.count(column) > 1:
                    raise InputError(f"{file} has two columns called {column!r}. Rename one of them.")
                return number, separator, cells
    first = next((line for line in lines if line.strip()), "")
    raise missing_column(str(file), wanted, [cell[:40] for cell in readings(first)[0][1]], mend)


def dataset(name: str, config: str | None, split: str | None, usual: Sequence[str], streaming: bool) -> Iterator[Row]:
    """The rows of a Hub data set, or of a local folder that is laid out like one or was written by `save_to_disk`."""
    import datasets

    local = Path(name).exists()
    with _blaming(name if local else f"{name}, which is no local path, as a Hub data set"):
        if saved_to_disk(Path(name)):
            found = datasets.load_from_disk(name)
        else:
            found = datasets.load_dataset(name, config, streaming=streaming or local)
        splits = found if isinstance(found, dict) else {"train": found}
        chosen = split or next(choice for choice in chain(usual, splits) if choice in splits)
        if chosen not in splits:
            raise InputError(f"{name} has no split {chosen!r}. It has: {', '.join(map(str, splits))}.")
        if not split and len(splits) > 1:
            log.info(f"Reading the {chosen} split of {name}.")
        yield from splits[chosen]
