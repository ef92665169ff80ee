"""This checks that transformers' own code is a model's, and draws fresh weights for such a model."""

from collections.abc import Mapping
from typing import Any

import torch

from functrain._runtime.paged import page
from functrain.errors import InputError
from functrain.io._layouts.conversions import rules_of
from functrain.models import ModuleLM
from functrain.models._bundle import STORED_TYPES, Bundle, Placer
from functrain.models._decoder.families import FAMILIES
from functrain.models._wrapped.stock import build
from functrain.random import Key


def require_built_in(config: Mapping[str, Any]) -> None:
    """Raise if the config names code of its own for a `model_type` that transformers has too.

    Many published configs still name the code that transformers has since taken in, under the same class's name.
    Code that takes the type of one of the decoder's families is always a change to that family.
    """
    auto_map = config.get("auto_map")
    if not auto_map:
        return
    built_in = {type(rules_of(config).module).__name__}  # This raises for a type that transformers lacks.
    built_in |= {name.replace("CausalLM", "ConditionalGeneration") for name in built_in}
    entries = auto_map if isinstance(auto_map, Mapping) else {"AutoModelForCausalLM": auto_map}
    classes = [str(code).rpartition(".")[2] for auto, code in entries.items() if auto.endswith(("CausalLM", "ToText"))]
    is_other_code = any(name.lower() not in map(str.lower, built_in) for name in classes)
    if is_other_code or config["model_type"] in FAMILIES.keys() - {"phi3"}:
        raise InputError(
            "The model's config has an auto_map, so it needs remote code, which functrain never runs. "
            f"If transformers' own {config['model_type']} computes this model, delete that entry."
        )


def fresh_stock(model: ModuleLM, key: Key, place: Placer) -> Bundle:
    """Return the model with the weights that transformers starts it with, drawn from `key`. So is any tower."""
    config = model.config or {}
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(int(key[0]))
        state = build(config).state_dict()
    leaves = model.leaves_from(state)
    params = {name: place(leaf.clone(memory_format=torch.contiguous_format)) for name, leaf in leaves.items()}
    used = {model.skeleton.tied_to[slot.key] for slot in model.slots.values()}
    dtype = config.get("dtype") or config.get("torch_dtype")
    dtype = dtype if dtype in STORED_TYPES else "float32"
    carried = {
        key: page(tensor.to(STORED_TYPES[dtype]) if tensor.is_floating_point() else tensor)
        for key, tensor in state.items()
        if model.skeleton.tied_to[key] not in used
    }
    return Bundle(model, params, config, stored_dtype=dtype, carried=carried)
