"""Beam search, with the rules that transformers has by default: a length penalty of 1, and no early stopping."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from functrain.models import Cache

Reader: TypeAlias = Callable[[Tensor], Tensor]
"""Adds tokens to the cache, and gives the logits of the next."""


class _Beam(NamedTuple):
    score: float
    """The summed log-probability; once the beam has ended, the mean."""
    tokens: list[int]
    row: int
    """The row of the cache that it grew from."""


def beam_search(
    read: Reader, cache: Cache, unread: Tensor, stop: list[int], least: int, most: int, width: int
) -> list[list[int]]:
    running = {prompt: [_Beam(0.0, [], prompt)] for prompt in range(len(unread))}
    ended: list[list[_Beam]] = [[] for _ in unread]
    prompt_end = unread.shape[1]
    for length in range(1, most + 1):
        log_shares, first_row = read(unread).float().log_softmax(-1), 0
        if length <= least:
            log_shares[:, stop] = -torch.inf
        before = [len(beams) for beams in running.values()]
        for prompt, beams in list(running.items()):
            # Enough candidates that `width` of them go on, even if every beam ends in every way.
            grown = _grown(beams, log_shares[first_row:], first_row, (1 + len(stop)) * width)
            first_row += len(beams)
            ending = [beam for beam in grown[:width] if beam.tokens[-1] in stop or length == most]
            ended[prompt] += [beam._replace(score=beam.score / length) for beam in ending]
            ended[prompt] = sorted(ended[prompt], key=lambda beam: -beam.score)[:width]
            going = running[prompt] = [beam for beam in grown if beam.tokens[-1] not in stop][:width]
            if not going or (len(ended[prompt]) == width and going[0].score / length <= ended[prompt][-1].score):
                del running[prompt]
        if not running or length == most:
            break
        flat = [beam for beams in running.values() for beam in beams]
        rows = unread.new_tensor([beam.row for beam in flat])
        if before == [len(beams) for beams in running.values()]:
            cache.reorder(rows, since=prompt_end)
        else:
            cache.select(rows)
        unread = unread.new_tensor([beam.tokens[-1:] for beam in flat])
    return [[token for token in beams[0].tokens if token not in stop] if beams else [] for beams in ended]


def _grown(beams: list[_Beam], log_shares: Tensor, first_row: int, count: int) -> list[_Beam]:
    """The best extensions of one prompt's beams by one token, the best first."""
    totals = log_shares[: len(beams)] + log_shares.new_tensor([beam.score for beam in beams])[:, None]
    scores, places = totals.flatten().topk(min(count, totals.numel()))
    pairs = (divmod(place, totals.shape[1]) for place in places.tolist())
    return [
        _Beam(score, [*beams[source].tokens, token], first_row + source)
        for score, (source, token) in zip(scores.tolist(), pairs, strict=True)
    ]
