"""Where text comes from, and its documents."""

import glob
import logging
import re
import sysconfig
import tokenize
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from functrain.data import _readers as readers
from functrain.data._documents import Document, from_rows, wanted_columns
from functrain.data._local import format_of
from functrain.data._shards import Shard, open_shards, shards_to_evaluate, validation_apart
from functrain.errors import InputError

log = logging.getLogger("functrain")

# The test suites hold files that are broken on purpose, and not every installation has them.
_NOT_STANDARD_LIBRARY = {"site-packages", "dist-packages", "test", "tests", "idle_test"}


@dataclass(frozen=True)
class Text:
    """`builtin:python`, text files or token shards, a folder, a glob or a Hub id. A path that exists is literal."""

    path: str | Path
    column: str | None = None
    """By default `input_ids`, `text`, `code` or `content`."""
    config: str | None = None
    split: str | None = None
    where: Mapping[str, str] = field(default_factory=dict)
    """Keep the rows whose columns have these values; `*` and `?` are wildcards."""
    streaming: bool = False
    """Read and tokenize as training goes, instead of all at first."""
    encoding: str = "utf-8"
    columns: Mapping[str, str] = field(default_factory=dict)
    """For records, the column that holds each field, as in `{"prompt": "Frage", "completion": "Antwort"}`."""
    revision: str | None = None
    """The branch, tag or commit of a Hub data set."""
    left_out: tuple[Path, ...] = ()
    """Files of the folder or the glob that are not read. `apart_from` sets them."""

    def __post_init__(self) -> None:
        if self.revision and not self.is_on_hub:
            raise InputError(f"{self.path} is no Hub data set, so it has no revision. Leave `data_revision` out.")

    @property
    def is_on_hub(self) -> bool:
        """Whether this is the id of a Hub data set."""
        path = Path(self.path).expanduser()
        return not path.exists() and self._is_dataset(str(self.path), path)

    def documents(self, splits: tuple[str, ...] = ("train",)) -> Iterator[Document]:
        """Every document that is not empty, in a fixed order. `splits` are tried in turn if `split` is not set."""
        found = False
        for document in self._read(splits):
            found = True
            yield document
        if not found:
            matching = "".join(f" with {column}={value}" for column, value in self.where.items())
            raise InputError(f"{self.path} holds no text{matching}.")

    def beside(self, path: str | Path, split: str | None = None) -> "Text":
        """Other data, read with those of these settings that apply to it: plain text has no columns."""
        other = Text(path, split=split, streaming=self.streaming, encoding=self.encoding)
        name, local = str(path), Path(path).expanduser()
        remote = name.startswith("hf://") or other._is_dataset(name, local)
        has_columns = remote or (not name.startswith("builtin:") and any(map(_is_table, _files(name, local))))
        return replace(other, column=self.column, where=self.where, columns=self.columns) if has_columns else other

    def files(self) -> list[Path]:
        """The local files that this names; none for the built-in text, or for a data set with splits."""
        name, path = str(self.path), Path(self.path).expanduser()
        if name.startswith(("builtin:", "hf://")) or self._is_dataset(name, path):
            return []
        return [file for file in _files(name, path) if file not in self.left_out]

    def is_same_as(self, evaluation: "Text") -> bool:
        """Whether evaluation on that data would read the very files of this."""
        files = {file.resolve() for file in self.files()}
        return bool(files) and files == self._files_taken_by(evaluation)

    def apart_from(self, evaluation: "Text") -> "Text":
        """This data without the files that evaluation on that data reads."""
        files = self.files()
        taken = self._files_taken_by(evaluation) if files else set()
        left_out = [file for file in files if file.resolve() in taken]
        if not left_out:
            return self
        if len(left_out) == len(files):
            raise InputError(
                f"The evaluation data {evaluation.path} includes all of {self.path}, so nothing of that is left to "
                "train on. Name only the files to evaluate on."
            )
        return replace(self, left_out=(*self.left_out, *left_out))

    def _files_taken_by(self, evaluation: "Text") -> set[Path]:
        """There are none if it reads other rows or columns. Their content then tells what is held out."""
        other_rows = evaluation.where and evaluation.where != self.where
        other_column = evaluation.column and evaluation.column != self.column
        other_columns = evaluation.columns and evaluation.columns != self.columns
        if other_rows or other_column or other_columns:
            return set()
        files = [shard.file for shard in shards_to_evaluate(evaluation.shards())] or evaluation.files()
        return {file.resolve() for file in files}

    def shards(self) -> list[Shard]:
        """The token shards that this names, in sorted order; none if it is text. Files beside them are left out."""
        name, files = self.path, self.files()
        shards = [file for file in files if file.suffix.lower() == ".bin"]
        if shards:
            self._refuse("column", "where", "config", "split")
        if shards and len(shards) < len(files):
            log.info(f"{name}: reading its {len(shards)} shards, not its {len(files) - len(shards)} other files.")
        return open_shards(shards)

    def remote_rows(self, splits: tuple[str, ...]) -> Iterator[readers.Row]:
        """The rows of data that `files` does not list."""
        name, path = str(self.path), Path(self.path).expanduser()
        if name.startswith("builtin:"):
            raise InputError(f"{name} is plain text, with no rows.")
        if name.startswith("hf://"):
            self._refuse("config", "split")
            return readers.table(name, self.encoding, wanted_columns(self.column))
        opened = vars(self).setdefault("_opened", {})  # a look at the first row should not load a data set twice
        if splits not in opened:
            source = str(path) if path.exists() else name
            opened[splits] = readers.dataset(source, self.config, self.split, splits, self.streaming, self.revision)
        rows: Iterator[readers.Row] = opened[splits]()
        return rows

    def _read(self, splits: tuple[str, ...]) -> Iterator[Document]:
        name, path = str(self.path), Path(self.path).expanduser()
        if name.startswith("builtin:"):
            self._refuse("column", "where", "config", "split")
            yield from _builtin(name)
        elif name.startswith("hf://") or self._is_dataset(name, path):
            yield from self._rows(name, self.remote_rows(splits))
        elif shards := self.shards():
            chosen = validation_apart(shards)[0] if splits[0] == "train" else shards_to_evaluate(shards)
            pieces = (piece for shard in chosen for piece in shard.pieces())
            yield from (Document(piece, continues=number > 0) for number, piece in enumerate(pieces))
        else:
            self._refuse("config", "split")
            yield from self._files(self.files())

    def _is_dataset(self, name: str, path: Path) -> bool:
        if path.exists():
            return path.is_dir() and bool(self.config or self.split or readers.saved_to_disk(path))
        names_a_file = format_of(name) is not None or (len(path.parts) > 1 and path.parent.is_dir())
        return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name)) and not names_a_file

    def _files(self, files: list[Path]) -> Iterator[Document]:
        if not any(map(_is_table, files)):
            self._refuse("column", "where")
        for file in files:
            yield from self._table(file) if _is_table(file) else readers.plain_text(file, self.encoding)

    def _table(self, file: Path) -> Iterator[Document]:
        return self._rows(str(file), readers.table(file, self.encoding, wanted_columns(self.column)))

    def _rows(self, name: str, rows: Iterator[readers.Row]) -> Iterator[Document]:
        return from_rows(name, rows, self.column, self.where)

    def _refuse(self, *settings: str) -> None:
        for setting in settings:
            if getattr(self, setting):
                lacks = "columns" if setting in ("column", "where") else "splits or configs"
                raise InputError(f"{self.path} has no {lacks}, so `{setting}` does not apply to it. Leave it out.")


def _is_table(file: Path) -> bool:
    return format_of(file.name) not in (None, "text")


def _files(name: str, path: Path) -> list[Path]:
    matches = [path] if path.exists() else _matches(path)
    matches = matches if path.exists() else [match for match in matches if not _is_run(match)]
    if not name or not matches:
        raise InputError(f"No file or folder matches {name!r}. A Hub id has the form owner/name.")
    files = list(dict.fromkeys(file for match in matches for file in (_inside(match) if match.is_dir() else [match])))
    if not files:
        raise InputError(f"{name} holds no files.")
    return files


def _matches(pattern: Path) -> list[Path]:
    """The leading folders that exist are literal, as in `export [1]/*.csv`."""
    root = next((folder for folder in pattern.parents if folder.is_dir()), Path())
    found = glob.glob(str(pattern.relative_to(root)), root_dir=root, recursive=True)  # noqa: PTH207
    return sorted(root / match for match in found if not any(_is_run(root / x) for x in Path(match).parents[:-1]))


def _is_run(folder: Path) -> bool:
    """A run that is written among its own data is no part of that."""
    return all((folder / name).is_file() for name in ("config.json", "metrics.jsonl"))


def _below(folder: Path, read: list[Path]) -> Iterator[Path]:
    """The files that are not hidden. A link is followed, unless it leads above or into a folder that is `read`."""
    for entry in sorted(folder.iterdir()):
        if entry.name.startswith((".", "~$", "__pycache__", "__MACOSX")):
            continue
        if entry.is_symlink() and not entry.exists():
            raise InputError(f"{entry} is a link to {entry.readlink()}, which is not there. Mend it, or remove it.")
        if entry.is_file():
            yield entry
        elif entry.is_dir() and not _is_run(entry):
            if entry.is_symlink():
                if any(x.is_relative_to(entry.resolve()) or entry.resolve().is_relative_to(x) for x in read):
                    log.info(f"Not following {entry}, which would read files twice.")
                    continue
                read.append(entry.resolve())
            yield from _below(entry, read)


def _inside(folder: Path) -> list[Path]:
    files = sorted(_below(folder, [folder.resolve()]))
    notes = [file for file in files if file.stem.upper() in ("README", "LICENSE")]
    if notes and any(map(_is_table, files)):
        log.info(f"Leaving out {', '.join(file.name for file in notes)}: beside tables, it describes the data.")
        return [file for file in files if file not in notes]
    return files


def _builtin(name: str) -> Iterator[Document]:
    if name != "builtin:python":
        raise InputError(f"There is no {name}. The built-in text is builtin:python.")
    root = Path(sysconfig.get_paths()["stdlib"])
    tops = sorted(top for top in root.iterdir() if top.name not in _NOT_STANDARD_LIBRARY)
    for file in (file for top in tops for file in (sorted(top.rglob("*.py")) if top.is_dir() else [top])):
        if file.suffix == ".py" and _NOT_STANDARD_LIBRARY.isdisjoint(file.relative_to(root).parts):
            with tokenize.open(file) as source:
                if text := source.read():
                    yield Document(text)
