"""The rows of a CSV file. Every cell is a string, so `NA` and `007` stay as they are."""

import csv
import logging
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import TextIO

from functrain import limits
from functrain.data._documents import match_column, missing_column
from functrain.data._local import opened
from functrain.errors import InputError

log = logging.getLogger("functrain")

HEADER_WITHIN, _LONGEST_HEADER = 50, 100_000


def csv_rows(file: Path, encoding: str, wanted: Sequence[str], mend: str) -> Iterator[tuple[str, dict[str, str]]]:
    """Each with its place, without the blank ones. The header is the first line with one of the `wanted` columns."""
    csv.field_size_limit(max(csv.field_size_limit(), limits.RECORD))
    with opened(file, encoding) as stream:
        leading = [line[:_LONGEST_HEADER] for line in islice(_Lines(file, stream).each_a_row(), HEADER_WITHIN)]
    if not any(line.strip() for line in leading) and len(leading) < HEADER_WITHIN:
        return
    skip, separator = _header(file, leading, wanted, mend)
    if skip:
        log.info(f"{file}: line {skip + 1} is the header, and what stands above it is left out.")
    with opened(file, encoding) as stream:
        lines = _Lines(file, stream)
        for _ in islice(lines.each_a_row(), skip):
            pass
        # A space after the separators of every line, the header too, was typed there and starts no text.
        spaced = leading[skip].count(separator) == leading[skip].count(separator + " ") > 0
        spaced &= all(separator + " " in line for line in leading[skip:] if separator in line)
        rows = _cells(lines, separator, spaced)
        header = next(rows)
        for cells in rows:
            if len(cells) != len(header):
                raise InputError(
                    f"{lines.place} does not have the header's {len(header)} cells: {separator.join(cells)[:80]!r}. "
                    f"A cell that holds {separator!r} needs double quotes around it."
                )
            yield lines.place, dict(zip(header, cells, strict=True))


class _Lines:
    """A file's lines, of which those of one row may not pass the limit together."""

    def __init__(self, file: Path, stream: TextIO) -> None:
        self._file, self._stream, self._read = file, stream, 0
        self.start_row()

    def start_row(self) -> None:
        self._first, self._room = self._read + 1, limits.RECORD + 1  # and the line end

    @property
    def place(self) -> str:
        return f"{self._file}, line {self._first}"

    def __iter__(self) -> Iterator[str]:
        while line := self._stream.readline(self._room + 1):
            self._read, self._room = self._read + 1, self._room - len(line)
            if self._room < 0:
                open_quote = ", where a double quote may be left open," * (self._read > self._first)
                raise limits.record_too_long(f"The row at {self.place}{open_quote}")
            yield line

    def each_a_row(self) -> Iterator[str]:
        for line in self:
            self.start_row()
            yield line


def _cells(lines: _Lines, separator: str, spaced: bool) -> Iterator[list[str]]:
    try:
        # Unless it is strict, a quote that is never closed swallows the rows after it.
        for cells in csv.reader(lines, delimiter=separator, strict=True, skipinitialspace=spaced):
            if any(cell.strip() for cell in cells):
                yield cells
            lines.start_row()
    except csv.Error:
        raise InputError(
            f"A cell in {lines.place} opens with a double quote and does not end with one. Put quotes around the "
            "whole cell, and double those inside it."
        ) from None


def require_distinct(file: Path, wanted: Sequence[str], header: list[str]) -> None:
    if (column := match_column(wanted, header)) and header.count(column) > 1:
        raise InputError(f"{file} has two columns called {column!r}. Rename one of them.")


def require_header(place: str, header: list[str], above: list[list[str]]) -> None:
    """Raise if this may be a row of a table that has no header: it has a number, or two full rows stand above it."""
    alike = [row for row in above if len(row) == len(header) and any(row)]
    numbered = alike and any(cell.strip().isdecimal() for cell in header)
    if numbered or sum(len(row) == len(header) and all(row) for row in above[-2:]) == 2:
        raise InputError(
            f"{place} could be the header, but rows like it come before. Start the table with a line that names its "
            "columns, or put an empty line between it and the notes above."
        )


def _header(file: Path, lines: list[str], wanted: Sequence[str], mend: str) -> tuple[int, str]:
    """The line that holds a wanted column tells where the table starts, and what separates its cells."""
    separators = "\t,;|" if ".tsv" in file.name.lower() else ",;\t|"

    def split(line: str, separator: str) -> list[str]:
        return next(csv.reader([line], delimiter=separator), [])

    def readings(line: str) -> list[tuple[str, list[str]]]:
        return sorted(((sep, split(line, sep)) for sep in separators), key=lambda reading: -len(reading[1]))

    def is_title(number: int, separator: str, cells: list[str]) -> bool:
        """A spreadsheet pads a title such as `Text` with empty cells, to the width of the true header below it."""
        rows = (split(line, separator) for line in lines[number + 1 :])
        below = next((row for row in rows if any(row)), [])
        padded = not any(cells[1:]) and len(below) == len(cells)
        return padded and any(below[1:]) and match_column(wanted, below) is not None

    for number, line in enumerate(lines):
        for separator, cells in readings(line):
            if match_column(wanted, cells) and not is_title(number, separator, cells):
                require_distinct(file, wanted, cells)
                require_header(f"{file}, line {number + 1}", cells, [split(own, separator) for own in lines[:number]])
                return number, separator
    first = next((line for line in lines if line.strip()), "")
    raise missing_column(str(file), wanted, [cell[:40] for cell in readings(first)[0][1][:40]], mend)
