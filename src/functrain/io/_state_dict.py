"""Other tools store weights with safetensors or `torch.save`. Such a file is read without running any of its code."""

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
    """This is all else in the file, such as `cfg` and `mask`."""

    def ending(self, *suffixes: str) -> Tensor | None:
        """Return the first weight whose name has one of these endings."""
        return next((tensor for name, tensor in self.weights.items() if name.endswith(suffixes)), None)


def read_state_dict(file: Path) -> StateDict:
    """Read the weights, which may be at the top of the file or wrapped in a training checkpoint."""
    if not file.is_file():
        raise InputError(f"There is no file {file}.")
    try:
        top: Any = load_file(file) if file.suffix == ".safetensors" else torch.load(file, "cpu", weights_only=True)
    except Exception as error:
        reason = first_line(error) if file.suffix == ".safetensors" else "it is damaged, or holds more than tensors"
        raise InputError(f"Cannot read {file} as a state dict: {reason}.") from error
    top = top if isinstance(top, Mapping) else {}
    wrapped = [top[key] for key in _WRAPPERS if isinstance(top.get(key), Mapping)]
    weights = _tensors(wrapped[0] if wrapped else top)
    if not weights:
        raise InputError(f"{file} does not hold a state dict, which maps names to tensors.")
    return StateDict(file, weights, top)


def _tensors(entries: Mapping[Any, Any]) -> Params:
    """Return the entries that are tensors, without the prefixes that DDP and `torch.compile` add to their names."""
    return {
        re.sub(r"^((module|_orig_mod)\.)+", "", str(name)): value
        for name, value in entries.items()
        if isinstance(value, Tensor)
    }


def connectome_config(state: StateDict) -> dict[str, Any] | None:
    """Return the config of a connectome GPT's checkpoint. It is None for another model, or if no sizes are known."""
    qkv = state.ending("c_attn.weight")
    is_gpt2 = state.ending("wpe.weight", "ln_1.weight") is not None
    if qkv is None or is_gpt2:
        return None
    config: dict[str, Any] = {"model_type": MODEL_TYPE}
    embedding = state.ending("wte.weight")
    if embedding is not None:
        config["vocab_size"] = len(embedding)

    sizes = state.beside.get("cfg")
    if isinstance(sizes, Mapping):
        return config | {name: sizes[name] for name in _CONNECTOME_SIZES if name in sizes}
    frequencies = state.ending("rotary.inv_freq")  # There is one for each pair of a head's channels.
    if frequencies is None:
        return None
    layers = sum(name.endswith("c_attn.weight") for name in state.weights)
    width = qkv.shape[-1]
    return config | {"n_layer": layers, "n_embd": width, "n_head": width // (2 * len(frequencies))}


def to_bundle(state: StateDict, config: Mapping[str, Any], place: Placer, model: object = None) -> Bundle:
    """Return the model of `config` with these weights and their masks. Messages call it by the name `model`."""
    state = _with_masks_apart(state)
    # The fused q, k and v matrix is (3d, d) in minGPT's files and (d, 3d) in transformers'.
    qkv = state.ending("c_attn.weight")
    all_out_in = qkv is not None and qkv.shape[0] > qkv.shape[-1]
    decoder = _with_stored_vocabulary(models.decoder(config), state, all_out_in, model)

    leaves = {name: place(leaf) for name, leaf in fitted(state.file, decoder, state.weights, all_out_in, model)}
    params = {name: leaves[name] for name in decoder.axes.patterns}
    masks = _masks(state, decoder, all_out_in, place)
    params |= {name: torch.where(mask, params[name], 0) for name, mask in masks.items()}
    return Bundle(decoder, params, config, masks=masks, stored_dtype=stored_dtype(state.weights))


def _with_stored_vocabulary(decoder: Decoder, state: StateDict, all_out_in: bool, model: object) -> Decoder:
    """Return the decoder with the vocabulary size that the file has, and with its head tied only if the file's is."""
    embedding = state.ending("wte.weight", "embed_tokens.weight", "embed_in.weight")
    if embedding is None or decoder.config.family == MODEL_TYPE:
        return decoder
    # Model Optimizer's fine-tuning adds one token, [PAD].
    if "modelopt_state" in state.beside and len(embedding) - decoder.vocab not in (0, 1):
        raise InputError(
            f"{state.file} is for another model: it has {len(embedding):,} tokens, and {model} {decoder.vocab:,}. "
            "If tokens were added to it, name the folder that has them as the model."
        )
    head = state.ending("lm_head.weight", "embed_out.weight")
    tied = head is None or (not all_out_in and decoder.config.tied and torch.equal(head, embedding))
    return Decoder(replace(decoder.config, vocab=len(embedding), tied=tied))


def _masks(state: StateDict, decoder: Decoder, all_out_in: bool, place: Placer) -> Params:
    """Return the masks that the file holds.

    If a connectome has any pruned weight, every matrix gets a mask. In a Model Optimizer file, only the matrices that
    have pruned weights get one.
    """
    if not isinstance(state.beside.get("mask"), Mapping):
        return {}
    all_live = {name: torch.ones_like(leaf) for name, leaf in state.weights.items()}
    flags = fitted(f"The mask in {state.file}", decoder, all_live | _tensors(state.beside["mask"]), all_out_in)
    masks = {name: place(leaf != 0) for name, leaf in flags if leaf.ndim >= 2}
    sparse = {name: mask for name, mask in masks.items() if tree.nonzeros(mask) < mask.numel()}
    return masks if sparse and "modelopt_state" not in state.beside else sparse


def _with_masks_apart(state: StateDict) -> StateDict:
    """Move Model Optimizer's masks, which it stores among the weights, to `beside["mask"]`."""
    weights = {}
    masks = {}
    for name, tensor in state.weights.items():
        if MODELOPT_MASK in name:
            masks[name.replace(MODELOPT_MASK, ".weight")] = tensor
        else:
            weights[name] = tensor
    return state._replace(weights=weights, beside={**state.beside, "mask": masks}) if masks else state


def fitted(
    origin: object, decoder: Decoder, weights: Mapping[str, Tensor], all_out_in: bool = False, model: object = None
) -> Iterator[tuple[str, Tensor]]:
    """Yield the decoder's leaves from Hugging Face's weights. If they do not fit, the message names their `origin`."""
    try:
        yield from leaves_from_hf(decoder, weights, all_out_in)
    except InputError as error:
        named = f"the model {model}" if isinstance(model, str | Path) else "the model"
        raise InputError(f"{origin} does not fit {named}. {error}") from None


def stored_dtype(weights: Params) -> str:
    """Return the type of the largest matrix that is in a type that functrain stores, or else float32."""
    name_of = {dtype: name for name, dtype in STORED_TYPES.items()}
    matrices = []
    for name, tensor in weights.items():
        if tensor.ndim == 2 and tensor.dtype in name_of and not name.endswith(("_scale", ".scales")):
            matrices.append(tensor)
    return name_of[max(matrices, key=Tensor.numel).dtype] if matrices else "float32"
