"""Text that a model writes itself. It calibrates any model, and checks general ability with no data at hand."""

import json
from itertools import takewhile
from pathlib import Path
from typing import cast

import torch
from torch import Tensor

from functrain import parallel, random
from functrain.data._documents import IGNORED
from functrain.errors import InputError
from functrain.evaluate.internal import for_writing, free_text
from functrain.io import Bundle
from functrain.io.internal import HFTokenizer, write_text
from functrain.losses import Batch, token_batch
from functrain.progress import bar
from functrain.random import Key

_ROWS_AT_ONCE, _LARGEST_CACHE = 64, 1 << 29  # entries


def own_windows(
    bundle: Bundle, count: int, length: int, *, key: Key | int = 0, batch_size: int = 1, progress: bool = False
) -> list[Batch]:
    """`count` windows of `length` tokens that the model samples at temperature 1, seeded by `key`.

    Each starts as a document does. With a chat template, every other one starts at the user's turn, and the model
    writes both sides of the conversation; the rest are plain text from a random token. No opening is a target.

    >>> own_windows(ft.load("tiny-llama"), 3, 16)[0]["inputs"].shape
    torch.Size([1, 15])
    """
    model, config = bundle.decoder, bundle.decoder.config
    params, kinds = for_writing(model, bundle.params), _openings(bundle, count, length, random.key(key))
    at_once = _LARGEST_CACHE // (2 * config.layers * config.kv_heads * config.head_dim * length)
    tokens, weights = torch.empty(count, length, dtype=torch.int64), torch.ones(count, length - 1)
    parts = [
        (rows, openings[rows], banned)
        for first, (openings, banned) in enumerate(kinds)
        for rows in torch.arange(count)[first :: len(kinds)].split(max(1, min(_ROWS_AT_ONCE, at_once)))
        if len(rows)
    ]
    with bar("Writing", sum(length - openings.shape[1] for _, openings, _ in parts), visible=progress) as advance:
        for rows, openings, banned in parts:
            draws = random.uniform(random.key(key), (count, length - openings.shape[1]))[rows]
            tokens[rows] = free_text(model, params, openings, draws, banned, advance)
            weights[rows, : openings.shape[1] - 1] = 0
    batch = token_batch(parallel.from_first(tokens)) | {"weights": weights}
    return [{name: x[start : start + batch_size] for name, x in batch.items()} for start in range(0, count, batch_size)]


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


def _openings(bundle: Bundle, count: int, length: int, key: Key) -> list[tuple[Tensor, list[int]]]:
    """For each kind of window, its first tokens as (count, tokens), and the tokens that it never has."""
    if (tokenizer := bundle.tokenizer) is None:
        first = bundle.config.get("bos_token_id")
        return [(torch.full((count, 1), first if isinstance(first, int) and first < bundle.model.vocab else 0), [])]
    start = tokenizer.encode("", special=True)[:1]
    try:
        one, other = (tokenizer.encode_chat([{"role": "user", "content": word}])[0] for word in ("Why", "1"))
        turn = [a for a, _ in takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False))]
    except InputError:  # it has no chat template
        turn = []
    if not 0 < len(turn) < length - 1:
        return [(torch.tensor([start or [tokenizer.eos or 0]] * count), [])]
    # Conversations alone are too narrow: what is calibrated on them does worse on prose.
    known = range(min(tokenizer.size, bundle.model.vocab))
    special = [token for token in cast(HFTokenizer, tokenizer).stock.added_tokens_decoder if token in known]
    ordinary = torch.tensor(sorted(set(known) - set(special)))
    drawn = ordinary[(random.uniform(random.fold_in(key, "first"), (count,)) * len(ordinary)).long()]
    plain = torch.tensor([[*start, token] for token in drawn.tolist()])
    return [(torch.tensor([turn] * count), []), (plain, special)]
