"""Routing, and the experts of a mixture as dense MLPs. A matrix stacks the rows of all experts, in their order."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from functrain.autodiff import transforms_active
from functrain.errors import InputError
from functrain.models._decoder.config import Mixture
from functrain.models._overlay import Overlays
from functrain.tree import Params


def probabilities(router: Tensor, x: Tensor) -> Tensor:
    """Of each expert, in at least fp32. One whose row is all zeros is dead, so masking it is the same as slicing."""
    exact = torch.promote_types(x.dtype, torch.float32)
    return (x.to(exact) @ router.to(exact).T).masked_fill(~router.any(1), -torch.inf).softmax(-1)


def gates(mixture: Mixture, chances: Tensor) -> Tensor:
    """What each expert's output is multiplied by: zero for all but the chosen."""
    require_enough(mixture, chances.shape[-1])
    top, places = chances.topk(mixture.chosen)
    return torch.zeros_like(chances).scatter(
        -1, places, top / top.sum(-1, keepdim=True) if mixture.renormalize else top
    )


def require_enough(mixture: Mixture, experts: int) -> None:
    if experts < mixture.chosen:
        raise InputError(
            f"A token is sent to {mixture.chosen} experts, so {experts} are too few. "
            f"Keep from {mixture.chosen} to {mixture.experts}."
        )


def stacked_dims(overlays: Overlays, names: Sequence[str], leaves: Mapping[str, Tensor]) -> dict[str, int | None]:
    """For each leaf of these matrices, the dimension along which it stacks the experts; None if they share it."""
    found: dict[str, int | None] = {f"{name}.weight": 0 for name in names}
    for name in names:
        for leaf, pattern in (pair for overlay in overlays.of(name) for pair in overlay.axes.items()):
            found[f"{name}.{leaf}"] = pattern.split().index("out") if "out" in pattern.split() else None
    return {name: dim for name, dim in found.items() if name in leaves}


def apart(overlays: Overlays, names: Sequence[str], leaves: Mapping[str, Tensor], count: int) -> list[Params]:
    """The leaves of these matrices for each expert, as views."""
    dims = stacked_dims(overlays, names, leaves)
    parts = {k: [leaves[k]] * count if dim is None else leaves[k].chunk(count, dim) for k, dim in dims.items()}
    return [{name: own[expert] for name, own in parts.items()} for expert in range(count)]


def tokens_of(gates: Tensor) -> Sequence[Tensor]:
    """For each expert, the places of the rows that are sent to it."""
    sent = gates.T != 0
    return sent.nonzero()[:, 1].split(sent.sum(1).tolist())  # type: ignore[no-any-return]


def mixed(expert: Callable[[int, Tensor], Tensor], gates: Tensor, x: Tensor) -> Tensor:
    """The gated sum of `expert(number, rows)` over the experts, for (tokens, width) `x`, in the type of the gates."""
    if transforms_active() or x.is_meta:  # shapes cannot depend on values there, so every expert takes every token
        return sum((gate[:, None] * expert(number, x) for number, gate in enumerate(gates.T)), torch.zeros_like(x))
    total = torch.zeros_like(x, dtype=gates.dtype)
    for number, (gate, places) in enumerate(zip(gates.T, tokens_of(gates), strict=True)):
        if len(places):
            total.index_add_(0, places, gate[places, None] * expert(number, x.index_select(0, places)))
    return total
