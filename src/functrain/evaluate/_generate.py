"""Greedy, sampled or beam-searched continuations, many prompts at a time."""

import math
from collections.abc import Callable, Collection, Sequence
from functools import partial
from itertools import groupby

import torch
from torch import Tensor

from functrain import parallel, quant, random
from functrain._runtime.paged import is_paged, resident
from functrain.errors import InputError
from functrain.evaluate._beams import Reader, beam_search
from functrain.models import Cache, Model
from functrain.random import Key
from functrain.tree import Params

RESIDENT = 1 << 30  # bytes, on a CPU


@torch.no_grad()
def generate(
    model: Model,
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
    """Return the tokens that follow each prompt, up to and without the first in `stop`.

    Temperature 0 takes the likeliest token, or with `beams` the sequence with the highest mean log-probability that the
    search finds. Prompts of like length run `batch_size` at a time, which changes only rounding. `on_token` gets a
    prompt's place and each of its tokens as it is chosen, or under `beams` once the search has ended.

    An answer has from `min_new_tokens` to `max_new_tokens` tokens. Sampling is among the `top_k` likeliest, and of
    those the fewest that together have the probability `top_p`. `on_done()` is called for each finished answer.
    """
    _require_room(model, prompts, max_new_tokens)
    if beams > 1 and temperature:
        raise InputError("Beam search does not sample. Give beams or a temperature, not both.")
    device = model.placed_like(params).device
    params = for_writing(model, params)
    stop = sorted({token for token in stop if token < model.vocab})
    root = random.key(key, device)

    def sample(places: list[int], row: int, position: int, logits: Tensor) -> int:
        draw = random.uniform(random.fold_in(random.fold_in(root, places[row]), position))
        return _sample(logits / temperature, top_k, top_p, draw)

    def tell(places: list[int], row: int, token: int) -> None:
        if on_token:
            on_token(places[row], token)

    answers: dict[int, list[int]] = {}
    for places in _batches_of_this_rank(prompts, batch_size, model.pads_prompts, parallel.is_sharded(params)):
        tokens, padding = _left_padded([prompts[place] for place in places], device)
        cache = Cache(padding, tokens.shape[1] + max_new_tokens)
        read = partial(model.extend, params, cache=cache)
        if beams > 1:
            rows = beam_search(read, cache, tokens, stop, min_new_tokens, max_new_tokens, beams)
        else:
            sampler = partial(sample, places) if temperature else None
            rows = _token_by_token(
                read, cache, tokens, stop, min_new_tokens, max_new_tokens, sampler, partial(tell, places)
            )
        for row, (place, answer) in enumerate(zip(places, rows, strict=True)):
            if beams > 1:
                for token in answer:
                    tell(places, row, token)
            answers[place] = answer
            on_done()
    for of_rank in parallel.from_each(answers):
        answers = answers | of_rank
    return [answers[place] for place in range(len(prompts))]


def for_writing(model: Model, params: Params, room: float = math.inf) -> Params:
    """Return the params ready for generation, with their weights rounded once and for all.

    Generating each token reads every weight. So paged weights are loaded into memory, as many as there is `room` for.
    """
    params = quant.rounded(model, params)
    if not is_paged(params) or model.overlaid(params):
        return params
    device = model.placed_like(params).device
    room = torch.cuda.mem_get_info(device)[0] / 2 if device.type == "cuda" else min(room, RESIDENT)
    return resident(params, room, {f"{name}.weight" for name in model.narrowable}, getattr(model, "dtype", None))


def _batches_of_this_rank(
    prompts: Sequence[Sequence[int]], batch_size: int, may_pad: bool, is_sharded: bool
) -> list[list[int]]:
    """Return the places of the prompts in batches of like length, the longest first."""
    order = sorted(range(len(prompts)), key=lambda place: -len(prompts[place]))
    batches = []
    for _, alike in groupby(order, key=lambda place: may_pad or len(prompts[place])):
        places = list(alike)
        batches += [places[start : start + batch_size] for start in range(0, len(places), batch_size)]
    # With sharded params, the ranks gather each block together and must run equally many steps. So they all answer the
    # same prompts.
    return batches if is_sharded else batches[parallel.rank() :: parallel.size()]


def _left_padded(prompts: Sequence[Sequence[int]], device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the prompts as one tensor, and how much padding comes before each."""
    longest = max(len(prompt) for prompt in prompts)
    padding = [longest - len(prompt) for prompt in prompts]
    tokens = [[0] * count + list(prompt) for count, prompt in zip(padding, prompts, strict=True)]
    return torch.tensor(tokens).to(device), torch.tensor(padding, device=device)


def _require_room(model: Model, prompts: Sequence[Sequence[int]], max_new_tokens: int) -> None:
    for prompt in prompts:
        if isinstance(prompt, int):
            raise InputError("generate takes a list of prompts. Put a single one in a list of its own.")
        if not len(prompt):
            raise InputError("The prompt is empty. Give at least one token, such as the tokenizer's EOS.")
        if max(prompt) >= model.vocab:
            raise InputError(f"The prompt has token id {max(prompt)}, beyond the model's vocabulary of {model.vocab}.")
        if model.positions and len(prompt) + max_new_tokens - 1 > model.positions:
            raise InputError(
                f"A prompt of {len(prompt)} tokens and {max_new_tokens} new ones do not fit in the model's "
                f"{model.positions} positions. Shorten the prompt, or ask for fewer tokens."
            )


def _token_by_token(
    read: Reader,
    cache: Cache,
    unread: Tensor,
    stop: list[int],
    min_new_tokens: int,
    max_new_tokens: int,
    sample: Callable[[int, int, Tensor], int] | None,
    tell: Callable[[int, int], None],
) -> list[list[int]]:
    """Return each row's answer. `sample` gets a row, a position and its logits. Without it the likeliest token wins."""
    answers: list[list[int]] = [[] for _ in unread]
    rows_in_cache = list(range(len(unread)))
    ended: set[int] = set()
    for position in range(max_new_tokens):
        logits = read(unread)
        if position < min_new_tokens:
            logits[:, stop] = -torch.inf
        if sample:
            tokens = [sample(row, position, scores) for row, scores in zip(rows_in_cache, logits, strict=True)]
        else:
            tokens = logits.argmax(-1).tolist()

        going = []
        for place, (row, token) in enumerate(zip(rows_in_cache, tokens, strict=True)):
            if token in stop:
                ended.add(row)
            if row not in ended:
                going.append(place)
                answers[row].append(token)
                tell(row, token)
        if not going:
            break
        # Dropping rows copies the cache, so finished rows are dropped only once they make up a quarter of it.
        if 4 * len(going) <= 3 * len(rows_in_cache):
            cache.select(unread.new_tensor(going))
            rows_in_cache = [rows_in_cache[place] for place in going]
            tokens = [tokens[place] for place in going]
        unread = unread.new_tensor(tokens)[:, None]
    return answers


def _sample(logits: Tensor, top_k: int | None, top_p: float, draw: Tensor) -> int:
    """Return the token at the uniform `draw` in the cumulative distribution of the candidates."""
    ranked, tokens = logits.sort(descending=True, stable=True)
    probabilities = ranked[:top_k].double().softmax(0)
    mass_before = probabilities.cumsum(0) - probabilities
    candidates = probabilities[: max(1, int((mass_before < top_p).sum()))]
    return int(tokens[(candidates.cumsum(0) < draw * candidates.sum()).sum()])
