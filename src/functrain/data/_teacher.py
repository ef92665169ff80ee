"""A teacher's likeliest tokens, computed once and kept on disk, so that training holds one model."""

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


def with_top_logits(source: Source, teacher: Bundle, file: str | Path, *, batches: int, top: int = 32) -> Source:
    """`source`, whose first `batches` also carry the teacher's `top` likeliest tokens, for `losses.kept_distillation`.

    They are computed now, for the rows that `file` does not hold yet, at 6 bytes for each token and place.
    The file belongs to one teacher and one `top`.

    >>> base, batch = ft.load("tiny-llama"), ft.losses.token_batch(torch.arange(18).view(2, 9))
    >>> with_top_logits(ft.data.from_batches([batch]), base, "top.db", batches=1, top=4)(None)[0]["teacher_ids"].shape
    torch.Size([2, 8, 4])
    """
    if not 1 <= top <= teacher.model.vocab:
        raise InputError(f"`top` is {top:,}. It must be from 1 to the teacher's {teacher.model.vocab:,} tokens.")
    parallel.once(Path(file).parent.mkdir)(parents=True, exist_ok=True)
    cursor: Cursor = None
    with bar("Teacher", batches) as advance:
        for _ in range(batches):
            batch, cursor = source(cursor)
            for row, name in _names(batch):
                if parallel.once(_stored)(file, name) is None:
                    own = {key: leaf[row : row + 1] for key, leaf in batch.items()}
                    ids, shares = top_logits(teacher.model, teacher.params | teacher.buffers, own, top)
                    parallel.once(_store)(file, name, save({"ids": ids.int().cpu(), "shares": shares.half().cpu()}))
            advance()

    def taught(cursor: Cursor) -> tuple[Batch, Cursor]:
        batch, cursor = source(cursor)
        ids, shares = (torch.zeros(*batch["inputs"].shape, top, dtype=own) for own in (torch.int64, torch.float32))
        for row, name in _names(batch):
            if (stored := _stored(file, name)) is None:
                raise InputError(f"{file} lacks the teacher's tokens for a row. It was made for other batches.")
            found, targets = load(stored), batch["weights"][row] != 0
            ids[row, targets], shares[row, targets] = found["ids"].long(), found["shares"].float()
        return batch | dict(zip(TAUGHT, (ids, shares), strict=True)), cursor

    return taught


def _names(batch: Batch) -> Iterator[tuple[int, bytes]]:
    """For each row with a target, a hash of what the teacher sees of it. A later epoch finds it again."""
    for row, real in enumerate(before_padding(batch)):
        if real.any():
            parts = [batch[name][row, real].tolist() for name in ("inputs", "weights", "segments") if name in batch]
            yield row, hashlib.blake2b(repr(parts).encode(), digest_size=16).digest()


@contextmanager
def _opened(file: str | Path) -> Iterator[sqlite3.Connection]:
    try:
        with closing(sqlite3.connect(file)) as table, table:
            table.execute("CREATE TABLE IF NOT EXISTS rows (name BLOB PRIMARY KEY, top BLOB)")
            yield table
    except sqlite3.DatabaseError as error:
        raise InputError(f"Cannot use {file}: {error}. If it is damaged, delete it, and it is made again.") from error


def _stored(file: str | Path, name: bytes) -> bytes | None:
    with _opened(file) as table:
        found = table.execute("SELECT top FROM rows WHERE name = ?", (name,)).fetchone()
    return bytes(found[0]) if found else None


def _store(file: str | Path, name: bytes, top: bytes) -> None:
    with _opened(file) as table:
        table.execute("INSERT OR REPLACE INTO rows VALUES (?, ?)", (name, top))
