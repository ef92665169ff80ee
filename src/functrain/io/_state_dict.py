"""Other tools store weights with safetensors or `torch.save`. Such a file is read without running any of its code."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import torch
from safetensors.torch import load_file
from torch import Tensor

from functrain import tree
from functrain._runtime.paged import page
from functrain.errors import InputError, first_line
from functrain.io._layouts import reader_of
from functrain.models import Decoder, Model, ModuleLM
from functrain.models._bundle import STORED_TYPES, Bundle, Placer
from functrain.models._decoder.families.connectome import MODEL_TYPE
from functrain.models._decoder.weights import leaves_from_hf
from functrain.tree import Params

MODELOPT_MASK = "._weight_mask"
_WRAPPERS = ("model_state_dict", "state_dict", "model", "weights")
_CONNECTOME_SIZES = ("block_size", "vocab_size", "n_layer", "n_head", "n_embd", "bias")
_Leaves: TypeAlias = Callable[[Mapping[str, Tensor]], Iterator[tuple[str, Tensor]]]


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


def to_bundle(state: StateDict, model: Model, config: Mapping[str, Any], place: Placer, name: object = None) -> Bundle:
    """Return the `model` of `config` with these weights and their masks. Messages call it by this `name`."""
    state = _with_masks_apart(state)
    bundle, leaves_in = (
        _as_decoder(state, model, config, name) if isinstance(model, Decoder) else _as_stock(state, model)
    )
    leaves = {key: place(leaf) for key, leaf in fitted(state.file, leaves_in(state.weights), name)}
    order = bundle.model.slots if isinstance(bundle.model, ModuleLM) else bundle.axes.patterns
    params = {key: leaves[key] for key in order}
    masks = _masks(state, leaves_in, place)
    params |= {key: torch.where(mask, params[key], 0) for key, mask in masks.items()}
    return replace(bundle, params=params, masks=masks, stored_dtype=stored_dtype(state.weights))


def _as_decoder(state: StateDict, decoder: Decoder, config: Mapping[str, Any], name: object) -> tuple[Bundle, _Leaves]:
    """Return the model that fits the file, with its leaves on the meta device, and the function that reads them."""
    # The fused q, k and v matrix is (3d, d) in minGPT's files and (d, 3d) in transformers'.
    qkv = state.ending("c_attn.weight")
    all_out_in = qkv is not None and qkv.shape[0] > qkv.shape[-1]
    decoder = _with_stored_vocabulary(decoder, state, all_out_in, name)
    with torch.device("meta"):
        shapes = decoder.init(0)
    return Bundle(decoder, shapes, config), lambda weights: leaves_from_hf(decoder, weights, all_out_in)


def _as_stock(state: StateDict, model: Any) -> tuple[Bundle, _Leaves]:
    """Do what `_as_decoder` does, for transformers' own model."""
    if "embed.weight" in model.slots:
        embedding = state.ending(".".join(model.slots["embed.weight"].key.split(".")[-2:]))
        if embedding is not None and len(embedding) != model.slots["embed.weight"].shape[0]:
            model = model.with_vocab(len(embedding))
    reader = reader_of(model, state.weights)
    carried = {name: page(state.weights[name]) for name in reader.carried}
    bundle = Bundle(reader.model, {}, reader.config({}), files=reader.source(None).as_files(), carried=carried)
    return bundle, lambda weights: reader_of(reader.model, weights).leaves()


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


def _masks(state: StateDict, leaves_in: _Leaves, place: Placer) -> Params:
    """Return the masks that the file holds.

    If a connectome has any pruned weight, every matrix gets a mask. In a Model Optimizer file, only the matrices that
    have pruned weights get one.
    """
    if not isinstance(state.beside.get("mask"), Mapping):
        return {}
    all_live = {name: torch.ones_like(leaf) for name, leaf in state.weights.items()}
    flags = fitted(f"The mask in {state.file}", leaves_in(all_live | _tensors(state.beside["mask"])))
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


def fitted(origin: object, leaves: Iterator[tuple[str, Tensor]], model: object = None) -> Iterator[tuple[str, Tensor]]:
    """Yield the leaves as they are read from some weights. If those do not fit, the message names their `origin`."""
    try:
        yield from leaves
    except InputError as error:
        named = f"the model {model}" if isinstance(model, str | Path) else "the model"
        raise InputError(f"{origin} does not fit {named}. {error}") from None


def stored_dtype(weights: Params) -> str:
    """Return the type of the largest matrix that is in a type that functrain stores, or else float32."""
    name_of = {dtype: name for name, dtype in STORED_TYPES.items()}
    matrices = []
    for name, tensor in weights.items():
        if tensor.ndim == 2 and tensor.dtype in name_of and not name.endswith(("_scale", "_scale_inv", ".scales")):
            matrices.append(tensor)
    return name_of[max(matrices, key=Tensor.numel).dtype] if matrices else "float32"
