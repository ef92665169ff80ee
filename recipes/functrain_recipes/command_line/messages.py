"""These functions and streams prepare error messages and users' text for the terminal."""

import copy
import errno
import logging
import os
import re
import signal
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any, TextIO

from functrain import InputError
from functrain_recipes.command_line.values import flag_of

_CONTROL = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\ud800-\udfff]|\r(?!\n)")
_OUT_OF_MEMORY = re.compile(r"out of memory|can't allocate memory|not enough memory|bad_alloc", re.IGNORECASE)
_SAVING_MEMORY = {
    "micro_batch_size": "a lower --micro-batch-size",
    "remat": "--remat",
    "batch_size": "a lower --batch-size",
    "length": "a lower --length",
    "calib_size": "a lower --calib-size",
    "max_new_tokens": "a lower --max-new-tokens",
    "workers": "fewer --workers",
    "dtype": "--dtype bfloat16",
    "shard": "--shard under torchrun",
}


_OPTION_OF = {
    "column": "text_column",
    "config": "data_config",
    "eval_text": "eval_data",
    "held_out": "eval_data",
    "vocab": "vocab_size",
    "count": "calib_size",
    "room": "length",
    "top": "teacher_top",
}
"""This maps an argument of the library to its command-line option, where the two names differ."""


USE_LESS_MEMORY = "Choose options that need less."
"""In a message, the command line replaces this sentence with the flags of its command that save memory."""


def with_flags(message: str, options: Collection[str]) -> str:
    """Replace each argument that the message names, as `length` or `pack=False`, with the command's flag for it."""

    def flag(match: re.Match[str]) -> str:
        name = _OPTION_OF.get(match[1], match[1])
        if name not in options:
            return match[0]
        return flag_of(f"no_{name}" if match[2] else name)

    message = message.replace(USE_LESS_MEMORY, _ways_to_save_memory(options))
    return re.sub(r"`(\w+)(=False)?`", flag, message)


class FlagFormatter(logging.Formatter):
    """A formatter that names the command's flags in place of the library's arguments."""

    def __init__(self, options: Collection[str]) -> None:
        super().__init__()
        self._options = options

    def format(self, record: logging.LogRecord) -> str:
        """Put flags into the record's message, but not into its arguments, which may be users' text."""
        reworded = copy.copy(record)
        reworded.msg = with_flags(str(record.msg), self._options)
        return super().format(reworded)


class TextOnly:
    """A stream that spells out control characters, so that no name, path or sample can command the terminal."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        return self._stream.write(_CONTROL.sub(lambda match: ascii(match[0])[1:-1], text))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


class HangsUpWhenClosed:
    """This stream raises SIGHUP when its reader has gone, as with a closed pipe or terminal.

    The signal makes a run save a checkpoint and end silently.
    """

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        with self._hanging_up():
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._hanging_up():
            self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    @contextmanager
    def _hanging_up(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno not in (errno.EPIPE, errno.EIO):
                raise
            os.dup2(os.open(os.devnull, os.O_WRONLY), self._stream.fileno())
            signal.raise_signal(getattr(signal, "SIGHUP", signal.SIGTERM))


def explained(error: Exception, options: Collection[str]) -> str | None:
    """Return one plain message about the error, or None if it is a fault of functrain's."""
    if isinstance(error, InputError):
        return with_flags(str(error), options)
    if isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and _OUT_OF_MEMORY.search(str(error))):
        return f"Out of memory. {_ways_to_save_memory(options)}"
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        where = f" {error.filename}" if error.filename else ""
        return (
            f"Cannot write{where}: {error.strerror}. What was saved before is "
            "whole. Make room, in --out and in TMPDIR, and run the same command again."
        )
    if isinstance(error, OSError) and error.filename:
        return f"Cannot use {error.filename}: {error.strerror}."
    return None


def _ways_to_save_memory(options: Collection[str]) -> str:
    ways = [way for name, way in _SAVING_MEMORY.items() if name in options]
    return f"What helps: {', '.join(ways) or 'a machine with more'}."
