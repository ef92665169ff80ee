"""How a mixture spreads its tokens."""

import torch
from torch import Tensor

from functrain.errors import InputError
from functrain.losses import Aux, Batch
from functrain.losses._balance import choices
from functrain.losses._objectives import routed
from functrain.models import Decoder
from functrain.probes._basic import probe
from functrain.random import Key
from functrain.train import Probe, View
from functrain.train._state import Metrics
from functrain.tree import Params


def expert_load(model: Decoder) -> Probe:
    """The share of the targets that each expert gets, as `load/BLOCK/EXPERT`. Costs one forward pass.

    `load/highest` is the largest of them over an even share, and `load/balance_loss` the load-balancing loss.
    """
    if not model.routers:
        raise InputError(f"expert_load needs a model with experts, and this {model.config.family} has none.")

    def loads(params: Params, batch: Batch, key: Key | None) -> tuple[Tensor, Tensor, Aux]:
        _, routes, loss = routed(model, params, batch, key)
        weights = batch["weights"].to(loss)
        found = {name: (choices(model, own) * weights[..., None]).sum((0, 1)) for name, own in routes.items()}
        return loss, weights.sum(), Aux(found)

    def measure(view: View) -> Metrics:
        loss, shares = view.means_of(loads)
        highest = torch.stack([own.max() / own.mean() for own in shares.values()]).max()
        each = {f"load/{k.removesuffix('.router')}/{e}": x for k, own in shares.items() for e, x in enumerate(own)}
        return {"load/highest": highest, "load/balance_loss": loss, **each}

    return probe(measure)
