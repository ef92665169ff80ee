"""The backward pass behind Fisher information, whose labels are drawn from the model itself."""

from collections.abc import Callable

import torch
from torch import Tensor

from functrain import parallel, random
from functrain._runtime.kernels import at_least_fp32, matmul
from functrain.losses import Batch
from functrain.models._head import CurvedHead, Head, logits_of
from functrain.parallel._together import in_turns
from functrain.progress import bar
from functrain.random import Key

_LOGITS_AT_ONCE = 1 << 24


def backward_on_sampled_labels(features: Tensor, head: Head, batch: Batch, key: Key) -> tuple[Tensor, Tensor]:
    """Draw a label for each token, and run the backward pass of its cross-entropy from the head's inputs `features`.

    It returns the gradient at the features, and for each token the expected squared norm of the gradient at its logits.
    If the `head` is None, the features are the logits.
    """
    draws = random.uniform(key, features.shape[:2]).to(features.device).flatten()
    weights = batch["weights"].to(features.device)
    matrix = head.weight if isinstance(head, CurvedHead) else head
    rows_at_once = max(1, _LOGITS_AT_ONCE // (features.shape[-1] if matrix is None else len(matrix)))
    feature_grads, logit_squares = [], []
    with torch.no_grad():
        all_rows = at_least_fp32(features).flatten(0, 1)
        for rows, row_draws in zip(all_rows.split(rows_at_once), draws.split(rows_at_once), strict=True):
            logits = matmul(rows, head.T) if isinstance(head, Tensor) else logits_of(rows, head)
            probabilities = logits.softmax(1)
            labels = random.choice(probabilities, row_draws)
            if isinstance(head, Tensor):
                feature_grads.append(matmul(probabilities, head) - head[labels])
            else:
                grads = probabilities.scatter_add(1, labels[:, None], -rows.new_ones(len(rows), 1))
                feature_grads.append(grads if head is None else matmul(grads * head.slopes(logits), head.weight))
            logit_squares.append(1 - probabilities.norm(dim=1).square())
    grad = torch.cat(feature_grads).view(features.shape)
    grad *= weights.to(grad)[..., None]
    features.backward(grad.to(features.dtype))
    return grad, torch.cat(logit_squares).view_as(weights) * weights


def sum_over_batches(
    measure: Callable[[int], dict[str, Tensor]], batches: int, label: str, progress: bool
) -> dict[str, Tensor]:
    """Return the sums of `measure(index)` over the indices of all batches, which the ranks share out."""
    sums: dict[str, Tensor] = {}
    # All ranks must run equally many batches. A rank that has run out repeats one, whose result is discarded.
    turns = list(in_turns(range(batches), in_step=True))
    with bar(label, len(turns), visible=progress) as advance:
        for index, counts in turns:
            for name, value in measure(index).items():
                sums[name] = sums.get(name, 0) + value * counts
            advance()
    totals: dict[str, Tensor] = parallel.total(sums)
    return totals
