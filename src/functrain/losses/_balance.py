"""The load-balancing loss of Switch Transformers (Fedus et al., 2022), and the loads that it is made of."""

import torch
from torch import Tensor

from functrain.models import Decoder
from functrain.tree import Params


def choices(model: Decoder, chances: Tensor) -> Tensor:
    """1 for each expert that a token is sent to, and else 0."""
    assert model.config.mixture
    return torch.zeros_like(chances).scatter(-1, chances.topk(model.config.mixture.chosen).indices, 1.0)


def balance_loss(model: Decoder, routes: Params, real: Tensor, weights: Tensor, segments: Tensor | None) -> Tensor:
    """E sum_e f_e P_e for each sequence, times its weight. Over its `real` tokens and all layers, f_e is how often
    expert e is chosen, and P_e its mean probability.

    For one sequence that is transformers' loss. Theirs pools a whole batch, and so changes with how that is split.
    """
    places = torch.zeros_like(real, dtype=torch.int64)
    if segments is not None:
        places = (segments != segments.roll(1, 1)).cumsum(1)
        places = places - places[:, :1]

    def by_sequence(x: Tensor) -> Tensor:
        return torch.zeros_like(x).scatter_add(1, places[..., None].expand_as(x), x * real[..., None])

    layers = torch.stack(list(routes.values()))
    chances, chosen = by_sequence(layers.mean(0)), by_sequence(choices(model, layers).mean(0))
    tokens, weight = by_sequence(torch.stack([torch.ones_like(weights), weights], -1).to(layers.dtype)).unbind(-1)
    return layers.shape[-1] * ((chances * chosen).sum(-1) / tokens.clamp(min=1) ** 2 * weight).sum()
