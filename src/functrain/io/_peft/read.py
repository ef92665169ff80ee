"""A PEFT adapter is merged into its base model. The sum is taken under transformers' names, as PEFT takes it."""

import logging
import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from functrain import masks, parallel, quant
from functrain.errors import InputError
from functrain.io._described import is_own
from functrain.io._peft.base import Base, base_of
from functrain.io._peft.config import PREFIX, has_known_layout
from functrain.io._peft.names import Names, Place, trunk_of, without_trunk
from functrain.io._peft.targets import ends_in_any, is_lora_target, is_saved_whole
from functrain.io._state_dict import read_state_dict
from functrain.models._bundle import STORED_TYPES, Bundle
from functrain.tree import Params

log = logging.getLogger("functrain")

_FACTOR_ENDINGS = {".lora_A.weight": ".lora_B.weight", ".lora_embedding_A": ".lora_embedding_B"}
_DUPLICATE = re.compile(r"\.(original_module|modules_to_save)\.")  # With bias="all", PEFT writes these twice.
_WRAPPER = ".base_layer"
_MISFITS = (IndexError, InputError, KeyError, OverflowError, RuntimeError, TypeError, ZeroDivisionError, re.error)


class _Factors(NamedTuple):
    name: str
    """The weight had this name in the model that PEFT adapted."""
    a: Tensor
    b: Tensor
    of_embedding: bool


def merged(bundle: Bundle, config: Mapping[str, Any], file: Path) -> Bundle:
    """Return the plain model that computes what PEFT does with this adapter on `bundle`, which was just loaded."""
    if is_own(bundle):
        raise InputError(f"The adapter {file} needs a base of transformers, and not a {type(bundle.model).__name__}.")
    if quant.step_names(bundle.params) or masks.weights(bundle.masks):
        log.info(f"The adapter {file} is added to a sparse or quantized model, and the sum is neither.")
    base = base_of(bundle)
    towers = {name: tensor for name, tensor in bundle.carried.items() if name not in base.weights}
    weights = base.weights | towers
    names = Names(weights, base.conversions)
    in_file = read_state_dict(file).weights

    try:
        factors, replaced = _by_place(in_file, config, names)
        if base.is_tied and base.embed in replaced and not is_saved_whole(config, base.embed):
            replaced.setdefault(str(base.head), replaced[base.embed])
        mismatch = _mismatch(config, base, factors, replaced.keys(), bundle.model.in_blocks)
        changed = _changed_weights(config, base, weights, factors, replaced)
        if not mismatch:
            carried = {name: _like(changed.pop(name), towers[name], name) for name in towers.keys() & changed.keys()}
            bundle = base.rebuilt(base.weights | changed)
    except _MISFITS as error:
        reason = str(error).strip("'").removesuffix(".")
        raise InputError(f"The adapter {file} does not fit its base model, or is no plain LoRA: {reason}.") from error
    if mismatch:
        raise InputError(f"The adapter {file} {mismatch}. It is incomplete, or was made for another model.")
    return replace(bundle, carried=bundle.carried | carried, masks={}, frozen=())


def _by_place(in_file: Params, config: Mapping[str, Any], names: Names) -> tuple[dict[Place, _Factors], Params]:
    """Return the adapter's factors, and the tensors that it holds whole under the names of the base's weights."""
    tensors = {}
    for key, tensor in in_file.items():
        if not _DUPLICATE.search(key):
            tensors[key.removeprefix(PREFIX)] = tensor.float() if tensor.is_floating_point() else tensor

    factors: dict[Place, _Factors] = {}
    for a_ending, b_ending in _FACTOR_ENDINGS.items():
        modules = [key.removesuffix(a_ending) for key in tensors if key.endswith(a_ending)]
        for module in modules:
            name = _adapted_weight(module, config, names)
            pair = _Factors(name, tensors.pop(module + a_ending), tensors.pop(module + b_ending), "embed" in a_ending)
            first = factors.setdefault(names.place(name), pair)
            _require_same(first.a, pair.a, name)
            _require_same(first.b, pair.b, name)

    replaced = Params()
    for key, tensor in tensors.items():
        place = names.place(key.replace(_WRAPPER, ""))
        if place.expert is not None:
            raise KeyError(f"it replaces the single expert {key}")
        _require_same(replaced.setdefault(place.weight, tensor), tensor, key)
    return factors, replaced


def _require_same(first: Tensor, second: Tensor, name: str) -> None:
    """An adapter may hold a tensor under two names, for the model's classes with and without a tower."""
    if first is not second and not torch.equal(first, second):
        raise KeyError(f"it has two different tensors for {name}")


def _adapted_weight(wrapped: str, config: Mapping[str, Any], names: Names) -> str:
    """Return the weight that the factors of the module `wrapped` change.

    If `target_parameters` names several of a module's tensors, PEFT wraps each one's adapter around the one before.
    The number of wrappers is then the only sign of which tensor is meant.
    """
    module = wrapped.replace(_WRAPPER, "")
    parameters = [f"{module}.{parameter}" for parameter in names.parameters_of(module)]
    adapted = [name for name in parameters if ends_in_any(name, config.get("target_parameters") or ())]
    return adapted[-1 - wrapped.count(_WRAPPER)] if adapted else f"{module}.weight"


def _changed_weights(
    config: Mapping[str, Any], base: Base, weights: Params, factors: Mapping[Place, _Factors], replaced: Params
) -> Params:
    """Return the weights that the adapter changes, with their new values."""
    changed = dict(replaced)
    for name in {place.weight for place in factors}:
        weight = parallel.whole(changed.get(name, weights[name]))
        changed[name] = weight.to(torch.float32, copy=True)
    for place, pair in factors.items():
        part = changed[place.weight]
        if place.expert is not None:
            part = part[place.expert]
        if place.half is not None:
            part = part.chunk(2)[place.half]
        is_transposed = place.weight in base.tensors and base.tensors[place.weight].transposed
        update = _update(config, pair, part.shape, is_transposed)
        if update.shape != part.shape:  # The sum might broadcast, and hide the mistake.
            raise RuntimeError(f"its update of {pair.name} has the shape {tuple(update.shape)}")
        part += update
    return changed


def _update(config: Mapping[str, Any], factors: _Factors, shape: torch.Size, is_transposed: bool) -> Tensor:
    """Return what the factors add to a weight of this shape."""
    name, a, b, of_embedding = factors
    if a.ndim > 2:  # This is a convolution, whose A has the kernel's shape.
        return _scale(config, name, rank=len(a)) * (b.flatten(1) @ a.flatten(1)).view(len(b), *a.shape[1:])
    if len(shape) == 3:
        if not has_known_layout(config, is_transposed):
            raise RuntimeError(
                f"PEFT {config.get('peft_version') or 'before 0.18'} had another layout for the factors of "
                "target_parameters. Merge it with that version's merge_and_unload"
            )
        a = a.unflatten(0, (shape[0], -1))
        b = b.unflatten(1, (-1, shape[0])).permute(2, 0, 1)
    update = _scale(config, name, rank=a.shape[-2]) * (b @ a)
    return update.mT if is_transposed or of_embedding else update


def _like(changed: Tensor, carried: Tensor, name: str) -> Tensor:
    """Return the new value of a tower's tensor in the type of the old one, since an export copies it as it is."""
    is_quantized = changed.is_floating_point() and carried.dtype not in STORED_TYPES.values()
    if changed.shape != carried.shape or is_quantized:
        raise RuntimeError(f"the base has {name} as {carried.dtype} of the shape {tuple(carried.shape)}")
    return changed.to(carried.dtype)


def _mismatch(
    config: Mapping[str, Any],
    base: Base,
    factors: Mapping[Place, _Factors],
    replaced: Collection[str],
    matrices: Collection[str],
) -> str | None:
    """Say how the adapter's tensors differ from what its config names, if they do. `matrices` are those of the blocks.

    PEFT would leave a missing factor at its random start, and pass over one that the config does not name.
    """
    adapted = {place.weight: pair.name for place, pair in factors.items()}
    trunks = {trunk_of(name): trunk_of(in_peft) for name, in_peft in adapted.items() if name in base.weights}
    # With this setting, PEFT adapts the head wherever the config names the embedding.
    ties_factors = base.is_tied and config.get("ensure_weight_tying") and base.embed in adapted

    for name in base.weights | adapted:
        in_peft = adapted.get(name) or trunks.get(trunk_of(name), trunk_of(name)) + without_trunk(name)
        if name in adapted:
            is_tied_head = ties_factors and name == base.head
            if not (is_tied_head or is_lora_target(config, in_peft, is_linear=True)):
                return f"has factors for {in_peft}, which its config does not name"
            continue
        is_linear = base.tensors[name].parts[0].removesuffix(".weight") in matrices
        is_target = base.weights[name].ndim > 1 and is_lora_target(config, in_peft, is_linear)
        if is_target or (ties_factors and name == base.head):
            return f"lacks the factors of {in_peft}, which its config names"
        if is_saved_whole(config, in_peft) and name not in replaced:
            return f"lacks {in_peft}, which its modules_to_save names"
    return None


def _scale(config: Mapping[str, Any], weight: str, rank: int) -> float:
    is_parameter = ends_in_any(weight, config.get("target_parameters") or ())
    target = weight if is_parameter else weight.removesuffix(".weight")
    alpha = config.get("lora_alpha", 8)
    for pattern, alpha_of_pattern in (config.get("alpha_pattern") or {}).items():
        if re.match(rf"(.*\.)?({pattern})$", target):
            alpha = alpha_of_pattern
            break
    return float(alpha / (rank**0.5 if config.get("use_rslora") else rank))
