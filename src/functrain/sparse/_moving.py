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
    """Return the state with these weight-level masks, in place of any that have their names.

    Wherever a mask changes, the weight and all state of its shape are set to zero, or to the fill that the state
    declares. So a weight that regrows starts afresh.
    """
    params = tree.named(state.params)
    for name, live in masks.items():
        if name not in params or live.shape != params[name].shape or live.dtype != torch.bool:
            raise InputError(f"The mask of {name!r} must be a boolean tensor in the shape of that parameter.")
    old_masks = masking.weights(state.masks)
    new_masks = {name: parallel.like(live, params[name]) for name, live in masks.items()}
    stays_live = {name: live & old_masks[name] if name in old_masks else live for name, live in new_masks.items()}

    def reset(owner: Owner, leaf: Tensor) -> Tensor:
        has_parameter_shape = owner.dims is None
        if owner.name in stays_live and has_parameter_shape:
            return owner.filled(leaf, stays_live[owner.name])
        return leaf

    # The masks are taken out first, since they too stand under the parameters' names.
    reset_state = rewritten(state._replace(masks={}), reset, donate=False)
    return reset_state._replace(masks={**state.masks, **new_masks})


def random_masks(params: Tree, sparsity: float, key: Key | int = 0, *, where: LeafChoice = matrices) -> Params:
    """Return a random mask for each leaf that `where` chooses. It removes exactly the share `sparsity`."""
    _require_share(sparsity)
    masks = {}
    for name, leaf in _maskable_leaves(params, where).items():
        draws = random.uniform(random.fold_in(random.key(key, leaf.device), name), leaf.shape)
        removed = smallest(draws, share_of(sparsity, leaf.numel()))
        masks[name] = parallel.like(~removed, leaf)
    return masks


def gradual_magnitude(
    sparsity: float, *, end: int, start: int = 0, every: int = 100, where: LeafChoice = matrices
) -> Edit:
    """Return the edit that masks the smallest weights of each leaf that `where` chooses.

    It does so once in `every` steps after `start`, and at `end`. With d the share of the way from `start` to `end`, the
    sparsity is then `sparsity` (1 - (1 - d)^3).
    """
    _require_share(sparsity)
    if not 0 <= start < end or every < 1:
        raise InputError(f"Pruning needs 0 <= start < end and every >= 1, and has {start}, {end} and {every}.")

    def is_due(step: int) -> bool:
        return step == end or (start < step < end and (step - start) % every == 0)

    def edit(state: TrainState) -> TrainState:
        way_left = 1 - (int(state.step) - start) / (end - start)
        sparsity_now = sparsity * (1 - way_left**3)

        def pruned(weight: Tensor, live: Tensor | bool) -> Tensor:
            # The weights that are masked already rank lowest, and so count toward the sparsity.
            magnitudes = torch.where(torch.as_tensor(live), weight.abs(), -1)
            return ~smallest(magnitudes, share_of(sparsity_now, weight.numel())) & live

        old_masks = masking.weights(state.masks)
        leaves = _maskable_leaves(state.params, where)
        masks = {name: parallel.on_whole(pruned, leaf, old_masks.get(name, True)) for name, leaf in leaves.items()}
        return with_masks(state, masks)

    return TimedEdit(is_due, edit)


def rigl(*, end: int, every: int = 100, drop: float = 0.3) -> Edit:
    """Return the edit that swaps some live weights of each masked leaf for others, once in `every` steps until `end`.

    The live weights of least magnitude are removed, and as many inactive weights with the largest gradient are regrown.
    The fraction that is swapped falls from `drop` to 0 on a cosine schedule.
    """
    _require_share(drop)
    if every < 1:
        raise InputError(f"every must be at least 1, not {every}.")

    def is_due(step: int) -> bool:
        # At the first step the edit only checks that it has what it needs, so that a mistake shows at once.
        return step == 1 or step % every == 0

    def edit(state: TrainState) -> TrainState:
        old_masks = masking.weights(state.masks)
        if "unmasked" not in state.probes or not old_masks:
            raise InputError('RigL needs masks, and probes={"unmasked": probes.unmasked_grads().every(every)}.')
        step = int(state.step)
        if step % every or step >= end:
            return state
        share = drop * (1 + math.cos(math.pi * step / end)) / 2

        def swapped(weight: Tensor, live: Tensor, grad: Tensor) -> Tensor:
            count = share_of(share, int(live.sum()))
            kept = live & ~smallest(torch.where(live, weight.abs(), torch.inf), count)
            grown = smallest(torch.where(kept, torch.inf, -grad.abs()), count)
            return kept | grown

        grads = tree.named(state.probes["unmasked"])
        leaves = _maskable_leaves(state.params, lambda name, _: name in old_masks and name in grads)
        masks = {name: parallel.on_whole(swapped, leaf, old_masks[name], grads[name]) for name, leaf in leaves.items()}
        return with_masks(state, masks)

    return TimedEdit(is_due, edit)


def _maskable_leaves(params: Tree, where: LeafChoice) -> Params:
    """Return the leaves that `where` chooses, without the routers, which stay dense."""
    return {name: leaf for name, leaf in tree.named(params).items() if where(name, leaf) and not is_router(name, leaf)}


def _require_share(share: float) -> None:
    if not 0 <= share < 1:
        raise InputError(f"A share of the weights must be at least 0 and below 1, not {share}.")
