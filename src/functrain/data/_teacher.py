"""A teacher's likeliest tokens are computed once and kept on disk, so that only the student is needed in training."""

import hashlib
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import torch
from safetensors.torch import load, save

from functrain import parallel
from functrain.errors import InputError
from functrain.losses import Batch
from functrain.losses._distillation import TAUGHT, top_logits
from functrain.losses._objectives import before_padding
from functrain.models import Bundle
from functrain.progress import bar
from functrain.train import Cursor, Source
from functrain.tree import checksum


def with_top_logits(source: Source, teacher: Bundle, file: str | Path, *, batches: int, top: int = 32) -> Source:
    """Add the teacher's `top` likeliest tokens to the first `batches` of `source`, for `losses.kept_distillation`.

    This call runs the teacher on the rows that `file` does not hold yet. The file takes 6 bytes for each of the `top`
    tokens at each target position. Rows that another teacher, or another `top`, left in the file are not used.

    >>> base, batch = ft.load("tiny-llama"), ft.losses.token_batch(torch.arange(18).view(2, 9))
    >>> with_top_logits(ft.data.from_batches([batch]), base, "top.db", batches=1, top=4)(None)[0]["teacher_ids"].shape
    torch.Size([2, 8, 4])
    """
    if not 1 <= top <= teacher.model.vocab:
        raise InputError(f"`top` is {top:,}. It must be from 1 to the teacher's {teacher.model.vocab:,} tokens.")
    parallel.once(Path(file).parent.mkdir)(parents=True, exist_ok=True)
    settings = {name: x for name, x in sorted(teacher.config.items()) if name[0] != "_" and "version" not in name}
    made_by = repr((checksum(teacher.params), settings, top))
    cursor: Cursor = None
    with bar("Teacher", batches) as advance:
        for _ in range(batches):
            batch, cursor = source(cursor)
            _store_missing_rows(file, teacher, batch, top, made_by)
            advance()

    def taught(cursor: Cursor) -> tuple[Batch, Cursor]:
        batch, cursor = source(cursor)
        return _with_stored_rows(file, batch, top, made_by), cursor

    return taught


def _store_missing_rows(file: str | Path, teacher: Bundle, batch: Batch, top: int, made_by: str) -> None:
    for row, row_hash in _row_hashes(batch, made_by):
        if parallel.once(_stored)(file, row_hash) is None:
            one_row = {name: leaf[row : row + 1] for name, leaf in batch.items()}
            ids, shares = top_logits(teacher.model, teacher.params | teacher.buffers, one_row, top)
            parallel.once(_store)(file, row_hash, save({"ids": ids.int().cpu(), "shares": shares.half().cpu()}))


def _with_stored_rows(file: str | Path, batch: Batch, top: int, made_by: str) -> Batch:
    shape = (*batch["inputs"].shape, top)
    ids = torch.zeros(shape, dtype=torch.int64)
    shares = torch.zeros(shape, dtype=torch.float32)
    for row, row_hash in _row_hashes(batch, made_by):
        content = _stored(file, row_hash)
        if content is None:
            raise InputError(f"{file} lacks the teacher's tokens for a row. It was made for other batches.")
        tensors = load(content)
        targets = batch["weights"][row] != 0
        ids[row, targets] = tensors["ids"].long()
        shares[row, targets] = tensors["shares"].float()
    return batch | dict(zip(TAUGHT, (ids, shares), strict=True))


def _row_hashes(batch: Batch, made_by: str) -> Iterator[tuple[int, bytes]]:
    """Yield the index of each row that has a target, with a hash of the row's content without its padding.

    The hash is the row's key in the file, so the row is found again in a later epoch. It also covers `made_by`, which
    stands for the teacher and `top`.
    """
    for row, real in enumerate(before_padding(batch)):
        if real.any():
            parts = [batch[name][row, real].tolist() for name in ("inputs", "weights", "segments") if name in batch]
            yield row, hashlib.blake2b(repr((made_by, parts)).encode(), digest_size=16).digest()


@contextmanager
def _opened(file: str | Path) -> Iterator[sqlite3.Connection]:
    try:
        with closing(sqlite3.connect(file)) as table, table:
            table.execute("CREATE TABLE IF NOT EXISTS rows (name BLOB PRIMARY KEY, top BLOB)")
            yield table
    except sqlite3.DatabaseError as error:
        raise InputError(f"Cannot use {file}: {error}. If it is damaged, delete it, and it is made again.") from error


def _stored(file: str | Path, row_hash: bytes) -> bytes | None:
    with _opened(file) as table:
        match = table.execute("SELECT top FROM rows WHERE name = ?", (row_hash,)).fetchone()
    return bytes(match[0]) if match else None


def _store(file: str | Path, row_hash: bytes, top: bytes) -> None:
    with _opened(file) as table:
        table.execute("INSERT OR REPLACE INTO rows VALUES (?, ?)", (row_hash, top))
