"""LoRA adapters in the files of PEFT."""

import hashlib
import logging
import re
import shutil
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from functrain import axes, masks, models, parallel, quant
from functrain._files import is_taken, read_json, replacing, taken, write_files, write_json
from functrain.errors import InputError
from functrain.io._hub import ADAPTER_CONFIG, ADAPTER_WEIGHTS, find_folder
from functrain.io._peft_targets import is_lora_target, is_saved_whole
from functrain.io._state_dict import read_state_dict
from functrain.io._tensors import write_tensors
from functrain.models._adapters import LoRA
from functrain.models._bundle import Bundle
from functrain.models._decoder.config import fresh_sizes
from functrain.models._decoder.export import hf_sized_config
from functrain.models._decoder.families import hf_config
from functrain.models._decoder.families._family import Stored
from functrain.models._decoder.families.gemma3 import text_weights
from functrain.models._decoder.weights import hf_tensor, stored_tensors
from functrain.text._tokenizer_files import is_tokenizer_file
from functrain.tree import Params

log = logging.getLogger("functrain")

_PREFIX = "base_model.model."
_BASE = "base_model_name_or_path"
_KINDS = {"alpha_pattern": dict, "modules_to_save": list, "target_parameters": list}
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
    return "it was pruned in memory, and no folder holds that base" if _was_cut(bundle) else None


def _was_cut(bundle: Bundle) -> bool:
    """Whether the model has lost units that the folder of its config has. That folder may be padded."""
    model = bundle.decoder
    if masks.live_indices(bundle.masks):
        return True
    mixture = model.config.mixture
    if mixture and any(len(bundle.params[f"{router}.weight"]) != mixture.experts for router in model.routers):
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
    config |= {_BASE: None, "revision": None} if is_local else {_BASE: base, "revision": revision}
    if _sees(bundle.decoder, base):  # the text model then lies a level deeper, beside a tower with the same names
        deeper = partial(re.sub, rf"^((?:{re.escape(_PREFIX)})?model\.)", r"\1language_model.")
        tensors = {deeper(name): tensor for name, tensor in tensors.items()}
        config["target_modules"] = [deeper(module) for module in sizes]
        for name in ("rank_pattern", "alpha_pattern"):
            config[name] = {module.removeprefix("model."): value for module, value in config[name].items()}

    with replacing(folder) as scratch:
        _carry_over(folder, scratch, keep_tokenizer=bundle.tokenizer is None)
        write_tensors(scratch / ADAPTER_WEIGHTS[0], tensors)
        parallel.once(write_json)(scratch / ADAPTER_CONFIG, config)
        parallel.once(write_files)(scratch, bundle.tokenizer.files if bundle.tokenizer else {})
    _note_base(folder, Path(base) if is_local else None)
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
            tables[_PREFIX + stored.name] = parallel.whole(bundle.params[leaf])
        elif name in ("embed", "head") and is_trained:
            key = "lm_head.weight" if name == "head" else stored.name
            tables[_PREFIX + key] = model.overlays.computed(bundle.params, name).float()
    return tables


def _factors(bundle: Bundle) -> tuple[Params, dict[str, tuple[int, float]]]:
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
        a, b, scale = _fused(bundle, stored, adapters, axis_sizes)
        sizes[module] = len(a), scale * len(a)
        if stored.expert:  # our experts share A, and PEFT's each have their own
            module = module.rpartition(".")[0]
            a, b = a.repeat(len(b), 1), b.permute(1, 2, 0).flatten(1)
            for inner in [key for key in tensors if key.startswith(f"{_PREFIX}{module}.")]:
                tensors[inner.replace(".lora_", ".base_layer.lora_")] = tensors.pop(inner)
        tensors[f"{_PREFIX}{module}.lora_A.weight"] = a
        tensors[f"{_PREFIX}{module}.lora_B.weight"] = b
    return tensors, sizes


def _lora_config(model: models.Decoder, sizes: Mapping[str, tuple[int, float]]) -> dict[str, Any]:
    """Return PEFT's config for modules with these ranks and alphas."""
    rank, alpha = min(sizes.values())
    experts = [module for module in sizes if module.endswith(tuple(f".experts.{name}" for name in _EXPERTS))]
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
        "rank_pattern": {module: other for module, (other, _) in sizes.items() if other != rank},
        "alpha_pattern": {module: other for module, (_, other) in sizes.items() if other != alpha},
    }
    if experts:
        config |= {"target_parameters": experts, "peft_version": _TESTED_WITH}
    return config


@parallel.once
def _carry_over(old: Path, new: Path, keep_tokenizer: bool) -> None:
    """Copy all but the old adapter. Its tokenizer goes with it, since a file left over could override the new one."""
    if not old.is_dir():
        return
    shutil.copytree(old, new, ignore=shutil.ignore_patterns(*ADAPTER_WEIGHTS), dirs_exist_ok=True)
    if keep_tokenizer or _holds_base(old):
        return
    for file in list(new.rglob("*")):
        if file.is_file() and is_tokenizer_file(file.relative_to(new).as_posix()):
            file.unlink()


def _holds_base(folder: Path) -> bool:
    return (folder / "config.json").exists()


def _base_note(folder: Path) -> Path:
    """Return the file that says where a local base lies. It is outside the adapter's folder, which may be shared."""
    folder = folder.resolve()
    return folder.parent / f"{folder.name}.base.json"


@parallel.once
def _note_base(folder: Path, base: Path | None) -> None:
    if base is None or _holds_base(folder):
        _base_note(folder).unlink(missing_ok=True)
        return
    note = {"format": 1, "base": base.expanduser().resolve(), "adapter_sha256": _digest(folder)}
    write_json(_base_note(folder), note)


def _noted_base(folder: Path) -> Any:
    """Return the base that the note beside the folder names, unless another adapter has taken this one's place."""
    if not (_base_note(folder).is_file() and (folder / ADAPTER_WEIGHTS[0]).is_file()):
        return None
    note = read_json(_base_note(folder))
    return note.get("base") if note.get("adapter_sha256") == _digest(folder) else None


def _digest(folder: Path) -> str:
    with (folder / ADAPTER_WEIGHTS[0]).open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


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
    """Return the adapter's config, with the path of a local base filled in. It raises for any method but plain LoRA."""
    config = read_json(folder / ADAPTER_CONFIG)
    setting = _first_unsupported(config)
    if setting:
        raise InputError(
            f"The adapter in {folder} has {setting} = {config.get(setting)!r}, not plain LoRA. "
            "Merge it with PEFT's merge_and_unload, and name that model."
        )
    if config.get(_BASE) or _holds_base(folder):
        return config
    base = _noted_base(folder)
    if not base:
        raise InputError(
            f"The adapter in {folder} does not name its base model. Put that model's files beside the adapter's, "
            f"or set {_BASE} in its {ADAPTER_CONFIG}."
        )
    return config | {_BASE: base}


def _first_unsupported(config: Mapping[str, Any]) -> str | None:
    """Return the name of a setting that makes the adapter something other than plain LoRA."""
    for name in _OTHER_METHODS:
        if config.get(name):
            return name
    if config.get("peft_type") != "LORA":
        return "peft_type"
    if config.get("init_lora_weights", True) not in _STARTS_THAT_KEEP_THE_BASE:
        return "init_lora_weights"
    # Before 0.19.1 the factors of experts were transposed, which a square matrix would not show.
    version = [int(number) for number in re.findall(r"\d+", str(config.get("peft_version")))]
    if config.get("target_parameters") and version < [0, 19, 1]:
        return "target_parameters"
    for name, kind in _KINDS.items():
        if config.get(name) and not isinstance(config[name], kind):
            return name
    return None


def merged(base: Bundle, config: Mapping[str, Any], file: Path) -> Bundle:
    """Return the plain model that computes what PEFT does with this adapter on `base`, which was just loaded."""
    if not isinstance(base.model, models.Decoder):
        raise InputError(f"An adapter needs functrain's decoder, which lacks {base.config['model_type']}.")
    if quant.step_names(base.params) or masks.weights(base.masks):
        log.info(f"The adapter {file} is added to a sparse or quantized model, and the sum is neither.")
    plain, params = quant.unquantized(base.model, base.params)
    params = axes.pad(plain.axes, params, fresh_sizes(plain.config))  # as in the base's folder

    # A change to one of a tied pair does not reach the other.
    untied = models.Decoder(replace(plain.config, tied=False))
    params = {"head.weight": params["embed.weight"]} | params
    stored = {tensor.name: tensor for tensor in stored_tensors(untied, in_memory=True)}
    weights = {name: hf_tensor(untied, tensor, params) for name, tensor in stored.items()}
    name_of = {tensor.parts[0]: name for name, tensor in stored.items()}
    embed, head = name_of["embed.weight"], name_of["head.weight"]

    in_file = read_state_dict(file).weights
    given = {
        _plain(key.removeprefix(_PREFIX), config).replace("lm_head.", head.removesuffix("weight")): tensor.float()
        for key, tensor in in_file.items()
        if not re.search(r"\.(original_module|modules_to_save)\.", key)  # with bias="all", PEFT writes these twice
    }
    if untied.config.family == "gemma3_text":
        given = text_weights(given)
    replaced = {name: given.pop(name) for name in weights.keys() & given.keys()}
    try:
        if plain.config.tied and embed in replaced and not is_saved_whole(config, embed):
            replaced.setdefault(head, replaced[embed])
        factors = _paired(given, weights)
        in_peft = {name: _name_in_peft(name, head, in_file) for name in weights}
        if plain.config.tied and config.get("ensure_weight_tying") and embed in factors:
            in_peft[head] = in_peft[embed]  # PEFT then adapts the head wherever the config names the embedding
        mismatch = _mismatch(config, in_peft, weights, factors.keys(), replaced.keys())
        weights |= replaced
        for name, pair in factors.items():
            update = _update(pair, stored[name], weights[name], config)
            if update.shape != weights[name].shape:  # the sum might broadcast
                raise RuntimeError(f"its update of {name} has the shape {tuple(update.shape)}")
            weights[name] = weights[name] + update
    except (IndexError, KeyError, OverflowError, RuntimeError, TypeError, ZeroDivisionError, re.error) as error:
        raise InputError(f"The adapter {file} does not fit its base model, or is no plain LoRA: {error}.") from error
    if mismatch:
        raise InputError(f"The adapter {file} {mismatch}. It is incomplete, or was made for another model.")

    tied = plain.config.tied and torch.equal(weights[embed], weights[head])
    model = models.Decoder(replace(plain.config, tied=tied, vocab=len(weights[embed])))
    params = models.from_stock_weights(model, weights)
    return replace(base, model=model, params=params, config=hf_config(model, base.config), masks={}, frozen=())


class _Factors(NamedTuple):
    a: Tensor
    b: Tensor
    of_embedding: bool


def _paired(tensors: Params, weights: Params) -> dict[str, _Factors]:
    """Return the factors by the name of the weight that they change. A tensor that is no factor is a `KeyError`."""
    unused = dict(tensors)
    factors = {}
    for first, second in _FACTORS.items():
        for module in [key.removesuffix(first) for key in tensors if key.endswith(first)]:
            name = module if module in weights else f"{module}.weight"  # the experts' matrices are no modules
            factors[name] = _Factors(unused.pop(module + first), unused.pop(module + second), "embedding" in first)
    if unused:
        raise KeyError(min(unused))
    return factors


def _update(factors: _Factors, stored: Stored, weight: Tensor, config: Mapping[str, Any]) -> Tensor:
    a, b = factors.a, factors.b
    if stored.expert:
        experts = len(weight)
        a = a.unflatten(0, (experts, -1))
        b = b.unflatten(1, (-1, experts)).permute(2, 0, 1)
    update = _scale(config, stored.name.removesuffix(".weight"), a.shape[-2]) * (b @ a)
    return update.T if stored.transposed or factors.of_embedding else update


def _name_in_peft(name: str, head: str, keys: Collection[str]) -> str:
    """Return the name that a weight had in the model that PEFT adapted, as the adapter's `keys` show it."""
    for spelling in ("model.language_model.", "language_model.model."):  # in a Gemma 3 that also sees
        if name.startswith("model.") and any(key.startswith(_PREFIX + spelling) for key in keys):
            return spelling + name.removeprefix("model.")
    if name == head and not any(key.startswith(_PREFIX + head.removesuffix("weight")) for key in keys):
        return "lm_head.weight"
    return name


def _mismatch(
    config: Mapping[str, Any],
    in_peft: Mapping[str, str],
    weights: Params,
    adapted: Collection[str],
    replaced: Collection[str],
) -> str | None:
    """Say how the adapter's tensors differ from what its config names, if they do.

    PEFT would leave a missing factor as it is drawn, and pass over one that the config does not name.
    """
    for name, weight in weights.items():
        is_target = weight.ndim > 1 and is_lora_target(config, in_peft[name])
        if is_target and name not in adapted:
            return f"lacks the factors of {in_peft[name]}, which its config names"
        if name in adapted and not is_target:
            return f"has factors for {in_peft[name]}, which its config does not name"
        if is_saved_whole(config, in_peft[name]) and name not in replaced:
            return f"lacks {in_peft[name]}, which its modules_to_save names"
    return None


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
