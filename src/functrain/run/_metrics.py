"""`metrics.jsonl`: one strict-JSON object for each logged step."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from functrain._files import read_json, require_format, write_text
from functrain.errors import InputError
from functrain.run._config import CONFIG, FORMAT

METRICS = "metrics.jsonl"


def read_rows(file: Path) -> list[dict[str, Any]]:
    """Return the whole rows. A last line with no line end may have been torn by a crash, or still be in the writing."""
    rows = []
    for number, line in enumerate(file.read_bytes().splitlines(keepends=True), 1):
        try:
            if line.strip():
                row = json.loads(line)
                rows.append({"step": int(row["step"]), **row})
        except (ValueError, KeyError, TypeError, OverflowError, RecursionError):
            if line.endswith(b"\n"):
                raise InputError(f"Line {number} of {file} is not a JSON object with a step.") from None
    return rows


def append_row(file: Path, row: Mapping[str, Any]) -> None:
    with file.open("a", encoding="utf-8") as stream:
        stream.write(json.dumps(row, allow_nan=False) + "\n")


def drop_rows_after(file: Path, step: int) -> None:
    rows = read_rows(file) if file.exists() else []
    write_text(file, "".join(json.dumps(row) + "\n" for row in rows if row["step"] <= step))


def load_metrics(run: str | Path) -> dict[str, NDArray[Any]]:
    """Return a run's metrics as columns of equal length, with NaN where a row has null or lacks the key.

    `pandas.DataFrame(load_metrics(run))` makes a table of them.
    """
    file = Path(run) if Path(run).is_file() else Path(run, METRICS)
    if not file.exists():
        raise InputError(f"{run} is not a run folder: it has no {METRICS}.")
    config = file.with_name(CONFIG)
    saved = read_json(config) if config.exists() else {}
    if "format" in saved:
        require_format(config, saved, FORMAT)
    rows = read_rows(file)
    names = dict.fromkeys(name for row in rows for name in row)
    columns = {name: _column([row.get(name) for row in rows]) for name in names}
    return columns | {"step": np.array([row["step"] for row in rows], dtype=np.int64)}


def _column(values: list[Any]) -> NDArray[Any]:
    if all(value is None or isinstance(value, int | float) for value in values):
        return np.array(values, dtype=np.float64)
    return np.fromiter(values, dtype=object)
