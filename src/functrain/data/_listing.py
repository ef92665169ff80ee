"""This module lists the files that a path, a folder or a glob names, and reads the text `builtin:python`."""

import glob
import logging
import sysconfig
import tokenize
from collections.abc import Iterator
from pathlib import Path

from functrain.data._documents import Document
from functrain.data._local import is_table
from functrain.errors import InputError

log = logging.getLogger("functrain")

_HIDDEN = (".", "~$", "__pycache__", "__MACOSX")  # Office starts the names of its lock files with ~$.

# The test suites hold files that are broken on purpose, and not every installation has them.
_NOT_STANDARD_LIBRARY = {"site-packages", "dist-packages", "test", "tests", "idle_test"}


def files_matching(name: str) -> list[Path]:
    """Return the files that `name` stands for, in sorted order. A path that exists is literal, and any other a glob."""
    path = Path(name).expanduser()
    matches = [path] if path.exists() else _glob(path)
    if not name or not matches:
        raise InputError(f"No file or folder matches {name!r}. A Hub id has the form owner/name.")
    files = []
    for match in matches:
        files += _files_in(match) if match.is_dir() else [match]
    if not files:
        raise InputError(f"{name} holds no files.")
    return list(dict.fromkeys(files))


def _glob(pattern: Path) -> list[Path]:
    """Return the matches outside run folders. The leading folders that exist are literal, as in `export [1]/*.csv`."""
    root = next((folder for folder in pattern.parents if folder.is_dir()), Path())
    matches = []
    for name in glob.glob(str(pattern.relative_to(root)), root_dir=root, recursive=True):  # noqa: PTH207
        steps_from_root = [Path(name), *Path(name).parents[:-1]]
        if not any(_is_run(root / step) for step in steps_from_root):
            matches.append(root / name)
    return sorted(matches)


def _is_run(folder: Path) -> bool:
    """Tell whether this is a run folder. A run that is written inside its data folder must not be read as data."""
    return all((folder / name).is_file() for name in ("config.json", "metrics.jsonl"))


def _files_in(folder: Path) -> list[Path]:
    files = sorted(_walk(folder, [folder.resolve()]))
    notes = [file for file in files if file.stem.upper() in ("README", "LICENSE")]
    if notes and any(map(is_table, files)):
        log.info(f"Leaving out {', '.join(file.name for file in notes)}: beside tables, it describes the data.")
        return [file for file in files if file not in notes]
    return files


def _walk(folder: Path, visited: list[Path]) -> Iterator[Path]:
    """Yield the files that are not hidden. A link is followed, unless it leads above or into a `visited` folder."""
    for entry in sorted(folder.iterdir()):
        if entry.name.startswith(_HIDDEN):
            continue
        if entry.is_symlink() and not entry.exists():
            raise InputError(f"{entry} is a link to {entry.readlink()}, which is not there. Fix it, or remove it.")
        if entry.is_file():
            yield entry
        elif entry.is_dir() and not _is_run(entry):
            if entry.is_symlink():
                target = entry.resolve()
                if any(other.is_relative_to(target) or target.is_relative_to(other) for other in visited):
                    log.info(f"Not following {entry}, which would read files twice.")
                    continue
                visited.append(target)
            yield from _walk(entry, visited)


def builtin_documents(name: str) -> Iterator[Document]:
    """Yield the source files of the running interpreter's standard library."""
    if name != "builtin:python":
        raise InputError(f"There is no {name}. The built-in text is builtin:python.")
    root = Path(sysconfig.get_paths()["stdlib"])
    for entry in sorted(root.iterdir()):
        if entry.name in _NOT_STANDARD_LIBRARY:
            continue
        files = sorted(entry.rglob("*.py")) if entry.is_dir() else [entry]
        for file in files:
            if file.suffix == ".py" and _NOT_STANDARD_LIBRARY.isdisjoint(file.relative_to(root).parts):
                with tokenize.open(file) as source:
                    if text := source.read():
                        yield Document(text)
