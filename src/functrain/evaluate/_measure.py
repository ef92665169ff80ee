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
    """`loss`, the mean over all targets, with `perplexity`, `tokens` (the targets) and `windows` (the rows)."""
    objective, sums = next_token(model), torch.zeros(3, dtype=torch.float64)
    with kept_heap(params):
        for batch, counts in in_turns(batches, in_step=parallel.is_sharded(params)):
            loss, weight = objective(params, batch)
            sums += sums.new_tensor([float(loss), float(weight), len(batch["inputs"])]) if counts else 0
    total, tokens, windows = parallel.total(sums).tolist()
    if not tokens:
        raise InputError("The evaluation data has no targets. Check its labels.")
    mean = torch.tensor(total / tokens, dtype=torch.float64)  # its `exp` overflows to inf, where `math.exp` raises
    return {"perplexity": float(mean.exp()), "loss": float(mean), "tokens": round(tokens), "windows": int(windows)}


def latency(model: LanguageModel, params: Params, batch: Batch, repeats: int = 3) -> float:
    """The median seconds that scoring one batch takes, after a first pass to warm up. It is timed `repeats` times."""
    seconds = []
    with kept_heap(params):
        for _ in range(repeats + 1):
            start = time.perf_counter() - Paged.seconds
            perplexity(model, params, [batch])
            seconds.append(time.perf_counter() - Paged.seconds - start)
    return statistics.median(seconds[1:])
