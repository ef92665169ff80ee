"""An Excel workbook is read one row at a time, with the text that Excel shows in each cell."""

import logging
import re
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from functools import cache
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any, TypeAlias

from functrain import limits
from functrain.data._csv import HEADER_WITHIN, require_distinct, require_header
from functrain.data._documents import Unreadable, match_column, missing_column
from functrain.errors import InputError

log = logging.getLogger("functrain")

Rows: TypeAlias = Iterator[tuple[int, list[Any]]]
"""This iterator yields the rows of a sheet that are not blank, each with its row number."""

_BLOCK = 1 << 20  # bytes
_NEVER_CALCULATED = re.compile(rb'fullCalcOnLoad="(1|true)"')


def xlsx_rows(file: Path, wanted: Sequence[str], advice: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each row with its place, from each visible sheet that has one of the `wanted` columns."""
    try:
        from openpyxl import load_workbook
    except ImportError:
        raise InputError(f"Reading {file} needs the openpyxl package. Run: pip install openpyxl") from None

    with zipfile.ZipFile(file) as archive:
        _require_short_cells(file, archive)
        calculated = _was_calculated(archive)
    with ExitStack() as stack:
        # openpyxl reads either formulas or their values, so a workbook that has formulas is opened twice.
        @cache
        def opened(values: bool) -> Any:
            stream = stack.enter_context(file.open("rb"))
            return stack.enter_context(closing(load_workbook(stream, read_only=True, data_only=values)))

        titles = [sheet.title for sheet in opened(False).worksheets if sheet.sheet_state == "visible"]
        yield from _tables(file, titles, lambda title: _rows(opened, title, calculated), wanted, advice)


def _require_short_cells(file: Path, archive: zipfile.ZipFile) -> None:
    """Raise if a cell is longer than `limits.RECORD`, by measuring the text between XML tags.

    openpyxl holds each cell in memory whole, and a small file can unpack to a huge one.
    """
    for part in archive.infolist():
        if part.file_size <= limits.RECORD:
            continue
        with archive.open(part) as stream:
            since_tag = 0
            while block := stream.read(_BLOCK):
                since_tag = 0 if b"<" in block else since_tag + len(block)
                if since_tag > limits.RECORD:
                    raise limits.record_too_long(f"A cell of {file}")


def _was_calculated(archive: zipfile.ZipFile) -> bool:
    """Tell whether the workbook's formulas have been calculated.

    A library that writes formulas cannot compute them, so it sets a flag that asks Excel to do so on opening the file.
    """
    settings = (archive.read(name) for name in archive.namelist() if name.endswith("/workbook.xml"))
    return not any(map(_NEVER_CALCULATED.search, settings))


def _tables(
    file: Path, titles: list[str], rows_of: Callable[[str], Rows], wanted: Sequence[str], advice: str
) -> Iterator[tuple[str, dict[str, Any]]]:
    headers = {title: _header(f"{file}, sheet {title!r}", rows_of(title), wanted) for title in titles}
    if not any(headers.values()):
        first = next((cells for title in titles for _, cells in rows_of(title)), [])
        raise missing_column(str(file), wanted, [str(name)[:40] for name in first[:40]], advice)
    for title, header in headers.items():
        if not header:
            log.info("%s: leaving out the sheet %r, which has no column %s.", file, title, " or ".join(wanted))
            continue
        header_number, names = header
        require_distinct(file, wanted, names)
        for number, cells in rows_of(title):
            if number > header_number:
                row = {name: value for name, value in zip_longest(names, cells, fillvalue="") if name}
                yield f"{file}, sheet {title!r}, row {number}", row


def _header(sheet: str, rows: Rows, wanted: Sequence[str]) -> tuple[int, list[str]] | None:
    """Return the header's row number and column names, or None if no row has a wanted column.

    A row with a single cell, such as `Question`, is taken for a title if a wider row below also has a wanted column.
    """
    leading = {number: [str(value) for value in cells] for number, cells in islice(rows, HEADER_WITHIN)}
    candidates = [number for number, cells in leading.items() if match_column(wanted, cells)][:2]
    if not candidates:
        return None
    widths = [sum(map(bool, leading[number])) for number in candidates]
    number = candidates[-1] if widths[0] == 1 < widths[-1] else candidates[0]
    above = [leading.get(earlier, []) for earlier in range(1, number)]
    require_header(f"{sheet}, row {number}", leading[number], above)
    return number, leading[number]


def _rows(opened: Callable[[bool], Any], title: str, calculated: bool) -> Rows:
    def numbered(values: bool) -> Iterator[tuple[int, Any]]:
        sheet = opened(values)[title]
        sheet.reset_dimensions()  # some programs record a wrong size, and openpyxl would stop there
        yield from enumerate(sheet.iter_rows(), 1)

    stored_rows = numbered(values=True)  # it is read only as far as the last formula
    for number, row in numbered(values=False):
        if any(cell.data_type == "f" for cell in row):
            stored = next(cells for stored_number, cells in stored_rows if stored_number == number)
            cells = [_computed(cell, value, calculated) for cell, value in zip(row, stored, strict=True)]
        else:
            cells = [_shown(cell) for cell in row]
        if any(str(value).strip() for value in cells):
            yield number, cells


def _computed(cell: Any, stored: Any, calculated: bool) -> Any:
    """Return what a cell shows, given the value that is `stored` for it if it is a formula."""
    is_missing = stored.value is None and stored.data_type != "str"  # "str" marks a result that is empty text
    is_placeholder = stored.value == 0 and not calculated  # as XlsxWriter leaves it
    if cell.data_type == "f" and (is_missing or is_placeholder):
        return Unreadable(
            "a formula with no stored value. If it is text that starts with =, store it as text; if not, open the "
            "workbook and save it again"
        )
    return _shown(stored)


def _shown(cell: Any) -> Any:
    """Return the text that Excel shows in a cell.

    A date or a formatted number is returned as it is and not as a string, so a record that uses it is refused.
    """
    from openpyxl.utils.escape import unescape

    if cell.value is None:
        return ""
    if cell.data_type == "e":
        return Unreadable(f"the error {cell.value}. Fix the cell")
    if isinstance(cell.value, str):
        return unescape(cell.value).replace("\r\n", "\n")
    if isinstance(cell.value, bool):
        return str(cell.value).upper()
    plain = isinstance(cell.value, int | float) and cell.number_format in ("General", "@")
    return f"{cell.value:.15g}" if plain else cell.value
