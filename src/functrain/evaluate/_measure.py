"""How well and how fast a model predicts."""

import statistics
import time
from collections.abc import Iterable

import torch

from functrain import parallel
from functrain._runtime.heap import kept_heap
from functrain._runtime.paged import Paged
from functrain.errors import InputError
from functrain.losses import Batch, next_token
from functrain.models import LanguageModel
from functrain.parallel._together import in_turns
from functrain.tree import Params


@torch.no_grad()
def perplexity(model: LanguageModel, params: Params, batches: Iterable[Batch]) -> dict[str, float]:
    """Return the mean `loss` over all targets, its `perplexity`, and the numbers of targets and rows.

    The number of targets has the key `tokens`, and the number of rows has the key `windows`.
    """
    objective = next_token(model)
    sums = torch.zeros(3, dtype=torch.float64)
    with kept_heap(params):
        for batch, counts in in_turns(batches, in_step=parallel.is_sharded(params)):
            loss, weight = objective(params, batch)
            if counts:  # a rank that has run out of batches repeats one to stay in step
                sums += sums.new_tensor([float(loss), float(weight), len(batch["inputs"])])
    total, tokens, windows = parallel.total(sums).tolist()
    if not tokens:
        raise InputError("The evaluation data has no targets. Check its labels.")
    mean = torch.tensor(total / tokens, dtype=torch.float64)  # its `exp` overflows to inf, where `math.exp` raises
    return {"perplexity": float(mean.exp()), "loss": float(mean), "tokens": round(tokens), "windows": int(windows)}


def latency(model: LanguageModel, params: Params, batch: Batch, repeats: int = 3) -> float:
    """Return the median seconds that scoring one batch takes, of `repeats` timings after one to warm up."""
    seconds = []
    with kept_heap(params):
        for _ in range(repeats + 1):
            # The time that is spent reading paged weights does not count.
            start = time.perf_counter() - Paged.seconds
            perplexity(model, params, [batch])
            seconds.append(time.perf_counter() - Paged.seconds - start)
    return statistics.median(seconds[1:])
