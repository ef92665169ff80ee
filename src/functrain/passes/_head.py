"""The refit of the head, once the residual stream is narrower."""

import torch
from torch import Tensor

from functrain import parallel
from functrain._runtime.kernels import matmul
from functrain.models import Decoder
from functrain.passes._solver import refitted
from functrain.passes._statistics import Statistics
from functrain.passes._streams import Streams
from functrain.tree import Params

_LOGITS_AT_ONCE = 1 << 24


def refitted_head(model: Decoder, source: Params, params: Params, kept: Tensor, streams: Streams) -> Params:
    """The leaves that bring our logits nearest to the source's. `kept` has the places of our residual dimensions."""
    head, seen = (
        model.overlays.computed(source, model.config.head_name),
        Statistics("head", gram=True),
    )
    shares, means = head.new_zeros(len(head)), head.new_zeros(head.shape[1], head.shape[1])
    for theirs, ours, held in streams.ends(model, params):
        seen.add(ours, theirs, held=held)
        for rows in theirs[held].split(max(1, _LOGITS_AT_ONCE // len(head))) if model.config.tied else ():
            chances = matmul(rows, head.T).softmax(1)
            mean = matmul(chances, head)
            shares, means = shares + chances.sum(0), means + mean.T @ mean
    seen.sum_over_ranks()
    assert seen.gram is not None and seen.cross is not None
    if not model.config.tied:  # a map from our features to the source's, which starts as their selection
        start = torch.eye(head.shape[1], dtype=head.dtype, device=head.device)[:, kept]
        return {"head.weight": matmul(head, refitted(seen, start, [len(start)], None)[0])}
    if not model.config.gains:
        return {}
    # A tied head has only the last gain to fit. To second order, KL weighs the features' error by softmax's Hessian.
    shares, means = parallel.total((shares, means))
    metric = (matmul(head.T * shares, head) - means).double()[kept]
    system, goal = metric[:, kept] * seen.gram, (metric * seen.cross.T).sum(1)
    ridge = (1e-4 * system.diagonal().median()).clamp(min=1e-30)
    factors = torch.linalg.solve(system.diagonal_scatter(system.diagonal() + ridge), goal + ridge)
    return {"final_norm.weight": params["final_norm.weight"] * factors.to(head.dtype)}
