"""This probe shows how evenly a mixture of experts (MoE) spreads its tokens over the experts."""

import torch
from torch import Tensor

from functrain.errors import InputError
from functrain.losses import Aux, Batch
from functrain.losses._balance import choices
from functrain.losses._objectives import routed
from functrain.models import Model
from functrain.probes._basic import probe
from functrain.random import Key
from functrain.train import Probe, View
from functrain.train._state import Metrics
from functrain.tree import Params


def expert_load(model: Model) -> Probe:
    """Report the share of the targets that each expert gets, as `load/BLOCK/EXPERT`. It costs one forward pass.

    `load/highest` is the largest of them divided by an even share, and `load/balance_loss` is the load-balancing loss.
    """
    if not model.routers:
        raise InputError("expert_load needs a model with experts, and this one has none.")

    def load_objective(params: Params, batch: Batch, key: Key | None) -> tuple[Tensor, Tensor, Aux]:
        _, routes, balance_loss = routed(model, params, batch, key)
        weights = batch["weights"].to(balance_loss)
        loads = {router: (choices(model, route) * weights[..., None]).sum((0, 1)) for router, route in routes.items()}
        return balance_loss, weights.sum(), Aux(loads)

    def measure(view: View) -> Metrics:
        balance_loss, shares_by_router = view.means_of(load_objective)
        imbalances = [shares.max() / shares.mean() for shares in shares_by_router.values()]
        metrics = {"load/highest": torch.stack(imbalances).max(), "load/balance_loss": balance_loss}
        for router, shares in shares_by_router.items():
            block = ".".join(router.split(".")[:2])
            for expert, share in enumerate(shares):
                metrics[f"load/{block}/{expert}"] = share
        return metrics

    return probe(measure)
