"""The refit of the head, once the residual stream is narrower."""

import torch
from torch import Tensor

from functrain import parallel
from functrain._runtime.kernels import matmul
from functrain.models import Model
from functrain.models._decoder.model import as_decoder
from functrain.passes._solver import refitted
from functrain.passes._statistics import Statistics
from functrain.passes._streams import Streams
from functrain.tree import Params

_LOGITS_AT_ONCE = 1 << 24


def refitted_head(model: Model, original: Params, params: Params, kept: Tensor, streams: Streams) -> Params:
    """Return the leaves that bring the compressed model's logits nearest to the original's.

    `kept` has the places of the residual dimensions that remain.
    """
    config = as_decoder(model, "Refitting the head after a cut").config
    head = model.overlays.computed(original, model.head_name)
    statistics = Statistics("head", gram=True)
    curvature = _SoftmaxCurvature(head)
    for original_features, features, held in streams.head_inputs(model, params):
        statistics.add(features, original_features, held=held)
        if config.tied:
            curvature.add(original_features[held])
    statistics.sum_over_ranks()

    if not config.tied:
        # The fit is a linear map from the compressed model's features to the original's. It starts as the map that
        # copies each kept dimension to its original index.
        selection = torch.eye(head.shape[1], dtype=head.dtype, device=head.device)[:, kept]
        mapping, _ = refitted(statistics, selection, [len(selection)], None)
        return {"head.weight": matmul(head, mapping)}
    if not config.gains:
        return {}
    # A tied head is also the embedding, so only the last norm's weight is free.
    factors = _norm_factors(statistics, curvature.total().double()[kept], kept)
    return {"final_norm.weight": params["final_norm.weight"] * factors.to(head.dtype)}


class _SoftmaxCurvature:
    """This sums, over tokens, the Hessian of the KL divergence with respect to the head's inputs.

    For the head W and a token's probabilities p, that Hessian is `W.T @ (diag(p) - outer(p, p)) @ W`.
    """

    def __init__(self, head: Tensor) -> None:
        self._head = head
        self._probabilities = head.new_zeros(len(head))
        self._mean_products = head.new_zeros(head.shape[1], head.shape[1])

    def add(self, features: Tensor) -> None:
        for rows in features.split(max(1, _LOGITS_AT_ONCE // len(self._head))):
            probabilities = matmul(rows, self._head.T).softmax(1)
            means = matmul(probabilities, self._head)
            self._probabilities = self._probabilities + probabilities.sum(0)
            self._mean_products = self._mean_products + means.T @ means

    def total(self) -> Tensor:
        probabilities, mean_products = parallel.total((self._probabilities, self._mean_products))
        hessian: Tensor = matmul(self._head.T * probabilities, self._head) - mean_products
        return hessian


def _norm_factors(statistics: Statistics, metric: Tensor, kept: Tensor) -> Tensor:
    """Return the factor for each feature that minimizes their error under `metric`, with a small ridge towards 1."""
    assert statistics.gram is not None and statistics.cross is not None
    system = metric[:, kept] * statistics.gram
    target = (metric * statistics.cross.T).sum(1)
    ridge = (1e-4 * system.diagonal().median()).clamp(min=1e-30)
    factors: Tensor = torch.linalg.solve(system.diagonal_scatter(system.diagonal() + ridge), target + ridge)
    return factors
