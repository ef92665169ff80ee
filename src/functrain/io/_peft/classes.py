"""An adapter must fit each class that transformers loads its base as. A model with a tower may have two."""

import copy
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from functrain._files import read_json
from functrain.errors import InputError
from functrain.io._hub import find_folder
from functrain.io._peft.base import tensors_in_memory
from functrain.models import Decoder, Model, ModuleLM
from functrain.models._wrapped.quiet import quietly


class ModelClass(NamedTuple):
    """This is what an adapter must know of one class."""

    modules: list[str]
    """These are the paths of its modules, with those of any tower."""
    moved: Mapping[str, str] = {}
    """This has the path in this class of each submodule that lies elsewhere in the model that was trained."""

    def name(self, name: str) -> str:
        for old, new in self.moved.items():
            if f"{name}.".startswith(f"{old}."):
                return new + name.removeprefix(old)
        return name


def classes_of(model: Model, base: str) -> list[ModelClass]:
    """Return the classes that a user may load the model called `base` as."""
    if isinstance(model, ModuleLM):
        return _classes_of_wrapped(model)
    assert isinstance(model, Decoder)
    config = _config_of(base) if model.config.family == "gemma3_text" else {}
    with_tower = _with_tower(config) if config.get("model_type") == "gemma3" else None
    if with_tower:
        return [ModelClass(_paths(with_tower), {"model": "model.language_model"})]
    return [ModelClass([re.sub(r"\.(weight|bias)$", "", tensor.name) for tensor in tensors_in_memory(model)])]


def _classes_of_wrapped(model: ModuleLM) -> list[ModelClass]:
    root = model.skeleton.root
    trained = ModelClass(_paths(root))
    with_tower = _with_tower(model.config or {})
    if with_tower is None or type(with_tower) is type(root):
        return [trained]

    # The class with the tower has the same text model and head as submodules.
    trunk = model.wiring.blocks[0].partition(".")[0]
    moved = {}
    for path, part in with_tower.named_modules():
        if type(part) is type(root.get_submodule(trunk)):
            moved[trunk] = path
        elif model.wiring.head and part is with_tower.get_output_embeddings():
            moved[model.wiring.head] = path
    return [ModelClass(_paths(with_tower), moved), trained] if trunk in moved else [trained]


def _config_of(base: str) -> dict[str, Any]:
    """A base that cannot be found has an empty config, and so is taken to have no tower."""
    try:
        return read_json(find_folder(base, "model", ()) / "config.json")
    except InputError:
        return {}


def _with_tower(config: Mapping[str, Any]) -> Any:
    """Return the module that `AutoModelForImageTextToText` makes of a config, with no weights, or else None."""
    from transformers import CONFIG_MAPPING, AutoModelForImageTextToText

    auto: Any = AutoModelForImageTextToText
    config_class = CONFIG_MAPPING[config["model_type"]]
    if config_class not in auto._model_mapping:
        return None
    try:
        with quietly(), torch.random.fork_rng(devices=[]), torch.device("meta"):
            return auto.from_config(config_class.from_dict(copy.deepcopy(dict(config))), trust_remote_code=False)
    except Exception:  # The config lacks what the tower needs, or a library for it is not installed.
        return None


def _paths(module: nn.Module) -> list[str]:
    return [path for path, _ in module.named_modules(remove_duplicate=False)]
