"""A stock model with fewer blocks.

As with the decoder, the params alone say how deep the model is. A block's form is what its leaves show of it. The nth
block of a form has the settings of the nth such block in the deeper model, so blocks can go only if that holds.
"""

import re
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from functrain import axes
from functrain.axes import Axes, kind_of
from functrain.errors import InputError
from functrain.models._protocol import renumbered
from functrain.models._wrapped import settings
from functrain.models._wrapped.made_up import linear_by_row
from functrain.models._wrapped.model import ModuleLM
from functrain.models._wrapped.rebuilt import (
    built_with,
    logits_in_trial,
    require_same_logits,
    running_as,
)
from functrain.models._wrapped.trials import can_cache, once_for_each_module
from functrain.tree import Params

_IN_BLOCK = re.compile(r"blocks\.(\d+)\.(.+)")
_LIMITS_ATTENTION = re.compile(r"window|sliding|chunk|local|layer_type|attention_type")


def forms(model: ModuleLM, params: Params | None = None) -> list[Hashable]:
    """Return the form of each block of the model, or of `params`: its leaves, with the shapes that no cut changes."""
    is_cut: dict[str, bool] = {}
    for name in model.slots:
        if match := _IN_BLOCK.fullmatch(name):
            kinds = {kind_of(axis) for dim in model.axes.dims[name] for axis in dim}
            is_cut[match[2]] = is_cut.get(match[2], False) or bool(kinds & {"mlp", "experts"})
    leaves = defaultdict(set)
    for name, leaf in (model.meta_leaves if params is None else params).items():
        match = _IN_BLOCK.fullmatch(name)
        if match and match[2] in is_cut:  # An overlay's leaves are no part of the form.
            leaves[int(match[1])].add((match[2], None if is_cut[match[2]] else tuple(leaf.shape)))
    return [frozenset(leaves[index]) for index in range(max(leaves, default=-1) + 1)]


def kinds(model: ModuleLM) -> list[Hashable]:
    """Return each block's form with its settings. Blocks of one kind can take each other's places."""
    by_layer = settings.settings_by_layer(model).values() if model.is_stock else ()
    return [(form, repr([values[index] for values in by_layer])) for index, form in enumerate(forms(model))]


def period(model: ModuleLM) -> int:
    """Return how many blocks must go together for the choice to be free. Other numbers come from the model's end."""
    by_block = kinds(model)
    is_free = len(set(by_block)) == len(set(forms(model))) and not settings.has_period(model)
    shifts = range(1, len(by_block) + 1)
    return 1 if is_free else next(shift for shift in shifts if by_block[shift:] == by_block[:-shift])


def with_blocks_of(model: ModuleLM, params: Params) -> ModuleLM:
    """Return the model with the blocks that the params have."""
    wanted = tuple(forms(model, params))
    try:
        return running_as(model, _built_with_forms(model, wanted)) if wanted else model
    except InputError as error:
        raise InputError(f"The params have {len(wanted)} of the blocks of {model}, but {error}.") from error


@once_for_each_module
def _built_with_forms(model: ModuleLM, wanted: tuple[Hashable, ...]) -> ModuleLM:
    unused = list(enumerate(forms(model)))
    sources: list[int] = []
    for form in wanted:
        source = next((block for block in unused if block[1] == form), None)
        if source is None:
            raise InputError(f"block {len(sources)} is like none of its own")
        unused.remove(source)
        sources.append(source[0])
    built = built_with(model, settings.for_blocks(model, sources) if model.is_stock else {})
    if tuple(forms(model, built.meta_leaves)) != wanted:
        raise InputError("no setting of its config gives those blocks")
    return built


def _built_without(model: ModuleLM, removed: Sequence[int]) -> ModuleLM:
    return _built_with_forms(model, tuple(form for index, form in enumerate(forms(model)) if index not in removed))


def without_parts_of_blocks(model: ModuleLM, removed: Sequence[int], params: Params, tree: Params) -> Params:
    """Slice the `removed` blocks out of those leaves that serve all blocks, as Gemma 4's second embedding does.

    `tree` has some of the leaves of `params`, or their masks.
    """
    depth = len(model.blocks)
    by_block = model.with_overlay_axes(Axes(_patterns_by_block(model, removed), {"blocks": depth}))
    staying = torch.tensor([index for index in range(depth) if index not in removed])
    take = axes.taker(by_block, params, {"blocks": staying.to(model.placed_like(params).device)})
    return {name: take(name, leaf) for name, leaf in tree.items()}


def _patterns_by_block(model: ModuleLM, removed: Sequence[int]) -> dict[str, str]:
    built = _built_without(model, removed)
    outside = {name: leaf.shape for name, leaf in model.meta_leaves.items() if not _IN_BLOCK.fullmatch(name)}
    if outside.keys() != {name for name in built.slots if not _IN_BLOCK.fullmatch(name)}:
        raise InputError("it would have other weights outside of its blocks")
    patterns = {}
    for name, shape in outside.items():
        pairs = list(zip(shape, built.meta_leaves[name].shape, strict=True))
        if any(old != new and old * len(built.blocks) != new * len(model.blocks) for old, new in pairs):
            raise InputError(f"{name} would get another shape")
        if any(old != new for old, new in pairs):
            patterns[name] = " ".join("_" if old == new else "(blocks _)" for old, new in pairs)
    return patterns


@once_for_each_module
def removal_obstacle(model: ModuleLM, removed: tuple[int, ...]) -> str:
    """Say why the model cannot be built without these blocks. The text is empty if it can, and then skips them."""
    try:
        built = _built_without(model, removed)
        staying = [index for index in range(len(model.blocks)) if index not in removed]
        _require_same_settings(model, built, staying)
        _require_same_as_skipping(model, built, removed)
        if not can_cache(built, False) and can_cache(model, False):
            return "transformers' cache would no longer work, as when no block with attention is left"
    except InputError as error:
        return str(error).rstrip(".")
    return ""


def _require_same_settings(model: ModuleLM, built: ModuleLM, staying: Sequence[int]) -> None:
    """Check what the short input of a trial would not show, such as the size of a sliding window."""
    new_by_layer = settings.settings_by_layer(built, as_resolved=True)
    for name, values in settings.settings_by_layer(model, as_resolved=True).items():
        if new_by_layer.get(name) != [values[index] for index in staying]:
            raise InputError(f"the blocks that stay would get other {name}")
    for new, old in enumerate(staying):
        if _attention_limits(built, new) != _attention_limits(model, old):
            raise InputError(f"block {old} would attend to other tokens as block {new}")
    # A step is told which leaves are frozen before it is known which blocks will go.
    if moved := set(built.constants) - set(model.constants):
        raise InputError(f"a block with buffers would take the place of one without them, as {min(moved)}")


def _attention_limits(model: ModuleLM, index: int) -> dict[tuple[str, str], Any]:
    block = model.skeleton.root.get_submodule(model.wiring.blocks[index])
    return {
        (path, name): value
        for path, part in block.named_modules()
        for name, value in vars(part).items()
        if _LIMITS_ATTENTION.search(name) and isinstance(value, int | float | str | None)
    }


def _require_same_as_skipping(model: ModuleLM, built: ModuleLM, removed: Sequence[int]) -> None:
    skipping, params = model.made_up()
    skipping = replace(skipping, skipped=frozenset(removed), plain_linear=linear_by_row)
    # A table may be far too large to slice, so its first row stands for all.
    tables = [name for name in _patterns_by_block(model, removed) if name in model.token_leaves]
    first_rows = params | {name: params[name][:1] for name in tables}
    fewer = without_parts_of_blocks(skipping, removed, first_rows, first_rows)

    def with_all_rows(leaves: Mapping[str, Tensor]) -> Params:
        return {**leaves, **{name: leaves[name].expand(len(params[name]), -1) for name in tables}}

    def skipping_logits() -> Tensor:
        """Run the blocks one by one, as calibration will."""
        leaves = with_all_rows(first_rows)
        x, context = skipping.enter(leaves, {"inputs": model.example})
        for index in range(len(model.blocks)):
            x = skipping.block(leaves, index, x, context)
        return skipping.head(leaves, x)

    fewer = renumbered(model, removed, with_all_rows(fewer))
    require_same_logits(lambda: logits_in_trial(built, fewer), skipping_logits)
