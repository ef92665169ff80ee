"""These sequences live in a temporary file, so that memory stays flat however long they are."""

import mmap
import pickle
import tempfile
import weakref
from array import array
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import IO, TypeVar, overload

T = TypeVar("T")


class Scratch:
    """A `Scratch` stores byte strings end to end in a temporary file.

    Each read maps the file and unmaps it again, since mapped pages count towards a job's memory.
    """

    def __init__(self, parts: Iterable[bytes | memoryview]) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, _discard, self._file)
        self._file.writelines(parts)
        self._file.flush()

    def read(self, start: int, end: int) -> bytes:
        first = start - start % mmap.ALLOCATIONGRANULARITY
        with mmap.mmap(self._file.fileno(), end - first, access=mmap.ACCESS_READ, offset=first) as mapped:
            return mapped[start - first :]


def _discard(file: IO[bytes]) -> None:
    with suppress(OSError):  # On a full disk, closing tries the write that failed once more.
        file.close()


class Spool(Sequence[T]):
    """A `Spool` is a read-only sequence whose items are pickled into a temporary file.

    Unpickling is safe, since the file has no name and only this process has written to it.
    """

    def __init__(self, items: Iterable[T]) -> None:
        self._bounds = array("q", [0])

        def pickled(item: T) -> bytes:
            content = pickle.dumps(item)
            self._bounds.append(self._bounds[-1] + len(content))
            return content

        self._scratch = Scratch(map(pickled, items))

    def __len__(self) -> int:
        return len(self._bounds) - 1

    @overload
    def __getitem__(self, place: int) -> T: ...
    @overload
    def __getitem__(self, place: slice) -> list[T]: ...
    def __getitem__(self, place: int | slice) -> T | list[T]:
        index = range(len(self))[place]  # A range resolves slices and negative indices, and checks the bounds.
        if isinstance(index, range):
            return [self[each] for each in index]
        item: T = pickle.loads(self._scratch.read(self._bounds[index], self._bounds[index + 1]))
        return item
