"""A small, varied text comes with the library. It shows what a model has lost outside the domain of its data."""

from importlib.resources import files

import numpy as np

from functrain.data._bos import bos_of, untargeted
from functrain.data._tokens import in_batches
from functrain.losses import Batch
from functrain.models import Bundle

_MOST_TOKENS = 128  # of a passage


def general_passages() -> list[str]:
    text = files("functrain.data").joinpath("_general.txt").read_text(encoding="utf-8")
    return text.strip().split("\n---\n")


def general_windows(bundle: Bundle, *, batch_size: int = 8) -> list[Batch]:
    """Return 32 short passages of general text, one a row, in batches of `batch_size`.

    They cover many topics and genres, with some code and five languages besides English. They are the same for every
    model, and nothing is trained or calibrated on them. A row starts with BOS if the tokenizer adds one, and has at
    most 128 tokens, or the model's positions. The list is empty if the model has no tokenizer.

    >>> [batch["inputs"].shape for batch in general_windows(ft.load("tiny-llama"), batch_size=16)]
    [torch.Size([16, 63]), torch.Size([16, 63])]
    """
    tokenizer = bundle.tokenizer
    model = bundle.model
    if tokenizer is None:
        return []
    bos = untargeted(bos_of(tokenizer))
    length = min(_MOST_TOKENS, model.positions or _MOST_TOKENS)
    rows = []
    for passage in general_passages():
        ids = np.array(tokenizer.encode(passage), np.int32)
        row = np.concatenate([bos, np.stack([ids, ids], 1)])[:length]
        # A tokenizer may have more tokens than the model has rows.
        if len(row) > 1 and row[:, 0].max() < model.vocab:
            rows.append(row)
    return in_batches(rows, batch_size)
