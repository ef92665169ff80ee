"""An adapter's config names its method and its base model. A local base is named in a note beside the folder."""

import hashlib
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from functrain import parallel
from functrain._files import read_json, write_json
from functrain.errors import InputError
from functrain.io._hub import ADAPTER_WEIGHTS
from functrain.io._sharing import ADAPTER_CONFIG

BASE = "base_model_name_or_path"
PREFIX = "base_model.model."
"""PEFT puts this before transformers' name for each tensor."""

_TYPES = {"alpha_pattern": dict, "modules_to_save": list, "target_parameters": list}
_OTHER_METHODS = (
    "use_dora",
    "use_qalora",
    "use_bdlora",
    "lora_bias",
    "alora_invocation_tokens",
    "layer_replication",
    "arrow_config",
    "kasa_config",
    "trainable_token_indices",
)
_STARTS_THAT_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")


def read_adapter_config(folder: Path) -> dict[str, Any]:
    """Return the adapter's config, with the path of a local base filled in. It raises for any method but plain LoRA."""
    config = read_json(folder / ADAPTER_CONFIG)
    setting = _first_unsupported(config)
    if setting:
        raise InputError(
            f"The adapter in {folder} has {setting} = {config.get(setting)!r}, not plain LoRA. "
            "Merge it with PEFT's merge_and_unload, and name that model."
        )
    if config.get(BASE) or holds_base(folder):
        return config
    base = _noted_base(folder)
    if not base:
        raise InputError(
            f"The adapter in {folder} does not name its base model. Put that model's files beside the adapter's, "
            f"or set {BASE} in its {ADAPTER_CONFIG}."
        )
    return config | {BASE: base}


def _first_unsupported(config: Mapping[str, Any]) -> str | None:
    """Return the name of a setting that makes the adapter something other than plain LoRA."""
    for name in _OTHER_METHODS:
        if config.get(name):
            return name
    if config.get("peft_type") != "LORA":
        return "peft_type"
    if config.get("init_lora_weights", True) not in _STARTS_THAT_KEEP_THE_BASE:
        return "init_lora_weights"
    for name, expected_type in _TYPES.items():
        if config.get(name) and not isinstance(config[name], expected_type):
            return name
    return None


def has_known_layout(config: Mapping[str, Any], is_transposed: bool) -> bool:
    """Tell whether the factors of these experts are laid out as PEFT does today. A square matrix would not show it.

    Up to 0.18, PEFT took all experts to be stored transposed, as gpt-oss's are. 0.19.0 had both kinds the wrong way.
    """
    version = [int(number) for number in re.findall(r"\d+", str(config.get("peft_version")))]
    return version >= [0, 19, 1] or (is_transposed and version < [0, 18, 2])


def holds_base(folder: Path) -> bool:
    return (folder / "config.json").exists()


@parallel.once
def note_base(folder: Path, base: Path | None) -> None:
    """Note where the local `base` of the adapter in `folder` lies. If no note is needed, an earlier one is removed."""
    if base is None or holds_base(folder):
        _note_of(folder).unlink(missing_ok=True)
        return
    note = {"format": 1, "base": base.expanduser().resolve(), "adapter_sha256": _digest(folder)}
    write_json(_note_of(folder), note)


def _noted_base(folder: Path) -> Any:
    """Return the base that the note beside the folder names, unless another adapter has taken this one's place."""
    if not (_note_of(folder).is_file() and (folder / ADAPTER_WEIGHTS[0]).is_file()):
        return None
    note = read_json(_note_of(folder))
    return note.get("base") if note.get("adapter_sha256") == _digest(folder) else None


def _note_of(folder: Path) -> Path:
    """Return the file that says where a local base lies. It is outside the adapter's folder, which may be shared."""
    folder = folder.resolve()
    return folder.parent / f"{folder.name}.base.json"


def _digest(folder: Path) -> str:
    with (folder / ADAPTER_WEIGHTS[0]).open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
