"""A PEFT adapter is merged into its base model. The sum is taken under Hugging Face's names, as PEFT takes it."""

import logging
import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from functrain import axes, masks, models, quant
from functrain.errors import InputError
from functrain.io._peft.config import EXPERT_MATRICES, PREFIX
from functrain.io._peft.targets import ends_in_any, is_lora_target, is_saved_whole
from functrain.io._state_dict import read_state_dict
from functrain.models._bundle import Bundle
from functrain.models._decoder.config import fresh_sizes
from functrain.models._decoder.families import hf_config
from functrain.models._decoder.families._family import Stored
from functrain.models._decoder.families.gemma3 import text_weights
from functrain.models._decoder.weights import hf_tensor, stored_tensors
from functrain.tree import Params

log = logging.getLogger("functrain")

_FACTOR_ENDINGS = {".lora_A.weight": ".lora_B.weight", ".lora_embedding_A": ".lora_embedding_B"}
_DUPLICATE = re.compile(r"\.(original_module|modules_to_save)\.")  # With bias="all", PEFT writes these twice.


class _Factors(NamedTuple):
    a: Tensor
    b: Tensor
    of_embedding: bool


def merged(base: Bundle, config: Mapping[str, Any], file: Path) -> Bundle:
    """Return the plain model that computes what PEFT does with this adapter on `base`, which was just loaded."""
    if not isinstance(base.model, models.Decoder):
        raise InputError(f"An adapter needs functrain's decoder, which lacks {base.config['model_type']}.")
    if quant.step_names(base.params) or masks.weights(base.masks):
        log.info(f"The adapter {file} is added to a sparse or quantized model, and the sum is neither.")
    plain, params = quant.unquantized(base.model, base.params)
    params = axes.pad(plain.axes, params, fresh_sizes(plain.config))  # The adapter was made for the padded folder.

    # An adapter may change just one of a tied pair, so the two are apart until the end.
    untied = models.Decoder(replace(plain.config, tied=False))
    params = {"head.weight": params["embed.weight"]} | params
    stored = {tensor.name: tensor for tensor in stored_tensors(untied, in_memory=True)}
    weights = {name: hf_tensor(untied, tensor, params) for name, tensor in stored.items()}
    name_of = {tensor.parts[0]: name for name, tensor in stored.items()}
    embed = name_of["embed.weight"]
    head = name_of["head.weight"]

    in_file = read_state_dict(file).weights
    adapter = _under_hf_names(in_file, config, head, plain.config.family)
    replaced = {name: adapter.pop(name) for name in weights.keys() & adapter.keys()}
    try:
        if plain.config.tied and embed in replaced and not is_saved_whole(config, embed):
            replaced.setdefault(head, replaced[embed])
        factors = _paired(adapter, weights)
        in_peft = {name: _name_in_peft(name, head, in_file) for name in weights}
        if plain.config.tied and config.get("ensure_weight_tying") and embed in factors:
            in_peft[head] = in_peft[embed]  # PEFT then adapts the head wherever the config names the embedding.
        mismatch = _mismatch(config, in_peft, weights, factors.keys(), replaced.keys())
        weights |= replaced
        for name, pair in factors.items():
            weights[name] = _updated(weights[name], pair, stored[name], config)
    except (IndexError, KeyError, OverflowError, RuntimeError, TypeError, ZeroDivisionError, re.error) as error:
        raise InputError(f"The adapter {file} does not fit its base model, or is no plain LoRA: {error}.") from error
    if mismatch:
        raise InputError(f"The adapter {file} {mismatch}. It is incomplete, or was made for another model.")

    tied = plain.config.tied and torch.equal(weights[embed], weights[head])
    model = models.Decoder(replace(plain.config, tied=tied, vocab=len(weights[embed])))
    params = models.from_stock_weights(model, weights)
    return replace(base, model=model, params=params, config=hf_config(model, base.config), masks={}, frozen=())


def _under_hf_names(tensors: Params, config: Mapping[str, Any], head: str, family: str) -> Params:
    """Return the adapter's tensors in fp32, each named after the module of the base that it belongs to."""
    renamed = {}
    for key, tensor in tensors.items():
        if not _DUPLICATE.search(key):
            name = _without_wrappers(key.removeprefix(PREFIX), config)
            renamed[name.replace("lm_head.", head.removesuffix("weight"))] = tensor.float()
    return text_weights(renamed) if family == "gemma3_text" else renamed


def _without_wrappers(key: str, config: Mapping[str, Any]) -> str:
    """Remove PEFT's `base_layer` from a tensor's name.

    For experts, `base_layer` is the only sign of which matrix a factor belongs to, so the matrix's name is put in its
    place.
    """
    match = re.fullmatch(r"(.*\.experts)(\.base_layer)?(\.lora_.*)", key)
    if not match:
        return key.replace(".base_layer", "")
    experts, is_inner, factor = match.groups()
    targets = config.get("target_parameters") or ()
    adapted = [name for name in EXPERT_MATRICES if ends_in_any(f"{experts}.{name}", targets)] or list(EXPERT_MATRICES)
    matrix = adapted[0] if is_inner else adapted[-1]
    return f"{experts}.{matrix}{factor}"


def _paired(tensors: Params, weights: Params) -> dict[str, _Factors]:
    """Return the factors by the name of the weight that they change. A tensor that is no factor is a `KeyError`."""
    unused = dict(tensors)
    factors = {}
    for a_ending, b_ending in _FACTOR_ENDINGS.items():
        modules = [key.removesuffix(a_ending) for key in tensors if key.endswith(a_ending)]
        for module in modules:
            name = module if module in weights else f"{module}.weight"  # The experts' matrices have no such suffix.
            a = unused.pop(module + a_ending)
            b = unused.pop(module + b_ending)
            factors[name] = _Factors(a, b, of_embedding="embedding" in a_ending)
    if unused:
        raise KeyError(min(unused))
    return factors


def _updated(weight: Tensor, factors: _Factors, stored: Stored, config: Mapping[str, Any]) -> Tensor:
    a, b, of_embedding = factors
    if stored.expert:
        experts = len(weight)
        a = a.unflatten(0, (experts, -1))
        b = b.unflatten(1, (-1, experts)).permute(2, 0, 1)
    update = _scale(config, stored.name.removesuffix(".weight"), rank=a.shape[-2]) * (b @ a)
    if stored.transposed or of_embedding:
        update = update.T
    if update.shape != weight.shape:  # The sum might broadcast, and hide the mistake.
        raise RuntimeError(f"its update of {stored.name} has the shape {tuple(update.shape)}")
    return weight + update


def _name_in_peft(name: str, head: str, keys: Collection[str]) -> str:
    """Return the name that a weight had in the model that PEFT adapted, as the adapter's `keys` show it."""
    for spelling in ("model.language_model.", "language_model.model."):  # A Gemma 3 with a vision tower has these.
        if name.startswith("model.") and any(key.startswith(PREFIX + spelling) for key in keys):
            return spelling + name.removeprefix("model.")
    if name == head and not any(key.startswith(PREFIX + head.removesuffix("weight")) for key in keys):
        return "lm_head.weight"
    return name


def _mismatch(
    config: Mapping[str, Any],
    in_peft: Mapping[str, str],
    weights: Params,
    adapted: Collection[str],
    replaced: Collection[str],
) -> str | None:
    """Say how the adapter's tensors differ from what its config names, if they do.

    PEFT would leave a missing factor at its random start, and pass over one that the config does not name.
    """
    for name, weight in weights.items():
        is_target = weight.ndim > 1 and is_lora_target(config, in_peft[name])
        if is_target and name not in adapted:
            return f"lacks the factors of {in_peft[name]}, which its config names"
        if name in adapted and not is_target:
            return f"has factors for {in_peft[name]}, which its config does not name"
        if is_saved_whole(config, in_peft[name]) and name not in replaced:
            return f"lacks {in_peft[name]}, which its modules_to_save names"
    return None


def _scale(config: Mapping[str, Any], module: str, rank: int) -> float:
    alpha = config.get("lora_alpha", 8)
    for pattern, alpha_of_pattern in (config.get("alpha_pattern") or {}).items():
        if re.match(rf"(.*\.)?({pattern})$", module):
            alpha = alpha_of_pattern
            break
    return float(alpha / (rank**0.5 if config.get("use_rslora") else rank))
