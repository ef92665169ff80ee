"""Records are read from files and data sets. A malformed one is named by its file and place."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, overload

from functrain.data import _readers as readers
from functrain.data._documents import IGNORED, cell, match_column, missing_column, row_matches, wanted_columns
from functrain.data._json import NotJson, json_rows
from functrain.data._local import format_of, is_table
from functrain.data._shapes import FIELDS, LEADING, SHAPES, Record, is_preference_pair, is_tokenized, record_of
from functrain.data._spool import Spool
from functrain.data._text import Text
from functrain.errors import InputError

log = logging.getLogger("functrain")

_TEXT_COLUMNS = wanted_columns(None)


@overload
def read_records(text: Text | str, splits: tuple[str, ...] = ..., *, on_disk: Literal[False] = ...) -> list[Record]: ...
@overload
def read_records(text: Text | str, splits: tuple[str, ...] = ..., *, on_disk: bool) -> Sequence[Record]: ...
def read_records(text: Text | str, splits: tuple[str, ...] = ("train",), *, on_disk: bool = False) -> Sequence[Record]:
    """Read the records of JSON, JSONL, CSV, parquet or xlsx files, or of a data set. `splits` are tried in turn.

    The result is a list. With `on_disk` it is a sequence that is stored in a temporary file, and `tokenize_records`
    then stores its rows in a temporary file too.
    """
    records = _checked(text if isinstance(text, Text) else Text(text), splits)
    return Spool(records) if on_disk else list(records)


def _checked(text: Text, splits: tuple[str, ...]) -> Iterator[Record]:
    if unknown := text.columns.keys() - set(FIELDS):
        raise InputError(f"`columns` maps {min(unknown)!r}, which is no field. There are: {', '.join(FIELDS)}.")
    if text.streaming:
        log.warning(f"{text.path} holds records, which are read whole: `streaming` has no effect.")
    roles = set[str]()
    has_reasoning_column = False
    for place, row in _rows(text, splits):
        if not _is_wanted(place, row, text.where):
            continue
        row = _renamed(place, row, text.columns)
        record = record_of(place, row)
        has_reasoning_column = has_reasoning_column or bool(cell(row, "reasoning"))
        roles.update(turn["role"] for turn in record.messages)
        if record.tokens:  # Its labels stand for the assistant's turns.
            roles.add("assistant")
        yield record
    if not roles:
        matching = "".join(f" with {column}={value}" for column, value in text.where.items())
        raise InputError(f"{text.path} holds no records{matching}.")
    if "assistant" not in roles:
        raise InputError(f"No turn in {text.path} has the role assistant. Its roles are: {', '.join(sorted(roles))}.")
    if has_reasoning_column:
        log.info("%s: its reasoning column is not read. To train on it, put it in the turns of messages.", text.path)


def holds_records(text: Text, splits: tuple[str, ...] = ("train",)) -> bool:
    """Tell whether the data holds records, judging by its first row. If `text.column` is set, it holds plain text.

    `splits` are tried in turn. A row with a column of text is a record if it also has a prompt and its answer, or
    `input_ids` with `labels` that leave some tokens out. Every command asks here, so all split a file in the same way.
    """
    if text.columns or text.column:
        return bool(text.columns)
    try:
        _, row = next(_rows(text, splits, _TEXT_COLUMNS))
    except NotJson as error:
        return any(f'"{column}"' in error.start.lower() for column in LEADING)
    except (InputError, StopIteration):
        return False
    if not isinstance(row, Mapping):
        return False
    if match_column(_TEXT_COLUMNS, row):
        return _has_untargeted_tokens(row) or any(_has_shape(row, name) for name in LEADING)
    # A preference pair counts, so that reading it says why it is refused.
    return match_column(list(LEADING), row) is not None or is_preference_pair(row)


def _has_shape(row: Mapping[str, Any], column: str) -> bool:
    """Tell whether the row has this column and its answer's. A row of text may have a `prompt` and no completion."""
    return all(match_column([name], row) for name in (column, LEADING.get(column) or column))


def _has_untargeted_tokens(row: Mapping[str, Any]) -> bool:
    labels = cell(row, "labels")
    return is_tokenized(row) and isinstance(labels, list) and IGNORED in labels


def _rows(text: Text, splits: tuple[str, ...], other_columns: tuple[str, ...] = ()) -> Iterator[tuple[str, Any]]:
    """Yield each row with its place. A table's header is known by a record's column, or one of the `other_columns`."""
    files = text.files()
    if not files:
        for number, row in enumerate(text.remote_rows(splits), 1):
            yield f"{text.path}, record {number}", _without_nulls(row)
    for file in files:
        if not is_table(file):
            raise InputError(f"{file} is not a table of records. Give JSON, JSONL, CSV, parquet or xlsx. {SHAPES}.")
        kind = format_of(file.name)
        if kind == "json":
            yield from json_rows(file, text.encoding)
        else:
            wanted = tuple(text.columns.values()) or (*LEADING, "chosen", *other_columns)
            for place, row in readers.placed_rows(file, text.encoding, wanted, SHAPES):
                yield place, _without_nulls(row) if kind in ("parquet", "arrow") else row


def _without_nulls(value: Any) -> Any:
    """Remove the keys whose value is None, at any depth.

    Arrow gives each object in a column the keys of all the others, as in the arguments of different tools.
    """
    if isinstance(value, dict):
        return {key: _without_nulls(inner) for key, inner in value.items() if inner is not None}
    return [_without_nulls(inner) for inner in value] if isinstance(value, list) else value


def _is_wanted(place: str, row: Any, where: Mapping[str, str]) -> bool:
    if not isinstance(row, Mapping):
        raise InputError(f"{place}: this is {type(row).__name__}, not a record. {SHAPES}.")
    # A spreadsheet leaves rows whose cells are all blank.
    is_blank = bool(row) and all(isinstance(value, str) and not value.strip() for value in row.values())
    return not is_blank and row_matches(row, where)


def _renamed(place: str, row: Mapping[str, Any], columns: Mapping[str, str]) -> Mapping[str, Any]:
    """Return the row with the fields of a record in place of the `columns` that hold them."""
    if not columns:
        return row
    for field, column in columns.items():
        is_required = field in LEADING or field in LEADING.values()
        if is_required and not match_column([column], row):
            raise missing_column(place, [column], row, "Name one of them in `columns`")
    hidden = [*columns, *columns.values()]
    # If `columns` names a record shape, columns that happen to indicate another shape are ignored.
    if columns.keys() & LEADING:
        hidden.extend(LEADING)
    if "input" in columns:
        hidden.append("context")
    others = {name: value for name, value in row.items() if not match_column(hidden, [name])}
    return others | {field: cell(row, column) for field, column in columns.items()}
