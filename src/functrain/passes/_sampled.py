"""The backward pass behind Fisher information, whose labels are drawn from the model itself."""

from collections.abc import Callable

import torch
from torch import Tensor

from functrain import parallel, random
from functrain._runtime.kernels import matmul
from functrain.losses import Batch
from functrain.losses._cross_entropy import at_least_fp32
from functrain.parallel._together import in_turns
from functrain.progress import bar
from functrain.random import Key

_LOGITS_AT_ONCE = 1 << 24


def backward_on_sampled_labels(features: Tensor, head: Tensor, batch: Batch, key: Key) -> tuple[Tensor, Tensor]:
    """From the head's inputs on. Returns the gradient there, and each token's squared gradient at the logits."""
    slopes, squares, rows = [], [], max(1, _LOGITS_AT_ONCE // len(head))
    draws, weights = (
        random.uniform(key, features.shape[:2]).to(features.device).flatten(),
        batch["weights"].to(head.device),
    )
    with torch.no_grad():
        for own, draw in zip(at_least_fp32(features).flatten(0, 1).split(rows), draws.split(rows), strict=True):
            chances = matmul(own, head.T).softmax(1)
            slopes.append(matmul(chances, head) - head[random.choice(chances, draw)])
            squares.append(1 - chances.norm(dim=1).square())
    slope = torch.cat(slopes).view(features.shape)
    slope *= weights.to(slope)[..., None]
    features.backward(slope.to(features.dtype))
    return slope, torch.cat(squares).view_as(weights) * weights


def summed(of_batch: Callable[[int], dict[str, Tensor]], batches: int, label: str, progress: bool) -> dict[str, Tensor]:
    """Over the places of the batches, which the ranks share out."""
    sums, turns = dict[str, Tensor](), list(in_turns(range(batches), in_step=True))
    with bar(label, len(turns), visible=progress) as advance:
        for place, counts in turns:
            sums |= {name: sums.get(name, 0) + value * counts for name, value in of_batch(place).items()}
            advance()
    found: dict[str, Tensor] = parallel.total(sums)
    return found
