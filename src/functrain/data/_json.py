"""The rows of a JSON file, one at a time: those of an array, or values one after another.

Not through `datasets`, which holds an array or a line whole however long, tells no lines, and reads dates as times.
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from functrain import limits
from functrain.data._local import opened
from functrain.errors import InputError

_BLOCK = 1 << 20
_LONGEST_WORD = 16  # a cut in `-Infinity` or in a pair of \u escapes is reported this far before the cut, at most
_NOT_SPACE = re.compile(r"\S")
_DECODER = json.JSONDecoder()


class NotJson(InputError):
    start = ""
    """How the value begins."""


def json_rows(file: Path, encoding: str) -> Iterator[tuple[str, Any]]:
    """Each row with its place."""
    with opened(file, encoding) as stream:
        window = _Window(file, stream)
        while first := window.peek():
            if first == "[":
                yield from _elements(file, window)
            else:
                place = f"{file}, line {window.line}"
                yield place, window.value(place)


def _elements(file: Path, window: "_Window") -> Iterator[tuple[str, Any]]:
    window.take("[")
    index = 0
    while not window.take("]"):
        if index and not window.take(","):
            raise window.not_json("Expecting ',' or ']'", window.line)
        place, index = f"{file}, index {index}", index + 1
        yield place, window.value(place, in_array=True)


class _Window:
    """The part of a file that holds the next value."""

    def __init__(self, file: Path, stream: TextIO) -> None:
        self._file, self._stream = file, stream
        self._text, self._at, self.line = "", 0, 1

    def peek(self) -> str:
        """The next character that is not a space; none at the end of the file."""
        while not (found := _NOT_SPACE.search(self._text, self._at)):
            self._move_to(len(self._text))
            if not self._read_more():
                return ""
        self._move_to(found.start())
        return found[0]

    def take(self, character: str) -> bool:
        if found := self.peek() == character:
            self._at += 1
        return found

    def value(self, place: str, *, in_array: bool = False) -> Any:
        self.peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
                break
            except RecursionError:
                raise limits.nested_too_deeply(place) from None
            except json.JSONDecodeError as error:
                cut = error.msg.startswith("Unterminated string") or error.pos + _LONGEST_WORD >= len(self._text)
                if cut and len(self._text) - self._at > limits.RECORD:
                    raise limits.record_too_long(place) from None
                if not (cut and self._read_more()):
                    # A line that is cut short only shows on the next one.
                    further = self._text.count("\n", self._at, error.pos) if in_array else 0
                    raise self.not_json(error.msg, self.line + further) from None
        if end - self._at > limits.RECORD:
            raise limits.record_too_long(place)
        if sum(self._text.count(bracket, self._at, end) for bracket in "[{") > limits.JSON_DEPTH:
            limits.require_shallow(place, value)
        self._move_to(end)
        return value

    def not_json(self, reason: str, line: int) -> NotJson:
        error = NotJson(f"{self._file}, line {line}: this is not valid JSON ({reason}).")
        error.start = self._text[self._at : self._at + 1000]
        return error

    def _move_to(self, end: int) -> None:
        self.line += self._text.count("\n", self._at, end)
        self._at = end

    def _read_more(self) -> bool:
        # Doubling keeps the time of a long value linear, though it is parsed anew after each read.
        held = len(self._text) - self._at
        if more := self._stream.read(max(_BLOCK, min(held, limits.RECORD + 1 - held))):
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)
