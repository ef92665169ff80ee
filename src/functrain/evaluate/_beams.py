"""This beam search follows transformers' default rules: a length penalty of 1, and no early stopping."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from functrain.models import Cache

Reader: TypeAlias = Callable[[Tensor], Tensor]
"""A reader adds tokens to the cache, and returns the logits of the next token."""


class _Beam(NamedTuple):
    score: float
    """This is the sum of the tokens' log-probabilities, or their mean once the beam has finished."""
    tokens: list[int]
    parent_row: int
    """This row of the cache holds the beam without its last token."""


def beam_search(
    read: Reader, cache: Cache, prompts: Tensor, stop: list[int], min_new_tokens: int, max_new_tokens: int, width: int
) -> list[list[int]]:
    """Return the best continuation of each row of `prompts`, without its stop token, keeping `width` beams for each.

    The cache has one row for each running beam, with those of one prompt side by side. A prompt whose search is over
    leaves the cache.
    """
    running = {prompt: [_Beam(0.0, [], prompt)] for prompt in range(len(prompts))}
    finished: list[list[_Beam]] = [[] for _ in prompts]
    # With this many candidates, `width` of them go on even if every beam ends with every stop token.
    candidate_count = (1 + len(stop)) * width
    unread = prompts

    for length in range(1, max_new_tokens + 1):
        is_last = length == max_new_tokens
        log_probs = read(unread).float().log_softmax(-1)
        if length <= min_new_tokens:
            log_probs[:, stop] = -torch.inf

        old_beam_counts = [len(beams) for beams in running.values()]
        first_row = 0
        for prompt, beams in list(running.items()):
            candidates = _best_extensions(beams, log_probs, first_row, candidate_count)
            first_row += len(beams)
            ending = [beam for beam in candidates[:width] if is_last or beam.tokens[-1] in stop]
            finished[prompt] = _best_finished(finished[prompt], ending, width)
            running[prompt] = [beam for beam in candidates if beam.tokens[-1] not in stop][:width]
            if _is_over(running[prompt], finished[prompt], width):
                del running[prompt]
        if is_last or not running:
            break

        all_beams = [beam for beams in running.values() for beam in beams]
        parent_rows = prompts.new_tensor([beam.parent_row for beam in all_beams])
        if old_beam_counts == [len(beams) for beams in running.values()]:
            # Every row keeps its prompt, so only the generated tokens need to be copied.
            cache.reorder(parent_rows, since=prompts.shape[1])
        else:
            cache.select(parent_rows)
        unread = prompts.new_tensor([beam.tokens[-1:] for beam in all_beams])

    best_tokens = [beams[0].tokens if beams else [] for beams in finished]
    return [[token for token in tokens if token not in stop] for tokens in best_tokens]


def _best_extensions(beams: list[_Beam], log_probs: Tensor, first_row: int, count: int) -> list[_Beam]:
    """Return the `count` best ways to add a token to one prompt's beams, the best first.

    The beams' rows in `log_probs` and in the cache start at `first_row`.
    """
    vocab = log_probs.shape[1]
    scores_so_far = log_probs.new_tensor([beam.score for beam in beams])
    scores = log_probs[first_row : first_row + len(beams)] + scores_so_far[:, None]
    best = scores.flatten().topk(min(count, scores.numel()))

    extensions = []
    for score, flat_index in zip(best.values.tolist(), best.indices.tolist(), strict=True):
        parent, token = divmod(flat_index, vocab)
        extensions.append(_Beam(score, [*beams[parent].tokens, token], first_row + parent))
    return extensions


def _best_finished(finished: list[_Beam], ending: list[_Beam], width: int) -> list[_Beam]:
    """Add the beams that end now to those that have finished, and keep the `width` best, the best first."""
    newly_finished = [beam._replace(score=beam.score / len(beam.tokens)) for beam in ending]
    return sorted(finished + newly_finished, key=lambda beam: -beam.score)[:width]


def _is_over(running: list[_Beam], finished: list[_Beam], width: int) -> bool:
    """A prompt's search is over once its best running beam, if it ended now, would displace no finished one."""
    if not running:
        return True
    best = running[0]
    return len(finished) == width and best.score / len(best.tokens) <= finished[-1].score
