"""Whether a file can hold a model's quantizers packed, as they were asked for."""

import logging
from collections.abc import Mapping
from dataclasses import replace

import torch

from functrain import masks, quant
from functrain.errors import InputError
from functrain.io._described import (
    checked_config,
    described,
    is_own,
    own_folder_reason,
    require_declared_biases,
    require_usual_linear,
)
from functrain.io._layouts import HFModel, to_hf
from functrain.io._quantized import is_for_mlx, packing_of
from functrain.io._source import Source
from functrain.masks import Masks
from functrain.models import Decoder, Model
from functrain.models._bundle import Bundle
from functrain.models._overlay import Stack
from functrain.quant import BlockQuantizer, Grid
from functrain.quant._folding import has_own_grid
from functrain.quant._format import with_overlays
from functrain.quant._quantizer import of_inputs, of_weights
from functrain.sparse._pattern import is_sparse
from functrain.tree import Params

log = logging.getLogger("functrain")


def check_save(bundle: Bundle, *, allow_dequantized: bool = False) -> None:
    """Raise if `save` would refuse this model, so that a run finds out before its work. It reads no weights.

    If the model has a format and no scales yet, it is judged as it will be once it has them. A model in llama.cpp's
    types is judged as a GGUF file, and any other as a folder. `allow_dequantized` is as in `save`.
    """
    model = bundle.model
    if needs_own_folder(bundle, allow_dequantized):  # It holds any overlay that JSON can describe.
        described(bundle)
        return
    require_described(bundle)
    stacks = model.overlaid(bundle.params)
    if not quant.step_names(bundle.params):
        stacks |= {name: model.overlays.of(name) for name in model.in_blocks}
    if not allow_dequantized:
        require_packable(bundle, stacks, gguf=has_block_types(stacks))


def needs_own_folder(bundle: Bundle, allow_dequantized: bool) -> bool:
    """Tell whether `save` writes functrain's own folder. For a user's grid alone, it may dequantize instead."""
    return is_own(bundle) if allow_dequantized else bool(own_folder_reason(bundle))


def require_described(bundle: Bundle) -> None:
    """Raise unless a Hugging Face config describes all that the model computes with, but for its overlays."""
    if isinstance(bundle.model, Decoder):
        checked_config(bundle.model, bundle.config)
        require_declared_biases(bundle.model, bundle.params)
    else:
        require_usual_linear(bundle.model)


def fitting_carried(bundle: Bundle, hf: HFModel) -> Params:
    """Return the bundle's carried tensors, or none if they do not fit the residual stream of `hf` any more."""
    if not (bundle.carried and isinstance(hf.model, Decoder)):
        return bundle.carried
    width = hf.widths.get("residual", hf.model.config.width)
    original_width = Source.of(bundle.files).width or bundle.decoder.config.width
    if width == hf.model.config.width == original_width:
        return bundle.carried
    log.warning(
        f"The model's tower or prediction head was made for a residual width of {original_width}, which has changed. "
        "It no longer fits, so only the text model is written."
    )
    return {}


def sized_for_packing(model: Model, params: Params, alive: Masks) -> HFModel:
    """Return `to_hf` of a model that has quantizers. It raises if that would move their scales' groups."""
    hf = to_hf(model, params, alive)
    is_rescaled = isinstance(model, Decoder) and hf.model.config.width != model.config.width
    if masks.live_indices(alive) or is_rescaled:
        raise _pruned_and_quantized()
    return hf


def require_packable(bundle: Bundle, stacks: Mapping[str, Stack], *, gguf: bool) -> None:
    if obstacle := packing_obstacle(bundle, stacks, gguf=gguf):
        raise InputError(
            f"This model cannot be stored in its quantized format: {obstacle}. `functrain quantize` makes a GGUF file "
            "of it, and `allow_dequantized` stores its rounded weights at full size."
        )


def has_block_types(stacks: Mapping[str, Stack]) -> bool:
    return any(isinstance(overlay, BlockQuantizer) for stack in stacks.values() for overlay in stack)


def packing_obstacle(bundle: Bundle, stacks: Mapping[str, Stack], *, gguf: bool) -> str:
    """Say why some matrix with these overlays would be stored at full size. The text is empty if none would."""
    for name, stack in stacks.items():
        for place, overlay in enumerate(stack):
            if not overlay.quantizes and of_weights(stack[:place]):
                return f"an overlay lies on top of the quantizer of {name}"
            if has_own_grid(overlay):
                return f"no format has the grid of {type(overlay).__name__}, the quantizer of {name}"
            if isinstance(overlay, Grid) and not overlay.has_zero and is_sparse(bundle.masks, name):
                return f"{name} is sparse, and {overlay.number} has no exact zero"
    quantizers = {name: tuple(overlay for overlay in stack if overlay.quantizes) for name, stack in stacks.items()}
    quantizers = {name: stack for name, stack in quantizers.items() if stack}
    if gguf:
        return _gguf_obstacle(quantizers)
    # A model in llama.cpp's types is saved to a folder as dequantized values, since that is what such a request means.
    if not quantizers or has_block_types(quantizers):
        return ""
    return _folder_obstacle(bundle, quantizers)


def _gguf_obstacle(quantizers: Mapping[str, Stack]) -> str:
    for name, stack in quantizers.items():
        is_block_type = len(stack) == 1 and isinstance(stack[0], BlockQuantizer)
        if not is_block_type and not of_inputs(stack):  # `shaped` refuses rounded inputs outright.
            return f"GGUF has no type for the quantizer of {name}"
    return ""


def _folder_obstacle(bundle: Bundle, quantizers: Mapping[str, Stack]) -> str:
    model = bundle.model
    tables = sorted(quantizers.keys() - set(model.in_blocks))
    if tables and not is_for_mlx(quantizers):
        return f"compressed-tensors packs only the matrices of the blocks, and not {tables[0]}"
    plain = with_overlays(model, {})
    leaves = plain.axes.patterns if isinstance(model, Decoder) else model.plain_leaves(bundle.params)
    shapes = {name: torch.empty(bundle.params[name].shape, device="meta") for name in leaves}
    if masks.live_indices(bundle.masks):
        raise _pruned_and_quantized()
    hf = sized_for_packing(plain, shapes, {})
    return packing_of(hf, quantizers, bundle.params, bundle.config, Source.of(bundle.files)).obstacle


def _pruned_and_quantized() -> InputError:
    return InputError("This model was pruned and then quantized in memory. Save and load it between the two.")


def without_own_grids(bundle: Bundle) -> Bundle:
    """Fold each quantizer that has a custom grid into its matrix's weights, since no reader would know that grid."""
    stacks = bundle.model.overlaid(bundle.params)
    custom = {name: stack for name, stack in stacks.items() if any(map(has_own_grid, stack))}
    if not custom:
        return bundle
    for name, stack in custom.items():
        if of_inputs(stack) or any(type(overlay).inputs is not quant.Quantizer.inputs for overlay in stack):
            raise InputError(f"The quantizers of {name} change its inputs in a way that no file can hold.")
    params = quant.rounded(with_overlays(bundle.model, custom), bundle.params)
    model = with_overlays(bundle.model, {name: stack for name, stack in stacks.items() if name not in custom})
    return replace(bundle, model=model, params=params)
