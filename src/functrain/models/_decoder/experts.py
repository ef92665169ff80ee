"""Routing, and a MoE layer's experts as dense MLPs. A matrix stacks the rows of all experts, in their order."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from functrain.autodiff import transforms_active
from functrain.errors import InputError
from functrain.models._decoder.config import Mixture
from functrain.models._overlay import Overlays
from functrain.tree import Params


def probabilities(router: Tensor, x: Tensor) -> Tensor:
    """Return each expert's probability, in at least fp32.

    An expert whose row of the router is all zeros gets probability zero. Masking an expert therefore gives the same
    result as removing it.
    """
    exact = torch.promote_types(x.dtype, torch.float32)
    return (x.to(exact) @ router.to(exact).T).masked_fill(~router.any(1), -torch.inf).softmax(-1)


def gates(mixture: Mixture, probabilities: Tensor) -> Tensor:
    """Return what each expert's output is multiplied by, which is zero for all but the chosen."""
    require_enough(mixture, probabilities.shape[-1])
    top, places = probabilities.topk(mixture.chosen)
    if mixture.renormalize:
        top = top / top.sum(-1, keepdim=True)
    return torch.zeros_like(probabilities).scatter(-1, places, top)


def require_enough(mixture: Mixture, experts: int) -> None:
    if experts < mixture.chosen:
        raise InputError(
            f"A token is sent to {mixture.chosen} experts, so {experts} are too few. "
            f"Keep from {mixture.chosen} to {mixture.experts}."
        )


def stacked_dims(overlays: Overlays, names: Sequence[str], leaves: Mapping[str, Tensor]) -> dict[str, int | None]:
    """Return the dimension along which each leaf of these matrices stacks the experts, or None if they share it."""
    dims: dict[str, int | None] = {f"{name}.{leaf}": 0 for name in names for leaf in ("weight", "bias")}
    for name in names:
        for overlay in overlays.of(name):
            for leaf, pattern in overlay.axes.items():
                axes = pattern.split()
                dims[f"{name}.{leaf}"] = axes.index("out") if "out" in axes else None
    return {name: dim for name, dim in dims.items() if name in leaves}


def apart(overlays: Overlays, names: Sequence[str], leaves: Mapping[str, Tensor], count: int) -> list[Params]:
    """Return the leaves of these matrices for each of `count` experts, as views."""
    by_expert: list[Params] = [{} for _ in range(count)]
    for name, dim in stacked_dims(overlays, names, leaves).items():
        parts = [leaves[name]] * count if dim is None else leaves[name].chunk(count, dim)
        for expert_leaves, part in zip(by_expert, parts, strict=True):
            expert_leaves[name] = part
    return by_expert


def tokens_of(gates: Tensor) -> Sequence[Tensor]:
    """Return, for each expert, the places of the rows that are sent to it."""
    sent = gates.T != 0
    return sent.nonzero()[:, 1].split(sent.sum(1).tolist())  # type: ignore[no-any-return]


def mixed(expert: Callable[[int, Tensor], Tensor], gates: Tensor, x: Tensor) -> Tensor:
    """Return the gated sum of `expert(number, rows)` over the experts, for (tokens, width) `x`, in the gates' type."""
    # Under `torch.func` transforms and on the meta device, shapes cannot depend on values. So every expert runs on
    # every token.
    if transforms_active() or x.is_meta:
        return sum((gate[:, None] * expert(number, x) for number, gate in enumerate(gates.T)), torch.zeros_like(x))
    total = torch.zeros_like(x, dtype=gates.dtype)
    for number, (gate, places) in enumerate(zip(gates.T, tokens_of(gates), strict=True)):
        if len(places):
            total.index_add_(0, places, gate[places, None] * expert(number, x.index_select(0, places)))
    return total
