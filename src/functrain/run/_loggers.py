"""Copies of the metrics for Weights & Biases and TensorBoard. `metrics.jsonl` stays the record."""

import logging
import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Protocol

from functrain.errors import InputError, first_line

log = logging.getLogger("functrain")


class Logger(Protocol):
    """A place for copies of the metrics. `fit` calls it on the first rank."""

    def open(self, out: Path, options: Mapping[str, Any], step: int) -> None:
        """Get ready to write. `step` is the one that the run resumes from, or 0."""

    def write(self, row: Mapping[str, Any]) -> None:
        """Take one row of `metrics.jsonl`."""

    def close(self) -> None: ...


class Guarded:
    """This wraps a logger so that its failures never end a run. Only the first failure gives a warning.

    If the logger fails to open, it is not called again. If it fails to write a row, it still gets the next row, since
    an outage may pass.
    """

    def __init__(self, logger: Logger) -> None:
        self._logger = logger
        self._is_open = False
        self._warned = False

    def open(self, out: Path, options: Mapping[str, Any], step: int) -> None:
        with self._survived("start"):
            self._logger.open(out, options, step)
            self._is_open = True

    def write(self, row: Mapping[str, Any]) -> None:
        if self._is_open:
            with self._survived("write"):
                self._logger.write(row)

    def close(self) -> None:
        if self._is_open:
            self._is_open = False
            with self._survived("close"):
                self._logger.close()

    @contextmanager
    def _survived(self, action: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not self._warned:
                log.warning(
                    f"The logger {type(self._logger).__name__} failed to {action}: {first_line(error)}. "
                    "The run goes on, and metrics.jsonl has every row."
                )
            self._warned = True


def _require(package: str) -> None:
    if find_spec(package) is None:
        raise InputError(f"Logging to {package} needs that package: pip install {package}")


class Wandb:
    """A logger for Weights & Biases. A resumed run keeps its id, and `WANDB_MODE=offline` needs no account."""

    def __init__(self, project: str = "functrain", entity: str | None = None) -> None:
        _require("wandb")
        self._project = project
        self._entity = entity

    def open(self, out: Path, options: Mapping[str, Any], step: int) -> None:
        import wandb

        id_file = out / ".wandb-id"
        if not id_file.exists():
            id_file.write_text(secrets.token_hex(6))
        try:
            self._run = wandb.init(
                project=self._project,
                entity=self._entity,
                dir=out,
                name=out.resolve().name,
                config=dict(options),
                id=id_file.read_text(),
                resume="allow",
                reinit="create_new",
                settings=wandb.Settings(console="off", quiet=True),
            )
        except wandb.Error as error:
            raise InputError(f"wandb did not start: {first_line(error)}. Log in, or set WANDB_MODE=offline.") from error

    def write(self, row: Mapping[str, Any]) -> None:
        self._run.log(dict(row), step=row["step"])

    def close(self) -> None:
        self._run.finish()


class TensorBoard:
    """A logger that writes to `tensorboard/` in the run folder."""

    def __init__(self) -> None:
        _require("tensorboard")

    def open(self, out: Path, options: Mapping[str, Any], step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._writer = SummaryWriter(str(out / "tensorboard"), purge_step=step + 1)

    def write(self, row: Mapping[str, Any]) -> None:
        for name, value in row.items():
            if name != "step" and isinstance(value, int | float):  # it has no way to show null
                self._writer.add_scalar(name, value, row["step"])

    def close(self) -> None:
        self._writer.close()
