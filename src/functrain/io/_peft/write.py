"""A bundle's LoRA is written as a PEFT adapter."""

import logging
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from functrain import axes, masks, models, parallel
from functrain._files import is_taken, read_json, replacing, taken, write_files, write_json
from functrain.errors import InputError
from functrain.io._described import is_own
from functrain.io._hub import ADAPTER_CONFIG, ADAPTER_WEIGHTS, find_folder
from functrain.io._peft.config import BASE, EXPERT_MATRICES, PREFIX, holds_base, note_base
from functrain.io._tensors import write_tensors
from functrain.models._adapters import LoRA
from functrain.models._bundle import Bundle
from functrain.models._decoder.config import fresh_sizes
from functrain.models._decoder.export import hf_sized_config
from functrain.models._decoder.families._family import Stored
from functrain.models._decoder.weights import hf_tensor, stored_tensors
from functrain.text._tokenizer_files import is_tokenizer_file
from functrain.tree import Params

log = logging.getLogger("functrain")

_TESTED_WITH = "0.22.0"  # PEFT tells layouts of experts apart by the version that wrote them.


class _Size(NamedTuple):
    rank: int
    alpha: float


def adapter_obstacle(bundle: Bundle) -> str | None:
    """Say why PEFT cannot express what this bundle trains, if it cannot."""
    if is_own(bundle):
        return f"transformers has no class for its base, this {type(bundle.model).__name__}"
    adapted = []
    for name, stack in bundle.decoder.overlaid(bundle.params).items():
        if name not in ("embed", "head") and not all(overlay.quantizes for overlay in stack):
            adapted.append(stack)
    if not adapted or any(not isinstance(stack[0], LoRA) for stack in adapted):
        return "its blocks have no LoRA, or other overlays too"
    if any(stack[0].keeps_zeros for stack in adapted):
        return "its update is masked, to keep the model's zeros"
    if any(len(stack) > 1 for stack in adapted):
        return "its update is rounded, to keep the model's format"
    return "it was pruned in memory, and no folder holds that base" if _was_cut(bundle) else None


def _was_cut(bundle: Bundle) -> bool:
    """Tell whether the model has lost units that the folder of its config has. That folder may be padded."""
    model = bundle.decoder
    if masks.live_indices(bundle.masks):
        return True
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

    tables = _trained_tables(bundle)
    factors, sizes = _factors(bundle)
    tensors = tables | factors
    is_local = Path(base).expanduser().exists() or not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", str(base))
    config = _lora_config(bundle.decoder, sizes)
    config |= {BASE: None, "revision": None} if is_local else {BASE: base, "revision": revision}
    if _has_vision_tower(bundle.decoder, base):
        # The text model then lies a level deeper, beside a tower whose modules have the same names.
        tensors = {_one_level_deeper(name): tensor for name, tensor in tensors.items()}
        config["target_modules"] = [_one_level_deeper(module) for module in sizes]
        for name in ("rank_pattern", "alpha_pattern"):
            config[name] = {module.removeprefix("model."): value for module, value in config[name].items()}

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


def _trained_tables(bundle: Bundle) -> Params:
    """Return the embeddings and the head that were trained, whole, under PEFT's names."""
    model = bundle.decoder
    stacks = model.overlaid(bundle.params)
    tables = Params()
    for stored in stored_tensors(model):
        leaf = stored.parts[0]
        name = leaf.removesuffix(".weight")
        is_trained = leaf not in bundle.frozen or not all(overlay.quantizes for overlay in stacks.get(name, ()))
        if name == "positions" and is_trained:
            tables[PREFIX + stored.name] = parallel.whole(bundle.params[leaf])
        elif name in ("embed", "head") and is_trained:
            key = "lm_head.weight" if name == "head" else stored.name
            tables[PREFIX + key] = model.overlays.computed(bundle.params, name).float()
    return tables


def _factors(bundle: Bundle) -> tuple[Params, dict[str, _Size]]:
    """Return the blocks' A and B under PEFT's names, and the rank and alpha of each module."""
    model = bundle.decoder
    stacks = model.overlaid(bundle.params)
    loras = {name: stack[0] for name, stack in stacks.items() if name in model.in_blocks and isinstance(stack[0], LoRA)}
    axis_sizes = axes.sizes(model.axes, bundle.params)
    tensors = Params()
    sizes = {}
    for stored in stored_tensors(model, in_memory=True):
        names = [part.removesuffix(".weight") for part in stored.parts]
        adapters = {name: loras[name] for name in names if name in loras}
        if not adapters:
            continue
        module = stored.name.removesuffix(".weight")
        a, b, scale = _fused_factors(bundle, stored, adapters, axis_sizes)
        sizes[module] = _Size(rank=len(a), alpha=scale * len(a))
        if stored.expert:  # The decoder's experts share one A, and in PEFT each has its own.
            module = module.rpartition(".")[0]
            a = a.repeat(len(b), 1)
            b = b.permute(1, 2, 0).flatten(1)
            # PEFT wraps this adapter around the one that the experts have already.
            wrapped = [key for key in tensors if key.startswith(f"{PREFIX}{module}.")]
            for key in wrapped:
                tensors[key.replace(".lora_", ".base_layer.lora_")] = tensors.pop(key)
        tensors[f"{PREFIX}{module}.lora_A.weight"] = a
        tensors[f"{PREFIX}{module}.lora_B.weight"] = b
    return tensors, sizes


def _lora_config(model: models.Decoder, sizes: Mapping[str, _Size]) -> dict[str, Any]:
    """Return PEFT's config for modules with these ranks and alphas."""
    rank, alpha = min(sizes.values())
    expert_endings = tuple(f".experts.{name}" for name in EXPERT_MATRICES)
    experts = [module for module in sizes if module.endswith(expert_endings)]
    modules = [module for module in sizes if module not in experts]
    kinds = sorted({module.rpartition(".")[2] for module in modules})
    endings = tuple(f".{kind}.weight" for kind in kinds)
    of_these_kinds = [stored for stored in stored_tensors(model) if stored.name.endswith(endings)]
    config: dict[str, Any] = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "inference_mode": True,
        "r": rank,
        "lora_alpha": alpha,
        "lora_dropout": 0.0,
        "bias": "none",
        "target_modules": kinds if len(of_these_kinds) == len(modules) else modules,
        "fan_in_fan_out": any(stored.transposed for stored in of_these_kinds),
        "rank_pattern": {module: size.rank for module, size in sizes.items() if size.rank != rank},
        "alpha_pattern": {module: size.alpha for module, size in sizes.items() if size.alpha != alpha},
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


def _has_vision_tower(model: models.Decoder, base: str) -> bool:
    """Tell whether `base` is a Gemma 3 with a vision tower. A base that cannot be found is taken to have none."""
    if model.config.family != "gemma3_text":
        return False
    try:
        config = read_json(find_folder(base, "model", ()) / "config.json")
    except InputError:
        return False
    return bool(config.get("model_type") == "gemma3")


def _one_level_deeper(name: str) -> str:
    return re.sub(rf"^((?:{re.escape(PREFIX)})?model\.)", r"\1language_model.", name)


def _fused_factors(
    bundle: Bundle, stored: Stored, adapters: Mapping[str, LoRA], sizes: dict[str, int]
) -> tuple[Tensor, Tensor, float]:
    """Return A, B and the scale of one Hugging Face module, padded as its weight is in the base's folder.

    Where that module holds q, k and v, their A are stacked, and their B lie on the diagonal.
    """
    model = bundle.decoder
    padded_sizes = sizes | fresh_sizes(model.config)
    leaves = [f"{name}.{factor}" for name in adapters for factor in ("lora_a", "lora_b")]
    factors = {leaf: bundle.params[leaf] for leaf in leaves}
    factors = parallel.whole(axes.pad(axes.Axes(model.axes.patterns, sizes), factors, padded_sizes))

    # The module has one scale. Each A makes up for the difference between that and its adapter's.
    scales = {name: adapter.alpha / adapter.rank for name, adapter in adapters.items()}
    scale = next(iter(scales.values()))
    a = torch.cat([factors[f"{name}.lora_a"] * (scales[name] / scale) for name in adapters])

    rows = [axes.shape(model.axes, part, padded_sizes)[0] for part in stored.parts]
    blocks = []
    for part, count in zip(stored.parts, rows, strict=True):
        blocks.append(factors.get(f"{part.removesuffix('.weight')}.lora_b", a.new_zeros(count, 0)))
    b_by_part = dict(zip(stored.parts, torch.block_diag(*blocks).split(rows), strict=True))
    return a, hf_tensor(model, stored._replace(transposed=False), b_by_part), scale
