"""This is the load-balancing loss of Switch Transformers (Fedus et al., 2022), for mixtures of experts."""

import torch
from torch import Tensor

from functrain.models import Model
from functrain.tree import Params


def choices(model: Model, probabilities: Tensor) -> Tensor:
    """Turn a router's probabilities into 1 for each expert that a token is sent to, and 0 for the others."""
    chosen = probabilities.topk(model.experts_chosen).indices
    return torch.zeros_like(probabilities).scatter(-1, chosen, 1.0)


def balance_loss(model: Model, routes: Params, is_real: Tensor, weights: Tensor, segments: Tensor | None) -> Tensor:
    """Return the sum over sequences of E sum_e f_e P_e, each times the total weight of its targets.

    E is the number of experts, f_e is how often expert e is chosen, and P_e is its mean probability. Both means are
    over all layers and over the sequence's tokens, leaving out padding, where `is_real` is false. `routes` holds each
    router's probabilities, as (batch, time, experts).

    For one sequence this is transformers' loss. transformers pools the whole batch, so its loss changes with how the
    batch is split.
    """
    sequence_index = torch.zeros_like(is_real, dtype=torch.int64) if segments is None else _number_from_zero(segments)

    def sum_by_sequence(x: Tensor) -> Tensor:
        """Entry [row, n] of the result is the sum over the n-th sequence of that row, or zero if there is none."""
        return torch.zeros_like(x).scatter_add(1, sequence_index[..., None].expand_as(x), x * is_real[..., None])

    probabilities = torch.stack(list(routes.values()))  # (layers, batch, time, experts)
    experts = probabilities.shape[-1]
    probability_sums = sum_by_sequence(probabilities.mean(0))
    choice_counts = sum_by_sequence(choices(model, probabilities).mean(0))

    ones_and_weights = torch.stack([torch.ones_like(weights), weights], -1).to(probabilities.dtype)
    lengths, total_weights = sum_by_sequence(ones_and_weights).unbind(-1)
    imbalance = (probability_sums * choice_counts).sum(-1) / lengths.clamp(min=1) ** 2
    return experts * (imbalance * total_weights).sum()


def _number_from_zero(segments: Tensor) -> Tensor:
    """Relabel the segments of each row as 0, 1, 2 and so on, from left to right."""
    boundaries_so_far = (segments != segments.roll(1, 1)).cumsum(1)
    return boundaries_so_far - boundaries_so_far[:, :1]
