"""A quantized model is written in the compressed-tensors format, which transformers and vLLM load."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from functrain import axes, parallel, tree
from functrain.axes import Axes, kind_of
from functrain.io._quantized.codes import shifts
from functrain.models import Decoder
from functrain.models._decoder.config import fresh_sizes
from functrain.models._decoder.export import HFModel, hf_sized_config
from functrain.models._decoder.families._family import Stored
from functrain.models._decoder.weights import hf_tensor, stored_tensors
from functrain.models._overlay import Stack
from functrain.quant import BlockQuantizer, Quantizer
from functrain.quant._quantizer import codes, in_groups, of_inputs, of_weights
from functrain.tree import Params

_LAYOUTS = {"int4": "pack-quantized", "int8": "int-quantized", "fp8": "float-quantized"}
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


def _scheme_of(stack: Stack) -> _Scheme:
    """Return a matrix's weight and input quantizers. If several round the weights, the last gives the stored grid."""
    return _Scheme(of_weights(stack)[-1], of_inputs(stack))


def _with_whole_groups(hf: HFModel, stacks: Mapping[str, Stack]) -> HFModel:
    """Pad each MLP's width to a multiple of the quantizer's group size. The zeros go last, so no group moves."""
    multiple = 1
    for block in hf.model.layout:
        quantizers = of_weights(stacks.get(block.branches[-1].writer, ()))
        if quantizers and quantizers[-1].group:
            multiple = math.lcm(multiple, quantizers[-1].group)
    size_of = fresh_sizes(hf.model.config)
    wider = {axis: size + -size % multiple for axis, size in size_of.items() if kind_of(axis) == "mlp"}
    if all(size == size_of[axis] for axis, size in wider.items()):
        return hf
    model = Decoder(hf_sized_config(hf.model.config, size_of | wider))
    padded = fresh_sizes(model.config)
    true_widths = {axis: size for axis, size in size_of.items() if size != padded[axis]} | hf.widths
    return HFModel(model, axes.pad(hf.model.axes, hf.params, padded), true_widths, hf.masks)


class Packed:
    """It gives the codes and scales of the rounded model `hf`, for the matrices of the blocks that have quantizers.

    If compressed-tensors cannot hold them exactly, `obstacle` says why, and no matrix is packed.
    """

    def __init__(self, hf: HFModel, stacks: Mapping[str, Stack], params: Params) -> None:
        self._params = params
        self._matrix = {f"{name}.weight": name for name in hf.model.in_blocks}
        self._unpadded_size = tree.size(hf.params)
        self.hf = _with_whole_groups(hf, stacks)
        """This is the model to store. Its MLPs may be padded further."""

        self._schemes: dict[Stored, _Scheme] = {}
        self.obstacle = self._find_schemes(stacks)
        if self.obstacle:
            self.hf = hf
            self._schemes = {}

    def _find_schemes(self, stacks: Mapping[str, Stack]) -> str:
        """Note the scheme of each quantized tensor. Return the first obstacle, which is empty if there is none."""
        tensors = list(stored_tensors(self.hf.model))
        for stored in tensors:
            stacks_of_parts = [stacks.get(self._matrix.get(part, ""), ()) for part in stored.parts]
            if not any(stacks_of_parts):
                continue
            if obstacle := self._obstacle(stored, stacks_of_parts):
                return obstacle
            self._schemes[stored] = _scheme_of(stacks_of_parts[0])
        schemes_of_experts = {self._schemes.get(stored) for stored in tensors if stored.expert is not None}
        if len(schemes_of_experts) > 1:
            return "transformers needs one quantizer for all matrices of the experts"
        return ""

    def _obstacle(self, stored: Stored, stacks: list[Stack]) -> str:
        """Say why compressed-tensors cannot hold this tensor exactly. `stacks` has the quantizers of each part."""
        if any(isinstance(overlay, BlockQuantizer) for stack in stacks for overlay in stack):
            return "llama.cpp's types need a name that ends in .gguf"
        if stored.transposed:
            return "compressed-tensors misloads GPT-2's Conv1D layers"
        if stored.expert == "all":
            return "compressed-tensors needs each expert's matrices apart, and this family stacks them"
        if len(set(stacks)) > 1:
            return f"compressed-tensors needs one quantizer for all of {stored.name}"
        if not of_weights(stacks[0]):
            return f"the inputs of {stored.name} are rounded, and its weights are not"
        scheme = _scheme_of(stacks[0])
        weights, inputs = scheme
        if stored.expert is not None and scheme.layout == "int-quantized":
            return "transformers does not load experts with int8 weights and rounded inputs"
        scalars = [leaf for quantizer in stacks[0] for leaf, pattern in quantizer.axes.items() if not pattern]
        if any(len(self._values_of(stored, leaf)) > 1 for leaf in scalars):
            return f"compressed-tensors needs one scale for all of {stored.name}"
        if inputs and inputs.per == "token" and self._values_of(stored, inputs.leaf) - {1.0}:
            return "compressed-tensors rounds a token's inputs within their whole range"
        width = self.hf.params[stored.parts[0]].shape[1]
        if weights.group and width % weights.group:
            return f"the `group_size`, {weights.group}, does not divide the {width} inputs of {stored.name}"
        if weights.group and any(axis.startswith("group.") for axis in self.hf.widths):
            return "its layers differ in their heads, and padding those would shift the groups of a scale"
        return ""

    def _values_of(self, stored: Stored, leaf: str) -> set[float]:
        """Return a scalar scale's values among the tensor's parts. There are none before the model is calibrated."""
        scales = (self._params.get(f"{self._matrix[part]}.{leaf}") for part in stored.parts)
        return {float(parallel.whole(scale)) for scale in scales if scale is not None and not scale.is_meta}

    def tensors(self, stored: Stored) -> Params:
        """Return the tensors that stand for one Hugging Face tensor in the file."""
        weight = hf_tensor(self.hf.model, stored, self.hf.params)
        if stored not in self._schemes:
            return {stored.name: weight}
        scheme = self._schemes[stored]
        quantizer = scheme.weights
        module = stored.name.removesuffix(".weight")
        scale = hf_tensor(self.hf.model, stored, {part: self._padded_scale(quantizer, part) for part in stored.parts})
        weight_codes = codes(quantizer.number, weight, quantizer.spread(scale, weight.shape[1]))

        tensors = {f"{module}.weight_scale": scale[0].clone() if quantizer.per == "tensor" else scale}
        if scheme.inputs and scheme.inputs.per == "input":
            tensors[f"{module}.input_scale"] = self._scale(stored.parts[0], scheme.inputs.leaf).reshape(1).clone()
        if scheme.layout == "pack-quantized":
            tensors[f"{module}.weight_packed"] = _in_words(weight_codes, quantizer.bits)
            tensors[f"{module}.weight_shape"] = torch.tensor(weight.shape)
        else:
            tensors[stored.name] = weight_codes.to(torch.int8 if quantizer.number == "int8" else torch.float8_e4m3fn)
        return tensors

    def config(self) -> dict[str, Any]:
        """Return the entries to add to `config.json`."""
        if not self._schemes:
            return {}
        schemes = list(dict.fromkeys(self._schemes.values()))
        router_weights = {f"{name}.weight" for name in self.hf.model.routers}
        routers = [stored for stored in stored_tensors(self.hf.model) if stored.parts[0] in router_weights]
        quantization_config = {
            "quant_method": "compressed-tensors",
            "quantization_status": "compressed",
            "format": schemes[0].layout if len(schemes) == 1 else "mixed-precision",
            "ignore": ["lm_head", "embed_out", *_module_names(routers)],
            "config_groups": {f"group_{number}": self._config_group(scheme) for number, scheme in enumerate(schemes)},
        }
        return {"quantization_config": quantization_config}

    def _config_group(self, scheme: _Scheme) -> dict[str, Any]:
        tensors = [stored for stored in self._schemes if self._schemes[stored] == scheme]
        covers_all_matrices = {part for stored in tensors for part in stored.parts} == self._matrix.keys()
        return {
            "targets": ["Linear"] if covers_all_matrices else _module_names(tensors),
            "weights": _described(scheme.weights),
            "input_activations": _described(scheme.inputs) if scheme.inputs else None,
            "format": scheme.layout,  # compressed-tensors reads it here, and not at the top of its config.
        }

    def saved_bytes(self, item_bytes: int) -> int:
        """Return how much smaller the weights' files are than the plain model's, with `item_bytes` for each weight."""
        padding = tree.size(self.hf.params) - self._unpadded_size
        saved = -padding * item_bytes
        scheme_of_part = {part: scheme for stored, scheme in self._schemes.items() for part in stored.parts}
        for part, scheme in scheme_of_part.items():
            saved += self.hf.params[part].numel() * (8 * item_bytes - scheme.weights.bits) // 8
            for quantizer in scheme:
                if quantizer:
                    saved -= self._params[f"{self._matrix[part]}.{quantizer.leaf}"].nbytes
        return saved

    def _scale(self, part: str, leaf: str) -> Tensor:
        scale: Tensor = parallel.whole(self._params[f"{self._matrix[part]}.{leaf}"])
        return scale

    def _padded_scale(self, quantizer: Quantizer, part: str) -> Tensor:
        """Return a matrix's scales as (rows, groups), padded like the matrix. Padding has the scale 1."""
        scale = self._scale(part, quantizer.leaf)
        rows, width = self.hf.params[part].shape
        if quantizer.per == "tensor":
            return scale.expand(rows, 1)
        size_of = fresh_sizes(self.hf.model.config)
        row_axes = " ".join(self.hf.model.axes.dims[part][0])
        layout = Axes({part: f"({row_axes}) groups"}, size_of | self.hf.widths)
        groups = width // quantizer.group if quantizer.group else 1
        padded = axes.pad(layout, {part: scale}, size_of | {"groups": groups})[part]
        return torch.where(padded != 0, padded, 1)


def _in_words(signed_codes: Tensor, bits: int) -> Tensor:
    """Pack each row's codes into 32-bit words."""
    unsigned = signed_codes.long() + 2 ** (bits - 1)
    shifted = in_groups(unsigned, 32 // bits) << shifts(bits).to(unsigned.device)
    return shifted.sum(2).int()


def _described(quantizer: Quantizer) -> dict[str, Any]:
    return {
        "num_bits": quantizer.bits,
        "type": "float" if quantizer.number == "fp8" else "int",
        "symmetric": True,
        "dynamic": quantizer.per == "token",
        "strategy": _STRATEGIES[quantizer.per],
        "group_size": quantizer.group or None,
    }


def _module_names(tensors: list[Stored]) -> list[str]:
    return [stored.name.removesuffix(".weight") for stored in tensors]
