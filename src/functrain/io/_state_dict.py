"""Weights in files that other tools wrote: safetensors, or `torch.save` read without running any of its code."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file
from torch import Tensor

from functrain import models, tree
from functrain.errors import InputError, first_line
from functrain.models import Decoder
from functrain.models._bundle import STORED_TYPES, Bundle, Placer
from functrain.models._decoder.families.connectome import MODEL_TYPE
from functrain.models._decoder.weights import leaves_from_hf
from functrain.tree import Params

MODELOPT_MASK = "._weight_mask"
_WRAPPERS = ("model_state_dict", "state_dict", "model", "weights")
_CONNECTOME_SIZES = ("block_size", "vocab_size", "n_layer", "n_head", "n_embd", "bias")


class StateDict(NamedTuple):
    file: Path
    weights: Params
    beside: Mapping[str, Any]
    """All else in the file, such as `cfg` and `mask`."""

    def ending(self, *suffixes: str) -> Tensor | None:
        return next((tensor for name, tensor in self.weights.items() if name.endswith(suffixes)), None)


def read_state_dict(file: Path) -> StateDict:
    """The weights, whether at the top or wrapped in a training checkpoint, without the prefixes of DDP and compile."""
    if not file.is_file():
        raise InputError(f"There is no file {file}.")
    try:
        top: Any = load_file(file) if file.suffix == ".safetensors" else torch.load(file, "cpu", weights_only=True)
    except Exception as error:
        reason = first_line(error) if file.suffix == ".safetensors" else "it is damaged, or holds more than tensors"
        raise InputError(f"Cannot read {file} as a state dict: {reason}.") from error
    top = top if isinstance(top, Mapping) else {}
    weights = _tensors(next((top[key] for key in _WRAPPERS if isinstance(top.get(key), Mapping)), top))
    if not weights:
        raise InputError(f"{file} does not hold a state dict, which maps names to tensors.")
    return StateDict(file, weights, top)


def _tensors(found: Mapping[Any, Any]) -> Params:
    return {
        re.sub(r"^((module|_orig_mod)\.)+", "", str(name)): value
        for name, value in found.items()
        if isinstance(value, Tensor)
    }


def connectome_config(found: StateDict) -> dict[str, Any] | None:
    """The config of a connectome GPT's checkpoint; None for another model's, or if the file tells no sizes."""
    sizes, frequencies = found.beside.get("cfg"), found.ending("rotary.inv_freq")
    fused, embedding = found.ending("c_attn.weight"), found.ending("wte.weight")
    if fused is None or found.ending("wpe.weight", "ln_1.weight") is not None:
        return None
    config: dict[str, Any] = {"model_type": MODEL_TYPE}
    config |= {} if embedding is None else {"vocab_size": len(embedding)}
    if isinstance(sizes, Mapping):
        return config | {name: sizes[name] for name in _CONNECTOME_SIZES if name in sizes}
    if frequencies is None:
        return None
    layers, width = sum(name.endswith("c_attn.weight") for name in found.weights), fused.shape[-1]
    return config | {"n_layer": layers, "n_embd": width, "n_head": width // (2 * len(frequencies))}


def to_bundle(found: StateDict, config: Mapping[str, Any], place: Placer, model: object = None) -> Bundle:
    """The model of `config` with these weights and their mask, if any. The file decides the vocabulary and the tie."""
    found, decoder, fused = _masks_apart(found), models.decoder(config), found.ending("c_attn.weight")
    # The fused q, k and v matrix is (3d, d) in minGPT's files and (d, 3d) in transformers'.
    all_out_in = fused is not None and fused.shape[0] > fused.shape[-1]
    embedding = found.ending("wte.weight", "embed_tokens.weight", "embed_in.weight")
    if embedding is not None and decoder.config.family != MODEL_TYPE:
        if "modelopt_state" in found.beside and len(embedding) - decoder.vocab not in (0, 1):  # 1 is its [PAD]
            raise InputError(
                f"{found.file} is for another model: it has {len(embedding):,} tokens, and {model} {decoder.vocab:,}. "
                "If tokens were added to it, name the folder that has them as the model."
            )
        head = found.ending("lm_head.weight", "embed_out.weight")
        tied = head is None or (not all_out_in and decoder.config.tied and torch.equal(head, embedding))
        decoder = Decoder(replace(decoder.config, vocab=len(embedding), tied=tied))
    leaves = {name: place(leaf) for name, leaf in fitted(found.file, decoder, found.weights, all_out_in, model)}
    params, masks = {name: leaves[name] for name in decoder.axes.patterns}, {}
    if isinstance(found.beside.get("mask"), Mapping):
        whole = {name: torch.ones_like(leaf) for name, leaf in found.weights.items()} | _tensors(found.beside["mask"])
        flags = fitted(f"The mask in {found.file}", decoder, whole, all_out_in)
        masks = {name: place(leaf != 0) for name, leaf in flags if leaf.ndim >= 2}
        sparse = {name: live for name, live in masks.items() if tree.nonzeros(live) < live.numel()}
        masks = masks if sparse and "modelopt_state" not in found.beside else sparse
        params |= {name: torch.where(live, params[name], 0) for name, live in masks.items()}
    return Bundle(decoder, params, config, masks=masks, stored_dtype=stored_dtype(found.weights))


def _masks_apart(found: StateDict) -> StateDict:
    """Model Optimizer keeps each mask beside its dense weight."""
    masks = {name.replace(MODELOPT_MASK, ".weight"): x for name, x in found.weights.items() if MODELOPT_MASK in name}
    weights = {name: x for name, x in found.weights.items() if MODELOPT_MASK not in name}
    return found._replace(weights=weights, beside={**found.beside, "mask": masks}) if masks else found


def fitted(
    source: object, decoder: Decoder, weights: Mapping[str, Tensor], all_out_in: bool = False, model: object = None
) -> Iterator[tuple[str, Tensor]]:
    try:
        yield from leaves_from_hf(decoder, weights, all_out_in)
    except InputError as error:
        named = f"the model {model}" if isinstance(model, str | Path) else "the model"
        raise InputError(f"{source} does not fit {named}. {error}") from None


def stored_dtype(weights: Params) -> str:
    matrices = [x for name, x in weights.items() if x.ndim == 2 and not name.endswith(("_scale", ".scales"))]
    dtype = max(matrices, key=lambda x: (x.dtype in STORED_TYPES.values(), x.numel())).dtype
    return next((name for name, known in STORED_TYPES.items() if known == dtype), "float32")
