"""This command turns text into token shards.

The file is not named `tokenize.py`, since a copy of it would then hide Python's own module of that name.
"""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import functrain as ft
from functrain_recipes.command_line.command import Command
from functrain_recipes.command_line.values import Count, Range
from functrain_recipes.options.data import SourceOptions


@dataclass(frozen=True, kw_only=True)
class Options(SourceOptions):
    """Write the text's tokens, with EOS after each document, as shards that any command's --data reads."""

    out: str
    """A new or empty folder."""
    tokenizer: str = "bytes"
    """A Hub id, a model folder, or bytes, which the small built-in sizes read. --model is another name for it."""
    shard_tokens: Annotated[int, Range(1, 2**30, closed=True)] = 100_000_000
    """Tokens in each shard."""
    workers: Count | None = None
    """Threads that tokenize. By default one a core, and at most 8."""


def main(options: Options) -> list[Path]:
    tokenizer = ft.io.load_tokenizer(options.tokenizer)
    counts: list[int] = []
    with ft.progress.bar("Tokens", None) as advance:

        def count(tokens: int) -> None:
            counts.append(tokens)
            advance(tokens)

        files = ft.data.write_shards(
            options.text(),
            tokenizer,
            options.out,
            shard_tokens=options.shard_tokens,
            workers=options.workers,
            on_tokens=count,
        )
    shards = f"{len(files)} shards" if len(files) > 1 else f"{len(files)} shard"
    print(f"Wrote {sum(counts):,} tokens (vocabulary {tokenizer.size:,}) to {shards} in {options.out}")
    return files


COMMAND = Command(
    "tokenize",
    Options,
    main,
    {"--model": "--tokenizer"},
    example="--data large_corpus/ --tokenizer openai-community/gpt2 --out shards",
)

if __name__ == "__main__":
    COMMAND.run()
