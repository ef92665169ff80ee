"""Loading and saving the architectures that the decoder lacks, through transformers' own classes."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from functrain import limits, random, tree
from functrain._files import read_json
from functrain.errors import InputError, first_line
from functrain.io._sharing import without_paths
from functrain.models import ModuleLM, from_module
from functrain.models._bundle import STORED_TYPES, Bundle
from functrain.random import Key


@contextmanager
def _quietly() -> Iterator[None]:
    """Show no progress bars, and draw nothing from the caller's generator for weights that are overwritten anyway."""
    from transformers.utils import logging

    had_bars = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        if had_bars:
            logging.enable_progress_bar()


def load(folder: Path, config: Mapping[str, Any]) -> Bundle:
    from transformers import AutoModelForCausalLM

    if read_json(folder / "config.json").get("quantization_config"):  # which `config` has lost
        raise InputError("The model's config has a quantization_config, which functrain does not implement.")
    try:
        with _quietly():
            loaded: Any = AutoModelForCausalLM.from_pretrained(
                folder, dtype=torch.float32, trust_remote_code=False, output_loading_info=True
            )
    except Exception as error:
        raise InputError(
            f"transformers cannot load {folder} as a causal language model: {first_line(error)}."
        ) from error
    module, report = loaded
    if report["missing_keys"]:
        raise InputError(f"The weights in {folder} lack {min(report['missing_keys'])}.")
    return _bundle(module, config)


def _bundle(module: Any, config: Mapping[str, Any]) -> Bundle:
    stored = config.get("dtype") or config.get("torch_dtype")
    model, params, buffers, frozen = from_module(module)
    dtype = stored if stored in STORED_TYPES else "float32"
    return Bundle(ModuleLM(model), params, config, frozen=frozen, buffers=buffers, stored_dtype=dtype)


def _build(config: Mapping[str, Any]) -> Any:
    from transformers import AutoConfig, AutoModelForCausalLM

    settings = AutoConfig.for_model(**config)
    return AutoModelForCausalLM.from_config(settings, dtype=torch.float32, trust_remote_code=False).eval()


def shapes(config: Mapping[str, Any]) -> Bundle:
    """Return the model with its tensors on the meta device."""
    try:
        with _quietly(), torch.device("meta"):
            return _bundle(_build(config), config)
    except Exception as error:
        raise InputError(f"transformers has no such causal language model: {first_line(error)[:120]}.") from error


def fresh(config: Mapping[str, Any], key: Key | int) -> Bundle:
    """Return the model with the weights that transformers starts it with, drawn from `key`."""
    parameters = tree.size(shapes(config).params)
    if parameters > limits.PARAMETERS:
        raise InputError(
            f"The model's config comes to {parameters:,} parameters, and the limit is {limits.PARAMETERS:,}."
        )
    seed = int(random.fold_in(random.key(key), "params")[0])
    with _quietly():
        torch.default_generator.manual_seed(seed)
        return _bundle(_build(config), config)


def save(folder: Path, bundle: Bundle, dtype: torch.dtype) -> None:
    with _quietly():
        module = _build(without_paths(bundle.config))
        # It cannot be strict: a tied matrix is here once, and buffers that are never saved are here too.
        module.load_state_dict(bundle.params | bundle.buffers, strict=False)
        module.to(dtype).save_pretrained(folder)
