"""A folder that functrain quantized has its quantizers' scales in a side file, so that it loads as it was."""

from pathlib import Path

from safetensors.torch import load_file
from torch import Tensor

from functrain.errors import InputError
from functrain.models import Model
from functrain.quant._folding import on_grid
from functrain.tree import Params

SCALES_FILE = "functrain.steps"  # It is in the safetensors format.


def stored_scales(folder: Path) -> Params:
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
