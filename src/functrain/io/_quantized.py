"""Quantized models on disk: the compressed-tensors layout, and our scales beside it."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from functrain import axes, parallel, tree
from functrain.axes import Axes, kind_of
from functrain.errors import InputError
from functrain.models import Decoder
from functrain.models._decoder.config import fresh_sizes
from functrain.models._decoder.export import HFModel, hf_sized_config
from functrain.models._decoder.families._family import Stored
from functrain.models._decoder.weights import hf_tensor, stored_tensors
from functrain.models._overlay import Stack
from functrain.quant import BlockQuantizer, Quantizer
from functrain.quant._folding import on_grid
from functrain.quant._quantizer import codes, in_groups, of_inputs, of_weights
from functrain.tree import Params

SCALES_FILE = "functrain.steps"  # in safetensors format
_LAYOUTS = {"int4": "pack-quantized", "int8": "int-quantized", "fp8": "float-quantized"}
_OF_INPUTS = {"input": "tensor", "token": "token"}
_STRATEGIES = {"tensor": "tensor", "row": "channel", "group": "group"}


def _layout(weights: Quantizer, inputs: Quantizer | None) -> str:
    """vLLM's kernels for integer weights with plain inputs read them packed."""
    return "pack-quantized" if weights.number == "int8" and not inputs else _LAYOUTS[weights.number]


def shifts(bits: int) -> Tensor:
    """Of the codes in a word, the first of which is in the lowest bits."""
    return torch.arange(0, 32, bits, dtype=torch.int32)


def _with_whole_groups(hf: HFModel, stacks: Mapping[str, Stack]) -> HFModel:
    """Pad the MLPs to a multiple of the groups that share a scale. The zeros go last, so no group moves."""
    writers = [block.branches[-1].writer for block in hf.model.layout]
    groups = [x.group for name in writers for x in of_weights(stacks.get(name, ()))[-1:] if x.group]
    size_of = fresh_sizes(hf.model.config)
    multiple = math.lcm(*groups)
    wider = {axis: size + -size % multiple for axis, size in size_of.items() if kind_of(axis) == "mlp"}
    if all(size == size_of[axis] for axis, size in wider.items()):
        return hf
    model = Decoder(hf_sized_config(hf.model.config, size_of | wider))
    padded = fresh_sizes(model.config)
    true_widths = {axis: size for axis, size in size_of.items() if size != padded[axis]} | hf.widths
    return HFModel(model, axes.pad(hf.model.axes, hf.params, padded), true_widths, hf.masks)


class Packed:
    """The rounded model `hf`, with codes and scales for the matrices of the blocks that have quantizers.

    If compressed-tensors cannot hold them exactly, `obstacle` says why, and no matrix is packed.
    """

    def __init__(self, hf: HFModel, stacks: Mapping[str, Stack], params: Params) -> None:
        self._params = params
        self._matrix = {f"{name}.weight": name for name in hf.model.in_blocks}
        self._unpadded_size = tree.size(hf.params)
        self.hf = _with_whole_groups(hf, stacks)
        """The model to store, whose MLPs may be padded further."""

        quantized: dict[Stored, list[Stack]] = {}
        for stored in stored_tensors(self.hf.model):
            of_parts = [stacks.get(self._matrix.get(part, ""), ()) for part in stored.parts]
            if any(of_parts):
                quantized[stored] = of_parts
        obstacles = (self._obstacle(stored, of_parts) for stored, of_parts in quantized.items())
        self.obstacle = next(filter(None, obstacles), "")

        self._schemes: dict[Stored, tuple[Quantizer, Quantizer | None]] = {}
        if not self.obstacle:
            self._schemes = {stored: (of_weights(x[0])[-1], of_inputs(x[0])) for stored, x in quantized.items()}
        experts = [stored for stored in stored_tensors(self.hf.model) if stored.expert is not None]
        if len({self._schemes.get(stored) for stored in experts}) > 1:
            self.obstacle = "transformers needs one quantizer for all matrices of the experts"
        if self.obstacle:
            self.hf, self._schemes = hf, {}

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
        last, inputs = of_weights(stacks[0])[-1], of_inputs(stacks[0])
        if stored.expert is not None and _layout(last, inputs) == "int-quantized":
            return "transformers does not load experts with int8 weights and rounded inputs"
        scalars = [leaf for quantizer in stacks[0] for leaf, pattern in quantizer.axes.items() if not pattern]
        if any(len(self._values_of(stored, leaf)) > 1 for leaf in scalars):
            return f"compressed-tensors needs one scale for all of {stored.name}"
        if inputs and inputs.per == "token" and self._values_of(stored, inputs.leaf) - {1.0}:
            return "compressed-tensors rounds a token's inputs within their whole range"
        width = self.hf.params[stored.parts[0]].shape[1]
        if last.group and width % last.group:
            return f"the `group_size`, {last.group}, does not divide the {width} inputs of {stored.name}"
        if last.group and any(axis.startswith("group.") for axis in self.hf.widths):
            return "its layers differ in their heads, and padding those would shift the groups of a scale"
        return ""

    def _values_of(self, stored: Stored, leaf: str) -> set[float]:
        """Return a scalar scale's values among the tensor's parts. There are none before the model is calibrated."""
        scales = (self._params.get(f"{self._matrix[part]}.{leaf}") for part in stored.parts)
        return {float(parallel.whole(scale)) for scale in scales if scale is not None and not scale.is_meta}

    def tensors(self, stored: Stored) -> Params:
        """What stands for one Hugging Face tensor."""
        module, weight = stored.name.removesuffix(".weight"), hf_tensor(self.hf.model, stored, self.hf.params)
        if stored not in self._schemes:
            return {stored.name: weight}
        last, inputs = self._schemes[stored]
        scale = hf_tensor(self.hf.model, stored, {part: self._padded_scale(last, part) for part in stored.parts})
        rounded = codes(last.number, weight, last.spread(scale, weight.shape[1]))
        found = {f"{module}.weight_scale": scale[0].clone() if last.per == "tensor" else scale}
        if inputs and inputs.per == "input":
            found[f"{module}.input_scale"] = self._scale(stored.parts[0], inputs.leaf).reshape(1).clone()
        if _layout(last, inputs) != "pack-quantized":
            return found | {stored.name: rounded.to(torch.int8 if last.number == "int8" else torch.float8_e4m3fn)}
        bits = last.bits
        words = (
            (in_groups(rounded.long() + 2 ** (bits - 1), 32 // bits) << shifts(bits).to(rounded.device)).sum(2).int()
        )
        return found | {f"{module}.weight_packed": words, f"{module}.weight_shape": torch.tensor(weight.shape)}

    def config(self) -> dict[str, Any]:
        """What `config.json` gains."""

        def described(quantizer: Quantizer) -> dict[str, Any]:
            kind = {"num_bits": quantizer.bits, "type": "float" if quantizer.number == "fp8" else "int"}
            shared = {"strategy": (_STRATEGIES | _OF_INPUTS)[quantizer.per], "group_size": quantizer.group or None}
            return kind | {"symmetric": True, "dynamic": quantizer.per == "token"} | shared

        groups = {}
        for number, (last, inputs) in enumerate(dict.fromkeys(self._schemes.values())):
            own = [stored for stored, scheme in self._schemes.items() if scheme == (last, inputs)]
            every = {part for stored in own for part in stored.parts} == self._matrix.keys()
            groups[f"group_{number}"] = {
                "targets": ["Linear"] if every else [stored.name.removesuffix(".weight") for stored in own],
                "weights": described(last),
                "input_activations": inputs and described(inputs),
                "format": _layout(last, inputs),  # the library reads it here, and not from the top
            }
        layout = groups["group_0"]["format"] if len(groups) == 1 else "mixed-precision"
        top = {"quant_method": "compressed-tensors", "quantization_status": "compressed", "format": layout}
        routers = {f"{name}.weight" for name in self.hf.model.routers}
        plain = [x.name.removesuffix(".weight") for x in stored_tensors(self.hf.model) if x.parts[0] in routers]
        scheme = top | {"ignore": ["lm_head", "embed_out", *plain], "config_groups": groups}
        return {"quantization_config": scheme} if groups else {}

    def saved_bytes(self, item_bytes: int) -> int:
        """How much smaller the weights' files are than those of the plain model."""
        saved = (self._unpadded_size - tree.size(self.hf.params)) * item_bytes
        by_part = {part: scheme for stored, scheme in self._schemes.items() for part in stored.parts}
        for part, (last, inputs) in by_part.items():
            saved += self.hf.params[part].numel() * (8 * item_bytes - last.bits) // 8
            saved -= sum(self._params[f"{self._matrix[part]}.{x.leaf}"].nbytes for x in (last, inputs) if x)
        return saved

    def _scale(self, part: str, leaf: str) -> Tensor:
        scale: Tensor = parallel.whole(self._params[f"{self._matrix[part]}.{leaf}"])
        return scale

    def _padded_scale(self, quantizer: Quantizer, part: str) -> Tensor:
        """A matrix's scales as (rows, groups), padded like its rows."""
        hf, scale, (rows, width) = self.hf, self._scale(part, quantizer.leaf), self.hf.params[part].shape
        if quantizer.per == "tensor":
            return scale.expand(rows, 1)
        size_of = fresh_sizes(hf.model.config)
        by_row = Axes({part: f"({' '.join(hf.model.axes.dims[part][0])}) groups"}, size_of | hf.widths)
        padded = axes.pad(by_row, {part: scale}, size_of | {"groups": width // (quantizer.group or width)})[part]
        return torch.where(padded != 0, padded, 1)


def stored_scales(folder: Path) -> Params:
    try:
        return {name: scale.clone() for name, scale in load_file(folder / SCALES_FILE).items()}
    except Exception as error:
        raise InputError(f"Cannot read {folder / SCALES_FILE}, which holds the model's quantizers.") from error


def fits_scales(model: Decoder, name: str, leaf: Tensor, scales: Params) -> bool:
    """Whether the leaf still lies on its grid, if it has one."""
    matrix = name.removesuffix(".weight")
    try:
        return matrix not in model.overlayable or on_grid(leaf, model.overlays.weight(scales | {name: leaf}, matrix))
    except RuntimeError:  # of other shapes
        return False
