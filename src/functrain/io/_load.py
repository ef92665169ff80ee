"""Loading a model: a built-in size, a folder, a Hub id or a single file."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, TypeAlias, overload

import torch

from functrain import models, random
from functrain._files import read_json
from functrain.errors import InputError
from functrain.io import _folder, _peft, _wrapped
from functrain.io import _state_dict as state_dict
from functrain.io._companions import companions as companions
from functrain.io._companions import tell_of_other_files
from functrain.io._connectome import read_connectome
from functrain.io._gguf.metadata import companions_in
from functrain.io._gguf.read import GGUFFile
from functrain.io._hub import (
    ADAPTER_CONFIG,
    RUN_GGUF,
    adapter_file,
    find_folder,
    gguf_file,
    refuse_revision,
    weight_files,
)
from functrain.io._load_tokenizer import load_tokenizer
from functrain.models import Decoder
from functrain.models._bundle import Bundle, Placer, placer
from functrain.models._decoder.families import is_implemented
from functrain.random import Key
from functrain.text._tokenizer import ByteTokenizer, Tokenizer, tokenizer_in

Weights: TypeAlias = Literal["stored", "fresh", "meta", "shapes"]
_SINGLE_FILES = (".pt", ".pth", ".ckpt", ".safetensors")


@overload
def load(
    model: str | Path | Mapping[str, Any],
    *,
    tokenizer: str | Path | None = ...,
    key: Key | int = ...,
    init_from: str | Path | None = ...,
    wrap: Literal[False] = ...,
    weights: Weights = ...,
    vocab: int | None = ...,
    device: torch.device | str = ...,
    shard: bool = ...,
    paged: bool = ...,
    revision: str | None = ...,
) -> Bundle[Decoder]: ...
@overload
def load(
    model: str | Path | Mapping[str, Any],
    *,
    tokenizer: str | Path | None = ...,
    key: Key | int = ...,
    init_from: str | Path | None = ...,
    wrap: bool,
    weights: Weights = ...,
    vocab: int | None = ...,
    device: torch.device | str = ...,
    shard: bool = ...,
    paged: bool = ...,
    revision: str | None = ...,
) -> Bundle: ...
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
) -> Bundle:
    """A model with fp32 parameters, from a Hub id, a model or run folder, a GGUF file or a connectome's file.

    A PEFT adapter is merged into the weights beside it, or into the base model that it names.

    A built-in size, or a config as a dict or a JSON file, gives fresh weights drawn from `key`; so does any model
    with `weights="fresh"`. Their vocabulary is `vocab`, or else grows to fit `tokenizer`. `weights="meta"` gives shapes
    alone, with no tokenizer, and `"shapes"` those with the tokenizer.
    `init_from` takes the weights from a state dict's file, and the sizes too if it has them.
    `tokenizer` is a name for `load_tokenizer`, in place of the model's own. `revision` is a branch, tag or commit.
    With `wrap`, an architecture or a config value that the decoder lacks comes through `from_module`.
    With `shard`, each rank keeps only its rows of each matrix, and never holds the whole model.

    With `paged`, the decoder's matrices stay on disk, and each block is read for as long as it is used. Passes,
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
        )
    place = placer(device, shard, paged)
    if not isinstance(model, Mapping) and (file := gguf_file(model)):
        refuse_revision(file, revision)
        if weights == "fresh" or init_from is not None or vocab:
            raise InputError(f"{file} gives its own weights only. For others, name the model that it was made from.")
        return _load_gguf(file, tokenizer, weights, place)
    if init_from is None and not isinstance(model, Mapping) and Path(model).suffix in _SINGLE_FILES:
        init_from = model
        model = {}
    whole, found = _read_file(Path(init_from), place) if init_from is not None else (None, None)
    config, folder = (dict(whole.config), None) if whole else _config(model, init_from, revision)
    refuse_revision(model, None if folder else revision)
    adapter = adapter_file(str(model), folder) if folder else None
    bundle: Bundle
    if adapter and not config:
        base, at = _base_of(adapter.parent)
        bundle = load(
            base, tokenizer=tokenizer, key=key, init_from=init_from, weights=weights, vocab=vocab, revision=at
        )
        if weights != "meta" and not tokenizer:
            bundle = replace(bundle, tokenizer=tokenizer_in(adapter.parent) or bundle.tokenizer)
        return _adapted(bundle, adapter, weights, device, shard)
    place = placer("cpu", False) if adapter else place
    if not isinstance(config.get("model_type", ""), str):
        raise InputError(f"The model's config has model_type = {config['model_type']!r}, which is not a name.")
    config = _folder.plain_config(config, folder)
    if weights == "stored" and folder is None and init_from is None:
        weights = "fresh"
    if vocab and weights == "stored":
        raise InputError("Only fresh weights can be given another vocabulary size.")

    # The config and the tokenizer go first, so that a mistake in them shows before a long download.
    wrapped = wrap and init_from is None and "model_type" in config and not is_implemented(config)
    decoder = None if wrapped else models.decoder(config | ({"vocab_size": vocab} if vocab else {}))
    reader = None if weights == "meta" else _tokenizer(tokenizer, None if whole else model, folder, decoder)

    if weights in ("meta", "shapes"):
        bundle = _folder.shapes(decoder, config, folder) if decoder else _wrapped.shapes(config)
    elif weights == "fresh" and wrapped:
        size = vocab or max(_wrapped.shapes(config).model.vocab, reader.size if reader else 0)
        bundle = _wrapped.fresh(config | {"vocab_size": size}, key)
    elif weights == "fresh":
        size = vocab or max(models.decoder(config).vocab, reader.size if reader else 0)
        fresh = models.decoder(config := config | {"vocab_size": size})
        bundle = Bundle(fresh, fresh.init(random.fold_in(random.key(key), "params"), place), config)
    elif whole or found:
        bundle = whole or state_dict.to_bundle(found, config, place, model)  # type: ignore[arg-type]
    else:
        assert folder
        files = weight_files(folder if Path(str(model)).expanduser().is_dir() else str(model), folder)
        bundle = (
            _folder.read(decoder, config, folder, files, place, paged and not adapter)
            if decoder
            else _wrapped.load(folder, config)
        )
    bundle = replace(bundle, tokenizer=reader)
    if folder and weights != "fresh":
        on_hub = not Path(str(model)).expanduser().is_dir()
        bundle = replace(bundle, files=companions(folder, str(model) if on_hub else None))
        if not on_hub and weights == "stored":
            tell_of_other_files(folder)
    return _adapted(bundle, adapter, weights, device, shard)


def _adapted(bundle: Bundle, adapter: Path | None, weights: Weights, device: torch.device | str, shard: bool) -> Bundle:
    if adapter and weights == "stored":
        bundle = _peft.merged(bundle, _peft.read_adapter_config(adapter.parent), adapter)
    return bundle if weights in ("meta", "shapes") else bundle.to(device, shard=shard)


def _base_of(adapter: Path) -> tuple[str, str | None]:
    """The model that it adapts, with its revision if that is on the Hub."""
    base, revision = map(_peft.read_adapter_config(adapter).get, ("base_model_name_or_path", "revision"))
    revision = revision if isinstance(revision, str) and not Path(str(base)).exists() else None
    try:
        if isinstance(base, str) and (gguf_file(base) or _config(base, None, revision)[0]):
            return base, revision
        reason = "It is no model with weights of its own."
    except InputError as error:
        reason = str(error)
    raise InputError(f"{adapter} is an adapter for {base!r}. {reason} Put the base model's files beside the adapter's.")


def weight_bytes(model: str | Path, revision: str | None = None) -> int | None:
    """The size of the files that `load` reads the weights from; None if they are fresh."""
    if file := gguf_file(model):
        return file.stat().st_size
    if Path(model).suffix in _SINGLE_FILES and Path(model).is_file():
        return Path(model).stat().st_size
    config, folder = _config(model, None, revision)
    if folder is None:
        return None
    adapter = file.stat().st_size if (file := adapter_file(folder, folder)) else 0
    if adapter and not config:
        return adapter + (weight_bytes(*_base_of(folder)) or 0)
    return adapter + sum(file.stat().st_size for file in weight_files(folder, folder))


def _load_gguf(file: Path, tokenizer: str | Path | None, weights: Weights, place: Placer) -> Bundle:
    opened = GGUFFile(file)
    reader = None
    if weights != "meta":
        reader = load_tokenizer(tokenizer) if tokenizer else opened.tokenizer()
    files = companions_in(opened.fields, opened.config)
    if file.name == RUN_GGUF and file.with_name("metrics.jsonl").exists():
        files |= companions(file.parent)  # The run's card lists the runs so far, which the file does not.
    return replace(opened.bundle(place if weights == "stored" else None), tokenizer=reader, files=files)


def _read_file(file: Path, place: Placer) -> tuple[Bundle | None, state_dict.StateDict | None]:
    """The model if the file tells its sizes, and otherwise the bare weights."""
    if file.suffix == ".safetensors" and file.is_file() and (packed := read_connectome(file)):
        return packed, None
    found = state_dict.read_state_dict(file)
    config = state_dict.connectome_config(found)
    return (state_dict.to_bundle(found, config, place), None) if config else (None, found)


def _config(
    model: str | Path | Mapping[str, Any], file: str | Path | None, revision: str | None = None
) -> tuple[dict[str, Any], Path | None]:
    """The Hugging Face config, and the folder if the model has one."""
    if not model and file:
        raise InputError(f"{file} does not tell the model's sizes. Name its folder, or a `model` and `init_from` it.")
    if isinstance(model, Mapping):
        return dict(model), None
    if model in models.SIZES and not Path(model, "config.json").exists():
        return dict(models.SIZES[str(model)]), None
    if Path(model).suffix == ".json" and not Path(model).is_dir():
        if any(Path(model).parent.glob("*.safetensors")) and Path(model).name == "config.json":
            raise InputError(f"{model} has weights beside it. Name their folder, or for fresh ones a copy of the file.")
        return read_json(Path(model)), None
    folder = _model_folder(model, revision)
    alone = not (folder / "config.json").exists()  # an adapter, with no base beside it
    return {} if alone else read_json(folder / "config.json"), folder


def _model_folder(model: str | Path, revision: str | None) -> Path:
    folder = find_folder(model, "model", models.SIZES, revision)
    if (folder / "metrics.jsonl").exists() and (folder / "model").is_dir():
        return folder / "model"
    if (folder / "metrics.jsonl").exists() and (stages := [*folder.glob("stages/[0-9]*")]):
        newest = max(stages, key=lambda stage: (len(stage.name), stage.name))
        raise InputError(f"{model} has not finished. Resume it, or name its newest stage, {newest}.")
    if (folder / "metrics.jsonl").exists() or (folder / "manifest.json").exists():
        raise InputError(
            f"{model} holds checkpoints but no finished model. Make one with `functrain export`, or `load_checkpoint`."
        )
    if not ((folder / "config.json").exists() or (folder / ADAPTER_CONFIG).exists()):
        raise InputError(f"{model} is not a model folder: it has no config.json.")
    return folder


def _tokenizer(
    name: str | Path | None, model: object, folder: Path | None, decoder: Decoder | None
) -> Tokenizer | None:
    if name or model == "base-gpt2":
        return load_tokenizer(name or "openai-community/gpt2")
    own = tokenizer_in(folder) if folder else None
    usual = models.SIZES.get(str(model), {}).get("vocab_size") if decoder and decoder.vocab > 256 else None
    return ByteTokenizer() if own is None and decoder and 256 in (decoder.vocab, usual) else own
