"""An adapter's config says which weights it changes. These functions read that as PEFT does."""

import re
from collections.abc import Collection, Mapping
from typing import Any


def is_lora_target(config: Mapping[str, Any], weight: str) -> bool:
    """Tell whether PEFT gives LoRA factors to the matrix that has this name in transformers' model."""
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
        return _layer_of(module) is not None
    if isinstance(targets, str) or module in targets:
        return _matches(module, targets)
    layers = config.get("layers_to_transform")
    layers = [layers] if isinstance(layers, int) else layers
    return _matches(module, targets) and (not layers or _layer_of(module) in layers)


def is_saved_whole(config: Mapping[str, Any], weight: str) -> bool:
    """Tell whether PEFT takes this weight from the adapter, in place of the base model's."""
    return ends_in_any(weight.removesuffix(".weight"), config.get("modules_to_save") or ())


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
