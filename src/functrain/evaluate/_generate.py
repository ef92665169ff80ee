"""Sampling text, with a cache of keys and values."""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from functrain import random, tree
from functrain.errors import InputError
from functrain.models import Decoder
from functrain.models._decoder import KeysAndValues
from functrain.random import Key
from functrain.tree import Params


@torch.no_grad()
def generate(
    model: Decoder,
    params: Params,
    prompt: Sequence[int],
    max_new_tokens: int,
    *,
    temperature: float = 0.0,
    top_k: int | None = None,
    top_p: float = 1.0,
    stop: Collection[int] = (),
    key: Key | int = 0,
) -> list[int]:
    """The tokens that follow `prompt`, up to and without the first in `stop`. Temperature 0 takes the likeliest."""
    if not len(prompt):
        raise InputError("The prompt is empty. Give at least one token, such as the tokenizer's EOS.")
    if max(prompt) >= model.vocab:
        raise InputError(f"The prompt has token id {max(prompt)}, beyond the model's vocabulary of {model.vocab}.")
    if len(prompt) + max_new_tokens - 1 > model.positions:
        raise InputError(
            f"A prompt of {len(prompt)} tokens and {max_new_tokens} new ones do not fit in the model's "
            f"{model.positions} positions. Shorten the prompt, or ask for fewer tokens."
        )
    device = tree.leaves(params)[0].device
    cache: tuple[KeysAndValues, ...] = ()
    unread, written, root = list(prompt), list[int](), random.key(key, device)
    for position in range(max_new_tokens):
        logits, cache = model.extend(params, torch.tensor([unread], device=device), cache)
        if temperature:
            token = _sample(logits[0] / temperature, top_k, top_p, random.fold_in(root, position))
        else:
            token = int(logits.argmax())
        if token in stop:
            break
        written.append(token)
        unread = [token]
    return written


def _sample(logits: Tensor, top_k: int | None, top_p: float, key: Key) -> int:
    ranked, tokens = logits.sort(descending=True, stable=True)
    shares = ranked[:top_k].double().softmax(0)
    shares = shares[: max(1, int((shares.cumsum(0) - shares < top_p).sum()))]
    return int(tokens[(shares.cumsum(0) < random.uniform(key) * shares.sum()).sum()])
