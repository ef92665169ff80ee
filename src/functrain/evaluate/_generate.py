"""Greedy, sampled or beam-searched continuations, many prompts at a time."""

import math
from collections.abc import Callable, Collection, Sequence
from functools import partial

import torch
from torch import Tensor

from functrain import parallel, quant, random
from functrain._runtime.paged import is_paged, resident
from functrain.errors import InputError
from functrain.evaluate._beams import Reader, beam_search
from functrain.models import Cache, Decoder
from functrain.models._decoder.model import as_decoder
from functrain.random import Key
from functrain.tree import Params

RESIDENT = 1 << 30  # bytes, on a CPU


@torch.no_grad()
def generate(
    model: Decoder,
    params: Params,
    prompts: Sequence[Sequence[int]],
    max_new_tokens: int,
    *,
    stop: Collection[int] = (),
    min_new_tokens: int = 0,
    beams: int = 1,
    temperature: float = 0.0,
    top_k: int | None = None,
    top_p: float = 1.0,
    key: Key | int = 0,
    batch_size: int = 16,
    on_done: Callable[[], object] = lambda: None,
    on_token: Callable[[int, int], object] | None = None,
) -> list[list[int]]:
    """For each prompt, the tokens that follow it, up to and without the first in `stop`.

    Temperature 0 takes the likeliest token, or with `beams` the sequence with the highest mean log-probability that the
    search finds. Prompts of like length run `batch_size` at a time, which changes only rounding. `on_token` gets a
    prompt's place and each of its tokens as it is chosen, or under `beams` once the search has ended.

    An answer has from `min_new_tokens` to `max_new_tokens` tokens. Sampling is among the `top_k` likeliest, and of
    those the fewest that together have the probability `top_p`. `on_done()` is called for each finished answer.
    """
    model = as_decoder(model, "Generation")
    _require_room(model, prompts, max_new_tokens)
    if beams > 1 and temperature:
        raise InputError("Beam search does not sample. Give beams or a temperature, not both.")
    params, device = for_writing(model, params), model.placed_like(params).device
    stop, root = sorted({token for token in stop if token < model.vocab}), random.key(key, device)
    written: dict[int, list[int]] = {}

    def choose(places: list[int], row: int, position: int, logits: Tensor) -> int:
        draw = random.uniform(random.fold_in(random.fold_in(root, places[row]), position))
        return _sample(logits / temperature, top_k, top_p, draw)

    def tell(places: list[int], row: int, token: int) -> None:
        if on_token:
            on_token(places[row], token)

    order = sorted(range(len(prompts)), key=lambda place: -len(prompts[place]))
    groups = [order[start : start + batch_size] for start in range(0, len(order), batch_size)]
    # Ranks that gather each block must stop at the same token, so they all answer the same prompts.
    dealt = not parallel.is_sharded(params)
    for places in groups[parallel.rank() :: parallel.size()] if dealt else groups:
        longest = len(prompts[places[0]])
        padding = [longest - len(prompts[place]) for place in places]
        tokens = torch.tensor([[0] * n + list(prompts[place]) for n, place in zip(padding, places, strict=True)])
        cache = Cache(torch.tensor(padding, device=device), longest + max_new_tokens)
        read = partial(model.extend, params, cache=cache)
        limits = (tokens.to(device), stop, min_new_tokens, max_new_tokens)
        if beams > 1:
            found = beam_search(read, cache, *limits, beams)
        else:
            sample = partial(choose, places) if temperature else None
            found = _token_by_token(read, cache, *limits, sample, partial(tell, places))
        for row, (place, own) in enumerate(zip(places, found, strict=True)):
            for token in own if beams > 1 else ():
                tell(places, row, token)
            written[place] = own
            on_done()
    written = {place: own for found in parallel.from_each(written) for place, own in found.items()}
    return [written[place] for place in range(len(prompts))]


def for_writing(model: Decoder, params: Params, room: float = math.inf) -> Params:
    """Rounded once and for all. Each token needs every weight, so as many paged ones are read as there is room for."""
    params, device = quant.rounded(model, params), model.placed_like(params).device
    if not (is_paged(params) and model.takes_narrow_matrices) or model.overlaid(params):
        return params
    room = torch.cuda.mem_get_info(device)[0] / 2 if device.type == "cuda" else min(room, RESIDENT)
    return resident(params, room, model.dtype)


def _require_room(model: Decoder, prompts: Sequence[Sequence[int]], max_new_tokens: int) -> None:
    for prompt in prompts:
        if isinstance(prompt, int):
            raise InputError("generate takes a list of prompts. Put a single one in a list of its own.")
        if not len(prompt):
            raise InputError("The prompt is empty. Give at least one token, such as the tokenizer's EOS.")
        if max(prompt) >= model.vocab:
            raise InputError(f"The prompt has token id {max(prompt)}, beyond the model's vocabulary of {model.vocab}.")
        if len(prompt) + max_new_tokens - 1 > model.positions:
            raise InputError(
                f"A prompt of {len(prompt)} tokens and {max_new_tokens} new ones do not fit in the model's "
                f"{model.positions} positions. Shorten the prompt, or ask for fewer tokens."
            )


def _token_by_token(
    read: Reader,
    cache: Cache,
    unread: Tensor,
    stop: list[int],
    least: int,
    most: int,
    sample: Callable[[int, int, Tensor], int] | None,
    tell: Callable[[int, int], None],
) -> list[list[int]]:
    written: list[list[int]] = [[] for _ in unread]
    rows, ended = list(range(len(unread))), set[int]()
    for position in range(most):
        logits = read(unread)
        if position < least:
            logits[:, stop] = -torch.inf
        if sample:
            chosen = {row: sample(row, position, own) for row, own in zip(rows, logits, strict=True)}
        else:
            chosen = dict(zip(rows, logits.argmax(-1).tolist(), strict=True))
        ended |= {row for row in rows if chosen[row] in stop}
        going = [place for place, row in enumerate(rows) if row not in ended]
        for place in going:
            written[rows[place]].append(chosen[rows[place]])
            tell(rows[place], chosen[rows[place]])
        if not going:
            break
        if 4 * len(going) <= 3 * len(rows):  # dropping rows copies the cache, so it waits for a quarter of them
            cache.select(unread.new_tensor(going))
            rows = [rows[place] for place in going]
        unread = unread.new_tensor([[chosen[row]] for row in rows])
    return written


def _sample(logits: Tensor, top_k: int | None, top_p: float, draw: Tensor) -> int:
    ranked, tokens = logits.sort(descending=True, stable=True)
    shares = ranked[:top_k].double().softmax(0)
    shares = shares[: max(1, int((shares.cumsum(0) - shares < top_p).sum()))]
    return int(tokens[(shares.cumsum(0) < draw * shares.sum()).sum()])
