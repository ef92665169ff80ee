"""From the rows of a table to documents."""

import logging
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from numpy.typing import NDArray

from functrain import limits
from functrain.errors import InputError

log = logging.getLogger("functrain")

IGNORED = -100
_COLUMNS_WITHIN = 1000  # rows


class Document(NamedTuple):
    content: str | list[int] | NDArray[Any]
    labels: list[int] | None = None
    """Unshifted, with -100 where there is no target."""
    continues: bool = False
    """Whether this is a further piece of the document before it, as in a very large file."""


class Unreadable(NamedTuple):
    """A workbook's cell that shows no text. It is an error only in a column that is read."""

    reason: str


def require_readable(place: str, column: str, value: Any) -> None:
    if isinstance(value, Unreadable):
        raise InputError(f"{place}: its {column} is {value.reason}.")


def wanted_columns(column: str | None) -> tuple[str, ...]:
    return (column,) if column else ("input_ids", "text", "code", "content")


def match_column(wanted: Sequence[str], columns: Iterable[str]) -> str | None:
    """The first wanted column that is there, whatever its case and the spaces around it."""
    columns = list(columns)
    loose = {column.strip().casefold(): column for column in reversed(columns)}
    return next(
        (n if n in columns else loose[n.casefold()] for n in wanted if n in columns or n.casefold() in loose), None
    )


def cell(row: Mapping[str, Any], column: str) -> Any:
    """None if the row has no such column, in any letter case."""
    return row[column] if column in row else row.get(match_column([column], row) or column)


def require_text(place: str, text: str) -> None:
    if len(text) > limits.RECORD:
        raise limits.record_too_long(place)
    if not text.isascii() and (half := re.search("[\\ud800-\\udfff]", text)):
        raise InputError(f"{place}: {half[0]!a} is half of a character, as when an emoji is cut. Remove it.")


def missing_column(name: str, wanted: Sequence[str], columns: Iterable[str], mend: str) -> InputError:
    return InputError(
        f"{name} has no column {' or '.join(map(repr, wanted))}. It has {', '.join(map(repr, columns))}. {mend}."
    )


def from_rows(
    name: str, rows: Iterable[Mapping[str, Any]], column: str | None, where: Mapping[str, str]
) -> Iterator[Document]:
    needed = [(wanted_columns(column), "`column`"), *(([other], "`where`") for other in where)]
    seen: dict[str, None] = {}
    chosen, number, empty = None, 0, 0
    for number, row in enumerate(rows, 1):
        if chosen is None:
            # A row of JSON may leave out a column, so the first need not tell them all.
            seen |= dict.fromkeys(row)
            if all(match_column(wanted, seen) for wanted, _ in needed):
                chosen = match_column(wanted_columns(column), seen)
            elif number == _COLUMNS_WITHIN:
                break
        if not all(matches(cell(row, other), value) for other, value in where.items()):
            continue
        content = cell(row, chosen) if chosen else None
        if chosen is None or content in (None, "", []) or content != content:  # pandas writes NaN for an empty cell
            empty += 1
        else:
            yield document_of(row, chosen, f"{name}, row {number}")
    for wanted, option in needed if number else ():
        if not match_column(wanted, seen):
            raise missing_column(name, wanted, list(seen)[:40], f"Name one of them with {option}")
    if empty:
        log.info(f"{name}: left out {empty:,} rows with nothing in the column {chosen!r}.")


def matches(value: Any, wanted: str) -> bool:
    if isinstance(value, bool):
        return str(value).lower() == wanted.lower()
    if isinstance(value, datetime):  # on the Hub, JSON's date strings arrive as timestamps
        return any(matches(text, wanted) for text in (value.isoformat(), str(value), str(value.date())))
    if isinstance(value, float) and value.is_integer() and str(int(value)) == wanted:
        return True
    return value is not None and (str(value) == wanted or fnmatchcase(str(value), wanted.replace("[", "[[]")))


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
    labels, mask = cell(row, "labels"), cell(row, "attention_mask")
    for other, values in (("labels", labels), ("attention_mask", mask)):
        if values is not None and not (_are_ids(values) and len(values) == len(content)):
            raise InputError(f"{place}: {other} must be a list of {len(content)} integers, one for each of {column}.")

    def unpadded(values: list[int]) -> list[int]:
        return values if mask is None else [value for value, real in zip(values, mask, strict=True) if real]

    return Document(unpadded(content), labels and unpadded(labels))


def _are_ids(values: Any) -> bool:
    return isinstance(values, list) and all(type(value) is int and abs(value) < 2**63 for value in values)
