"""In functrain's own folder each leaf has its own name and shape, and a quantized matrix is stored as its codes."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import gguf
import torch
from torch import Tensor

from functrain import axes, masks, parallel
from functrain.errors import InputError
from functrain.models import Bundle, Model
from functrain.models._overlay import Overlay, Stack
from functrain.models._protocol import starting_with
from functrain.quant import BlockQuantizer, Grid, Quantizer, _grid_bytes
from functrain.quant._folding import fold, has_own_grid, weight_quantizers
from functrain.quant._packing import packed, unpacked_scales
from functrain.quant._quantizer import codes, of_weights
from functrain.tree import Params

CARRIED = "carried/"
_CODES = ".codes"
_INT4_BIAS = 8


def as_stored(bundle: Bundle) -> Bundle:
    """Return the model as its folder holds it: with its adapters folded in, and without its dead units."""
    bundle = with_adapters_folded(bundle)
    model = bundle.model
    leaves = masks.apply(model.axes, bundle.masks, bundle.params)
    if weight_quantizers(model, bundle.params) and masks.live_indices(bundle.masks):
        # Slicing would break the quantizers' groups, so masks of single weights hold the dead units at zero.
        live = masks.live_entries(model.axes, bundle.masks, leaves)
        return replace(bundle, params=leaves, masks={name: live[name].expand_as(leaves[name]) for name in live})

    take = axes.taker(model.axes, leaves | bundle.buffers, masks.live_indices(bundle.masks))
    params, weight_masks, buffers = (
        {name: take(name, leaf) for name, leaf in tree.items()}
        for tree in (leaves, masks.weights(bundle.masks), bundle.buffers)
    )
    return replace(bundle, params=params, masks=weight_masks, buffers=buffers)


def with_adapters_folded(bundle: Bundle) -> Bundle:
    """Fold the overlays into the weights if that keeps each matrix's function and format. Otherwise they all stay."""
    stacks = bundle.model.overlaid(bundle.params)
    return fold(bundle) if all(map(_can_fold, stacks.values())) else bundle


def _can_fold(stack: Stack) -> bool:
    for place, overlay in enumerate(stack):
        changes_inputs = type(overlay).inputs is not Overlay.inputs
        if not overlay.quantizes and (changes_inputs or of_weights(stack[:place])):
            return False
    return True


def exact_leaves(model: Model, params: Params) -> set[str]:
    """Return the leaves that keep their type, whatever the folder's is. Rounding them could change a matrix's codes."""
    exact = {name for name, leaf in params.items() if not leaf.is_floating_point()} | set(model.constants)
    for name, stack in model.overlaid(params).items():
        if any(overlay.quantizes for overlay in stack):
            exact |= {f"{name}.{leaf}" for overlay in stack for leaf in overlay.axes}
        if of_weights(stack):
            exact.add(f"{name}.weight")
    return exact


def file_tensors(bundle: Bundle, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
    """Yield the tensors of a model that `as_stored` has made, one at a time and on the host."""
    model = bundle.model
    exact = exact_leaves(model, bundle.params)
    replaced = set()
    for name, stack in model.overlaid(bundle.params).items():
        quantizer = _packing_quantizer(stack)
        if quantizer is None:
            continue
        leaves = {leaf: parallel.whole(value).cpu() for leaf, value in starting_with(f"{name}.", bundle.params).items()}
        stored = _exact_codes(quantizer, leaves[f"{name}.weight"], leaves[f"{name}.{quantizer.leaf}"])
        if stored is None:
            continue
        yield name + _CODES, stored
        replaced.add(f"{name}.weight")
        if isinstance(quantizer, BlockQuantizer | Grid):  # Its bytes hold the scales too.
            replaced.add(f"{name}.{quantizer.leaf}")

    for name, leaf in bundle.params.items():
        if name in replaced:
            continue
        tensor = parallel.whole(leaf).to("cpu", leaf.dtype if name in exact else dtype, copy=True)
        if name not in model.constants and not tensor.isfinite().all():
            raise InputError(f"{name} is not finite in {tensor.dtype}. If the run has not diverged, use float32.")
        yield name, tensor
    for name, leaf in unrounded_tensors(bundle).items():
        yield name, parallel.whole(leaf).to("cpu", copy=True)


def unrounded_tensors(bundle: Bundle) -> Params:
    """Return the buffers and the carried tensors under their names in the file."""
    return bundle.buffers | {CARRIED + name: tensor for name, tensor in bundle.carried.items()}


def stored_bytes(bundle: Bundle, item_bytes: int) -> int:
    """Return the size of the `file_tensors` from the leaves' shapes alone, for floats of `item_bytes`."""
    model = bundle.model
    exact = exact_leaves(model, bundle.params)
    sizes = {name: leaf.nbytes if name in exact else leaf.numel() * item_bytes for name, leaf in bundle.params.items()}
    for name, stack in model.overlaid(bundle.params).items():
        quantizer = _packing_quantizer(stack)
        rows, width = bundle.params[f"{name}.weight"].shape
        if isinstance(quantizer, BlockQuantizer):
            sizes |= {f"{name}.weight": int(rows * width * quantizer.type.bits / 8), f"{name}.{quantizer.leaf}": 0}
        elif isinstance(quantizer, Grid):
            sizes |= {f"{name}.weight": rows * _grid_bytes.row_bytes(quantizer, width), f"{name}.{quantizer.leaf}": 0}
        elif quantizer:
            sizes[f"{name}.weight"] = rows * math.ceil(width * quantizer.bits / 8)
    return sum(sizes.values()) + sum(tensor.nbytes for tensor in unrounded_tensors(bundle).values())


def leaves_from_file(model: Model, tensors: Params, shapes: Mapping[str, Sequence[int]]) -> Params:
    """Return the leaves with these `shapes` from the result of `file_tensors`, still in their stored types."""
    leaves = dict(tensors)
    for name in model.overlayable:
        quantizer = _packing_quantizer(model.overlays.of(name))
        if quantizer and name + _CODES in tensors:
            scale_name = f"{name}.{quantizer.leaf}"
            stored = leaves.pop(name + _CODES)
            if isinstance(quantizer, Grid):
                width = shapes[f"{name}.weight"][1]
                leaves[f"{name}.weight"], leaves[scale_name] = _grid_bytes.unpacked(quantizer, stored, width)
                continue
            if isinstance(quantizer, BlockQuantizer):
                leaves[scale_name] = unpacked_scales(quantizer, stored)
            leaves[f"{name}.weight"] = _decoded(quantizer, stored, leaves[scale_name], shapes[f"{name}.weight"][1])
    return leaves


def _packing_quantizer(stack: Stack) -> Quantizer | None:
    """Return the quantizer whose codes can stand for the stored weight, if the matrix has one."""
    quantizers = of_weights(stack)
    if not quantizers or has_own_grid(quantizers[0]):
        return None
    before = stack[: stack.index(quantizers[0])]
    # An overlay that keeps zeros reads them from the stored weight, and rounding would add more of them.
    if any(overlay.keeps_zeros for overlay in stack) or not all(isinstance(overlay, Quantizer) for overlay in before):
        return None
    return quantizers[0]


def _exact_codes(quantizer: Quantizer, weight: Tensor, scale: Tensor) -> Tensor | None:
    """Return the matrix's packed codes, or None if they would not give its rounded weights back bit for bit."""
    weight = weight.detach().float()
    if isinstance(quantizer, Grid):
        stored = _grid_bytes.packed(quantizer, weight, scale)
        _, stored_scale = _grid_bytes.unpacked(quantizer, stored, weight.shape[1])
        return stored if torch.equal(stored_scale, scale) else None
    stored = _encoded(quantizer, weight, scale)
    stored_scale = unpacked_scales(quantizer, stored) if isinstance(quantizer, BlockQuantizer) else scale
    decoded = _decoded(quantizer, stored, stored_scale, weight.shape[1])
    is_exact = torch.equal(quantizer.round(decoded, stored_scale), quantizer.round(weight, scale))
    return stored if is_exact else None


def _encoded(quantizer: Quantizer, weight: Tensor, scale: Tensor) -> Tensor:
    if isinstance(quantizer, BlockQuantizer):
        return packed(quantizer, weight, scale)
    numbers = codes(quantizer.number, weight, quantizer.spread(scale, weight.shape[1]))
    if quantizer.number == "fp8":
        return numbers.to(torch.float8_e4m3fn)
    if quantizer.number == "int8":
        return numbers.to(torch.int8)
    nibbles = torch.nn.functional.pad(numbers + _INT4_BIAS, (0, weight.shape[1] % 2)).to(torch.uint8)
    return nibbles[:, 0::2] | (nibbles[:, 1::2] << 4)


def _decoded(quantizer: Quantizer, stored: Tensor, scale: Tensor, width: int) -> Tensor:
    if isinstance(quantizer, BlockQuantizer):
        return torch.tensor(gguf.dequantize(stored.numpy(), gguf.GGMLQuantizationType[quantizer.number.upper()]))
    if quantizer.number == "int4":
        nibbles = torch.stack([stored & 15, stored >> 4], 2).flatten(1)
        stored = nibbles[:, :width].float() - _INT4_BIAS
    return stored.float() * quantizer.spread(scale, width)
