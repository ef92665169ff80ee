"""A model in MLX's types is written as a folder that mlx-lm loads.

A matrix is stored as `weight`, which has each row's codes as one stream of bits in uint32, with `scales` and `biases`
for each group. A weight is code x scale + bias.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from functrain import parallel
from functrain.io._layouts import HFModel, writer_of
from functrain.io._quantized.mlx_names import to_mlx
from functrain.io._quantized.mlx_settings import for_mlx
from functrain.io._quantized.packing import SHIFTED_GROUPS, Packing, has_padded_heads, padded_scales
from functrain.io._source import Source
from functrain.models._decoder.families._family import Stored
from functrain.models._overlay import Stack
from functrain.quant import Grid
from functrain.quant._grid_bytes import in_stream
from functrain.quant._table import family_of_grid
from functrain.tree import Params


class MLXPacked(Packing):
    """This packs the text model for mlx-lm, which runs no towers. `packing_of` explains the arguments."""

    framework = "mlx"

    def __init__(
        self,
        hf: HFModel,
        stacks: Mapping[str, Stack],
        params: Params,
        config: Mapping[str, Any],
        source: Source | None = None,
    ) -> None:
        self.hf = hf
        self.writer = writer_of(hf.model, source)
        self.stored = self.writer.stored_in_memory()
        self._params = params
        self._stacks = {f"{name}.weight": stack for name, stack in stacks.items() if stack}
        self._grids = {leaf: stack[0] for leaf, stack in self._stacks.items() if isinstance(stack[0], Grid)}
        self._config, self.obstacle = for_mlx(self.writer.config(config))
        self.obstacle = self.obstacle or next(filter(None, map(self._obstacle, self.stored)), "")

    def _obstacle(self, stored: Stored) -> str:
        stacks = {self._stacks.get(part, ()) for part in stored.parts}
        if len(stacks) > 1:
            return f"MLX needs one type for all of {stored.name}"
        stack = stacks.pop()
        if not stack:
            return ""
        if len(stack) > 1 or family_of_grid(stack[0]) != "mlx":
            return f"MLX has no type for the quantizer of {stored.name}"
        width = self.hf.params[stored.parts[0]].shape[1]
        if obstacle := self._grids[stored.parts[0]].obstacle(width, sparse=False):
            return f"{stored.name} {obstacle}"
        return SHIFTED_GROUPS if has_padded_heads(self.hf) else ""

    def tensors(self, stored: Stored) -> Params:
        grid = self._grids.get(stored.parts[0])
        if grid is None:
            return {name: _copy(tensor) for name, tensor in self._in_mlx(stored, self.hf.params).items()}

        codes, scales, biases = Params(), Params(), Params()
        for part in stored.parts:
            leaf = self._padded_leaf(grid, part)
            codes[part] = grid.codes(parallel.whole(self.hf.params[part]), leaf)
            scales[part], biases[part] = grid.parts(leaf)
        tensors = {name: _in_words(matrix, grid.bits) for name, matrix in self._in_mlx(stored, codes).items()}
        for suffix, numbers in (("scales", scales), ("biases", biases)):
            for name, matrix in self._in_mlx(stored, numbers).items():
                tensors[name.removesuffix("weight") + suffix] = _copy(matrix)
        return tensors

    def _in_mlx(self, stored: Stored, params: Params) -> Params:
        return to_mlx(stored.name, self.writer.tensor_in_memory(stored, params), self._config)

    def _padded_leaf(self, grid: Grid, part: str) -> Tensor:
        leaf = parallel.whole(self._params[_leaf_name(part, grid)])
        groups = self.hf.params[part].shape[1] // grid.group
        scales, biases = (padded_scales(self.hf, part, numbers, groups) for numbers in grid.parts(leaf))
        return grid.assembled(scales, biases)

    def config(self) -> dict[str, Any]:
        grids = list(self._grids.values())
        commonest = max(dict.fromkeys(grids), key=grids.count)
        quantization: dict[str, Any] = _described(commonest)
        for stored in self.stored:
            grid = self._grids.get(stored.parts[0], commonest)
            if grid != commonest:
                names = to_mlx(stored.name, torch.empty(2, 2, 2), self._config)
                quantization |= {name.removesuffix(".weight"): _described(grid) for name in names}
        # transformers reads the second entry, and so refuses the folder where it would take codes for weights.
        return self._config | {"quantization": quantization, "quantization_config": quantization}

    def saved_bytes(self, item_bytes: int) -> int:
        saved = 0
        for part, grid in self._grids.items():
            weights = self.hf.params[part].numel()
            saved += weights * item_bytes - weights * grid.bits // 8 - 2 * item_bytes * weights // grid.group
        return saved

    @property
    def scales_in_weights(self) -> set[str]:
        return {_leaf_name(part, grid) for part, grid in self._grids.items()}


def _leaf_name(part: str, grid: Grid) -> str:
    return part.removesuffix("weight") + grid.leaf


def _copy(tensor: Tensor) -> Tensor:
    """safetensors refuses tensors that share memory, as the halves of a fused matrix do."""
    return tensor.clone(memory_format=torch.contiguous_format)


def _in_words(codes: Tensor, bits: int) -> Tensor:
    """Pack the codes of a matrix, or of a stack of experts."""
    stream = in_stream(codes.flatten(0, -2), bits).cpu().contiguous()
    return stream.view(torch.uint32).view(*codes.shape[:-1], -1)


def _described(grid: Grid) -> dict[str, Any]:
    return {"group_size": grid.group, "bits": grid.bits, "mode": "affine"}
