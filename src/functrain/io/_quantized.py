"""Quantized models on disk: the compressed-tensors layout, and our steps beside it."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from functrain import axes, models, quant
from functrain.axes import Axes
from functrain.errors import InputError
from functrain.models import Decoder
from functrain.models._config import fresh_sizes
from functrain.models._export import StockModel
from functrain.models._families import stored_tensors
from functrain.models._stock import Stored
from functrain.quant import Format
from functrain.quant._format import INPUT_STEP, on_grid
from functrain.quant._numbers import Quantizer, codes, in_groups
from functrain.tree import Params

STEPS_FILE = "functrain.steps"  # in safetensors format
_LAYOUTS = {"int4": "pack-quantized", "int8": "int-quantized", "fp8": "float-quantized"}
_STRATEGIES = {"tensor": "tensor", "row": "channel", "group": "group"}
_NIBBLES = torch.arange(0, 32, 4)  # the first of each eight codes is in the lowest bits


def obstacle(format: Format, stock: StockModel) -> str | None:
    """Why compressed-tensors cannot hold this model exactly, if it cannot."""
    group, size_of = format.weights[-1].group, fresh_sizes(stock.model.config)
    widths = {axes.shape(stock.model.axes, f"{names[0]}.weight", size_of)[1] for names in stock.model.matrices}
    if any(stored.transposed for stored in stored_tensors(stock.model)):
        return "it misloads GPT-2's Conv1D layers"
    if group and (odd := [width for width in sorted(widths) if width % group]):
        return f"it needs groups that divide every width, and {group} does not divide {odd[0]}"
    if group and any(axis.startswith("group.") for axis in stock.widths):
        return "padding the heads to one layout shifts the groups"
    return None


def compressed(format: Format, stock: StockModel, model: Decoder, params: Params, weights: Params) -> Params:
    """The stock `weights` of the rounded model, with codes and scales in place of each matrix of the blocks."""
    last, found = format.weights[-1], dict(weights)
    steps = _stock_steps(last, stock, model, params)
    for stored in _matrices(stock.model):
        module, weight, step = stored.name.removesuffix(".weight"), found.pop(stored.name), steps[stored.name]
        whole = codes(last.number, weight, last.spread(step, weight.shape[1]))
        if last.number == "int4":
            words = (in_groups(whole.long() + 8, 8) << _NIBBLES.to(whole.device)).sum(2).int()
            found |= {f"{module}.weight_packed": words, f"{module}.weight_shape": torch.tensor(weight.shape)}
        else:
            found[stored.name] = whole.to(torch.int8 if last.number == "int8" else torch.float8_e4m3fn)
        found[f"{module}.weight_scale"] = step[0].clone() if last.per == "tensor" else step
        if format.inputs:
            found[f"{module}.input_scale"] = params[stored.parts[0].replace("weight", INPUT_STEP)].reshape(1).clone()
    return found


def _matrices(model: Decoder) -> list[Stored]:
    own = {f"{name}.weight" for names in model.matrices for name in names}
    return [stored for stored in stored_tensors(model) if stored.parts[0] in own]


def _stock_steps(quantizer: Quantizer, stock: StockModel, model: Decoder, params: Params) -> Params:
    """Each stock matrix's steps as (rows, groups): padded, stacked and interleaved like its rows."""
    size_of, steps = axes.sizes(model.axes, params), {}
    for name in (name for names in model.matrices for name in names):
        leaf, step = f"{name}.weight", params[f"{name}.{quantizer.leaf}"]
        rows, width = stock.params[leaf].shape
        if quantizer.per == "tensor":
            steps[leaf] = step.expand(rows, 1)
            continue
        by_row = Axes({leaf: f"({' '.join(model.axes.dims[leaf][0])}) steps"}, size_of)
        wanted = fresh_sizes(stock.model.config) | {"steps": width // (quantizer.group or width)}
        padded = axes.pad(by_row, {leaf: step}, wanted)[leaf]
        steps[leaf] = torch.where(padded > 0, padded, 1)
    return models.to_stock_weights(stock.model, stock.params | steps)


def quantization_config(format: Format) -> dict[str, Any]:
    def static(number: str, strategy: str, group: int = 0) -> dict[str, Any]:
        kind = {"num_bits": int(number[-1]), "type": "float" if number == "fp8" else "int"}
        return kind | {"symmetric": True, "dynamic": False, "strategy": strategy, "group_size": group or None}

    last, layout = format.weights[-1], _LAYOUTS[format.weights[-1].number]
    group = {
        "targets": ["Linear"],
        "weights": static(last.number, _STRATEGIES[last.per], last.group),
        "input_activations": static(format.inputs, "tensor") if format.inputs else None,
        "format": layout,  # the library reads it here, and not from the top
    }
    top = {"quant_method": "compressed-tensors", "quantization_status": "compressed", "format": layout}
    return top | {"ignore": ["lm_head", "embed_out"], "config_groups": {"group_0": group}}


def require_readable(config: Mapping[str, Any], ours: bool) -> None:
    """Another tool's folder loads if its weights alone are quantized, symmetrically: dequantizing is then exact."""
    scheme = config["quantization_config"]
    groups = scheme.get("config_groups", {}).values() if scheme.get("quant_method") == "compressed-tensors" else ()

    def plain(group: Mapping[str, Any]) -> bool:
        kind = group.get("weights") or {}
        number = f"{kind.get('type')}{kind.get('num_bits')}", group.get("format") or scheme.get("format")
        known = number == ("int4", "pack-quantized") or (number[0] in ("int8", "float8") and "pack" not in number[1])
        in_rows = kind.get("strategy") in _STRATEGIES.values() and kind.get("symmetric", True)
        return known and in_rows and not (group.get("input_activations") or group.get("output_activations"))

    extras = scheme.get("kv_cache_scheme") or scheme.get("transform_config")
    if not ours and (extras or not groups or not all(map(plain, groups))):
        raise InputError(
            "The model's config has a quantization_config that functrain does not implement. It reads its own exports "
            "with their functrain.json, and compressed-tensors folders with symmetric weights and plain inputs."
        )


def dequantized(weights: Params) -> Params:
    """Stock weights from compressed ones."""
    found = {
        name: x for name, x in weights.items() if not re.search(r"\.(weight_(scale|packed|shape)|input_scale)$", name)
    }
    for module in (name.removesuffix(".weight_scale") for name in weights if name.endswith(".weight_scale")):
        whole: Tensor | None = weights.get(f"{module}.weight")
        if whole is None:
            nibbles = weights[f"{module}.weight_packed"][..., None] >> _NIBBLES.int() & 15
            whole = nibbles.flatten(1)[:, : int(weights[f"{module}.weight_shape"][1])] - 8
        step = torch.atleast_2d(weights[f"{module}.weight_scale"].float())
        found[f"{module}.weight"] = (whole.float().unflatten(1, (step.shape[1], -1)) * step[..., None]).flatten(1)
    return found


def stored_steps(folder: Path, format: Format, model: Decoder, params: Params) -> Params | None:
    """None if the weights no longer lie on their grid."""
    try:
        steps = {name: step.clone() for name, step in load_file(folder / STEPS_FILE).items()}
    except Exception as error:
        raise InputError(f"Cannot read {folder / STEPS_FILE}, which holds the model's quantizers.") from error
    whole, names = params | steps, [name for names in model.matrices for name in names]
    try:
        return steps if all(on_grid(params[f"{name}.weight"], format.weight(whole, name)) for name in names) else None
    except RuntimeError:  # of other shapes
        return None


def saved_bytes(format: Format, stock: StockModel, params: Params, item_bytes: int) -> int:
    """How much smaller the weights' files are than those of the plain model."""
    if obstacle(format, stock):
        return 0
    last = format.weights[-1]
    entries = sum(stock.params[f"{name}.weight"].numel() for names in stock.model.matrices for name in names)
    steps = sum(params[name].nbytes for name in quant.step_names(params) if name.endswith((last.leaf, INPUT_STEP)))
    return entries * item_bytes - entries * int(last.number[-1]) // 8 - steps
