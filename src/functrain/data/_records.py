"""Reading records from files and data sets. A malformed one is named by its file and place."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, overload

from functrain.data import _readers as readers
from functrain.data._documents import cell, match_column, matches, missing_column, wanted_columns
from functrain.data._json import NotJson, json_rows
from functrain.data._local import format_of
from functrain.data._shapes import FIELDS, LEADING, SHAPES, Record, record_of
from functrain.data._spool import Spool
from functrain.data._text import Text
from functrain.errors import InputError

log = logging.getLogger("functrain")

_TEXT_COLUMNS = wanted_columns(None)
_UNSHOWN = {"context": "give `columns` input=context", "reasoning": "put it in the turns of messages"}


@overload
def read_records(text: Text | str, splits: tuple[str, ...] = ..., *, on_disk: Literal[False] = ...) -> list[Record]: ...
@overload
def read_records(text: Text | str, splits: tuple[str, ...] = ..., *, on_disk: bool) -> Sequence[Record]: ...
def read_records(text: Text | str, splits: tuple[str, ...] = ("train",), *, on_disk: bool = False) -> Sequence[Record]:
    """The records of JSON, JSONL, CSV, parquet or xlsx files, or of a data set. `splits` are tried in turn.

    They come as a list, or with `on_disk` as a sequence in a temporary file, which then holds their tokens too.
    """
    found = _checked(text if isinstance(text, Text) else Text(text), splits)
    return Spool(found) if on_disk else list(found)


def _checked(text: Text, splits: tuple[str, ...]) -> Iterator[Record]:
    roles, unshown = set[str](), set[str]()
    if text.streaming:
        log.warning(f"{text.path} holds records, which are read whole: `streaming` has no effect.")
    if unknown := text.columns.keys() - set(FIELDS):
        raise InputError(f"`columns` maps {min(unknown)!r}, which is no field. There are: {', '.join(FIELDS)}.")
    for place, row in _rows(text, splits):
        if _wanted(place, row, text.where):
            record = record_of(place, row := _renamed(place, row, text.columns))
            unshown |= {name for name in _UNSHOWN if cell(row, name) and not (name == "context" and record.input)}
            if record.messages[-1]["role"] == "user" and cell(row, "chosen"):
                raise InputError(f"{place}: its answers are chosen and rejected, which is for preference tuning.")
            roles |= {turn["role"] for turn in record.messages}
            yield record
    for name in sorted(unshown):
        log.warning(f"{text.path} has a {name}, which no prompt shows. If the answers need it, {_UNSHOWN[name]}.")
    if not roles:
        raise InputError(f"{text.path} holds no records{''.join(f' with {c}={v}' for c, v in text.where.items())}.")
    if "assistant" not in roles:
        raise InputError(f"No turn in {text.path} has the role assistant. Its roles are: {', '.join(sorted(roles))}.")


def holds_records(
    text: Text, splits: tuple[str, ...] = ("train",), *, beside_text: tuple[str, ...] = ("instruction", "messages")
) -> bool:
    """Whether the first row is a record. Naming a text column says that the data is text.

    `splits` are tried in turn. A row that has a column of text is a record only if it also has one of the columns in
    `beside_text`.
    """
    if text.columns or text.column:
        return bool(text.columns)
    try:
        row = next(_rows(text, splits, _TEXT_COLUMNS))[1]
    except NotJson as error:
        return any(f'"{column}"' in error.start.lower() for column in LEADING)
    except (InputError, StopIteration):
        return False
    if not isinstance(row, Mapping) or match_column(_TEXT_COLUMNS, row):
        return isinstance(row, Mapping) and match_column(beside_text, row) is not None
    return match_column(list(LEADING), row) is not None


def holds_records_alone(text: Text, splits: tuple[str, ...] = ("train",)) -> bool:
    """Whether the first row is a record that has no column of text."""
    return holds_records(text, splits, beside_text=())


def _rows(text: Text, splits: tuple[str, ...], also: tuple[str, ...] = ()) -> Iterator[tuple[str, Any]]:
    if not (files := text.files()):
        rows = enumerate(text.remote_rows(splits), 1)
        yield from ((f"{text.path}, record {number}", _without_nulls(row)) for number, row in rows)
    for file in files:
        if (kind := format_of(file.name)) in (None, "text"):
            raise InputError(f"{file} is not a table of records. Give JSON, JSONL, CSV, parquet or xlsx. {SHAPES}.")
        if kind == "json":
            yield from json_rows(file, text.encoding)
        else:
            wanted = tuple(text.columns.values()) or (*LEADING, *also)
            for place, row in readers.placed_rows(file, text.encoding, wanted, SHAPES):
                yield place, _without_nulls(row) if kind in ("parquet", "arrow") else row


def _without_nulls(value: Any) -> Any:
    """Arrow gives each object in a column the keys of all the others, as in the arguments of different tools."""
    if isinstance(value, dict):
        return {key: _without_nulls(inner) for key, inner in value.items() if inner is not None}
    return [_without_nulls(inner) for inner in value] if isinstance(value, list) else value


def _wanted(place: str, row: Any, where: Mapping[str, str]) -> bool:
    if not isinstance(row, Mapping):
        raise InputError(f"{place}: this is {type(row).__name__}, not a record. {SHAPES}.")
    blank = row and all(isinstance(text, str) and not text.strip() for text in row.values())  # as spreadsheets leave
    return not blank and all(matches(cell(row, column), value) for column, value in where.items())


def _renamed(place: str, row: Mapping[str, Any], columns: Mapping[str, str]) -> Mapping[str, Any]:
    if not columns:
        return row
    for field, theirs in columns.items():
        if field in (*LEADING, *LEADING.values()) and not match_column([theirs], row):
            raise missing_column(place, [theirs], row, "Name one of them in `columns`")
    # A shape that was named wins over one that the row has by chance.
    hidden = {*columns, *columns.values(), *(LEADING if columns.keys() & LEADING else ())}
    others = {name: value for name, value in row.items() if not match_column(list(hidden), [name])}
    return others | {field: cell(row, theirs) for field, theirs in columns.items()}
