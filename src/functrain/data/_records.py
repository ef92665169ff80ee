"""Reading instruction records: Alpaca's, and conversations. A malformed one is named by its file and place."""

import logging
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from functrain.data import _readers as readers
from functrain.data._documents import cell, match_column, matches, require_text
from functrain.data._json import NotJson, json_rows
from functrain.data._local import format_of
from functrain.data._text import Text
from functrain.errors import InputError

log = logging.getLogger("functrain")

_WITH_INPUT = (
    "Below is an instruction that describes a task, paired with an input that provides further context. Write a "
    "response that appropriately completes the request.\n\n### Instruction:\n{}\n\n### Input:\n{}\n\n### Response:"
)
_WITHOUT_INPUT = (
    "Below is an instruction that describes a task. Write a response that appropriately completes the request.\n\n"
    "### Instruction:\n{}\n\n### Response:"
)
_COLUMNS = ("instruction", "messages")
_SHAPE = "A record has an instruction, an output and perhaps an input; or else messages"


class Instruction(NamedTuple):
    place: str
    instruction: str
    input: str
    output: str

    def prompt(self, kept: int | None = None) -> str:
        """Stanford Alpaca's, byte for byte, with the first `kept` characters of the input."""
        context = self.input[:kept]
        return (
            _WITH_INPUT.format(self.instruction, context)
            if context.strip()
            else _WITHOUT_INPUT.format(self.instruction)
        )


class Conversation(NamedTuple):
    place: str
    messages: list[dict[str, Any]]


Record = Instruction | Conversation


def read_records(text: Text | str, splits: tuple[str, ...] = ("train",)) -> list[Record]:
    """The records of JSON, JSONL, CSV or parquet files, or of a data set. `splits` are tried in turn."""
    text = text if isinstance(text, Text) else Text(text)
    rows = [(place, row) for place, row in _rows(text, splits) if _wanted(place, row, text.where)]
    records = [_record(place, row) for place, row in rows]
    if any(cell(row, "context") and cell(row, "input") is None for _, row in rows):
        log.warning(f"{text.path} has a context, which no prompt shows. If the answers need it, rename it to input.")
    roles = {turn["role"] for record in records if isinstance(record, Conversation) for turn in record.messages}
    if roles and "assistant" not in roles:
        raise InputError(f"No turn in {text.path} has the role assistant. Its roles are: {', '.join(sorted(roles))}.")
    if not records:
        raise InputError(f"{text.path} holds no records{''.join(f' with {c}={v}' for c, v in text.where.items())}.")
    return records


def holds_records(text: Text, splits: tuple[str, ...] = ("train",)) -> bool:
    """Whether the first row is a record. Naming a text column says that the data is text."""
    try:
        row = None if text.column else next(_rows(text, splits))[1]
    except NotJson as error:
        return any(f'"{column}"' in error.start.lower() for column in _COLUMNS)
    except (InputError, StopIteration):
        return False
    return isinstance(row, Mapping) and match_column(_COLUMNS, row) is not None


def _rows(text: Text, splits: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
    if not (files := text.files()):
        yield from ((f"{text.path}, record {n}", row) for n, row in enumerate(text.remote_rows(splits), 1))
    for file in files:
        kind = format_of(file.name)
        if kind in (None, "text"):
            raise InputError(f"{file} is not a table of records. Give JSON, JSONL, CSV or parquet. {_SHAPE}.")
        if kind == "json":
            yield from json_rows(file, text.encoding)
        else:
            rows = readers.table(file, text.encoding, _COLUMNS, mend=_SHAPE)
            yield from ((f"{file}, record {n}", row) for n, row in enumerate(rows, 1))


def _wanted(place: str, row: Any, where: Mapping[str, str]) -> bool:
    if not isinstance(row, Mapping):
        raise InputError(f"{place}: this is {type(row).__name__}, not a record. {_SHAPE}.")
    blank = row and all(isinstance(text, str) and not text.strip() for text in row.values())  # as spreadsheets leave
    return not blank and all(matches(cell(row, column), value) for column, value in where.items())


def _record(place: str, row: Mapping[str, Any]) -> Record:
    if (messages := cell(row, "messages")) is not None:
        if not isinstance(messages, list) or not messages:
            raise InputError(f"{place}: messages must be a list of turns, each with a role and a content.")
        for number, turn in enumerate(messages):
            if not isinstance(turn, Mapping) or not all(isinstance(turn.get(key), str) for key in ("role", "content")):
                raise InputError(f"{place}: messages[{number}] needs a role and a content, both strings.")
            require_text(place, turn["content"])
        return Conversation(place, [dict(turn) for turn in messages])
    fields = {name: cell(row, name) for name in ("instruction", "input", "output")}
    if fields["input"] is None or fields["input"] != fields["input"]:  # pandas writes NaN for an empty cell
        fields["input"] = ""
    for name, value in fields.items():
        if value is None:
            raise InputError(
                f"{place}: it has no {name}, only {', '.join(k for k in row if row[k] is not None)}. {_SHAPE}."
            )
        if not isinstance(value, str):
            raise InputError(f"{place}: its {name} is {type(value).__name__}, not a string. Put it in quotes.")
        require_text(place, value)
    return Instruction(place, **fields)
