"""Each row of a table gives one document, from its column of text or of token ids."""

import logging
import math
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from fnmatch import fnmatchcase
from itertools import islice
from typing import Any, NamedTuple

from numpy.typing import NDArray

from functrain import limits
from functrain.errors import InputError

log = logging.getLogger("functrain")

IGNORED = -100
_MAX_ROWS_TO_FIND_COLUMNS = 1000


class Document(NamedTuple):
    content: str | list[int] | NDArray[Any]
    labels: list[int] | None = None
    """Each label is at the position of its own token, not shifted by one. It is -100 for a token that is no target."""
    continues: bool = False
    """This is true if the content continues the previous document. A very large file is read in several such pieces."""


class Unreadable(NamedTuple):
    """This is a workbook's cell with no usable value, such as #REF!. It is an error only in a column that is read."""

    reason: str


def require_readable(place: str, column: str, value: Any) -> None:
    if isinstance(value, Unreadable):
        raise InputError(f"{place}: its {column} is {value.reason}.")


def wanted_columns(column: str | None) -> tuple[str, ...]:
    return (column,) if column else ("input_ids", "text", "code", "content")


def match_column(wanted: Sequence[str], columns: Iterable[str]) -> str | None:
    """Return the first wanted column that is there, whatever its case and the spaces around it."""
    columns = list(columns)
    by_plain_name = {column.strip().casefold(): column for column in reversed(columns)}
    for name in wanted:
        if name in columns:
            return name
        if name.casefold() in by_plain_name:
            return by_plain_name[name.casefold()]
    return None


def cell(row: Mapping[str, Any], column: str) -> Any:
    """Return the row's value in this column, whose case does not matter. It is None if there is no such column."""
    if column in row:
        return row[column]
    return row.get(match_column([column], row) or column)


def is_nan(value: Any) -> bool:
    """Tell whether `value` is NaN, which pandas writes for an empty cell."""
    return isinstance(value, float) and math.isnan(value)


def require_text(place: str, text: str) -> None:
    if len(text) > limits.RECORD:
        raise limits.record_too_long(place)
    if text.isascii():
        return
    if surrogate := re.search("[\\ud800-\\udfff]", text):
        raise InputError(f"{place}: {surrogate[0]!a} is half of a character, as when an emoji is cut. Remove it.")


def missing_column(name: str, wanted: Sequence[str], columns: Iterable[str], advice: str) -> InputError:
    return InputError(
        f"{name} has no column {' or '.join(map(repr, wanted))}. It has {', '.join(map(repr, columns))}. {advice}."
    )


def from_rows(
    name: str, rows: Iterable[Mapping[str, Any]], column: str | None, where: Mapping[str, str]
) -> Iterator[Document]:
    """Yield a document for each row that matches `where` and has something in its column of text."""
    columns: dict[str, None] = {}
    text_column = None
    number = 0
    empty_rows = 0
    for number, row in enumerate(rows, 1):
        if text_column is None:
            # A row of JSON may leave out a column, so the first row need not have them all.
            columns |= dict.fromkeys(row)
            if _column_error(name, columns, column, where) is None:
                text_column = match_column(wanted_columns(column), columns)
            elif number == _MAX_ROWS_TO_FIND_COLUMNS:
                break  # The missing column is reported below.
        if not row_matches(row, where):
            continue
        if text_column is None or _is_empty(cell(row, text_column)):
            empty_rows += 1
        else:
            yield document_of(row, text_column, f"{name}, row {number}")

    error = _column_error(name, columns, column, where)
    if error and number > 0:
        raise error
    if empty_rows:
        log.info(f"{name}: left out {empty_rows:,} rows with nothing in the column {text_column!r}.")


def _column_error(name: str, columns: Collection[str], column: str | None, where: Iterable[str]) -> InputError | None:
    """Return the error to raise if the column of text, or one that `where` names, is not among the `columns`."""
    if not match_column(wanted_columns(column), columns):
        return missing_column(name, wanted_columns(column), islice(columns, 40), "Name one of them with `column`")
    for filtered in where:
        if not match_column([filtered], columns):
            return missing_column(name, [filtered], islice(columns, 40), "Name one of them with `where`")
    return None


def _is_empty(content: Any) -> bool:
    return content in (None, "", []) or is_nan(content)


def row_matches(row: Mapping[str, Any], where: Mapping[str, str]) -> bool:
    return all(_matches(cell(row, column), pattern) for column, pattern in where.items())


def _matches(value: Any, pattern: str) -> bool:
    if value is None:
        return False
    if isinstance(value, bool):
        return str(value).lower() == pattern.lower()
    if isinstance(value, datetime):  # On the Hub, JSON's date strings arrive as timestamps.
        return any(_matches(text, pattern) for text in (value.isoformat(), str(value), str(value.date())))
    if isinstance(value, float) and value.is_integer() and str(int(value)) == pattern:
        return True
    with_literal_brackets = pattern.replace("[", "[[]")
    return str(value) == pattern or fnmatchcase(str(value), with_literal_brackets)


def document_of(row: Mapping[str, Any], column: str, place: str) -> Document:
    content = cell(row, column)
    require_readable(place, column, content)
    if isinstance(content, str):
        if match_column(["input_ids"], [column]):
            raise InputError(f"{place}: input_ids holds a string, not a list of ids. Save the ids as JSONL or parquet.")
        require_text(place, content)
        return Document(content)
    if not _are_ids(content):
        raise InputError(
            f"{place}: the column {column!r} was read as {type(content).__name__}, not as text or token ids. "
            "Name another with `column`, or save this one as strings in CSV or parquet."
        )
    labels = cell(row, "labels")
    mask = cell(row, "attention_mask")
    for other, values in (("labels", labels), ("attention_mask", mask)):
        if values is not None and not (_are_ids(values) and len(values) == len(content)):
            raise InputError(f"{place}: {other} must be a list of {len(content)} integers, one for each of {column}.")

    def unpadded(values: list[int]) -> list[int]:
        return values if mask is None else [value for value, is_real in zip(values, mask, strict=True) if is_real]

    return Document(unpadded(content), None if labels is None else unpadded(labels))


def _are_ids(values: Any) -> bool:
    return isinstance(values, list) and all(type(value) is int and abs(value) < 2**63 for value in values)
