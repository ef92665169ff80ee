"""This module opens local files. A file's suffix gives its format and compression, and read errors name the file."""

import bz2
import codecs
import gzip
import io
import lzma
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePath
from typing import Any

from functrain.errors import InputError, first_line

_FORMATS = {
    ".txt": "text",
    ".md": "text",
    ".py": "text",
    ".json": "json",
    ".jsonl": "json",
    ".ndjson": "json",
    ".parquet": "parquet",
    ".arrow": "arrow",
    ".feather": "arrow",
    ".csv": "csv",
    ".tsv": "csv",
    ".xlsx": "xlsx",
}


def _zstandard(file: Path, mode: str) -> Any:
    import pyarrow

    return pyarrow.input_stream(file, "zstd")


_COMPRESSED: dict[str, Callable[[Path, str], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _zstandard,
    ".zstd": _zstandard,
}


_NOT_READ = {
    **dict.fromkeys((".zip", ".tar", ".tgz", ".7z", ".rar"), "an archive. Unpack it, and name its folder"),
    **dict.fromkeys((".xls", ".xlsb", ".xlsm", ".ods", ".numbers"), "a spreadsheet. Save it as .xlsx or .csv"),
    **dict.fromkeys((".pdf", ".doc", ".docx", ".odt", ".epub"), "a document. Save its text as .txt"),
}


def _plain_name(name: str) -> PurePath:
    return PurePath(name.lower().replace(" ", ""))


def _format_suffix(name: str) -> str:
    """Return the ending that tells the format, such as .csv for `a.CSV.gz`."""
    path = _plain_name(name)
    return (path.with_suffix("") if path.suffix in _COMPRESSED else path).suffix


def format_of(name: str) -> str | None:
    return _FORMATS.get(_format_suffix(name))


def is_table(file: Path) -> bool:
    return format_of(file.name) not in (None, "text")


@contextmanager
def blaming(name: object) -> Iterator[None]:
    """Turn any error inside into an `InputError` that names the file. Readers raise a dozen kinds for a bad file."""
    try:
        yield
    except InputError:
        raise
    except UnicodeError as error:
        raise InputError(
            f"{name} is not {getattr(error, 'encoding', 'readable')} text. Name it with `encoding`, such as utf-16 "
            "or cp1252; if it is not text at all, leave it out with a glob."
        ) from error
    except Exception as error:
        raise InputError(f"Cannot read {name}: {first_line(error)}.") from error


def codec(encoding: str) -> str:
    """Return the codec that reads this encoding. The codec for UTF-8 also drops a byte-order mark."""
    try:
        return "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding
    except LookupError:
        raise InputError(f"There is no encoding called {encoding!r}. Try utf-8, utf-16 or cp1252.") from None


@contextmanager
def opened(file: Path, encoding: str) -> Iterator[io.TextIOWrapper]:
    """Open the file as text, with `\\n` for each line end. It is decompressed if its name says so."""
    if kind := _NOT_READ.get(_format_suffix(file.name)):
        raise InputError(f"{file} is not read, since it is {kind}.")
    open_bytes = _COMPRESSED.get(_plain_name(file.name).suffix, open)
    with blaming(file), open_bytes(file, "rb") as raw, io.TextIOWrapper(raw, codec(encoding)) as stream:
        yield stream
