"""Masks that move during training: gradual magnitude pruning (Zhu and Gupta, 2017) and RigL (Evci et al., 2020)."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from functrain import masks as masking
from functrain import parallel, random, tree
from functrain.errors import InputError
from functrain.optim import matrices
from functrain.optim._partition import is_router
from functrain.optim._scaling import LeafChoice
from functrain.random import Key
from functrain.sparse._select import share_of, smallest
from functrain.train import Edit, TrainState
from functrain.train._edit import TimedEdit
from functrain.train._rewrite import Owner, rewritten
from functrain.tree import Params, Tree


def with_masks(state: TrainState, masks: Mapping[str, Tensor]) -> TrainState:
    """With these weight-level masks in place of those of their names.

    Wherever a mask changes, the weight and all state of its shape are set to zero, or to the fill that the state
    declares. So what regrows starts afresh.
    """
    named, old = tree.named(state.params), masking.weights(state.masks)
    for name, live in masks.items():
        if name not in named or live.shape != named[name].shape or live.dtype != torch.bool:
            raise InputError(f"The mask of {name!r} must be a boolean tensor in the shape of that parameter.")
    new = {name: parallel.like(live, named[name]) for name, live in masks.items()}
    steady = {name: live & old[name] if name in old else live for name, live in new.items()}

    def reset(owner: Owner, leaf: Tensor) -> Tensor:
        return owner.filled(leaf, steady[owner.name]) if owner.name in steady and owner.dims is None else leaf

    return rewritten(state._replace(masks={}), reset, donate=False)._replace(masks={**state.masks, **new})


def random_masks(params: Tree, sparsity: float, key: Key | int = 0, *, where: LeafChoice = matrices) -> Params:
    """For each leaf that `where` chooses, a mask without exactly the share `sparsity` of its weights."""
    _require_share(sparsity)
    chosen = _chosen(params, where)
    draws = (
        (name, random.uniform(random.fold_in(random.key(key, x.device), name), x.shape)) for name, x in chosen.items()
    )
    return {name: parallel.like(~smallest(x, share_of(sparsity, x.numel())), chosen[name]) for name, x in draws}


def gradual_magnitude(
    sparsity: float, *, end: int, start: int = 0, every: int = 100, where: LeafChoice = matrices
) -> Edit:
    """The edit that masks each chosen leaf's smallest weights, once in `every` steps after `start`, and at `end`.

    With d the share of the way from `start` to `end`, the sparsity is `sparsity` (1 - (1 - d)^3).
    """
    _require_share(sparsity)
    if not 0 <= start < end or every < 1:
        raise InputError(f"Pruning needs 0 <= start < end and every >= 1, and has {start}, {end} and {every}.")

    def edit(state: TrainState) -> TrainState:
        left = 1 - (int(state.step) - start) / (end - start)
        now, old = sparsity * (1 - left**3), masking.weights(state.masks)

        def pruned(x: Tensor, live: Tensor | bool) -> Tensor:
            return ~smallest(torch.where(torch.as_tensor(live), x.abs(), -1), share_of(now, x.numel())) & live

        chosen = _chosen(state.params, where)
        return with_masks(state, {k: parallel.on_whole(pruned, x, old.get(k, True)) for k, x in chosen.items()})

    return TimedEdit(lambda step: step == end or (start < step < end and (step - start) % every == 0), edit)


def rigl(*, end: int, every: int = 100, drop: float = 0.3) -> Edit:
    """The edit that, once in `every` steps until `end`, swaps some live weights of each masked leaf for others.

    The smallest go, and those with the largest gradient grow. Their share falls from `drop` to 0 on a cosine. The step
    needs `probes={"unmasked": probes.unmasked_grads().every(every)}`.
    """
    _require_share(drop)
    if every < 1:
        raise InputError(f"every must be at least 1, not {every}.")

    def edit(state: TrainState) -> TrainState:
        if "unmasked" not in state.probes or not masking.weights(state.masks):
            raise InputError('RigL needs masks, and probes={"unmasked": probes.unmasked_grads().every(every)}.')
        if (step := int(state.step)) % every or step >= end:
            return state
        share, grads = drop * (1 + math.cos(math.pi * step / end)) / 2, tree.named(state.probes["unmasked"])

        def swapped(x: Tensor, live: Tensor, grad: Tensor) -> Tensor:
            count = share_of(share, int(live.sum()))
            kept = live & ~smallest(torch.where(live, x.abs(), torch.inf), count)
            return kept | smallest(torch.where(kept, torch.inf, -grad.abs()), count)

        old = masking.weights(state.masks)
        moving = _chosen(state.params, lambda name, _: name in old and name in grads)
        return with_masks(state, {k: parallel.on_whole(swapped, x, old[k], grads[k]) for k, x in moving.items()})

    return TimedEdit(lambda step: step == 1 or step % every == 0, edit)  # the first step checks what it needs


def _chosen(params: Tree, where: LeafChoice) -> Params:
    """Routers stay dense."""
    return {name: x for name, x in tree.named(params).items() if where(name, x) and not is_router(name)}


def _require_share(share: float) -> None:
    if not 0 <= share < 1:
        raise InputError(f"A share of the weights must be at least 0 and below 1, not {share}.")
