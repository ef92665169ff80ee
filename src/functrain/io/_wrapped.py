"""Loading and saving the architectures that the decoder lacks, through transformers' own classes."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from functrain import random
from functrain._files import read_json
from functrain.errors import InputError, first_line
from functrain.io._sharing import without_paths
from functrain.models import ModuleLM
from functrain.models._bundle import STORED_TYPES, Bundle
from functrain.models._wrapped.stock import build, quietly, stock_model
from functrain.random import Key


def load(folder: Path, config: Mapping[str, Any]) -> Bundle:
    model = stock_model(config)
    if read_json(folder / "config.json").get("quantization_config"):  # which `config` has lost
        raise InputError("The model's config has a quantization_config, which functrain does not implement.")
    try:
        with quietly():
            loaded: Any = type(model.skeleton.root).from_pretrained(  # type: ignore[attr-defined]
                folder, dtype=torch.float32, output_loading_info=True
            )
    except Exception as error:
        raise InputError(f"transformers cannot load {folder}: {first_line(error)}.") from error
    module, report = loaded
    if report["missing_keys"]:
        raise InputError(f"The weights in {folder} lack {min(report['missing_keys'])}.")
    return _bundle(model, module.state_dict())


def _bundle(model: ModuleLM, state_dict: Mapping[str, torch.Tensor]) -> Bundle:
    config = model.config or {}
    stored = config.get("dtype") or config.get("torch_dtype")
    leaves = model.leaves_from(state_dict)
    params = {name: leaf.clone(memory_format=torch.contiguous_format) for name, leaf in leaves.items()}
    return Bundle(model, params, config, stored_dtype=stored if stored in STORED_TYPES else "float32")


def shapes(config: Mapping[str, Any]) -> Bundle:
    """Return the model with its tensors on the meta device."""
    model = stock_model(config)
    types = model.skeleton.types
    empty = {slot.key: torch.empty(slot.shape, dtype=types[slot.key], device="meta") for slot in model.slots.values()}
    return _bundle(model, empty)


def fresh(config: Mapping[str, Any], key: Key | int) -> Bundle:
    """Return the model with the weights that transformers starts it with, drawn from `key`."""
    model = stock_model(config)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(int(random.fold_in(random.key(key), "params")[0]))
        return _bundle(model, build(config).state_dict())


def save(folder: Path, bundle: Bundle, dtype: torch.dtype) -> None:
    assert isinstance(bundle.model, ModuleLM)
    with quietly(), torch.random.fork_rng(devices=[]):
        module = build(without_paths(bundle.config))
        # It cannot be strict, since a tied matrix is here once.
        module.load_state_dict(bundle.model.state_dict(bundle.params), strict=False)
        module.to(dtype).save_pretrained(folder)
