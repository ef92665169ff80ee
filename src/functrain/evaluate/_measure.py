"""How well and how fast a model predicts."""

import statistics
import time
from collections.abc import Iterable

import torch

from functrain import tree
from functrain.errors import InputError
from functrain.losses import Batch, next_token
from functrain.models import LanguageModel
from functrain.tree import Params


@torch.no_grad()
def perplexity(model: LanguageModel, params: Params, batches: Iterable[Batch]) -> dict[str, float]:
    """`loss`, the mean over all targets, with `perplexity`, `tokens` (the targets) and `windows` (the rows)."""
    objective, device = next_token(model), tree.leaves(params)[0].device
    total, tokens, windows = 0.0, 0.0, 0
    for batch in batches:
        loss, weight = objective(params, {name: leaf.to(device) for name, leaf in batch.items()}, None)
        total, tokens, windows = total + float(loss), tokens + float(weight), windows + len(batch["inputs"])
    if not tokens:
        raise InputError("The evaluation data has no targets. Check its labels.")
    mean = torch.tensor(total / tokens, dtype=torch.float64)  # its `exp` overflows to inf, where `math.exp` raises
    return {"perplexity": float(mean.exp()), "loss": float(mean), "tokens": round(tokens), "windows": windows}


def latency(model: LanguageModel, params: Params, batch: Batch, repeats: int = 3) -> float:
    """The median seconds that scoring one batch takes, after a first pass to warm up."""
    seconds = []
    for _ in range(repeats + 1):
        start = time.perf_counter()
        perplexity(model, params, [batch])
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[1:])
