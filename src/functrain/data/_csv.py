"""A CSV file is read one row at a time. Every cell is a string, so `NA` and `007` stay as they are."""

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

HEADER_WITHIN = 50  # lines
_LONGEST_HEADER = 100_000  # characters


def csv_rows(file: Path, encoding: str, wanted: Sequence[str], advice: str) -> Iterator[tuple[str, dict[str, str]]]:
    """Yield each row that is not blank, with its place. The header is the first line with a `wanted` column."""
    csv.field_size_limit(max(csv.field_size_limit(), limits.RECORD))
    with opened(file, encoding) as stream:
        leading = _Lines(file, stream).take(HEADER_WITHIN)
    is_blank = len(leading) < HEADER_WITHIN and not any(line.strip() for line in leading)
    if is_blank:
        return
    header_index, separator = _find_header(file, leading, wanted, advice)
    if header_index:
        log.info(f"{file}: line {header_index + 1} is the header, and what stands above it is left out.")
    spaced = _has_space_after_separators(leading[header_index:], separator)

    with opened(file, encoding) as stream:
        lines = _Lines(file, stream)
        lines.take(header_index)
        rows = _cells(lines, separator, spaced)
        header = next(rows)
        for cells in rows:
            if len(cells) != len(header):
                raise InputError(
                    f"{lines.place} does not have the header's {len(header)} cells: {separator.join(cells)[:80]!r}. "
                    f"A cell that holds {separator!r} needs double quotes around it."
                )
            yield lines.place, dict(zip(header, cells, strict=True))


def _has_space_after_separators(lines: list[str], separator: str) -> bool:
    """Tell whether the separator is followed by a space throughout the header, and in every line that has one.

    Such a space was typed for readability, and is not part of the next cell.
    """
    header = lines[0]
    with_space = separator + " "
    if separator not in header or header.count(separator) != header.count(with_space):
        return False
    return all(with_space in line for line in lines if separator in line)


class _Lines:
    """This iterates over a file's lines, and raises if the lines of one CSV row together exceed `limits.RECORD`."""

    def __init__(self, file: Path, stream: TextIO) -> None:
        self._file = file
        self._stream = stream
        self._lines_read = 0
        self.start_row()

    def start_row(self) -> None:
        self._first_line = self._lines_read + 1
        self._room = limits.RECORD + 1  # The line end does not count.

    @property
    def place(self) -> str:
        return f"{self._file}, line {self._first_line}"

    def __iter__(self) -> Iterator[str]:
        while line := self._stream.readline(self._room + 1):
            self._lines_read += 1
            self._room -= len(line)
            if self._room < 0:
                has_several_lines = self._lines_read > self._first_line
                hint = ", where a double quote may be left open," if has_several_lines else ""
                raise limits.record_too_long(f"The row at {self.place}{hint}")
            yield line

    def take(self, count: int) -> list[str]:
        """Read the next `count` lines, each as a row, and return as much of each as a header could need."""
        starts = []
        for line in islice(self, count):
            starts.append(line[:_LONGEST_HEADER])
            self.start_row()
        return starts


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
    column = match_column(wanted, header)
    if column and header.count(column) > 1:
        raise InputError(f"{file} has two columns called {column!r}. Rename one of them.")


def require_header(place: str, header: list[str], above: list[list[str]]) -> None:
    """Raise if the supposed `header` may really be a data row of a table that has no header.

    That is suspected if it contains a number and a row of the same width is above it, or if the two rows directly above
    it have the same width and no empty cell.
    """
    has_number = any(cell.strip().isdecimal() for cell in header)
    follows_a_row = any(len(row) == len(header) and any(row) for row in above)
    follows_two_full_rows = len(above) >= 2 and all(len(row) == len(header) and all(row) for row in above[-2:])
    if (has_number and follows_a_row) or follows_two_full_rows:
        raise InputError(
            f"{place} could be the header, but rows like it come before. Start the table with a line that names its "
            "columns, or put an empty line between it and the notes above."
        )


def _find_header(file: Path, lines: list[str], wanted: Sequence[str], advice: str) -> tuple[int, str]:
    """Return the index of the first line that has a wanted column, and the separator that sets that column apart."""
    separators = "\t,;|" if ".tsv" in file.name.lower() else ",;\t|"

    def likeliest_separators(line: str) -> list[str]:
        return sorted(separators, key=lambda separator: -len(_split(line, separator)))

    for index, line in enumerate(lines):
        for separator in likeliest_separators(line):
            cells = _split(line, separator)
            if match_column(wanted, cells) and not _is_title(cells, lines[index + 1 :], separator, wanted):
                require_distinct(file, wanted, cells)
                above = [_split(earlier, separator) for earlier in lines[:index]]
                require_header(f"{file}, line {index + 1}", cells, above)
                return index, separator

    first_line = next((line for line in lines if line.strip()), "")
    columns = _split(first_line, likeliest_separators(first_line)[0])
    raise missing_column(str(file), wanted, [name[:40] for name in columns[:40]], advice)


def _is_title(cells: list[str], later_lines: list[str], separator: str, wanted: Sequence[str]) -> bool:
    """Tell whether `cells` are a title above the table, and not its header.

    A spreadsheet pads a title such as `Text` with empty cells, to the width of the true header below it.
    """
    later_rows = (_split(line, separator) for line in later_lines)
    below = next(filter(any, later_rows), [])
    is_padded = not any(cells[1:]) and len(below) == len(cells)
    return is_padded and any(below[1:]) and match_column(wanted, below) is not None


def _split(line: str, separator: str) -> list[str]:
    return next(csv.reader([line], delimiter=separator), [])
