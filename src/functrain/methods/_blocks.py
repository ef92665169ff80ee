"""This module chooses which whole blocks to remove, and removes them."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import replace

from torch import Tensor

from functrain.errors import InputError
from functrain.masks import weights
from functrain.methods._goal import Cuttable, cuttable
from functrain.models import Bundle, Decoder, ModuleLM
from functrain.models._protocol import renumbered
from functrain.models._wrapped import depth, settings
from functrain.quant._format import with_overlays
from functrain.tree import Params


def can_any_block_go(model: Cuttable) -> bool:
    """Tell whether the blocks are all of one kind, so that any of them can take another's place."""
    if isinstance(model, Decoder):
        return len(set(model.config.pattern)) <= 1
    is_uniform = model.is_stock and len(model.blocks) > 1 and len(set(depth.kinds(model))) == 1
    return is_uniform and not depth.removal_obstacle(model, (0,))


def weakest_blocks(model: Cuttable, scores: Tensor, layers: int) -> list[int]:
    """Return the blocks to remove so that `layers` stay, among the choices that the model's config can describe."""
    count = len(scores)
    if layers == count:
        return []
    if isinstance(model, Decoder):
        return _weakest([model.config.layer(index) for index in range(count)], [None] * count, scores.tolist(), layers)

    kinds = depth.kinds(model)
    in_one_pattern: list[Hashable] = [None] * count
    is_free = model.is_stock and not settings.has_period(model)
    for forms in [depth.forms(model), in_one_pattern] if is_free else [in_one_pattern]:
        if removed := _weakest_that_can_go(model, kinds, forms, scores.tolist(), layers):
            return removed
    last = tuple(range(layers, count))
    if obstacle := depth.removal_obstacle(model, last):
        raise InputError(f"{model} cannot be cut to {layers} of its {count} blocks: {obstacle}.")
    return list(last)


def _weakest_that_can_go(
    model: ModuleLM, kinds: Sequence[Hashable], forms: Sequence[Hashable], scores: list[float], layers: int
) -> list[int]:
    """Choose blocks until a trial accepts them, and spare each that fails alone. The list is empty if none is accepted.

    A block may have to stay because later ones read its keys and values, for example.
    """
    prohibitive = 1 + 2 * sum(scores)
    spared: set[int] = set()
    while True:
        raised = [score + prohibitive * (index in spared) for index, score in enumerate(scores)]
        removed = sorted(_weakest(kinds, forms, raised, layers))
        if spared.intersection(removed):
            return []
        if not depth.removal_obstacle(model, tuple(removed)):
            return removed
        needed = {index for index in removed if depth.removal_obstacle(model, (index,))}
        if not needed:
            return []
        spared |= needed


def _weakest(kinds: Sequence[Hashable], forms: Sequence[Hashable], scores: list[float], layers: int) -> list[int]:
    """Return the blocks with the lowest scores to remove, so that `layers` stay.

    Blocks may differ in kind, such as sliding and full attention. Among the blocks of each form, the shallower model
    has the start of the same pattern of kinds. So a block can stay only if that pattern has its kind at its new place.
    """
    count = len(scores)
    if len(set(kinds)) == 1:
        return sorted(range(count), key=scores.__getitem__)[: count - layers]

    best: dict[int, tuple[float, list[int]]] = {0: (0.0, [])}
    for form in dict.fromkeys(forms):
        of_form = _best_by_count([index for index in range(count) if forms[index] == form], kinds, scores)
        joined: dict[int, tuple[float, list[int]]] = {}
        for total, kept in best.values():
            for more_total, more in of_form.values():
                size = len(kept) + len(more)
                joined[size] = max(joined.get(size, (-math.inf, [])), (total + more_total, kept + more))
        best = joined
    _, kept = best[layers]
    return [index for index in range(count) if index not in kept]


def _best_by_count(
    blocks: Sequence[int], kinds: Sequence[Hashable], scores: Sequence[float]
) -> dict[int, tuple[float, list[int]]]:
    """Return, for each number of `blocks` that keep their pattern's start, the highest total score and those blocks."""
    best: dict[int, tuple[float, list[int]]] = {0: (0.0, [])}
    for index in blocks:
        for count, (total, kept) in list(best.items()):
            if kinds[blocks[count]] == kinds[index]:
                best[count + 1] = max(best.get(count + 1, (-math.inf, [])), (total + scores[index], [*kept, index]))
    return best


def without_blocks(bundle: Bundle, removed: Sequence[int]) -> Bundle:
    """Return the model without the `removed` blocks. The later ones move up."""
    model = cuttable(bundle.model)

    def of_staying(tree: Params) -> Params:
        if removed and isinstance(model, ModuleLM):
            tree = depth.without_parts_of_blocks(model, removed, bundle.params, tree)
        return renumbered(model, removed, tree)

    params = of_staying(bundle.params)
    smaller = (replace(model, skipped=frozenset()) if isinstance(model, ModuleLM) else model).fitted_to(params)
    stacks = model.overlaid(bundle.params)
    return replace(
        bundle,
        model=with_overlays(smaller, renumbered(model, removed, stacks)) if removed and stacks else smaller,
        params=params,
        masks=of_staying(weights(bundle.masks)),
        frozen=tuple(renumbered(model, removed, dict.fromkeys(bundle.frozen))),
    )
