"""From a JSONL file to shards on disk, beside the bare tokenizer's `encode_batch` on the same texts in memory."""

import argparse
import json
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import functrain as ft
from side_by_side import race, verdict

TOKENIZER = "openai-community/gpt2"


def bare(file: Path) -> Callable[[], float]:
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_pretrained(TOKENIZER)
    texts = [json.loads(line)["text"] for line in file.open()]
    return lambda: sum(len(found) + 1 for found in tokenizer.encode_batch(texts, add_special_tokens=False))


def ours(file: Path) -> Callable[[], float]:
    tokenizer = ft.io.load_tokenizer(TOKENIZER)

    def write() -> float:
        with tempfile.TemporaryDirectory() as out:
            return sum((shard.stat().st_size - 1024) / 2 for shard in ft.data.write_shards(str(file), tokenizer, out))

    return write


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="builtin:python")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "texts.jsonl")
        file.write_text("".join(json.dumps({"text": d.content}) + "\n" for d in ft.data.Text(options.data).documents()))
        found = race({"bare": partial(bare, file), "tokenize": partial(ours, file)}, options.rounds, warmup=1)
    raise SystemExit(not verdict("Speed", found["tokenize"].times_as_fast_as(found["bare"]), at_least=0.8))


if __name__ == "__main__":
    main()
