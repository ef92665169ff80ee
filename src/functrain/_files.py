"""JSON with a format version, and writes that are whole or absent."""

import filecmp
import json
import math
import os
import shutil
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from functrain import limits, parallel
from functrain.errors import InputError


def read_json(file: Path) -> dict[str, Any]:
    try:
        with file.open("rb") as stream:
            content = limits.parse_json(file, stream.read(min(limits.JSON_BYTES, file.stat().st_size) + 1))
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror}.") from error
    if not isinstance(content, dict):
        raise InputError(f"Cannot read {file}: it does not hold a JSON object.")
    return content


def require_format(file: Path, content: Mapping[str, Any], newest: int) -> None:
    if not isinstance(content.get("format"), int):
        raise InputError(f"{file} was not written by functrain: it has no format version.")
    if content["format"] > newest:
        raise InputError(f"{file} has format {content['format']}, and this functrain reads up to {newest}. Upgrade it.")


def strict(value: Any) -> Any:
    """`value` as strict JSON holds it: null for NaN and the infinities, lists for tuples, strings for paths."""
    if isinstance(value, Mapping):
        return {str(key): strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [strict(item) for item in value]
    if hasattr(value, "tolist"):
        return strict(value.tolist())
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if value is None or isinstance(value, int | str) else str(value)


@contextmanager
def replacing_file(file: Path) -> Iterator[Path]:
    """A scratch file that takes the place of `file` if the block succeeds."""
    partial = file.with_name(f".{file.name}.partial")
    partial.touch()
    with _alone(partial, file):
        try:
            yield partial
            flush(partial)
            partial.replace(file)
        finally:
            partial.unlink(missing_ok=True)


@contextmanager
def _alone(scratch: Path, target: Path) -> Iterator[None]:
    """Hold the scratch file or folder against a second process. The lock is on itself, and so leaves no file."""
    if sys.platform == "win32":
        yield
        return
    import fcntl

    descriptor = os.open(scratch, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"Another process is writing {target}. Wait for it, or name another `out`.") from None
        except OSError:  # some network disks lock nothing that is only open for reading
            pass
        yield
    finally:
        os.close(descriptor)


def write_text(file: Path, text: str) -> None:
    with replacing_file(file) as scratch:
        scratch.write_text(text, encoding="utf-8")


def write_json(file: Path, content: Any) -> None:
    """Write strict JSON, whole or not at all.

    `content` may hold tensors, and a number that is not finite becomes null.
    """
    write_text(file, json.dumps(strict(content), indent=2) + "\n")


def write_files(folder: Path, files: Mapping[str, bytes]) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


@contextmanager
def replacing(folder: Path, *, overwrite: bool = True) -> Iterator[Path]:
    """A scratch folder, which all ranks share, that takes the place of `folder` if the block succeeds.

    Without `overwrite`, a folder that has files must have these very ones, as when a killed command is run again.
    """
    given, folder = folder, folder.resolve()
    partial, old = (folder.with_name(f".{folder.name}.{suffix}") for suffix in ("partial", "old"))

    @parallel.once
    def begin() -> None:
        if os.path.ismount(folder) or folder == Path.cwd():
            raise InputError(f"{given} is a mount point or the current folder, and cannot be replaced. Name one in it.")
        partial.mkdir(parents=True, exist_ok=True)
        held.enter_context(_alone(partial, given))
        recover(folder)
        shutil.rmtree(old, ignore_errors=True)
        for leftover in partial.iterdir():
            shutil.rmtree(leftover) if leftover.is_dir() else leftover.unlink()

    @parallel.once
    def finish() -> None:
        if not overwrite and is_taken(folder):
            names = [path.relative_to(partial) for path in partial.rglob("*") if path.is_file()]
            if len(filecmp.cmpfiles(partial, folder, names, shallow=False)[0]) < len(names):
                raise taken(given)
            return
        for path in (*partial.rglob("*"), partial):
            flush(path)
        if folder.exists():
            folder.rename(old)
        partial.rename(folder)
        flush(folder.parent)
        shutil.rmtree(old, ignore_errors=True)

    with ExitStack() as held:
        begin()
        try:
            yield partial
            finish()
        finally:
            if parallel.rank() == 0:
                shutil.rmtree(partial, ignore_errors=True)


def recover(folder: Path) -> None:
    """Put the old folder back if a kill came between the two renames of `replacing`."""
    if (old := folder.with_name(f".{folder.name}.old")).exists() and not folder.exists():
        old.rename(folder)


def is_taken(folder: Path) -> bool:
    return folder.is_file() or (folder.exists() and any(folder.iterdir()))


def taken(folder: Path) -> InputError:
    return InputError(f"{folder} exists and is not an empty folder. Name a new one.")


def flush(path: Path) -> None:
    """To the disk. Some file systems tell only now that they are full, and an older copy may be about to go."""
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def small_files(folder: Path, wanted: Callable[[str], bool]) -> dict[str, bytes]:
    """Read the `wanted` files of a model folder: those at its top, and its additional chat templates."""
    paths = sorted([*folder.iterdir(), *folder.glob("additional_chat_templates/[!.]*")])
    files = {path.relative_to(folder).as_posix(): path for path in paths}
    return {name: file.read_bytes() for name, file in files.items() if wanted(name) and file.is_file()}
