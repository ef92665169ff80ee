"""These functions read small files, and write files and folders so that they appear whole or not at all."""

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
        size = min(limits.JSON_BYTES, file.stat().st_size)
        with file.open("rb") as stream:
            content = limits.parse_json(file, stream.read(size + 1))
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
    """Return `value` as strict JSON holds it: NaN and infinities become null, tuples lists, and paths strings."""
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
    """Give a scratch file that takes the place of `file` if the block succeeds."""
    partial = file.with_name(f".{file.name}.partial")
    partial.touch()
    with _locked(partial, file):
        try:
            yield partial
            flush(partial)
            partial.replace(file)
        finally:
            partial.unlink(missing_ok=True)


@contextmanager
def _locked(scratch: Path, target: Path) -> Iterator[None]:
    """Lock the scratch file or folder itself against other processes, so that no lock file is left behind."""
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
    """Give a scratch folder, which all ranks share, that takes the place of `folder` if the block succeeds.

    Without `overwrite`, a non-empty `folder` is never replaced. It is accepted if it already has every new file with
    the same bytes, as when a killed command is run again, and is an error otherwise.
    """
    target = folder.resolve()
    scratch = target.with_name(f".{target.name}.partial")
    backup = _backup_of(target)

    @parallel.once
    def begin() -> None:
        if os.path.ismount(target) or target == Path.cwd():
            raise InputError(
                f"{folder} is a mount point or the current folder, and cannot be replaced. Name one in it."
            )
        scratch.mkdir(parents=True, exist_ok=True)
        lock.enter_context(_locked(scratch, folder))
        recover(target)
        shutil.rmtree(backup, ignore_errors=True)
        _empty(scratch)

    @parallel.once
    def finish() -> None:
        if not overwrite and is_taken(target):
            if not _has_files_of(target, scratch):
                raise taken(folder)
            return
        for path in (*scratch.rglob("*"), scratch):
            flush(path)
        if target.exists():
            target.rename(backup)
        scratch.rename(target)
        flush(target.parent)
        shutil.rmtree(backup, ignore_errors=True)

    with ExitStack() as lock:
        begin()
        try:
            yield scratch
            finish()
        finally:
            if parallel.rank() == 0:
                shutil.rmtree(scratch, ignore_errors=True)


def _backup_of(folder: Path) -> Path:
    return folder.with_name(f".{folder.name}.old")


def _empty(folder: Path) -> None:
    for entry in folder.iterdir():
        if entry.is_dir():
            shutil.rmtree(entry)
        else:
            entry.unlink()


def _has_files_of(folder: Path, other: Path) -> bool:
    """Tell whether `folder` has each file of the `other`, with the same bytes."""
    names = [path.relative_to(other) for path in other.rglob("*") if path.is_file()]
    equal, _, _ = filecmp.cmpfiles(other, folder, names, shallow=False)
    return len(equal) == len(names)


def recover(folder: Path) -> None:
    """Put the old folder back if a kill came between the two renames of `replacing`."""
    backup = _backup_of(folder)
    if backup.exists() and not folder.exists():
        backup.rename(folder)


def is_taken(folder: Path) -> bool:
    return folder.is_file() or (folder.exists() and any(folder.iterdir()))


def taken(folder: Path) -> InputError:
    return InputError(f"{folder} exists and is not an empty folder. Name a new one.")


def flush(path: Path) -> None:
    """Flush the file or folder to the disk, before an older copy is removed. A full disk may be reported only now."""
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
