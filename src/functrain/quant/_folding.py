"""Folding turns the weights that overlays compute into stored ones."""

from collections.abc import Collection
from dataclasses import replace

import torch
from torch import Tensor

from functrain import masks, parallel, random, tree
from functrain.errors import InputError
from functrain.models import Bundle, LanguageModel, Model
from functrain.models._bundle import model_of
from functrain.models._overlay import ByMatrix, Overlay, Stack
from functrain.models._protocol import SomeModel, active_overlays, starting_with
from functrain.quant._blocks import BlockQuantizer, ReorderedBlockQuantizer
from functrain.quant._format import with_overlays
from functrain.quant._grid import Grid
from functrain.quant._quantizer import Quantizer, of_inputs, of_weights
from functrain.random import Key
from functrain.tree import Params


def replaced_methods(quantizer: Overlay) -> set[str]:
    """Return the names of the methods and properties of our quantizer that a user's subclass has replaced."""
    if not isinstance(quantizer, Quantizer):
        return set()
    built_in = next(
        kind for kind in (ReorderedBlockQuantizer, BlockQuantizer, Grid, Quantizer) if isinstance(quantizer, kind)
    )
    members = {name: getattr(built_in, name) for name in dir(built_in) if not name.startswith("__")}
    methods = {name: member for name, member in members.items() if callable(member) or isinstance(member, property)}
    return {name for name, method in methods.items() if getattr(type(quantizer), name) is not method}


def has_own_grid(quantizer: Overlay) -> bool:
    """Tell whether a user's subclass changes more than how the scales are chosen, so that our codes cannot hold it."""
    return bool(replaced_methods(quantizer) - {"init", "fit", "units", "candidates", "storable", "assembled"})


def _folded_in(params: Params, stacks: dict[str, Stack]) -> Params:
    """Return the params with these overlays applied to the weights, and without their leaves."""
    spent = {f"{name}.{leaf}" for name, stack in stacks.items() for overlay in stack for leaf in overlay.axes}
    weights = {f"{name}.weight": ByMatrix(stacks).weight(params, name) for name, stack in stacks.items() if stack}
    return {name: weights.get(name, leaf) for name, leaf in params.items() if name not in spent}


def weight_quantizers(model: LanguageModel, params: Params) -> dict[str, Stack]:
    """Return the quantizers of the weights, for each matrix that has no other kind of overlay."""
    quantizers: dict[str, Stack] = {}
    for name, stack in active_overlays(model, params).items():
        if all(overlay.quantizes for overlay in stack) and of_weights(stack):
            quantizers[name] = tuple(of_weights(stack))
    return quantizers


def rounded(model: LanguageModel, params: Params) -> Params:
    """Return params that compute the same, with the weights rounded once and for all and their quantizers off."""
    stacks = weight_quantizers(model, params)
    return _folded_in(params, stacks) if stacks else params


def with_matrices_rounded(model: Model, params: Params, matrices: Collection[str]) -> Params:
    """Do what `rounded` does, to these matrices alone."""
    stacks = {name: stack for name, stack in weight_quantizers(model, params).items() if name in matrices}
    return _folded_in(params, stacks) if stacks else params


def folded(model: SomeModel, params: Params) -> tuple[SomeModel, Params]:
    """Return a model and params that compute the same, with all overlays but quantizers folded into the weights.

    A weight quantizer that applies before an overlay of another kind has to be folded in too.
    """
    going: dict[str, Stack] = {}
    staying: dict[str, Stack] = {}
    for name, stack in model.overlaid(params).items():
        end_of_others = 0
        for place, overlay in enumerate(stack):
            if overlay.quantizes:
                continue
            if type(overlay).inputs is not Overlay.inputs:
                raise InputError(f"The overlay {overlay} changes the inputs of {name}, which a plain weight cannot do.")
            end_of_others = place + 1
        going[name] = tuple(overlay for overlay in stack[:end_of_others] if overlay is not of_inputs(stack))
        staying[name] = tuple(overlay for overlay in stack if overlay not in going[name])
    if not any(going.values()):
        return model, params
    return with_overlays(model, staying), _folded_in(params, going)


def unquantized(model: SomeModel, params: Params) -> tuple[SomeModel, Params]:
    """Return a plain model and its params, with all overlays folded into the weights. It rounds no inputs."""
    if not isinstance(model, Model) or model.linear is not model.overlays:
        return model, params
    model, params = folded(model, params)
    return with_overlays(model, {}), _folded_in(params, model.overlaid(params))


def without_overlays(bundle: Bundle) -> Bundle:
    """Return the bundle with all its overlays folded into its weights, as in `unquantized`."""
    model, params = unquantized(model_of(bundle), bundle.params)
    frozen = tuple(name for name in bundle.frozen if name in params)
    return replace(bundle, model=model, params=params, frozen=frozen)


def dithered(model: LanguageModel, params: Params, key: Key) -> Params:
    """Return params that compute the same, with noise added to each matrix whose weights are already rounded.

    Each weight moves to a random value that still rounds to the same grid point.

    A weight that starts exactly on a grid point keeps its code until its updates add up to half a scale, which a short
    run never reaches. If it starts uniformly within its rounding interval, the expected change of the rounded weight
    equals the update.
    """
    stacks = weight_quantizers(model, params)
    overlays = ByMatrix(stacks)
    moved = dict(params)
    for name, stack in stacks.items():
        leaves = parallel.whole(starting_with(f"{name}.", params))
        weight = leaves[f"{name}.weight"]
        target = overlays.weight(leaves, name)
        if not on_grid(weight, target):
            continue
        first = of_weights(stack)[0]
        noisy = _with_noise(first, weight, leaves[f"{name}.{first.leaf}"], random.fold_in(key.to(weight.device), name))
        rounds_back = overlays.weight(leaves | {f"{name}.weight": noisy}, name) == target
        weight = torch.where(rounds_back, noisy, weight).to(weight.dtype)
        moved[f"{name}.weight"] = parallel.like(weight, params[f"{name}.weight"])
    return moved


def _with_noise(quantizer: Quantizer, weight: Tensor, scale: Tensor, key: Key) -> Tensor:
    """Return each weight's grid point, plus uniform noise as wide as the grid's spacing."""
    centre = quantizer.round(weight, scale)
    # FP8 has 8 values to each doubling, so their spacing is at least a sixteenth of their size.
    spacing = centre.abs() / 16 if quantizer.number == "fp8" else quantizer.spread(scale, weight.shape[1])
    return centre + spacing * (random.uniform(key, weight.shape) - 0.5)


def on_grid(weight: Tensor, rounded: Tensor) -> bool:
    """Tell whether rounding changes no more than storing in bfloat16 does, which is far less than any format."""
    return bool((weight - rounded).norm() <= 0.003 * weight.norm())


def fold(bundle: Bundle) -> Bundle:
    """Return a bundle that computes the same, with every overlay but the quantizers folded into its weights.

    If the overlays had frozen all of the model's weights, the weights become trainable again.
    """
    model, params = folded(model_of(bundle), bundle.params)
    if model is bundle.model:
        return bundle
    for name, live in masks.weights(bundle.masks).items():
        if params[name] is not bundle.params[name] and tree.nonzeros(params[name] * ~live):
            raise InputError(f"An overlay fills in masked weights of {name}. Drop its mask, or keep its zeros.")
    # LoRA keeps the matrices that it freezes in 16 bits.
    params = {name: leaf.float() if leaf.itemsize == 2 and leaf.ndim == 2 else leaf for name, leaf in params.items()}
    all_are_frozen = params.keys() <= set(bundle.frozen)
    frozen = () if all_are_frozen else tuple(name for name in bundle.frozen if name in params)
    return replace(bundle, model=model, params=params, frozen=frozen)
