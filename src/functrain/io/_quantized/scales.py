"""A folder that functrain quantized loads with its quantizers' scales, as it was.

A side file has them. Those of a `Grid` are too many to store twice, so they are read from beside their codes.
"""

from collections.abc import Callable
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor

from functrain.errors import InputError
from functrain.io._layouts import reader_of
from functrain.io._quantized.packing import PlainWeights
from functrain.models import Model
from functrain.quant import Grid
from functrain.quant._folding import on_grid
from functrain.quant._format import with_overlays
from functrain.tree import Params

SCALES_FILE = "functrain.steps"  # It is in the safetensors format.


def stored_scales(
    folder: Path, model: Model, weights: PlainWeights, unpadded: Callable[[str, Tensor], Tensor]
) -> Params:
    """Return the leaves of the model's quantizers. `unpadded` cuts a matrix of the folder down to the model's."""
    overlays = [(name, overlay) for name in model.overlayable for overlay in model.overlays.of(name)]
    grids = {name: overlay for name, overlay in overlays if isinstance(overlay, Grid)}
    has_side_file = len(grids) < len(overlays) or (folder / SCALES_FILE).exists()
    scales = _side_file(folder) if has_side_file else {}
    grids = {name: grid for name, grid in grids.items() if f"{name}.{grid.leaf}" not in scales}
    if not grids:
        return scales

    plain_model = with_overlays(model, {})
    readers = {part: reader_of(plain_model, weights.spread(part)) for part in ("scales", "offsets")}

    def by_group(part: str, name: str) -> Tensor:
        by_weight = unpadded(f"{name}.weight", readers[part].leaf(f"{name}.weight"))
        return by_weight[:, :: grids[name].group].clone(memory_format=torch.contiguous_format)

    for name, grid in grids.items():
        scale = by_group("scales", name)
        offset = by_group("offsets", name) if grid.offsets else torch.zeros_like(scale)
        scales[f"{name}.{grid.leaf}"] = grid.assembled(scale, offset)
    return scales


def _side_file(folder: Path) -> Params:
    try:
        return {name: scale.clone() for name, scale in load_file(folder / SCALES_FILE).items()}
    except Exception as error:
        raise InputError(f"Cannot read {folder / SCALES_FILE}, which holds the model's quantizers.") from error


def fits_scales(model: Model, name: str, leaf: Tensor, scales: Params) -> bool:
    """Tell whether the leaf still lies on the grid of these scales, if it has a quantizer."""
    matrix = name.removesuffix(".weight")
    if matrix not in model.overlayable:
        return True
    try:
        return on_grid(leaf, model.overlays.weight(scales | {name: leaf}, matrix))
    except RuntimeError:  # The scales are for a matrix of another shape.
        return False
