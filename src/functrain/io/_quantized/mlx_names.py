"""mlx-lm has some tensors under other names than transformers has them in memory, or in another layout.

A name here is that of a whole tensor, such as `model.norm.weight`.
"""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from functrain.tree import Params

_WITH_TOWERS = ("gemma3", "gemma4", "mistral3", "qwen3_5", "qwen3_5_moe")
"""In these families mlx-lm has the text model under `language_model`."""

# Each pair has a part of a name in transformers, and what mlx-lm has in its place.
_GRANITE_ROUTER = (".block_sparse_moe.router.weight", ".block_sparse_moe.router.layer.weight")
_RENAMED = {
    "mixtral": (".mlp.", ".block_sparse_moe."),
    "granitemoe": _GRANITE_ROUTER,
    "granitemoehybrid": _GRANITE_ROUTER,
}
_STORED_LESS_ONE = re.compile(r"(input_layernorm|post_attention_layernorm|model\.norm|q_norm|k_norm)\.weight$")


def _mlp_names(config: Mapping[str, Any]) -> tuple[str, str, str]:
    """Return the ends of the names of transformers' fused and last matrix of an MLP, and of mlx-lm's module for it."""
    if config["model_type"] == "granitemoehybrid" and not config.get("num_local_experts"):
        return ".shared_mlp.input_linear.weight", ".shared_mlp.output_linear.weight", ".mlp"
    module = ".experts.switch_glu" if config["model_type"].startswith("gemma4") else ".switch_mlp"
    return ".experts.gate_up_proj", ".experts.down_proj", module


def to_mlx(name: str, tensor: Tensor, config: Mapping[str, Any]) -> Params:
    """Return mlx-lm's tensors for one of transformers'. mlx-lm itself converts norms and convolutions as it loads."""
    family = config["model_type"]
    if family in _WITH_TOWERS:
        name = "language_model." + name.replace("model.language_model.", "model.")
    if family in _RENAMED:
        name = name.replace(*_RENAMED[family])
    if family == "gpt_oss":
        return _gpt_oss_to_mlx(name, tensor)
    fused, last, module = _mlp_names(config)
    if name.endswith(fused):
        prefix = name.removesuffix(fused) + module
        gate, up = tensor.chunk(2, -2)
        return {f"{prefix}.gate_proj.weight": gate, f"{prefix}.up_proj.weight": up}
    if name.endswith(last):
        return {f"{name.removesuffix(last)}{module}.down_proj.weight": tensor}
    return {name: tensor}


def _gpt_oss_to_mlx(name: str, tensor: Tensor) -> Params:
    """transformers has gpt-oss's experts as (inputs, outputs), and their gates and `up` take turns."""
    match = re.fullmatch(r"(.*\.experts)\.(gate_up|down)_proj(_bias)?", name)
    if not match:
        return {name: tensor}
    member, rows = ("bias", tensor) if match[3] else ("weight", tensor.mT)
    parts = {"down": rows} if match[2] == "down" else {"gate": rows[:, 0::2], "up": rows[:, 1::2]}
    return {f"{match[1]}.{part}_proj.{member}": part_rows for part, part_rows in parts.items()}


def from_mlx(names: Iterable[str], config: Mapping[str, Any]) -> dict[str, list[str]]:
    """Return, for each of transformers' tensors, those of mlx-lm's `names` that it is `joined` from."""
    family = config["model_type"]
    fused, last, module = _mlp_names(config)
    in_transformers = {"gate": fused, "up": fused, "down": last}
    sources: dict[str, list[str]] = {}
    for stored_name in sorted(names):  # The gate comes before `up`, as in the fused matrix.
        name = stored_name
        if match := re.fullmatch(rf"(.*){re.escape(module)}\.(gate|up|down)_proj\.weight", name):
            name = match[1] + in_transformers[match[2]]
        if family == "gpt_oss" and ".experts." in name:
            name = re.sub(r"\.(gate|up)_proj", ".gate_up_proj", name).removesuffix(".weight").replace(".bias", "_bias")
        if family in _RENAMED:
            name = name.replace(_RENAMED[family][1], _RENAMED[family][0])
        if family in _WITH_TOWERS:
            name = name.replace("language_model.model.", "model.language_model.").removeprefix("language_model.")
        sources.setdefault(name, []).append(stored_name)
    return sources


def joined(name: str, parts: list[Tensor], config: Mapping[str, Any]) -> Tensor:
    """Undo `to_mlx`, for transformers' tensor `name`."""
    if config["model_type"] == "gpt_oss" and ".experts." in name:
        rows = torch.stack(parts, 2).flatten(1, 2)
        return rows if name.endswith("_bias") else rows.mT
    return torch.cat(parts, -2) if len(parts) > 1 else parts[0]


def has_converted_convolutions(stored: Params) -> bool:
    """Tell whether mlx-lm wrote these weights' convolutions, as (channels, kernel, 1)."""
    return any(_is_converted_convolution(name, tensor) for name, tensor in stored.items())


def _is_converted_convolution(name: str, tensor: Tensor) -> bool:
    return name.endswith(("conv1d.weight", "conv.weight")) and tensor.ndim == 3 and tensor.shape[2] == 1


def unconverted(name: str, tensor: Tensor, config: Mapping[str, Any]) -> Tensor:
    """Undo what mlx-lm does to a tensor as it loads, for a folder that `has_converted_convolutions`."""
    if _is_converted_convolution(name, tensor):
        return tensor.mT
    if config["model_type"].startswith("qwen3_5") and _STORED_LESS_ONE.search(name):
        return tensor.float() - 1
    return tensor
