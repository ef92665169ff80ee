"""The rows of an Excel workbook."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any

from functrain.data._csv import HEADER_WITHIN, require_distinct, require_header
from functrain.data._documents import match_column, missing_column
from functrain.errors import InputError

log = logging.getLogger("functrain")


def xlsx_rows(file: Path, wanted: Sequence[str], mend: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each row with its place, from each visible sheet that has one of the `wanted` columns."""
    try:
        from openpyxl import load_workbook
    except ImportError:
        raise InputError(f"Reading {file} needs the openpyxl package. Run: pip install openpyxl") from None

    with file.open("rb") as stream, closing(load_workbook(stream, read_only=True, data_only=True)) as book:
        sheets = [(sheet, _header(file, sheet, wanted)) for sheet in book.worksheets if sheet.sheet_state == "visible"]
        if not any(header for _, header in sheets):
            first = next((cells for sheet, _ in sheets for _, cells in _cells(sheet)), [])
            raise missing_column(str(file), wanted, [str(name)[:40] for name in first[:40]], mend)
        for sheet, header in sheets:
            if not header:
                log.info(f"{file}: leaving out the sheet {sheet.title!r}, which has no column {' or '.join(wanted)}.")
                continue
            require_distinct(file, wanted, header[1])
            for number, cells in _cells(sheet):
                if number > header[0]:
                    row = {name: value for name, value in zip_longest(header[1], cells, fillvalue="") if name}
                    yield f"{file}, sheet {sheet.title!r}, row {number}", row


def _header(file: Path, sheet: Any, wanted: Sequence[str]) -> tuple[int, list[str]] | None:
    """Its row and its names. A title such as `Question` stands alone above a wider one."""
    rows = [(number, [str(value) for value in cells]) for number, cells in islice(_cells(sheet), HEADER_WITHIN)]
    found = [row for row in rows if match_column(wanted, row[1])][:2]
    titled = len(found) == 2 and sum(map(bool, found[0][1])) == 1 < sum(map(bool, found[1][1]))
    if not found:
        return None
    by_number, (number, header) = dict(rows), found[titled]
    require_header(
        f"{file}, sheet {sheet.title!r}, row {number}", header, [by_number.get(n, []) for n in range(1, number)]
    )
    return number, header


def _cells(sheet: Any) -> Iterator[tuple[int, list[Any]]]:
    sheet.reset_dimensions()  # some programs record a wrong size, and openpyxl would stop there
    for number, row in enumerate(sheet.iter_rows(), 1):
        cells = [_shown(cell) for cell in row]
        if any(str(value).strip() for value in cells):
            yield number, cells


def _shown(cell: Any) -> Any:
    """The text that Excel shows. A date, a formatted number and an error are no strings, so no record takes them."""
    from openpyxl.utils.escape import unescape

    if cell.value is None or cell.data_type == "e":
        return "" if cell.value is None else ValueError(cell.value)
    if isinstance(cell.value, str):
        return unescape(cell.value).replace("\r\n", "\n")
    if isinstance(cell.value, bool):
        return str(cell.value).upper()
    plain = isinstance(cell.value, int | float) and cell.number_format in ("General", "@")
    return f"{cell.value:.15g}" if plain else cell.value
