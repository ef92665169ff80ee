"""PEFT sees a base model as transformers holds it in memory. These classes show the decoder and a `ModuleLM` so."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from functrain import axes, models, quant
from functrain.errors import InputError
from functrain.models import Decoder, Model, ModuleLM
from functrain.models._bundle import Bundle
from functrain.models._decoder.config import fresh_sizes
from functrain.models._decoder.families import hf_config
from functrain.models._decoder.families._family import Stored
from functrain.models._decoder.weights import hf_tensor, stored_tensors
from functrain.models._wrapped.stock import stock_model, with_text_settings
from functrain.tree import Params

_HEAD = "lm_head.weight"


def tensors_in_memory(model: Model) -> list[Stored]:
    """Return the tensors of transformers' model, in its order, each with the leaves that it holds.

    Both of a tied pair are listed only for a `ModuleLM`.
    """
    if isinstance(model, Decoder):
        tensors = stored_tensors(model, in_memory=True)
        return [tensor._replace(name=_HEAD) if tensor.parts == ("head.weight",) else tensor for tensor in tensors]
    assert isinstance(model, ModuleLM)
    by_key = {}
    for path, leaf in model.wiring.leaves.items():
        slot = model.skeleton.slots[path]
        by_key[slot.key] = Stored(slot.key, (leaf,), slot.transposed, expert="all" if slot.by_expert else None)
    return [by_key[key] for key in model.skeleton.types if key in by_key]


def sizes_in_folder(model: Model) -> dict[str, int]:
    """Return the size of each axis in the model's config. The folder of a pruned model is padded to these."""
    if isinstance(model, Decoder):
        return fresh_sizes(model.config)
    assert isinstance(model, ModuleLM)
    leaves = {name: slot.to_leaf(torch.empty(slot.shape, device="meta")) for name, slot in model.slots.items()}
    return axes.sizes(model.axes, leaves)


class Base:
    """A base is a model that has been taken apart, so that an adapter can be added to its weights."""

    tensors: dict[str, Stored]
    weights: Params
    """An adapter may change just one of a tied pair, so both are here."""
    embed: str
    head: str | None
    is_tied: bool

    def rebuilt(self, weights: Params) -> Bundle:
        """Return the plain model with these weights. Its vocabulary may have grown, and its head come untied."""
        raise NotImplementedError

    def conversions(self) -> Sequence[Any]:
        """Return transformers' rules for the names that its earlier versions gave to the tensors."""
        raise NotImplementedError

    def stays_tied(self, weights: Params) -> bool:
        return self.is_tied and torch.equal(weights[self.embed], weights[str(self.head)])


def base_of(bundle: Bundle) -> Base:
    return _DecoderBase(bundle) if isinstance(bundle.model, Decoder) else _WrappedBase(bundle)


class _DecoderBase(Base):
    def __init__(self, bundle: Bundle) -> None:
        self._bundle = bundle
        self._model, params = quant.unquantized(bundle.decoder, bundle.params)
        config = self._model.config
        params = axes.pad(self._model.axes, params, sizes_in_folder(self._model))
        params = {"head.weight": params["embed.weight"]} | params
        untied = Decoder(replace(config, tied=False))
        self.tensors = {tensor.name: tensor for tensor in tensors_in_memory(untied)}
        self.weights = {name: hf_tensor(untied, tensor, params) for name, tensor in self.tensors.items()}
        self.embed = next(name for name, tensor in self.tensors.items() if tensor.parts == ("embed.weight",))
        self.head = _HEAD
        self.is_tied = config.tied

    def rebuilt(self, weights: Params) -> Bundle:
        model = Decoder(replace(self._model.config, tied=self.stays_tied(weights), vocab=len(weights[self.embed])))
        params = models.from_stock_weights(model, weights)
        return replace(self._bundle, model=model, params=params, config=hf_config(model, self._bundle.config))

    def conversions(self) -> Sequence[Any]:
        from transformers.conversion_mapping import get_checkpoint_conversion_mapping

        return get_checkpoint_conversion_mapping(self._bundle.config.get("model_type")) or ()


class _WrappedBase(Base):
    def __init__(self, bundle: Bundle[Any]) -> None:
        self._bundle = bundle
        model, params = quant.unquantized(bundle.model, bundle.params)
        params = axes.pad(model.axes, params, sizes_in_folder(model))
        self._model: ModuleLM = model
        self.tensors = {tensor.name: tensor for tensor in tensors_in_memory(model)}
        self.weights = {}
        for name, tensor in self.tensors.items():
            leaf = tensor.parts[0]
            self.weights[name] = model.slots[leaf].to_stock(params[leaf])
        self.embed = model.slots["embed.weight"].key if "embed.weight" in model.slots else ""
        self.head = model.wiring.head and f"{model.wiring.head}.weight"
        self.is_tied = model.head_name == "embed"

    def rebuilt(self, weights: Params) -> Bundle:
        model = self._model
        if self.embed and len(weights[self.embed]) != len(self.weights[self.embed]):
            model = model.with_vocab(len(weights[self.embed]))
        if self.is_tied and not self.stays_tied(weights):
            untied = {"tie_word_embeddings": False}
            model = stock_model(with_text_settings(model.config or {}, untied) | untied)

        params = Params()
        for path, leaf in model.wiring.leaves.items():
            slot = model.skeleton.slots[path]
            weight = weights[slot.key]
            if weight.shape != slot.shape:
                raise InputError(f"{slot.key} has the shape {tuple(weight.shape)} there, and {slot.shape} in the model")
            if leaf not in params:
                # An untied head may still be the embedding's tensor, and a step cannot donate one tensor twice.
                params[leaf] = slot.to_leaf(weight).clone() if leaf.startswith("head.") else slot.to_leaf(weight)
            elif not torch.equal(params[leaf], slot.to_leaf(weight)):
                raise InputError(f"it changes just one use of {slot.key}, which the model shares between layers")
        params = {name: leaf.contiguous() for name, leaf in params.items()}
        config = self._bundle.config if model is self._model else model.config or {}
        return replace(self._bundle, model=model, params=params, config=config)

    def conversions(self) -> Sequence[Any]:
        return conversions_of(self._model)


def conversions_of(model: ModuleLM) -> Sequence[Any]:
    from transformers.conversion_mapping import get_model_conversion_mapping

    root: Any = model.skeleton.root
    return get_model_conversion_mapping(root)
