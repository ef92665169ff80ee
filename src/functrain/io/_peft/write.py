"""A bundle's LoRA is written as a PEFT adapter."""

import logging
import re
import shutil
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from functrain import axes, masks, parallel
from functrain._files import is_taken, replacing, taken, write_files, write_json
from functrain.errors import InputError
from functrain.io._described import is_own
from functrain.io._hub import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from functrain.io._peft.base import conversions_of, tensors_in_memory
from functrain.io._peft.classes import ModelClass, classes_of
from functrain.io._peft.config import BASE, PREFIX, holds_base, note_base
from functrain.io._peft.names import renamed, without_trunk
from functrain.io._peft.targets import target_settings
from functrain.io._peft.tensors import Size, block_factors, loaded_shapes, trained_tables
from functrain.io._tensors import write_tensors
from functrain.models import Model, ModuleLM
from functrain.models._adapters import LoRA
from functrain.models._bundle import Bundle
from functrain.models._decoder.export import hf_sized_config
from functrain.models._protocol import starting_with
from functrain.text._tokenizer_files import is_tokenizer_file
from functrain.tree import Params

log = logging.getLogger("functrain")

_WITHOUT_OUT_PROJ = ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h")
_TESTED_WITH = "0.22.0"  # PEFT tells layouts of experts apart by the version that wrote them.


def adapter_obstacle(bundle: Bundle) -> str | None:
    """Say why PEFT cannot express what this bundle trains, if it cannot."""
    model = bundle.model
    if is_own(bundle) or (isinstance(model, ModuleLM) and not model.is_stock):
        name = model.name if isinstance(model, ModuleLM) else type(model).__name__
        return f"transformers has no class for its base, this {name}"
    adapted = {}
    for name, stack in model.overlaid(bundle.params).items():
        if name not in model.tables and not all(overlay.quantizes for overlay in stack):
            adapted[name] = stack
    if not adapted or any(not isinstance(stack[0], LoRA) for stack in adapted.values()):
        return "its blocks have no LoRA, or other overlays too"
    if any(stack[0].keeps_zeros for stack in adapted.values()):
        return "its update is masked, to keep the model's zeros"
    if any(len(stack) > 1 for stack in adapted.values()):
        return "its update is rounded, to keep the model's format"
    also_trained = _trained_beside(bundle, adapted)
    if also_trained:
        return f"it also trains {also_trained[0]}"
    was_cut = _has_other_blocks(bundle) if isinstance(model, ModuleLM) else _was_cut(bundle)
    if was_cut or masks.live_indices(bundle.masks):
        return "it was pruned in memory, and no folder holds that base"
    return _matrix_obstacle(model, adapted) if isinstance(model, ModuleLM) else None


def _trained_beside(bundle: Bundle, matrices: Iterable[str]) -> list[str]:
    """Return the leaves that are trained, and that an adapter has no place for."""
    if any(f"{matrix}.weight" not in bundle.frozen for matrix in matrices):
        return []  # `frozen` is not what `lora` left, so it does not tell what was trained.
    left_out = {*bundle.frozen, *bundle.model.embeddings, "head.weight"}
    return [name for name in bundle.model.plain_leaves(bundle.params) if name not in left_out]


def _matrix_obstacle(model: ModuleLM, matrices: Iterable[str]) -> str | None:
    """Say which of these matrices PEFT would not load an adapter for, if any."""
    conversions = conversions_of(model)
    for matrix in matrices:
        module = model.slots[f"{matrix}.weight"].key.removesuffix(".weight")
        if model.name in _WITHOUT_OUT_PROJ and module.endswith(".out_proj"):
            return f"it adapts out_proj, which PEFT refuses in a {model.name}"
        # PEFT applies the rules for old names to an adapter, unless they only remove a prefix. A few match new names.
        key = f"{module}.lora_A.weight"
        if not key.endswith(renamed(key, conversions)):
            return f"it adapts {module}, whose factors PEFT would load under a wrong name"
    return None


def _has_other_blocks(bundle: Bundle[Any]) -> bool:
    """Tell whether the blocks of a `ModuleLM` have other sizes than the folder of its config has."""
    shapes = {name: slot.shape for name, slot in bundle.model.slots.items()}
    return starting_with("blocks.", shapes) != starting_with("blocks.", loaded_shapes(bundle))


def _was_cut(bundle: Bundle) -> bool:
    """Tell whether the decoder has lost units that the folder of its config has. That folder may be padded."""
    model = bundle.decoder
    moe = model.config.mixture
    if moe and any(len(bundle.params[f"{router}.weight"]) != moe.experts for router in model.routers):
        return True
    sizes = axes.sizes(model.axes, bundle.params)
    if sizes["residual"] == model.config.width:
        return False
    return hf_sized_config(model.config, sizes).width < model.config.width


def save_adapter(folder: str | Path, bundle: Bundle, base: str, *, revision: str | None = None) -> None:
    """Write the bundle's LoRA as PEFT does, for the model that `base` names, at this `revision` if it is on the Hub.

    An embedding or head that was trained goes in whole. An adapter in `folder` is replaced, and other files stay.
    The folder holds no local path. That of a local base goes into `FOLDER.base.json` beside it, where `load` finds it.
    """
    obstacle = adapter_obstacle(bundle)
    if obstacle:
        raise InputError(f"PEFT cannot hold this adapter: {obstacle}. Save the merged model instead.")
    folder = Path(folder)
    if parallel.once(lambda: is_taken(folder) and not (folder / ADAPTER_CONFIG).exists())():
        raise taken(folder)

    tables = trained_tables(bundle)
    factors, sizes = block_factors(bundle)
    classes = classes_of(bundle.model, base)
    tensors = Params()
    for model_class in classes:  # PEFT passes over the names of the other class.
        for name, tensor in (tables | factors).items():
            key = PREFIX + model_class.name(name)
            tensors[key] = tensor if model_class is classes[0] else tensor.clone()
    is_local = Path(base).expanduser().exists() or not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", str(base))
    config = _lora_config(bundle.model, sizes, classes)
    config |= {BASE: None, "revision": None} if is_local else {BASE: base, "revision": revision}

    with replacing(folder) as scratch:
        _carry_over(folder, scratch, keep_tokenizer=bundle.tokenizer is None)
        write_tensors(scratch / ADAPTER_WEIGHTS[0], tensors)
        parallel.once(write_json)(scratch / ADAPTER_CONFIG, config)
        parallel.once(write_files)(scratch, bundle.tokenizer.files if bundle.tokenizer else {})
    note_base(folder, Path(base) if is_local else None)
    if tables:
        log.warning(
            f"The adapter in {folder} holds a trained embedding or head. PEFT loads it, and vLLM refuses it. "
            "In vLLM, serve the merged model, which a run writes to model/."
        )


def _lora_config(model: Model, sizes: Mapping[str, Size], classes: Sequence[ModelClass]) -> dict[str, Any]:
    """Return PEFT's config for modules with these ranks and alphas."""
    rank, alpha, _ = min(sizes.values())
    in_any_class = {model_class.name(name): size for model_class in classes for name, size in sizes.items()}
    experts = [name for name, size in in_any_class.items() if size.of_experts]
    modules = [name for name, size in in_any_class.items() if not size.of_experts]
    others = {module for model_class in classes for module in model_class.modules} - set(modules)
    tensors = tensors_in_memory(model)
    config: dict[str, Any] = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "inference_mode": True,
        "r": rank,
        "lora_alpha": alpha,
        "lora_dropout": 0.0,
        "bias": "none",
        **target_settings(modules, others, has_experts=any(stored.expert for stored in tensors)),
        "fan_in_fan_out": any(stored.transposed and not stored.expert for stored in tensors),
        "rank_pattern": {without_trunk(name): size.rank for name, size in sizes.items() if size.rank != rank},
        "alpha_pattern": {without_trunk(name): size.alpha for name, size in sizes.items() if size.alpha != alpha},
    }
    if experts:
        config |= {"target_parameters": experts, "peft_version": _TESTED_WITH}
    return config


@parallel.once
def _carry_over(old: Path, new: Path, keep_tokenizer: bool) -> None:
    """Copy the files of the `old` folder to the `new` one, except the old adapter's weights.

    The old tokenizer is dropped too, since a leftover file could override the new tokenizer. It stays with
    `keep_tokenizer`, or if the folder also holds the base model.
    """
    if not old.is_dir():
        return
    shutil.copytree(old, new, ignore=shutil.ignore_patterns(*ADAPTER_WEIGHTS), dirs_exist_ok=True)
    if keep_tokenizer or holds_base(old):
        return
    for file in list(new.rglob("*")):
        if file.is_file() and is_tokenizer_file(file.relative_to(new).as_posix()):
            file.unlink()
