"""`load` finds out what a name stands for, and hands it to the reader of that format."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, TypeAlias

import torch

from functrain import models, random
from functrain._files import read_json
from functrain.errors import InputError
from functrain.io import _folder, _own_folder
from functrain.io import _state_dict as state_dict
from functrain.io._architecture import Architecture
from functrain.io._companions import companions as companions
from functrain.io._companions import log_other_files
from functrain.io._connectome import read_connectome
from functrain.io._described import refuse_own_code
from functrain.io._gguf.metadata import companions_in
from functrain.io._gguf.read import GGUFFile
from functrain.io._hub import (
    ADAPTER_CONFIG,
    RUN_GGUF,
    adapter_file,
    files_of_run,
    find_folder,
    gguf_file,
    is_on_hub,
    refuse_revision,
    refuse_several,
    weight_files,
)
from functrain.io._load_tokenizer import load_tokenizer
from functrain.io._peft.config import BASE, read_adapter_config
from functrain.io._peft.read import merged
from functrain.io._source import SOURCE_FILE
from functrain.io._state_dict import StateDict
from functrain.io._stock import fresh_stock, require_built_in
from functrain.models import Decoder, Model, ModuleLM
from functrain.models._bundle import Bundle, Placer, placer
from functrain.models._decoder.families import is_implemented
from functrain.models._wrapped.stock import stock_model
from functrain.random import Key
from functrain.text._tokenizer import ByteTokenizer, Tokenizer, tokenizer_in

Weights: TypeAlias = Literal["stored", "fresh", "meta", "shapes"]
_SINGLE_FILES = (".pt", ".pth", ".ckpt", ".safetensors")


def load(
    model: str | Path | Mapping[str, Any],
    *,
    tokenizer: str | Path | None = None,
    key: Key | int = 0,
    init_from: str | Path | None = None,
    wrap: bool = False,
    weights: Weights = "stored",
    vocab: int | None = None,
    device: torch.device | str = "cpu",
    shard: bool = False,
    paged: bool = False,
    revision: str | None = None,
    architecture: Architecture | None = None,
) -> Bundle[Any]:
    """Load a model with fp32 parameters, from a Hub id, a model or run folder, a GGUF file or a connectome's file.

    A PEFT adapter is merged into the weights beside it, or into the base model that it names.

    A built-in size, or a config as a dict or a JSON file, gives fresh weights drawn from `key`; so does any model
    with `weights="fresh"`. Their vocabulary is `vocab`, or else grows to fit `tokenizer`. `weights="meta"` gives shapes
    alone, with no tokenizer, and `"shapes"` those with the tokenizer.
    `init_from` takes the weights from a state dict's file, and the sizes too if it has them.
    `tokenizer` is a name for `load_tokenizer`, in place of the model's own. `revision` is a branch, tag or commit.
    If a model was saved with code of yours, `architecture` hands that code back: it is the model, or its class.
    The model is the decoder wherever that computes it, and otherwise or with `wrap` transformers' own, as a `ModuleLM`.
    Its towers and prediction heads are not run. They stay on disk, as the bundle's `carried`, for `save` to copy.
    With `shard`, each rank keeps only its rows of each matrix, and never holds the whole model.

    With `paged`, the matrices stay on disk, and each block is read for as long as it is used. Passes,
    evaluation and `save` take such a model; training does not. A slice of a matrix is a copy.
    What passes change goes to the temporary folder.
    """
    if paged and shard:
        raise InputError("A model is either paged or sharded. Leave one of them out.")
    if init_from is not None and (Path(init_from).is_dir() or gguf_file(init_from)):
        return load(
            init_from,
            tokenizer=tokenizer,
            key=key,
            wrap=wrap,
            weights=weights,
            vocab=vocab,
            device=device,
            shard=shard,
            paged=paged,
            architecture=architecture,
        )
    place = placer(device, shard, paged)
    gguf = None if isinstance(model, Mapping) else gguf_file(model)
    if gguf:
        refuse_revision(gguf, revision)
        refuse_own_code(architecture, gguf)
        if weights == "fresh" or init_from is not None or vocab:
            raise InputError(f"{gguf} gives its own weights only. For others, name the model that it was made from.")
        return _load_gguf(gguf, tokenizer, weights, place)
    if init_from is None and not isinstance(model, Mapping) and Path(model).suffix in _SINGLE_FILES:
        init_from = model
        model = {}

    in_file = None if init_from is None else _read_file(Path(init_from), place)
    if isinstance(in_file, Bundle):  # The file gives its own sizes, so `model` is ignored.
        refuse_revision(model, revision)
        model = in_file.config
    config, folder = _config(model, init_from, revision)
    if folder is None:
        refuse_revision(model, revision)
    if folder and config.get("model_type") == _own_folder.MODEL_TYPE:
        if init_from is not None or vocab:
            raise InputError(f"{model} is in functrain's own format, which takes neither `init_from` nor `vocab`.")
        own_model = _own_folder.load(str(model), folder, architecture, tokenizer, weights, key, place)
        return _finished(own_model, None, weights, device, shard)
    refuse_own_code(architecture, model)

    adapter = adapter_file(str(model), folder) if folder else None
    if adapter and not config:  # The adapter has no base beside it.
        base, base_revision = _base_of(adapter.parent)
        bundle: Bundle = load(
            base,
            tokenizer=tokenizer,
            key=key,
            init_from=init_from,
            wrap=wrap,
            weights=weights,
            vocab=vocab,
            revision=base_revision,
        )
        if weights != "meta" and not tokenizer:
            bundle = replace(bundle, tokenizer=tokenizer_in(adapter.parent) or bundle.tokenizer)
        return _finished(bundle, adapter, weights, device, shard)
    if adapter:  # It is merged into the whole model on the CPU, and the sum is then moved.
        place = placer("cpu", False)
        paged = False

    if not isinstance(config.get("model_type", ""), str):
        raise InputError(f"The model's config has model_type = {config['model_type']!r}, which is not a name.")
    wrap = wrap or (weights != "fresh" and init_from is None and _folder.needs_wrapping(folder))
    config = _folder.plain_config(config, folder, wrap)
    if weights == "stored" and folder is None and init_from is None:
        weights = "fresh"
    if vocab and weights == "stored":
        raise InputError("Only fresh weights can be given another vocabulary size.")

    # The config and the tokenizer go first, so that a mistake in them shows before a long download.
    unweighted = _model_of(config, vocab, wrap and not isinstance(in_file, Bundle))
    config = dict(unweighted.config or {}) if isinstance(unweighted, ModuleLM) else config
    loaded_tokenizer = None if weights == "meta" else _tokenizer(tokenizer, model, folder, unweighted)

    if weights in ("meta", "shapes"):
        bundle = _folder.shapes(unweighted, config, folder)
    elif weights == "fresh":
        # Unless `vocab` is given, the config's vocabulary grows to fit the tokenizer.
        vocab = vocab or max(unweighted.vocab, loaded_tokenizer.size if loaded_tokenizer else 0)
        bundle = _fresh(unweighted, config, vocab, key, place)
    elif isinstance(in_file, Bundle):
        bundle = in_file
    elif isinstance(in_file, StateDict):
        bundle = state_dict.to_bundle(in_file, unweighted, config, place, model)
    else:
        assert folder
        files = weight_files(str(model) if is_on_hub(str(model)) else folder, folder)
        bundle = _folder.read(unweighted, config, folder, files, place, paged)

    bundle = replace(bundle, tokenizer=loaded_tokenizer)
    if folder and weights != "fresh":
        repository = str(model) if is_on_hub(str(model)) else None
        beside_weights = {name: data for name, data in companions(folder, repository).items() if name != SOURCE_FILE}
        bundle = replace(bundle, files={**beside_weights, **bundle.files})
        if repository is None and weights == "stored":
            log_other_files(folder)
    return _finished(bundle, adapter, weights, device, shard)


def _model_of(config: dict[str, Any], vocab: int | None, wrap: bool) -> Model:
    """Return the decoder wherever that computes the config, and otherwise or with `wrap` transformers' own model."""
    if "model_type" not in config or (is_implemented(config) and not wrap):
        return models.decoder(config | {"vocab_size": vocab} if vocab else config)
    require_built_in(config)
    model = stock_model(config)
    return model.with_vocab(vocab) if vocab and vocab != model.vocab else model


def _fresh(model: Model, config: dict[str, Any], vocab: int, key: Key | int, place: Placer) -> Bundle:
    key = random.fold_in(random.key(key), "params")
    if isinstance(model, ModuleLM):
        return fresh_stock(model if vocab == model.vocab else model.with_vocab(vocab), key, place)
    config = config | {"vocab_size": vocab}
    decoder = models.decoder(config)
    return Bundle(decoder, decoder.init(key, place), config)


def _finished(
    bundle: Bundle, adapter: Path | None, weights: Weights, device: torch.device | str, shard: bool
) -> Bundle:
    """Merge the adapter, if there is one, and put the leaves where they will stay."""
    if weights in ("meta", "shapes"):
        return bundle
    if adapter and weights == "stored":
        bundle = merged(bundle, read_adapter_config(adapter.parent), adapter)
    return bundle.to(device, shard=shard)


def _base_of(adapter: Path) -> tuple[str, str | None]:
    """Return the model that the adapter in this folder adapts, with its revision if that model is on the Hub."""
    config = read_adapter_config(adapter)
    base = config.get(BASE)
    revision = config.get("revision")
    if not isinstance(revision, str) or Path(str(base)).exists():
        revision = None
    try:
        if isinstance(base, str) and _is_whole_model(base, revision):
            return base, revision
        reason = "It is no model with weights of its own."
    except InputError as error:
        reason = str(error)
    raise InputError(f"{adapter} is an adapter for {base!r}. {reason} Put the base model's files beside the adapter's.")


def _is_whole_model(name: str, revision: str | None) -> bool:
    if gguf_file(name):
        return True
    config, _ = _config(name, None, revision)
    return bool(config)


def weight_bytes(model: str | Path, revision: str | None = None) -> int | None:
    """Return the size of the files that `load` reads the weights of `model` from. It is None if they are fresh."""
    if gguf := gguf_file(model):
        return gguf.stat().st_size
    if Path(model).suffix in _SINGLE_FILES and Path(model).is_file():
        return Path(model).stat().st_size
    config, folder = _config(model, None, revision)
    if folder is None:
        return None
    adapter = adapter_file(folder, folder)
    adapter_bytes = adapter.stat().st_size if adapter else 0
    if adapter and not config:
        return adapter_bytes + (weight_bytes(*_base_of(folder)) or 0)
    return adapter_bytes + sum(file.stat().st_size for file in weight_files(folder, folder))


def _load_gguf(file: Path, tokenizer_name: str | Path | None, weights: Weights, place: Placer) -> Bundle:
    opened = GGUFFile(file)
    tokenizer = None
    if weights != "meta":
        tokenizer = load_tokenizer(tokenizer_name) if tokenizer_name else opened.tokenizer()
    files = companions_in(opened.fields, opened.config)
    is_only_result = file.name == RUN_GGUF and file.with_name("metrics.jsonl").exists()
    if is_only_result or file in (files_of_run(file.parent) or ()):
        files |= companions(file.parent)  # The run's card lists the runs so far, which the file does not.
    return replace(opened.bundle(place if weights == "stored" else None), tokenizer=tokenizer, files=files)


def _read_file(file: Path, place: Placer) -> Bundle | StateDict:
    """Return the model if the file tells its sizes, and otherwise the bare weights."""
    connectome = read_connectome(file) if file.suffix == ".safetensors" and file.is_file() else None
    if connectome:
        return connectome
    state = state_dict.read_state_dict(file)
    config = state_dict.connectome_config(state)
    return state_dict.to_bundle(state, models.decoder(config), config, place) if config else state


def _config(
    model: str | Path | Mapping[str, Any], file: str | Path | None, revision: str | None = None
) -> tuple[dict[str, Any], Path | None]:
    """Return the Hugging Face config, and the folder if there is one. An adapter alone has an empty config."""
    if not model and file:
        raise InputError(f"{file} does not tell the model's sizes. Name its folder, or a `model` and `init_from` it.")
    if isinstance(model, Mapping):
        return dict(model), None
    path = Path(model)
    if model in models.SIZES and not (path / "config.json").exists():
        return dict(models.SIZES[str(model)]), None
    if path.suffix == ".json" and not path.is_dir():
        if path.name == "config.json" and any(path.parent.glob("*.safetensors")):
            raise InputError(f"{model} has weights beside it. Name their folder, or for fresh ones a copy of the file.")
        return read_json(path), None
    folder = _model_folder(model, revision)
    config = read_json(folder / "config.json") if (folder / "config.json").exists() else {}
    return config, folder


def _model_folder(model: str | Path, revision: str | None) -> Path:
    folder = find_folder(model, "model", models.SIZES, revision)
    refuse_several(folder)
    is_run = (folder / "metrics.jsonl").exists()
    if is_run and (folder / "model").is_dir():
        return folder / "model"
    stages = list(folder.glob("stages/[0-9]*"))
    if is_run and stages:
        newest = max(stages, key=lambda stage: (len(stage.name), stage.name))
        raise InputError(f"{model} has not finished. Resume it, or name its newest stage, {newest}.")
    if is_run or (folder / "manifest.json").exists():
        raise InputError(
            f"{model} holds checkpoints but no finished model. Make one with `functrain export`, or `load_checkpoint`."
        )
    if not ((folder / "config.json").exists() or (folder / ADAPTER_CONFIG).exists()):
        raise InputError(f"{model} is not a model folder: it has no config.json.")
    return folder


def _tokenizer(name: str | Path | None, model: object, folder: Path | None, decoder: Model) -> Tokenizer | None:
    """Return the tokenizer that is named, or else the model's. A model that is made for bytes needs no files."""
    if name:
        return load_tokenizer(name)
    if model == "base-gpt2":
        return load_tokenizer("openai-community/gpt2")
    tokenizer = tokenizer_in(folder) if folder else None
    if tokenizer or not isinstance(decoder, Decoder):
        return tokenizer
    is_size_for_bytes = models.SIZES.get(str(model), {}).get("vocab_size") == ByteTokenizer.size
    if decoder.vocab == ByteTokenizer.size or (is_size_for_bytes and decoder.vocab > ByteTokenizer.size):
        return ByteTokenizer()
    return None
