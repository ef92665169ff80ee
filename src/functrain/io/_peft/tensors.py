"""An adapter's file holds the factors of the blocks' matrices, and any table that has changed."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from functrain import axes, parallel
from functrain.io._peft.base import sizes_in_folder, tensors_in_memory
from functrain.models import Decoder, ModuleLM
from functrain.models._adapters import LoRA
from functrain.models._bundle import Bundle
from functrain.models._decoder.families._family import Stored
from functrain.models._decoder.weights import hf_tensor
from functrain.models._wrapped.stock import stock_model
from functrain.tree import Params


class Size(NamedTuple):
    rank: int
    alpha: float
    of_experts: bool


def loaded_shapes(bundle: Bundle[ModuleLM]) -> dict[str, tuple[int, ...]]:
    """Return the shape that each leaf had in transformers' model when the bundle was loaded."""
    loaded = stock_model(bundle.config) if bundle.config else bundle.model
    return {name: slot.shape for name, slot in loaded.slots.items()}


def trained_tables(bundle: Bundle) -> Params:
    """Return the embeddings and the head that were trained or have grown, whole, under transformers' names."""
    model = bundle.model
    stacks = model.overlaid(bundle.params)
    grown = _grown_leaves(bundle)
    leaves = {*model.embeddings, "head.weight", *grown}
    tables = Params()
    for stored in tensors_in_memory(model):
        leaf = stored.parts[0]
        if leaf not in leaves:
            continue
        leaves.remove(leaf)  # PEFT keeps a tied pair tied.
        name = leaf.removesuffix(".weight")
        has_update = not all(overlay.quantizes for overlay in stacks.get(name, ()))
        if leaf not in bundle.frozen or has_update or leaf in grown:
            table = model.overlays.computed(bundle.params, name) if name in stacks else bundle.params[leaf]
            tables[stored.name] = parallel.whole(table).float()
    return tables


def _grown_leaves(bundle: Bundle[Any]) -> list[str]:
    """Return the leaves that have rows for added tokens. `resize_token_embeddings` would draw those at random."""
    model = bundle.model
    if isinstance(model, ModuleLM):
        shapes = loaded_shapes(bundle)
        return [name for name in model.token_leaves if shapes.get(name) != model.slots[name].shape]
    return list(model.token_leaves) if model.vocab > bundle.config.get("vocab_size", model.vocab) else []


def block_factors(bundle: Bundle) -> tuple[Params, dict[str, Size]]:
    """Return the blocks' A and B under PEFT's names, and the rank and alpha of each module or tensor of experts."""
    model = bundle.model
    stacks = model.overlaid(bundle.params)
    loras = {name: stack[0] for name, stack in stacks.items() if name in model.in_blocks and isinstance(stack[0], LoRA)}
    axis_sizes = axes.sizes(model.axes, bundle.params)
    in_folder = sizes_in_folder(model)
    tensors = Params()
    sizes = {}
    for stored in tensors_in_memory(model):
        names = [part.removesuffix(".weight") for part in stored.parts]
        adapters = {name: loras[name] for name in names if name in loras}
        if not adapters:
            continue
        module = stored.name.removesuffix(".weight")
        factors = _padded_factors(bundle, adapters, axis_sizes, in_folder)
        if isinstance(model, ModuleLM):
            a, b, scale = _plain_factors(model, factors, names[0], adapters[names[0]])
        else:
            a, b, scale = _fused_factors(bundle.decoder, factors, stored, adapters, axis_sizes | in_folder)
        sizes[module] = Size(rank=len(a), alpha=scale * len(a), of_experts=bool(stored.expert))
        if stored.expert:  # Our experts share one A, and in PEFT each has its own.
            module = module.rpartition(".")[0]
            a = a.repeat(len(b), 1)
            b = b.permute(1, 2, 0).flatten(1)
            # PEFT wraps this adapter around the one that the experts have already.
            wrapped = [key for key in tensors if key.startswith(f"{module}.lora_")]
            for key in wrapped:
                tensors[key.replace(".lora_", ".base_layer.lora_")] = tensors.pop(key)
        tensors[f"{module}.lora_A.weight"] = a
        tensors[f"{module}.lora_B.weight"] = b
    return tensors, sizes


def _padded_factors(bundle: Bundle, names: Iterable[str], sizes: dict[str, int], in_folder: dict[str, int]) -> Params:
    """Return the factors of these matrices, padded from their `sizes` as their weights are in the base's folder."""
    leaves = [f"{name}.{factor}" for name in names for factor in ("lora_a", "lora_b")]
    factors = {leaf: bundle.params[leaf] for leaf in leaves}
    padded: Params = parallel.whole(axes.pad(axes.Axes(bundle.axes.patterns, sizes), factors, sizes | in_folder))
    return padded


def _plain_factors(model: ModuleLM, factors: Params, name: str, adapter: LoRA) -> tuple[Tensor, Tensor, float]:
    """Return A, B and the scale of a matrix of a `ModuleLM`. The B of experts is (experts, out, rank)."""
    slot = model.slots[f"{name}.weight"]._replace(transposed=False)
    return factors[f"{name}.lora_a"], slot.to_stock(factors[f"{name}.lora_b"]), adapter.alpha / adapter.rank


def _fused_factors(
    model: Decoder, factors: Params, stored: Stored, adapters: Mapping[str, LoRA], sizes: dict[str, int]
) -> tuple[Tensor, Tensor, float]:
    """Return A, B and the scale of the module that holds these matrices of the decoder, at these `sizes`.

    Where that module holds q, k and v, their A are stacked, and their B lie on the diagonal.
    """
    # The module has one scale. Each A makes up for the difference between that and its adapter's.
    scales = {name: adapter.alpha / adapter.rank for name, adapter in adapters.items()}
    scale = next(iter(scales.values()))
    a = torch.cat([factors[f"{name}.lora_a"] * (scales[name] / scale) for name in adapters])

    rows = [axes.shape(model.axes, part, sizes)[0] for part in stored.parts]
    blocks = []
    for part, count in zip(stored.parts, rows, strict=True):
        blocks.append(factors.get(f"{part.removesuffix('.weight')}.lora_b", a.new_zeros(count, 0)))
    b_by_part = dict(zip(stored.parts, torch.block_diag(*blocks).split(rows), strict=True))
    return a, hf_tensor(model, stored._replace(transposed=False), b_by_part), scale
