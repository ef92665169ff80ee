"""Quantized folders are written for compressed-tensors and MLX. They are read as those, GPTQ, AWQ, FP8 and MXFP4."""

from collections.abc import Mapping

from functrain.io._layouts import HFModel
from functrain.io._quantized.mlx_write import MLXPacked
from functrain.io._quantized.packing import Packing as Packing
from functrain.io._quantized.scales import SCALES_FILE as SCALES_FILE
from functrain.io._quantized.write import Packed
from functrain.io._quantized.write import unpackable as unpackable
from functrain.io._source import Source
from functrain.models._overlay import Stack
from functrain.quant._table import family_of_grid
from functrain.tree import Params


def packing_of(
    hf: HFModel,
    stacks: Mapping[str, Stack],
    params: Params,
    config: Mapping[str, object],
    source: Source | None = None,
    carried: Params | None = None,
) -> Packing:
    """Return the packing of the rounded model `hf`, in the format that its quantizers `stacks` belong to.

    `params` have the quantizers' scales. `config`, `source` and `carried` are those of the model's bundle.
    """
    if is_for_mlx(stacks):
        return MLXPacked(hf, stacks, params, config, source)
    return Packed(hf, stacks, params, config, source, carried)


def is_for_mlx(stacks: Mapping[str, Stack]) -> bool:
    return any(family_of_grid(overlay) == "mlx" for stack in stacks.values() for overlay in stack)
