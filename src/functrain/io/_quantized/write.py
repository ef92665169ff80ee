"""A quantized model is written in the compressed-tensors format, which transformers and vLLM load."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from functrain import parallel, tree
from functrain.io._layouts import HFModel, Writer, with_mlps_padded, writer_of
from functrain.io._layouts.carried import module_patterns
from functrain.io._quantized.codes import shifts
from functrain.io._quantized.floats import in_fp4
from functrain.io._quantized.packing import SHIFTED_GROUPS, Packing, has_padded_heads, padded_scales
from functrain.io._sharing import without_paths
from functrain.io._source import Source
from functrain.models import Decoder
from functrain.models._decoder.families._family import Stored
from functrain.models._overlay import Stack
from functrain.quant import BlockQuantizer, Grid, Quantizer
from functrain.quant._grid import NVFP4, fp8_unit_for
from functrain.quant._grid_bytes import as_exponents
from functrain.quant._quantizer import codes, in_groups, of_inputs, of_weights
from functrain.quant._table import is_users_grid
from functrain.tree import Params

_LAYOUTS = {
    "int4": "pack-quantized",
    "int8": "int-quantized",
    "fp8": "float-quantized",
    "nvfp4": "nvfp4-pack-quantized",
    "mxfp4": "mxfp4-pack-quantized",
}
_STRATEGIES = {"tensor": "tensor", "row": "channel", "group": "group", "input": "tensor", "token": "token"}


class _Scheme(NamedTuple):
    """These quantizers round one Hugging Face tensor, and its inputs."""

    weights: Quantizer
    inputs: Quantizer | None

    @property
    def layout(self) -> str:
        if self.weights.number == "int8" and not self.inputs:  # vLLM's kernels for this case read packed weights.
            return "pack-quantized"
        return _LAYOUTS[self.weights.number]

    @property
    def in_words(self) -> bool:
        """This tells whether several codes share a number, so that the layer has no `weight`."""
        return self.layout.endswith("pack-quantized")


def _scheme_of(stack: Stack) -> _Scheme:
    """Return a matrix's weight and input quantizers. If several round the weights, the last gives the stored grid."""
    return _Scheme(of_weights(stack)[-1], of_inputs(stack))


def _with_whole_groups(hf: HFModel, stacks: Mapping[str, Stack]) -> HFModel:
    """Pad each MLP's width to a multiple of the quantizer's group size."""
    is_decoder = isinstance(hf.model, Decoder)
    matrices = [block.branches[-1].writer for block in hf.model.layout] if is_decoder else list(stacks)
    multiple = 1
    for name in matrices:
        quantizers = of_weights(stacks.get(name, ()))
        if quantizers and quantizers[-1].group:
            multiple = math.lcm(multiple, quantizers[-1].group)
    return with_mlps_padded(hf, multiple)


def _can_unpack_on_loading(stacks: Mapping[str, Stack]) -> bool:
    """Tell whether transformers' `dequantize` would compute the same. It knows one scheme, and rounds no inputs."""
    kinds = {stack for stack in stacks.values() if stack}
    return len(kinds) == 1 and not of_inputs(kinds.pop())


def _layout_obstacle(writer: Writer, stored: Stored, stack: Stack, can_unpack: bool) -> str:
    if obstacle := writer.obstacle(stored):
        return obstacle
    if not can_unpack and of_weights(stack) and _scheme_of(stack).in_words and writer.needs_weight(stored):
        return "transformers loads this family's packed layers only if all have one format, with no rounded inputs"
    return ""


def unpackable(writer: Writer, stacks: Mapping[str, Stack]) -> dict[str, str]:
    """Return the matrices that transformers would not load packed with these quantizers, each with the reason."""
    reasons = {}
    can_unpack = _can_unpack_on_loading(stacks)
    for stored in writer.stored([f"{name}.weight" for name in stacks]):
        for part in stored.parts:
            name = part.removesuffix(".weight")
            if name in stacks and (reason := _layout_obstacle(writer, stored, stacks[name], can_unpack)):
                reasons[name] = reason
    return reasons


class Packed(Packing):
    """This packs the matrices of the blocks that have quantizers. `packing_of` explains the arguments.

    If there is an `obstacle`, no matrix is packed.
    """

    def __init__(
        self,
        hf: HFModel,
        stacks: Mapping[str, Stack],
        params: Params,
        config: Mapping[str, Any],
        source: Source | None = None,
        carried: Params | None = None,
    ) -> None:
        self._config = config
        self._params = params
        self._matrix = {f"{name}.weight": name for name in hf.model.in_blocks}
        self._unpadded_size = tree.size(hf.params)
        self.hf = _with_whole_groups(hf, stacks)
        self.writer = writer_of(self.hf.model, source, carried)
        self.stored = self.writer.stored([leaf for leaf, name in self._matrix.items() if stacks.get(name)])

        self._can_unpack = _can_unpack_on_loading(stacks)
        self._schemes: dict[Stored, _Scheme] = {}
        self.obstacle = self._find_schemes(stacks)
        if self.obstacle:
            self.hf = hf
            self.writer = writer_of(hf.model, source, carried)
            self.stored = self.writer.stored()
            self._schemes = {}

    def _find_schemes(self, stacks: Mapping[str, Stack]) -> str:
        """Note the scheme of each quantized tensor. Return the first obstacle, which is empty if there is none."""
        for stored in self.stored:
            stacks_of_parts = [stacks.get(self._matrix.get(part, ""), ()) for part in stored.parts]
            if not any(stacks_of_parts):
                continue
            if obstacle := self._obstacle(stored, stacks_of_parts):
                return obstacle
            self._schemes[stored] = _scheme_of(stacks_of_parts[0])
        schemes_of_experts = {self._schemes.get(stored) for stored in self.stored if stored.expert is not None}
        if len(schemes_of_experts) > 1:
            return "transformers needs one quantizer for all matrices of the experts"
        # No other program loads a connectome GPT in any form, and functrain reads it packed.
        return self.writer.refusal if self._schemes and not isinstance(self.hf.model, Decoder) else ""

    def _obstacle(self, stored: Stored, stacks: list[Stack]) -> str:
        """Say why compressed-tensors cannot hold this tensor exactly. `stacks` has the quantizers of each part."""
        if any(isinstance(overlay, BlockQuantizer) for stack in stacks for overlay in stack):
            return "llama.cpp's types need a name that ends in .gguf"
        if any(is_users_grid(overlay) for stack in stacks for overlay in stack):
            return f"no other program has the grid of {stored.name}"
        if obstacle := _layout_obstacle(self.writer, stored, stacks[0], self._can_unpack):
            return f"{obstacle} ({stored.name})"
        if len(set(stacks)) > 1:
            return f"compressed-tensors needs one quantizer for all of {stored.name}"
        if not of_weights(stacks[0]):
            return f"the inputs of {stored.name} are rounded, and its weights are not"
        scheme = _scheme_of(stacks[0])
        weights, inputs = scheme
        if stored.expert is not None and scheme.layout == "int-quantized":
            return "transformers does not load experts with int8 weights and rounded inputs"
        if isinstance(weights, Grid) and (obstacle := self._fp4_obstacle(stored, stacks[0])):
            return obstacle
        scalars = [leaf for quantizer in stacks[0] for leaf, pattern in quantizer.axes.items() if not pattern]
        if any(len(self._values_of(stored, leaf)) > 1 for leaf in scalars):
            return f"compressed-tensors needs one scale for all of {stored.name}"
        if inputs and inputs.per == "token" and self._values_of(stored, inputs.leaf) - {1.0}:
            return "compressed-tensors rounds a token's inputs within their whole range"
        width = self.hf.params[stored.parts[0]].shape[1]
        if weights.group and width % weights.group:
            return f"the `group_size`, {weights.group}, does not divide the {width} inputs of {stored.name}"
        return SHIFTED_GROUPS if weights.group and has_padded_heads(self.hf) else ""

    def _fp4_obstacle(self, stored: Stored, stack: Stack) -> str:
        if len(stack) > 1:
            return f"a matrix of 4-bit floats can have no other quantizer, and {stored.name} has"
        if stack[0] != NVFP4:
            return ""
        if stored.expert is not None:
            return "transformers misloads experts in nvfp4"
        if scales := self._fused_scales(stored):
            multiples = torch.cat(scales) / fp8_unit_for(torch.cat(scales))
            if not torch.equal(multiples.to(torch.float8_e4m3fn).to(multiples.dtype), multiples):
                return f"vLLM needs one global scale for {stored.name} and the matrices that read the same input"
        return ""

    def _fused_scales(self, stored: Stored) -> list[Tensor]:
        """Return the NVFP4 scales of all matrices that vLLM fuses with this one. There are none before calibration."""
        names = self.hf.model.group_of(self._matrix[stored.parts[0]]).matrices
        leaves = (self._params.get(f"{name}.{NVFP4.leaf}") for name in names)
        return [parallel.whole(leaf).flatten() for leaf in leaves if leaf is not None and not leaf.is_meta]

    def _values_of(self, stored: Stored, leaf: str) -> set[float]:
        """Return a scalar scale's values among the tensor's parts. There are none before the model is calibrated."""
        scales = (self._params.get(f"{self._matrix[part]}.{leaf}") for part in stored.parts)
        return {float(parallel.whole(scale)) for scale in scales if scale is not None and not scale.is_meta}

    def tensors(self, stored: Stored) -> Params:
        weights = self.writer.tensors(stored, self.hf.params)
        if stored not in self._schemes:
            return weights
        scheme = self._schemes[stored]
        quantizer = scheme.weights
        scales = self.writer.tensors(stored, {part: self._padded_scale(quantizer, part) for part in stored.parts})

        tensors: Params = {}
        for name, weight in weights.items():
            module = name.removesuffix(".weight")
            scale = scales[name]
            if isinstance(quantizer, Grid):
                members = self._fp4_tensors(stored, quantizer, weight, scale)
                tensors |= {f"{module}.{member}": tensor for member, tensor in members.items()}
                continue
            weight_codes = codes(quantizer.number, weight, quantizer.spread(scale, weight.shape[1]))
            tensors[f"{module}.weight_scale"] = scale[0].clone() if quantizer.per == "tensor" else scale
            if scheme.inputs and scheme.inputs.per == "input":
                tensors[f"{module}.input_scale"] = self._scale(stored.parts[0], scheme.inputs.leaf).reshape(1).clone()
            if scheme.in_words:
                tensors[f"{module}.weight_packed"] = _in_words(weight_codes, quantizer.bits)
                tensors[f"{module}.weight_shape"] = torch.tensor(weight.shape)
            else:
                tensors[name] = weight_codes.to(torch.int8 if quantizer.number == "int8" else torch.float8_e4m3fn)
        return tensors

    def _fp4_tensors(self, stored: Stored, grid: Grid, weight: Tensor, scale: Tensor) -> Params:
        tensors = {"weight_packed": in_fp4(grid.codes(weight, scale))}
        if grid != NVFP4:
            return tensors | {"weight_scale": as_exponents(scale)}
        # A reader divides by the global scale. It is a power of two, so that the weights are exact even in bfloat16.
        global_scale = 1 / fp8_unit_for(torch.cat(self._fused_scales(stored)))
        tensors["weight_global_scale"] = torch.tensor([global_scale], dtype=torch.float32)
        return tensors | {"weight_scale": (scale * global_scale).to(torch.float8_e4m3fn)}

    @property
    def scales_in_weights(self) -> set[str]:
        grids = {stored: scheme.weights for stored, scheme in self._schemes.items() if isinstance(scheme.weights, Grid)}
        return {f"{self._matrix[part]}.{grid.leaf}" for stored, grid in grids.items() for part in stored.parts}

    def config(self) -> dict[str, Any]:
        config = without_paths(self.writer.config(self._config))
        return config | {"quantization_config": self._quantization_config()} if self._schemes else config

    def _quantization_config(self) -> dict[str, Any]:
        # transformers unpacks the experts by the first group's settings.
        experts_first = sorted(self._schemes, key=lambda stored: stored.expert is None)
        schemes = list(dict.fromkeys(self._schemes[stored] for stored in experts_first))
        packed_modules = self._modules(self._schemes)
        groups = {}
        for number, scheme in enumerate(schemes):
            of_scheme = [stored for stored in self._schemes if self._schemes[stored] == scheme]
            groups[f"group_{number}"] = {
                "targets": ["Linear"] if len(schemes) == 1 else self._modules(of_scheme),
                "weights": _described(scheme.weights),
                "input_activations": _described(scheme.inputs) if scheme.inputs else None,
                "format": scheme.layout,  # compressed-tensors reads it here, and not at the top of its config.
            }
        quantization_config: dict[str, Any] = {
            "quant_method": "compressed-tensors",
            "quantization_status": "compressed",
            "format": schemes[0].layout if len(schemes) == 1 else "mixed-precision",
            "ignore": [
                *self.writer.plain_modules(self._schemes),
                *module_patterns(self.writer.unrun_names, packed_modules),
            ],
            "config_groups": groups,
        }
        needs_weight = any(each.in_words and self.writer.needs_weight(stored) for stored, each in self._schemes.items())
        # Otherwise compressed-tensors unpacks 4-bit floats to bfloat16, whatever the type of the model is.
        has_fp4 = self._can_unpack and isinstance(schemes[0].weights, Grid)
        if needs_weight or has_fp4:
            quantization_config["dequantize"] = True  # transformers unpacks while it loads, and vLLM ignores this.
        return quantization_config

    def _modules(self, tensors: Iterable[Stored]) -> list[str]:
        return list(dict.fromkeys(name for stored in tensors for name in self.writer.modules(stored)))

    def saved_bytes(self, item_bytes: int) -> int:
        padding = tree.size(self.hf.params) - self._unpadded_size
        saved = -padding * item_bytes
        scheme_of_part = {part: scheme for stored, scheme in self._schemes.items() for part in stored.parts}
        for part, scheme in scheme_of_part.items():
            saved += self.hf.params[part].numel() * (8 * item_bytes - scheme.weights.bits) // 8
            for quantizer in scheme:
                if quantizer:
                    scales = self._params[f"{self._matrix[part]}.{quantizer.leaf}"]
                    saved -= scales.numel() if isinstance(quantizer, Grid) else scales.nbytes
        return saved

    def _scale(self, part: str, leaf: str) -> Tensor:
        scale: Tensor = parallel.whole(self._params[f"{self._matrix[part]}.{leaf}"])
        return scale

    def _padded_scale(self, quantizer: Quantizer, part: str) -> Tensor:
        """Return a matrix's scales as (rows, groups), padded like the matrix. No scale of the padding is zero."""
        scale = self._scale(part, quantizer.leaf)
        rows, width = self.hf.params[part].shape
        if quantizer.per == "tensor":
            return scale.expand(rows, 1)
        groups = width // quantizer.group if quantizer.group else 1
        padded = padded_scales(self.hf, part, scale, groups)
        return torch.where(padded != 0, padded, scale.max() if isinstance(quantizer, Grid) else 1)


def _in_words(signed_codes: Tensor, bits: int) -> Tensor:
    """Pack each row's codes into 32-bit words."""
    unsigned = signed_codes.long() + 2 ** (bits - 1)
    shifted = in_groups(unsigned, 32 // bits) << shifts(bits).to(unsigned.device)
    return shifted.sum(2).int()


def _described(quantizer: Quantizer) -> dict[str, Any]:
    described = {
        "num_bits": quantizer.bits,
        "type": "int" if quantizer.number.startswith("int") else "float",
        "symmetric": True,
        "dynamic": quantizer.per == "token",
        "strategy": _STRATEGIES[quantizer.per],
        "group_size": quantizer.group or None,
    }
    if quantizer == NVFP4:
        return described | {"strategy": "tensor_group", "scale_dtype": "torch.float8_e4m3fn"}
    return described | {"scale_dtype": "torch.uint8"} if isinstance(quantizer, Grid) else described
