"""An adapter's config says which weights it changes. These functions read that as PEFT does, and write it."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from functrain.io._peft.names import FUSED_INTO


def is_lora_target(config: Mapping[str, Any], weight: str, is_linear: bool) -> bool:
    """Tell whether PEFT gives LoRA factors to the weight that has this name in transformers' model."""
    if ends_in_any(weight, config.get("target_parameters") or ()):
        return True
    if not weight.endswith(".weight"):
        return False
    module = weight.removesuffix(".weight")
    if _matches(module, config.get("exclude_modules") or ()):
        return False
    if any(re.match(rf"(^|.*\.){saved}($|\..*)", module) for saved in config.get("modules_to_save") or ()):
        return False
    targets = config.get("target_modules") or ()
    if targets == "all-linear":
        return is_linear
    if isinstance(targets, str) or module in targets:
        return _matches(module, targets)
    layers = config.get("layers_to_transform")
    layers = [layers] if isinstance(layers, int) else layers
    return _matches(module, targets) and (not layers or _layer_of(module) in layers)


def is_saved_whole(config: Mapping[str, Any], weight: str) -> bool:
    """Tell whether PEFT takes this weight from the adapter, in place of the base model's."""
    return ends_in_any(weight.removesuffix(".weight"), config.get("modules_to_save") or ())


def target_settings(modules: Sequence[str], others: Collection[str], has_experts: bool) -> dict[str, Any]:
    """Return the settings with which PEFT adapts these `modules`, and none of the `others`."""
    kinds = sorted({module.rpartition(".")[2] for module in modules})
    # PEFT takes an old name of the experts' layers to mean the fused experts too.
    could_mean_experts = has_experts and any(kind in FUSED_INTO for kind in kinds)
    if not could_mean_experts and not any(other.rpartition(".")[2] in kinds for other in others):
        return {"target_modules": kinds}

    # PEFT matches the ends of paths, and a tower's path may end in a whole path of the text model.
    endings = tuple(f".{module}" for module in modules)
    excluded = sorted(other for other in others if other.endswith(endings))
    return {"target_modules": list(modules)} | ({"exclude_modules": excluded} if excluded else {})


def _matches(module: str, targets: str | Collection[str]) -> bool:
    """Tell whether `module` matches `targets`, which is a regular expression or a list of name suffixes."""
    if isinstance(targets, str):
        return re.fullmatch(targets, module) is not None
    return ends_in_any(module, targets)


def ends_in_any(name: str, ends: Collection[str]) -> bool:
    return any(f".{name}".endswith(f".{end}") for end in ends)


def _layer_of(module: str) -> int | None:
    index = re.search(r"\.(\d+)\.", module)
    return int(index[1]) if index else None
