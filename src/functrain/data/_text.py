"""A `Text` says where data comes from and how it is read, and gives its documents."""

import logging
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from functrain.data import _readers as readers
from functrain.data._documents import Document, from_rows, wanted_columns
from functrain.data._listing import builtin_documents, files_matching
from functrain.data._local import format_of, is_table
from functrain.data._shards import Shard, open_shards, shards_to_evaluate, validation_apart
from functrain.errors import InputError

log = logging.getLogger("functrain")

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


@dataclass(frozen=True)
class Text:
    """A `Text` describes a data source and how to read it.

    `path` is `builtin:python`, a file of text or tokens, a folder, a glob or a Hub data set.

    A path that exists is taken literally, and never as a glob or a Hub id.
    """

    path: str | Path
    column: str | None = None
    """This column has the text. By default it is `input_ids`, `text`, `code` or `content`."""
    config: str | None = None
    split: str | None = None
    where: Mapping[str, str] = field(default_factory=dict)
    """Keep the rows whose columns have these values; `*` and `?` are wildcards."""
    streaming: bool = False
    """Read and tokenize as training goes, instead of all at first."""
    encoding: str = "utf-8"
    columns: Mapping[str, str] = field(default_factory=dict)
    """For records, this maps each field to its column, as in `{"prompt": "Frage", "completion": "Antwort"}`."""
    revision: str | None = None
    """A Hub data set is read at this branch, tag or commit."""
    left_out: tuple[Path, ...] = ()
    """These files of the folder or the glob are not read. `apart_from` sets them."""

    def __post_init__(self) -> None:
        if self.revision and not self.is_on_hub:
            raise InputError(f"{self.path} is no Hub data set, so it has no revision. Leave `data_revision` out.")

    @property
    def is_on_hub(self) -> bool:
        """Tell whether this is the id of a Hub data set."""
        return not self._local_path.exists() and self._is_dataset

    def documents(self, splits: tuple[str, ...] = ("train",)) -> Iterator[Document]:
        """Yield every document that is not empty, in a fixed order. Without a `split`, `splits` are tried in turn."""
        is_empty = True
        for document in self._read(splits):
            is_empty = False
            yield document
        if is_empty:
            matching = "".join(f" with {column}={value}" for column, value in self.where.items())
            raise InputError(f"{self.path} holds no text{matching}.")

    def beside(self, path: str | Path, split: str | None = None) -> "Text":
        """Return a `Text` for another `path` and `split`, with this one's `streaming` and `encoding`.

        `column`, `where` and `columns` are copied too if the other data is a table or a data set. Plain text has no
        columns.
        """
        other = Text(path, split=split, streaming=self.streaming, encoding=self.encoding)
        if other._has_remote_rows or any(map(is_table, other.files())):
            return replace(other, column=self.column, where=self.where, columns=self.columns)
        return other

    def files(self) -> list[Path]:
        """Return the local files that this names. The built-in text has none, and nor has a data set with splits."""
        if self._is_builtin or self._has_remote_rows:
            return []
        return [file for file in files_matching(str(self.path)) if file not in self.left_out]

    def is_same_as(self, evaluation: "Text") -> bool:
        """Tell whether the `evaluation` data has the very same files as this."""
        files = {file.resolve() for file in self.files()}
        return bool(files) and files == self._files_taken_by(evaluation)

    def apart_from(self, evaluation: "Text") -> "Text":
        """Return this data without the files of the `evaluation` data."""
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
        """Return the files that evaluation reads.

        The set is empty if `evaluation` selects other rows or columns than this data does. The files then stay in the
        training data, and what is held out is recognized by its content.
        """
        other_rows = evaluation.where and evaluation.where != self.where
        other_column = evaluation.column and evaluation.column != self.column
        other_columns = evaluation.columns and evaluation.columns != self.columns
        if other_rows or other_column or other_columns:
            return set()
        files = [shard.file for shard in shards_to_evaluate(evaluation.shards())] or evaluation.files()
        return {file.resolve() for file in files}

    def shards(self) -> list[Shard]:
        """Return the token shards that this names, in sorted order. Any files beside them are left out."""
        files = self.files()
        shard_files = [file for file in files if file.suffix.lower() == ".bin"]
        if shard_files:
            self._refuse("column", "where", "config", "split")
            if others := len(files) - len(shard_files):
                log.info(f"{self.path}: reading its {len(shard_files)} shards, not its {others} other files.")
        return open_shards(shard_files)

    def remote_rows(self, splits: tuple[str, ...]) -> Iterator[readers.Row]:
        """Return the rows of data that `files` does not list. Without a `split`, `splits` are tried in turn."""
        name = str(self.path)
        if self._is_builtin:
            raise InputError(f"{name} is plain text, with no rows.")
        if name.startswith("hf://"):
            self._refuse("config", "split")
            return readers.table(name, self.encoding, wanted_columns(self.column))
        if splits not in self._opened:
            source = str(self._local_path) if self._local_path.exists() else name
            self._opened[splits] = readers.dataset(
                source, self.config, self.split, splits, self.streaming, self.revision
            )
        return self._opened[splits]()

    @cached_property
    def _opened(self) -> dict[tuple[str, ...], Callable[[], Iterator[readers.Row]]]:
        """This caches the opened data sets, so that looking at the first row does not cause a second load."""
        return {}

    @property
    def _local_path(self) -> Path:
        return Path(self.path).expanduser()

    @property
    def _is_builtin(self) -> bool:
        return str(self.path).startswith("builtin:")

    @property
    def _has_remote_rows(self) -> bool:
        return str(self.path).startswith("hf://") or self._is_dataset

    @property
    def _is_dataset(self) -> bool:
        """Tell whether this is a data set with splits, on the Hub or in a folder."""
        path = self._local_path
        if path.exists():
            return path.is_dir() and bool(self.config or self.split or readers.saved_to_disk(path))
        is_in_a_folder = len(path.parts) > 1 and path.parent.is_dir()
        names_a_file = is_in_a_folder or format_of(str(self.path)) is not None
        return bool(_HUB_ID.fullmatch(str(self.path))) and not names_a_file

    def _read(self, splits: tuple[str, ...]) -> Iterator[Document]:
        if self._is_builtin:
            self._refuse("column", "where", "config", "split")
            yield from builtin_documents(str(self.path))
        elif self._has_remote_rows:
            yield from from_rows(str(self.path), self.remote_rows(splits), self.column, self.where)
        elif shards := self.shards():
            yield from _one_document(shards, for_training=splits[0] == "train")
        else:
            yield from self._read_files()

    def _read_files(self) -> Iterator[Document]:
        self._refuse("config", "split")
        files = self.files()
        if not any(map(is_table, files)):
            self._refuse("column", "where")
        for file in files:
            if is_table(file):
                rows = readers.table(file, self.encoding, wanted_columns(self.column))
                yield from from_rows(str(file), rows, self.column, self.where)
            else:
                yield from readers.plain_text(file, self.encoding)

    def _refuse(self, *settings: str) -> None:
        """Raise if any of these settings is given, since they do not apply to this kind of data."""
        for setting in settings:
            if getattr(self, setting):
                lacks = "columns" if setting in ("column", "where") else "splits or configs"
                raise InputError(f"{self.path} has no {lacks}, so `{setting}` does not apply to it. Leave it out.")


def _one_document(shards: list[Shard], for_training: bool) -> Iterator[Document]:
    """Yield the tokens of the training shards, or of those to evaluate on, as the pieces of one document."""
    chosen = validation_apart(shards)[0] if for_training else shards_to_evaluate(shards)
    continues = False
    for shard in chosen:
        for piece in shard.pieces():
            yield Document(piece, continues=continues)
            continues = True
