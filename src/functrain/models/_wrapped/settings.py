"""A config's settings for the depth, the number of experts and the MLPs' widths.

A setting's name only makes it a candidate. What counts is the shapes that transformers builds once it has changed.
"""

import math
import re
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import torch

from functrain import axes
from functrain.errors import InputError
from functrain.models._wrapped.mlps import find_mlps
from functrain.models._wrapped.model import ModuleLM
from functrain.models._wrapped.stock import build, with_text_settings
from functrain.models._wrapped.trials import once_for_each_module

_WIDTH = re.compile(r"intermediate|inner$|ffn?_(dim|hidden_size)$|(^|_)d?ff$|hidden_dim$")
_EXPERT_COUNT = re.compile(r"(moe_)?(n|num)_(local_|routed_)?experts")
_DEPTH = re.compile(r"(n|num)_(hidden_|decoder_)?(layers?|blocks)|decoder_layers|depth")
_PERIOD = re.compile(r".*(attention|attn|window|layer|moe|sparse).*_(interval|period|pattern|freq|step)")
_LISTS_LAYERS = re.compile(r".*(layers|idxs|_indices|layer_ids)")
_NEVER_BY_LAYER = ("_id", "_ids", "tokens", "architectures", "_limit")
_COUNTS_FIRST_LAYERS = ("first_k_dense_replace", "num_dense_layers")
_COUNTS_LAST_LAYERS = ("num_kv_shared_layers",)

_TRIED_WIDTH = 8 * 37
_EXPERT_MULTIPLE = 8  # transformers' kernel for experts needs rows of a multiple of 16 bytes


def _written(model: ModuleLM) -> Mapping[str, Any]:
    """Return the settings of the text model as `config.json` has them."""
    assert model.config is not None
    return model.config.get("text_config") or model.config


def _settings(model: ModuleLM) -> dict[str, Any]:
    """Return the written settings, with those that transformers fills in."""
    written = {name: value for name, value in _written(model).items() if value is not None}
    return dict(model.text_config.to_dict()) | written


def full_sizes(model: ModuleLM) -> dict[str, int]:
    """Return the size of each axis as the module was built."""
    return axes.sizes(model.axes, model.meta_leaves)


# Widths


class WidthSetting(NamedTuple):
    names: tuple[str, ...]
    """The first decides the widths. The others only repeat it, for other programs."""
    factors: dict[str, Fraction]
    """Each of these axes is so many times as wide as the setting says."""


def _without_adjustment(model: ModuleLM) -> dict[str, Any]:
    """Return the changes that stop a config from deriving another width from the one it is given, as LFM2's does."""
    return {name: False for name, value in _settings(model).items() if "auto_adjust" in name and value is True}


@once_for_each_module
def width_settings(model: ModuleLM) -> list[WidthSetting]:
    """Return the settings that change the widths of MLPs, and no other shape."""
    if model.config is None:
        return []
    depth = len(model.blocks)
    candidates = {
        name: value
        for name, value in _settings(model).items()
        if _WIDTH.search(name) and (value is None or type(value) is int or _is_by_layer(value, depth))
    }
    factors = {}
    for name, value in candidates.items():
        tried = [_TRIED_WIDTH] * depth if isinstance(value, list) else _TRIED_WIDTH
        if found := _factors(model, {name: tried}):
            factors[name] = found
    idle = [name for name in _written(model) if name in candidates and name not in factors]
    return [
        WidthSetting((name, *(other for other in idle if candidates[other] == candidates[name] is not None)), found)
        for name, found in factors.items()
    ]


def _factors(model: ModuleLM, change: Mapping[str, Any]) -> dict[str, Fraction]:
    assert model.config is not None
    try:
        with torch.device("meta"):
            state = build(with_text_settings(model.config, _without_adjustment(model) | dict(change))).state_dict()
    except InputError:
        return {}
    leaves = model.leaves_from(state)
    if leaves.keys() != model.slots.keys():
        return {}
    full = full_sizes(model)
    branches = find_mlps(model).branches.values()
    widths = {branch.axes[0]: leaves[f"{branch.writer}.weight"].shape[1] for branch in branches}
    factors = {axis: Fraction(width, _TRIED_WIDTH) for axis, width in widths.items() if width != full[axis]}

    used = {model.skeleton.slots[slot].key for slot in model.wiring.leaves}
    unused = [slot for slot in model.skeleton.slots.values() if slot.key not in used]
    follow_axes = all(leaf.shape == axes.shape(model.axes, name, full | widths) for name, leaf in leaves.items())
    others_stay = all(slot.key in state and state[slot.key].shape == slot.shape for slot in unused)
    are_simple = all(factor.denominator <= 4 for factor in factors.values())
    return factors if follow_axes and others_stay and are_simple else {}


def for_widths(model: ModuleLM, size_of: Mapping[str, int], multiple: int = 1) -> tuple[dict[str, Any], dict[str, int]]:
    """Return the changes to the config that give the narrowest MLPs that hold `size_of`, and the widths of those.

    Each width becomes a `multiple`. One that the config cannot change stays as the module was built.
    """
    full = full_sizes(model)
    branches = {branch.axes[0]: branch for branch in find_mlps(model).branches.values()}
    widths = {axis: full[axis] for axis in branches}
    unsuitable = {axis for axis in branches if size_of.get(axis, full[axis]) != full[axis] or full[axis] % multiple}
    if not unsuitable:
        return {}, widths

    def least_value(factors: Mapping[str, Fraction]) -> int:
        has_experts = any(branches[axis].router for axis in factors)
        step = math.lcm(multiple, _EXPERT_MULTIPLE if has_experts else 1)
        value = max(math.ceil(size_of[axis] / factor) for axis, factor in factors.items())
        while any(value * factor % step for factor in factors.values()):
            value += 1
        widths.update({axis: int(value * factor) for axis, factor in factors.items()})
        return value

    changes: dict[str, Any] = {}
    for names, factors in width_settings(model):
        if unsuitable.isdisjoint(factors):
            continue
        value = _settings(model)[names[0]]
        if isinstance(value, list):
            layers = range(len(value))
            by_layer = [{axis: factors[axis] for axis in factors if _layer_of(axis) == index} for index in layers]
            value = [least_value(of_layer) if of_layer else old for of_layer, old in zip(by_layer, value, strict=True)]
        else:
            value = least_value(factors)
        changes |= dict.fromkeys(names, value) | _without_adjustment(model)
    return changes, widths


def _layer_of(axis: str) -> int:
    return int(axis.split(".")[1])


# Experts


def for_experts(model: ModuleLM, present: int, count: int) -> dict[str, Any]:
    """Return the changes to the config that would give each MoE layer `count` experts."""
    return {
        name: count for name, value in _settings(model).items() if _EXPERT_COUNT.fullmatch(name) and value == present
    }


# Blocks


def _is_by_layer(value: Any, depth: int) -> bool:
    return isinstance(value, list | tuple) and len(value) == depth


def _lists_layers(name: str, value: Any, depth: int) -> bool:
    """Tell whether this is a list of the numbers of some layers, such as those that have no experts."""
    if not (_LISTS_LAYERS.fullmatch(name) and isinstance(value, list | tuple)):
        return False
    return all(type(index) is int and 0 <= index < depth for index in value) and list(value) == sorted(set(value))


def _has_entry_for_each_layer(name: str, value: Any, depth: int) -> bool:
    if isinstance(value, str):
        return name.endswith("pattern") and len(value) == depth
    if isinstance(value, list | tuple) and "layer" in name:
        return len(value) >= depth
    return _is_by_layer(value, depth) and not name.endswith(_NEVER_BY_LAYER)


def settings_by_layer(model: ModuleLM, as_resolved: bool = False) -> dict[str, list[Any]]:
    """Return each layer's part of the settings that tell layers apart, as written or `as_resolved` by transformers."""
    depth = len(model.blocks)
    layers = range(depth)
    by_layer: dict[str, list[Any]] = {}
    for name, value in (model.text_config.to_dict() if as_resolved else _settings(model)).items():
        if _lists_layers(name, value, depth):
            by_layer[name] = [index in value for index in layers]
        elif _has_entry_for_each_layer(name, value, depth):
            by_layer[name] = list(value[:depth])
        elif name in _COUNTS_FIRST_LAYERS and type(value) is int:
            by_layer[name] = [index < value for index in layers]
        elif name in _COUNTS_LAST_LAYERS and type(value) is int:
            by_layer[name] = [index >= depth - value for index in layers]
        elif name == "per_layer_config" and (as_resolved or _written(model).get(name)):
            overrides = {int(index): of_layer for index, of_layer in value.items()}
            by_layer[name] = [overrides.get(index) for index in layers]
    return by_layer


def has_period(model: ModuleLM) -> bool:
    """Tell whether the config says that the kinds of layer repeat. Some programs go by that, and read no list."""
    return any(_PERIOD.fullmatch(name) and type(value) is int and value > 1 for name, value in _written(model).items())


def for_blocks(model: ModuleLM, sources: Sequence[int]) -> dict[str, Any]:
    """Return the changes to the config that would give it one block for each of `sources`, with that one's settings."""
    depth = len(model.blocks)
    settings = _settings(model)
    changes: dict[str, Any] = {
        name: len(sources) for name, value in settings.items() if _DEPTH.fullmatch(name) and value == depth
    }
    for name, by_layer in settings_by_layer(model).items():
        values = [by_layer[index] for index in sources]
        if _lists_layers(name, settings[name], depth):
            changes[name] = [index for index, is_listed in enumerate(values) if is_listed]
        elif isinstance(settings[name], str):
            changes[name] = "".join(values)
        elif isinstance(settings[name], int):
            changes[name] = sum(values)
        elif isinstance(settings[name], dict):
            changes[name] = {str(index): overrides for index, overrides in enumerate(values) if overrides}
        else:
            changes[name] = values
    return changes
