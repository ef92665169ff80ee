"""LoRA adapters in the files of PEFT."""

import logging
import re
import shutil
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from functrain import axes, masks, models, parallel, quant
from functrain.errors import InputError
from functrain.io._bundle import Bundle
from functrain.io._files import is_taken, read_json, replacing, taken, write_files, write_json
from functrain.io._hub import ADAPTER_CONFIG, ADAPTER_WEIGHTS, find_folder
from functrain.io._state_dict import read_state_dict
from functrain.io._tensors import write_tensors
from functrain.models.internal import (
    LoRA,
    Stored,
    fresh_sizes,
    hf_config,
    hf_sized_config,
    hf_tensor,
    stored_tensors,
    text_weights,
    to_hf,
)
from functrain.tree import Params

log = logging.getLogger("functrain")

_PREFIX = "base_model.model."
_KINDS = {"alpha_pattern": dict, "modules_to_save": list, "target_parameters": list}
_OTHER_METHODS = (
    "use_dora", "use_qalora", "use_bdlora", "lora_bias", "alora_invocation_tokens", "layer_replication",
    "arrow_config", "kasa_config", "trainable_token_indices",
)  # fmt: skip
_STARTS_THAT_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")
_EXPERTS = ("gate_up_proj", "down_proj")  # PEFT wraps the second around the first
_TESTED_WITH = "0.22.0"  # PEFT tells layouts of experts apart by the version that wrote them
_FACTORS = {".lora_A.weight": ".lora_B.weight", ".lora_embedding_A": ".lora_embedding_B"}


def adapter_obstacle(bundle: Bundle) -> str | None:
    """Why PEFT cannot express what this bundle trains, if it cannot."""
    stacks = bundle.decoder.overlaid(bundle.params)
    adapted = [x for name, x in stacks.items() if name not in ("embed", "head") and not all(o.quantizes for o in x)]
    if not adapted or any(not isinstance(stack[0], LoRA) for stack in adapted):
        return "its blocks have no LoRA, or other overlays too"
    if any(stack[0].keeps_zeros for stack in adapted):
        return "its update is masked, to keep the model's zeros"
    if any(len(stack) > 1 for stack in adapted):
        return "its update is rounded, to keep the model's format"
    config, width = bundle.decoder.config, bundle.params["embed.weight"].shape[1]
    if config.mixture:  # whose folder is padded
        width = hf_sized_config(config, axes.sizes(bundle.decoder.axes, bundle.params)).width
    cut = masks.live_indices(bundle.masks) or width != config.width
    counts = [len(bundle.params[f"{router}.weight"]) for router in bundle.decoder.routers]
    fewer = config.mixture and any(count != config.mixture.experts for count in counts)
    return "it was pruned in memory, and no folder holds that base" if cut or fewer else None


def save_adapter(folder: str | Path, bundle: Bundle, base: str, *, revision: str | None = None) -> None:
    """Write the bundle's LoRA as PEFT does, for the model that `base` names, at this `revision` if it is on the Hub.

    An embedding or head that was trained goes in whole. An adapter in `folder` is replaced, and other files stay.
    """
    if obstacle := adapter_obstacle(bundle):
        raise InputError(f"PEFT cannot hold this adapter: {obstacle}. Save the merged model instead.")
    folder, model, stacks = Path(folder), bundle.decoder, bundle.decoder.overlaid(bundle.params)
    if parallel.once(lambda: is_taken(folder) and not (folder / ADAPTER_CONFIG).exists())():
        raise taken(folder)
    now, tensors, sizes = axes.sizes(model.axes, bundle.params), Params(), dict[str, tuple[int, float]]()
    for stored in stored_tensors(model, in_memory=True):
        module, names = stored.name.removesuffix(".weight"), [part.removesuffix(".weight") for part in stored.parts]
        if names[0] in ("embed", "head"):
            if stored.parts[0] not in bundle.frozen or not all(x.quantizes for x in stacks.get(names[0], ())):
                key = "lm_head.weight" if names[0] == "head" else stored.name
                tensors[_PREFIX + key] = model.overlays.computed(bundle.params, names[0]).float()
        elif names[0] == "positions" and stored.parts[0] not in bundle.frozen:
            tensors[_PREFIX + stored.name] = parallel.whole(bundle.params[stored.parts[0]])
        elif found := {name: stacks[name][0] for name in names if isinstance(stacks.get(name, [None])[0], LoRA)}:
            a, b, scale = _fused(bundle, stored, found, now)
            sizes[module] = len(a), scale * len(a)
            if stored.expert:  # ours share A, and PEFT's each have their own
                module, a, b = module.rpartition(".")[0], a.repeat(len(b), 1), b.permute(1, 2, 0).flatten(1)
                inner = [key for key in tensors if key.startswith(f"{_PREFIX}{module}.")]
                tensors |= {key.replace(".lora_", ".base_layer.lora_"): tensors.pop(key) for key in inner}
            tensors |= {f"{_PREFIX}{module}.lora_A.weight": a, f"{_PREFIX}{module}.lora_B.weight": b}
    rank, alpha = min(sizes.values())
    experts = [module for module in sizes if module.endswith(tuple(f".experts.{name}" for name in _EXPERTS))]
    modules = [module for module in sizes if module not in experts]
    kinds = sorted({module.rpartition(".")[2] for module in modules})
    matching = [x for x in stored_tensors(model) if x.name.endswith(tuple(f".{kind}.weight" for kind in kinds))]
    config: dict[str, Any] = {"target_parameters": experts, "peft_version": _TESTED_WITH} if experts else {}
    config |= {
        "peft_type": "LORA", "task_type": "CAUSAL_LM", "base_model_name_or_path": base, "inference_mode": True,
        "r": rank, "lora_alpha": alpha, "lora_dropout": 0.0, "bias": "none", "revision": revision,
        "target_modules": kinds if len(matching) == len(modules) else modules,
        "fan_in_fan_out": any(stored.transposed for stored in matching),
        "rank_pattern": {module: own for module, (own, _) in sizes.items() if own != rank},
        "alpha_pattern": {module: own for module, (_, own) in sizes.items() if own != alpha},
    }  # fmt: skip
    if _sees(model, base):  # the text model then lies a level deeper, beside a tower with modules of the same names
        deeper = partial(re.sub, rf"^((?:{re.escape(_PREFIX)})?model\.)", r"\1language_model.")
        tensors, config["target_modules"] = {deeper(k): x for k, x in tensors.items()}, list(map(deeper, modules))
        for name in ("rank_pattern", "alpha_pattern"):
            config[name] = {module.removeprefix("model."): own for module, own in config[name].items()}
    with replacing(folder) as scratch:
        if parallel.once(folder.is_dir)():  # the base model may lie there too
            parallel.once(shutil.copytree)(
                folder, scratch, ignore=shutil.ignore_patterns(*ADAPTER_WEIGHTS), dirs_exist_ok=True
            )
        write_tensors(scratch / ADAPTER_WEIGHTS[0], {k: x.detach().cpu().contiguous() for k, x in tensors.items()})
        parallel.once(write_json)(scratch / ADAPTER_CONFIG, config)
        parallel.once(write_files)(scratch, bundle.tokenizer.files if bundle.tokenizer else {})


def _sees(model: models.Decoder, base: str) -> bool:
    """Whether `base` is a Gemma 3 with a vision tower."""
    if model.config.family != "gemma3_text":
        return False
    with suppress(InputError):
        return bool(read_json(find_folder(base, "model", ()) / "config.json").get("model_type") == "gemma3")
    return False


def _fused(
    bundle: Bundle, stored: Stored, adapters: Mapping[str, Any], now: dict[str, int]
) -> tuple[Tensor, Tensor, float]:
    """A, B and the scale of one Hugging Face module. Where that holds q, k and v, their factors stand side by side."""
    model, names = bundle.decoder, [part.removesuffix(".weight") for part in stored.parts]
    size_of, scale = now | fresh_sizes(model.config), next(own.alpha / own.rank for own in adapters.values())
    own = {leaf: bundle.params[leaf] for name in adapters for leaf in (f"{name}.lora_a", f"{name}.lora_b")}
    own = parallel.whole(axes.pad(axes.Axes(model.axes.patterns, now), own, size_of))
    a = torch.cat([own[f"{name}.lora_a"] * (x.alpha / x.rank / scale) for name, x in adapters.items()])
    rows = [axes.shape(model.axes, part, size_of)[0] for part in stored.parts]
    blocks = [own.get(f"{name}.lora_b", a.new_zeros(count, 0)) for name, count in zip(names, rows, strict=True)]
    parts = dict(zip(stored.parts, torch.block_diag(*blocks).split(rows), strict=True))
    return a, hf_tensor(model, stored._replace(transposed=False), parts), scale


def read_adapter_config(folder: Path) -> dict[str, Any]:
    """It raises for any method but plain LoRA."""
    config, mend = read_json(folder / ADAPTER_CONFIG), "Merge it with PEFT's merge_and_unload, and name that model"
    other = [name for name in _OTHER_METHODS if config.get(name)] + ["peft_type"] * (config.get("peft_type") != "LORA")
    if config.get("init_lora_weights", True) not in _STARTS_THAT_KEEP_THE_BASE:
        other.append("init_lora_weights")
    # Before 0.19.1 the factors of experts were transposed, which a square matrix would not show.
    version = [int(number) for number in re.findall(r"\d+", str(config.get("peft_version")))]
    if config.get("target_parameters") and version < [0, 19, 1]:
        other.append("target_parameters")
    other += [name for name, kind in _KINDS.items() if config.get(name) and not isinstance(config[name], kind)]
    if other:
        raise InputError(f"The adapter in {folder} has {other[0]} = {config.get(other[0])!r}, not plain LoRA. {mend}.")
    return config


def merged(base: Bundle, config: Mapping[str, Any], file: Path) -> Bundle:
    """The plain model that computes what PEFT does with this adapter on `base`."""
    if not isinstance(base.model, models.Decoder):
        raise InputError(f"An adapter needs functrain's decoder, which lacks {base.config['model_type']}.")
    if quant.step_names(base.params) or masks.weights(base.masks):
        log.warning(f"The adapter {file} is added to a sparse or quantized model, and the sum is neither.")
    hf = to_hf(*quant.unquantized(base.model, base.params), base.masks)
    # A change to one of a tied pair does not reach the other.
    apart = models.Decoder(replace(hf.model.config, tied=False))
    params = {"head.weight": hf.params["embed.weight"]} | hf.params
    stored = {own.name: own for own in stored_tensors(apart, in_memory=True)}
    weights = {name: hf_tensor(apart, own, params) for name, own in stored.items()}
    embed, head = (next(k for k, x in stored.items() if x.parts == (f"{own}.weight",)) for own in ("embed", "head"))
    given = {
        _plain(key.removeprefix(_PREFIX), config).replace("lm_head.", head.removesuffix("weight")): x.float()
        for key, x in read_state_dict(file).weights.items()
        if not re.search(r"\.(original_module|modules_to_save)\.", key)  # with bias="all", PEFT writes these twice
    }
    given = text_weights(given) if apart.config.family == "gemma3_text" else given
    copied = any(embed.endswith(f"{module}.weight") for module in config.get("modules_to_save") or ())
    if hf.model.config.tied and embed in given and not copied:
        given.setdefault(head, given[embed])
    weights |= {name: given.pop(name) for name in weights.keys() & given.keys()}
    try:
        for first, second in _FACTORS.items():
            for module in [key.removesuffix(first) for key in given if key.endswith(first)]:
                name, (a, b) = f"{module}.weight", (given.pop(module + end) for end in (first, second))
                if module in weights:  # the matrices of all experts
                    a, b = a.unflatten(0, (len(weights[module]), -1)), b.unflatten(1, (-1, len(weights[module])))
                    name, b = module, b.permute(2, 0, 1)
                update = _scale(config, module, a.shape[-2]) * (b @ a)
                weights[name] = weights[name] + (update.T if stored[name].transposed or name == embed else update)
        if given:
            raise KeyError(min(given))
    except (KeyError, OverflowError, RuntimeError, TypeError, re.error) as error:
        raise InputError(f"The adapter {file} does not fit its base model, or is no plain LoRA: {error}.") from error
    tied = hf.model.config.tied and torch.equal(weights[embed], weights[head])
    model = models.Decoder(replace(hf.model.config, tied=tied, vocab=len(weights[embed])))
    params = models.from_stock_weights(model, weights)
    return replace(base, model=model, params=params, config=hf_config(model, base.config), masks={}, frozen=())


def _plain(key: str, config: Mapping[str, Any]) -> str:
    """Without the wrappers. Those of experts tell which matrix is meant only by their order."""
    if not (found := re.fullmatch(r"(.*\.experts)(\.base_layer)?(\.lora_.*)", key)):
        return key.replace(".base_layer", "")
    targets = config.get("target_parameters") or ()
    adapted = [name for name in _EXPERTS if any(f".{found[1]}.{name}".endswith(f".{own}") for own in targets)]
    return f"{found[1]}.{(adapted or _EXPERTS)[0 if found[2] else -1]}{found[3]}"


def _scale(config: Mapping[str, Any], module: str, rank: int) -> float:
    patterns = config.get("alpha_pattern") or {}
    own = (alpha for pattern, alpha in patterns.items() if re.match(rf"(.*\.)?({pattern})$", module))
    return float(next(own, config.get("lora_alpha", 8)) / (rank**0.5 if config.get("use_rslora") else rank))
