"""A JSON file is read one row at a time. It holds an array of rows, or rows one after another, as JSON lines do.

The standard library's decoder parses each row, and this module only feeds it text. The streaming parsers do not read
what Python and pandas write: `ijson` refuses NaN, and silently replaces an unpaired surrogate. `datasets` holds an
array whole, and reads dates as times.
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from functrain import limits
from functrain.data._local import opened
from functrain.errors import InputError

_BLOCK = 1 << 20  # characters
# If the text ends within `-Infinity` or a pair of \u escapes, the error is at most this many characters back.
_LONGEST_CUT_TOKEN = 16
_NOT_SPACE = re.compile(r"\S")
_DECODER = json.JSONDecoder()


class NotJson(InputError):
    start = ""
    """The row that could not be parsed begins with this text."""


def json_rows(file: Path, encoding: str) -> Iterator[tuple[str, Any]]:
    """Yield each row with its place in the file. Every array at the top level is unpacked into rows."""
    with opened(file, encoding) as stream:
        buffer = _Buffer(file, stream)
        while character := buffer.peek():
            if character == "[":
                yield from _rows_of_array(file, buffer)
            else:
                place = f"{file}, line {buffer.line}"
                yield place, buffer.row(place, in_array=False)


def _rows_of_array(file: Path, buffer: "_Buffer") -> Iterator[tuple[str, Any]]:
    buffer.skip("[")
    index = 0
    while not buffer.skip("]"):
        if index > 0 and not buffer.skip(","):
            raise buffer.not_json("Expecting ',' or ']'", buffer.line)
        buffer.peek()  # The decoder does not skip leading spaces.
        place = f"{file}, index {index}"
        yield place, buffer.row(place, in_array=True)
        index += 1


class _Buffer:
    """A `_Buffer` holds the part of the file that contains the next row, and tracks the current line number."""

    def __init__(self, file: Path, stream: TextIO) -> None:
        self._file = file
        self._stream = stream
        self._text = ""
        self._position = 0
        self.line = 1

    def peek(self) -> str:
        """Move to the next character that is not a space, and return it. At the end of the file it is empty."""
        while True:
            if match := _NOT_SPACE.search(self._text, self._position):
                self._move_to(match.start())
                return match[0]
            self._move_to(len(self._text))
            if not self._read_more():
                return ""

    def skip(self, character: str) -> bool:
        """Move past this character if it comes next, and tell whether it did."""
        if self.peek() != character:
            return False
        self._position += 1
        return True

    def row(self, place: str, *, in_array: bool) -> Any:
        """Parse the row that starts here, and move past it."""
        row, end = self._decode(place, in_array)
        if end - self._position > limits.RECORD:
            raise limits.record_too_long(place)
        brackets = self._text.count("[", self._position, end) + self._text.count("{", self._position, end)
        if brackets > limits.JSON_DEPTH:  # Counting them is much faster than walking every row.
            limits.require_shallow(place, row)
        self._move_to(end)
        return row

    def not_json(self, reason: str, line: int) -> NotJson:
        error = NotJson(f"{self._file}, line {line}: this is not valid JSON ({reason}).")
        error.start = self._text[self._position : self._position + 1000]
        return error

    def _decode(self, place: str, in_array: bool) -> tuple[Any, int]:
        """Return the next row and its end position. If parsing fails at the buffer's end, read more and try again."""
        while True:
            try:
                return _DECODER.raw_decode(self._text, self._position)
            except RecursionError:
                raise limits.nested_too_deeply(place) from None
            except json.JSONDecodeError as error:
                if error.msg.startswith("Unterminated string") or error.pos + _LONGEST_CUT_TOKEN >= len(self._text):
                    if len(self._text) - self._position > limits.RECORD:
                        raise limits.record_too_long(place) from None
                    if self._read_more():
                        continue
                # A JSON line that is cut short fails only on the next line, so the line where it starts is named.
                further_lines = self._text.count("\n", self._position, error.pos) if in_array else 0
                raise self.not_json(error.msg, self.line + further_lines) from None

    def _move_to(self, position: int) -> None:
        self.line += self._text.count("\n", self._position, position)
        self._position = position

    def _read_more(self) -> bool:
        """Drop what has been parsed, and append more of the file. Tell whether there was any."""
        # A long row is parsed anew after each read. Doubling the buffer keeps the time for that linear.
        unparsed = len(self._text) - self._position
        up_to_limit = limits.RECORD + 1 - unparsed
        more = self._stream.read(max(_BLOCK, min(unparsed, up_to_limit)))
        if not more:
            return False
        self._text = self._text[self._position :] + more
        self._position = 0
        return True
