"""Text that a model writes itself. It calibrates any model, and checks general ability with no data at hand."""

import json
import math
from itertools import takewhile
from pathlib import Path

import torch

from functrain import parallel, random
from functrain.data._documents import IGNORED
from functrain.errors import InputError
from functrain.evaluate.internal import for_writing, free_text
from functrain.io import Bundle
from functrain.io.internal import write_text
from functrain.losses import Batch, token_batch
from functrain.models import Config
from functrain.progress import bar
from functrain.random import Key

_ROWS_AT_ONCE, _LARGEST_CACHE = 64, 1 << 31  # bytes


def own_windows(
    bundle: Bundle, count: int, length: int, *, key: Key | int = 0, batch_size: int = 1,
    most_written: int | None = None, room: float = math.inf, progress: bool = False,
) -> list[Batch]:  # fmt: skip
    """`count` windows of `length` tokens that the model samples at temperature 1, seeded by `key`.

    Each starts as a document does. With a chat template it starts at the user's turn, and the model writes both sides
    of the conversation. The tokens of that opening are no targets, and a window ends early once `most_written` follow
    them. `room` limits the bytes that are spent on speed: on the keys and values of many rows at once, and on keeping a
    paged model's weights in memory.

    >>> own_windows(ft.load("tiny-llama"), 3, 16)[0]["inputs"].shape
    torch.Size([1, 15])
    """
    model, opening = bundle.decoder, _opening(bundle, length)
    length = min(length, len(opening) + (most_written or length))
    draws = random.uniform(random.key(key), (count, length - len(opening)))
    parts = draws.split(rows_written_at_once(model.config, length, room))
    params = for_writing(model, bundle.params, room - len(parts[0]) * cached_bytes(model.config, length))
    with bar("Writing", len(parts) * draws.shape[1], visible=progress) as advance:
        tokens = parallel.from_first(torch.cat([free_text(model, params, opening, part, advance) for part in parts]))
    batch = token_batch(tokens)
    batch["weights"][:, : len(opening) - 1] = 0
    return [{name: x[start : start + batch_size] for name, x in batch.items()} for start in range(0, count, batch_size)]


def cached_bytes(config: Config, length: int) -> int:
    """Of one row's keys and values."""
    return 8 * config.layers * config.kv_heads * config.head_dim * length


def rows_written_at_once(config: Config, length: int, room: float = math.inf) -> int:
    return max(1, min(_ROWS_AT_ONCE, int(min(room, _LARGEST_CACHE)) // cached_bytes(config, length)))


def write_own_text(bundle: Bundle, file: str | Path, count: int, length: int, *, key: Key | int = 0) -> None:
    """`own_windows` as JSONL that `prepare` reads: a document for each, with its `input_ids`, `labels` and `text`."""
    lines, tokenizer = [], bundle.tokenizer
    for window in own_windows(bundle, count, length, key=key, progress=True):
        ids = [int(window["inputs"][0, 0]), *window["targets"][0].tolist()]
        labels = [IGNORED, *window["targets"].masked_fill(window["weights"] == 0, IGNORED)[0].tolist()]
        text = tokenizer.decode(ids) if tokenizer else None
        if tokenizer and tokenizer.eos is not None:  # or packing would add one, and shift every later window
            ids[-1], labels[-1] = tokenizer.eos, IGNORED
        lines.append(json.dumps({"input_ids": ids, "labels": labels, "text": text}) + "\n")
    parallel.once(Path(file).parent.mkdir)(parents=True, exist_ok=True)
    parallel.once(write_text)(Path(file), "".join(lines))


def _opening(bundle: Bundle, length: int) -> list[int]:
    if (tokenizer := bundle.tokenizer) is None:
        return [
            first if isinstance(first := bundle.config.get("bos_token_id"), int) and first < bundle.model.vocab else 0
        ]
    try:
        one, other = (tokenizer.encode_chat([{"role": "user", "content": word}])[0] for word in ("Why", "1"))
        shared = [a for a, _ in takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False))]
    except InputError:  # it has no chat template
        shared = []
    return shared if 0 < len(shared) < length - 1 else tokenizer.encode("", special=True)[:1] or [tokenizer.eos or 0]
