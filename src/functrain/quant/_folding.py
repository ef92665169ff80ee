"""Between the stored weights and those that the overlays compute."""

from dataclasses import replace

import torch
from torch import Tensor

from functrain import parallel, random, tree
from functrain.errors import InputError
from functrain.masks import weights
from functrain.models import Branch, Bundle, Decoder, LanguageModel
from functrain.models._overlay import ByMatrix, Overlay, Stack
from functrain.quant._blocks import BlockQuantizer
from functrain.quant._format import with_overlays
from functrain.quant._quantizer import Quantizer, of_inputs, of_weights
from functrain.random import Key
from functrain.tree import Params


def replaced_methods(quantizer: Overlay) -> set[str]:
    """Return the names of the methods and properties of our quantizer that a user's subclass has replaced."""
    if not isinstance(quantizer, Quantizer):
        return set()
    ours = BlockQuantizer if isinstance(quantizer, BlockQuantizer) else Quantizer
    members = {name: getattr(ours, name) for name in dir(ours) if not name.startswith("__")}
    methods = {name: member for name, member in members.items() if callable(member) or isinstance(member, property)}
    return {name for name, method in methods.items() if getattr(type(quantizer), name) is not method}


def has_own_grid(quantizer: Overlay) -> bool:
    """Tell whether a user's subclass changes more than how the scales are chosen, so that our codes cannot hold it."""
    return bool(replaced_methods(quantizer) - {"init", "fit", "units", "candidates", "assembled"})


def _folded_in(params: Params, stacks: dict[str, Stack]) -> Params:
    """With these overlays applied to the weights, and without their leaves."""
    spent = {f"{name}.{leaf}" for name, stack in stacks.items() for overlay in stack for leaf in overlay.axes}
    weights = {f"{name}.weight": ByMatrix(stacks).weight(params, name) for name, stack in stacks.items() if stack}
    return {name: weights.get(name, leaf) for name, leaf in params.items() if name not in spent}


def weight_quantizers(model: LanguageModel, params: Params) -> dict[str, Stack]:
    """The quantizers of the weights, for each matrix that has no other kind of overlay."""
    stacks = model.overlaid(params) if isinstance(model, Decoder) else {}
    return {name: own for name, x in stacks.items() if all(o.quantizes for o in x) and (own := tuple(of_weights(x)))}


def rounded(model: LanguageModel, params: Params) -> Params:
    """The same function with its weights rounded once and for all, and their quantizers off.

    It returns the new params.
    """
    return _folded_in(params, stacks) if (stacks := weight_quantizers(model, params)) else params


def rounded_in(model: Decoder, params: Params, branch: Branch) -> Params:
    """`rounded`, in this branch alone."""
    stacks = {
        name: own for name, own in weight_quantizers(model, params).items() if name in (*branch.readers, branch.writer)
    }
    return _folded_in(params, stacks) if stacks else params


def folded(model: Decoder, params: Params) -> tuple[Decoder, Params]:
    """The same function with no overlay but quantizers. One that lies under another kind is folded in too."""
    going, staying = dict[str, Stack](), model.overlaid(params)
    for name, stack in staying.items():
        if own := [x for x in stack if not x.quantizes and type(x).inputs is not Overlay.inputs]:
            raise InputError(f"The overlay {own[0]} changes the inputs of {name}, which a plain weight cannot do.")
        last = max([place for place, overlay in enumerate(stack, 1) if not overlay.quantizes], default=0)
        going[name] = tuple(overlay for overlay in stack[:last] if overlay is not of_inputs(stack))
        staying[name] = tuple(overlay for overlay in stack if overlay not in going[name])
    return (with_overlays(model, staying), _folded_in(params, going)) if any(going.values()) else (model, params)


def unquantized(model: Decoder, params: Params) -> tuple[Decoder, Params]:
    """A plain model with all overlays folded into its weights. Its inputs are no longer rounded.

    It returns `(model, params)`.
    """
    if not isinstance(model, Decoder) or model.linear is not model.overlays:
        return model, params
    model, params = folded(model, params)
    return with_overlays(model, {}), _folded_in(params, model.overlaid(params))


def without_overlays(bundle: Bundle) -> Bundle:
    """Return the bundle with all its overlays folded into its weights, as in `unquantized`."""
    model, params = unquantized(bundle.decoder, bundle.params)
    frozen = tuple(name for name in bundle.frozen if name in params)
    return replace(bundle, model=model, params=params, frozen=frozen)


def dithered(model: LanguageModel, params: Params, key: Key) -> Params:
    """The same function, with each matrix that lies on its grid moved to random places that round back to it.

    From the grid, no code changes until its updates add up to half a scale, which a short run never reaches. From a
    uniform place, the expected change of a rounded weight is its update. It returns the new params.
    """
    moved, overlays = dict(params), ByMatrix(stacks := weight_quantizers(model, params))
    for name, stack in stacks.items():
        own = parallel.whole({key: leaf for key, leaf in params.items() if key.startswith(f"{name}.")})
        weight, target, first = own[f"{name}.weight"], overlays.weight(own, name), of_weights(stack)[0]
        if not on_grid(weight, target):
            continue
        scale = own[f"{name}.{first.leaf}"]
        centre = first.round(weight, scale)
        # FP8 has 8 values to each doubling, so their spacing is at least a sixteenth of their size.
        spacing = centre.abs() / 16 if first.number == "fp8" else first.spread(scale, weight.shape[1])
        noisy = centre + spacing * (random.uniform(random.fold_in(key.to(weight.device), name), weight.shape) - 0.5)
        found = torch.where(overlays.weight(own | {f"{name}.weight": noisy}, name) == target, noisy, weight)
        moved[f"{name}.weight"] = parallel.like(found.to(weight.dtype), params[f"{name}.weight"])
    return moved


def on_grid(weight: Tensor, rounded: Tensor) -> bool:
    """Up to what storing in bfloat16 adds, which is well below the error of any of the formats."""
    return bool((weight - rounded).norm() <= 0.003 * weight.norm())


def fold(bundle: Bundle) -> Bundle:
    """The same function, with every overlay but the quantizers folded into its weights, which can be trained again."""
    model, params = folded(bundle.decoder, bundle.params)
    if model is bundle.model:
        return bundle
    for name, live in weights(bundle.masks).items():
        if params[name] is not bundle.params[name] and tree.nonzeros(params[name] * ~live):
            raise InputError(f"An overlay fills in masked weights of {name}. Drop its mask, or keep its zeros.")
    # LoRA keeps the matrices that it freezes in 16 bits.
    params = {k: x.float() if x.itemsize == 2 and x.ndim == 2 else x for k, x in params.items()}
    frozen = () if params.keys() <= set(bundle.frozen) else tuple(name for name in bundle.frozen if name in params)
    return replace(bundle, model=model, params=params, frozen=frozen)
