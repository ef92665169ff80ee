"""Loading a model: a built-in size, a folder or a Hub id."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from functrain import axes, models, random
from functrain.errors import InputError
from functrain.io import _wrapped
from functrain.io._bundle import STORED_TYPES, Bundle
from functrain.io._files import read_json, require_format
from functrain.io._hub import find_folder, read_tensors, small_files, weight_files
from functrain.io._save import FORMAT, MASKS_FILE, SIDE_FILE
from functrain.io._tokenizer import ByteTokenizer, Tokenizer, is_tokenizer_file, load_tokenizer, tokenizer_in
from functrain.models import Decoder
from functrain.models._families import FAMILIES
from functrain.random import Key
from functrain.tree import Params


def load(
    model: str | Path | Mapping[str, Any],
    *,
    tokenizer: str | Path | None = None,
    key: Key | int = 0,
    init_from: str | Path | None = None,
    wrap: bool = False,
) -> Bundle:
    """A model with fp32 parameters on the CPU, from a Hub id, a model folder or a run folder.

    A built-in size, or a stock config as a dict, gives fresh weights drawn from `key`. `init_from` takes the weights
    from a state dict's file instead. With `wrap`, an architecture that the decoder lacks comes through `from_module`.
    """
    if isinstance(model, Mapping) or (model in models.SIZES and not Path(model, "config.json").exists()):
        config, folder = dict(model if isinstance(model, Mapping) else models.SIZES[str(model)]), None
    else:
        folder = _model_folder(model)
        config = read_json(folder / "config.json")
    # The config and the tokenizer go first, so that a mistake in them shows before a long download.
    wrapped = wrap and folder is not None and init_from is None and config.get("model_type") not in FAMILIES
    decoder = None if wrapped else models.decoder(config)
    found = _tokenizer(tokenizer, model, folder, decoder)

    if init_from is not None and decoder:
        bundle = _from_state_dict(decoder, config, Path(init_from))
    elif folder is None:
        assert decoder
        bundle = Bundle(decoder, decoder.init(random.fold_in(random.key(key), "params")), config)
    else:
        files = weight_files(folder if Path(str(model)).expanduser().is_dir() else str(model), folder)
        bundle = _from_folder(decoder, config, folder, files) if decoder else _wrapped.load(folder, config)
    return replace(bundle, tokenizer=found, files=companions(folder) if folder else {})


def companions(folder: Path) -> dict[str, bytes]:
    ours = ("config.json", SIDE_FILE)
    return {
        name: data for name, data in small_files(folder).items() if name not in ours and not is_tokenizer_file(name)
    }


def _model_folder(model: str | Path) -> Path:
    folder = find_folder(model, "model", models.SIZES)
    if (folder / "metrics.jsonl").exists() and (folder / "model").is_dir():
        return folder / "model"
    if (folder / "metrics.jsonl").exists() or (folder / "manifest.json").exists():
        raise InputError(
            f"{model} holds checkpoints but no finished model. Make one: functrain export {model} --out DIR"
        )
    if not (folder / "config.json").exists():
        raise InputError(f"{model} is not a model folder: it has no config.json.")
    return folder


def _tokenizer(
    name: str | Path | None, model: object, folder: Path | None, decoder: Decoder | None
) -> Tokenizer | None:
    if name or model == "base-gpt2":
        return load_tokenizer(name or "openai-community/gpt2")
    own = tokenizer_in(folder) if folder else None
    return ByteTokenizer() if own is None and decoder and decoder.vocab == 256 else own


def _from_folder(decoder: Decoder, config: Mapping[str, Any], folder: Path, files: list[Path]) -> Bundle:
    weights = {name: tensor for file in files for name, tensor in read_tensors(file).items()}
    bundle = Bundle(decoder, _fitted(folder, decoder, weights), config, stored_dtype=_stored_dtype(weights))
    if not (folder / SIDE_FILE).exists():
        return bundle
    side = read_json(folder / SIDE_FILE)
    require_format(folder / SIDE_FILE, side, FORMAT)
    kept = {axis: torch.arange(width) for axis, width in side["widths"].items()}
    size_of = axes.sizes(decoder.axes, bundle.params)
    fits = all(len(indices) <= size_of.get(axis, 0) for axis, indices in kept.items())
    params = axes.take(decoder.axes, bundle.params, kept) if fits else {}
    if not fits or any(leaf.count_nonzero() != params[name].count_nonzero() for name, leaf in bundle.params.items()):
        raise InputError(
            f"{folder / SIDE_FILE} no longer describes the weights beside it. Delete it to load them whole."
        )
    masks = {}
    if side["masks"]:
        from safetensors.torch import load as parse

        masks = parse((folder / MASKS_FILE).read_bytes())
    return replace(bundle, params=params, masks=masks, frozen=tuple(side["frozen"]))


def _from_state_dict(decoder: Decoder, config: Mapping[str, Any], file: Path) -> Bundle:
    weights = {re.sub(r"^((module|_orig_mod)\.)+", "", name): tensor for name, tensor in read_tensors(file).items()}

    def ending(*suffixes: str) -> torch.Tensor | None:
        return next((tensor for name, tensor in weights.items() if name.endswith(suffixes)), None)

    embedding, head, fused = (
        ending("wte.weight", "embed_tokens.weight"),
        ending("lm_head.weight"),
        ending("c_attn.weight"),
    )
    # The fused q, k and v matrix is (3d, d) in minGPT's files and (d, 3d) in transformers'.
    all_out_in = fused is not None and fused.shape[0] > fused.shape[-1]
    if embedding is not None:
        tied = head is None or (not all_out_in and decoder.config.tied and torch.equal(head, embedding))
        decoder = Decoder(replace(decoder.config, vocab=len(embedding), tied=tied))
    return Bundle(decoder, _fitted(file, decoder, weights, all_out_in), config, stored_dtype=_stored_dtype(weights))


def _fitted(source: Path, decoder: Decoder, weights: Params, all_out_in: bool = False) -> Params:
    try:
        return models.from_stock_weights(decoder, weights, all_out_in=all_out_in)
    except InputError as error:
        raise InputError(f"{source} does not fit the model. {error}") from None


def _stored_dtype(weights: Params) -> str:
    dtype = max((tensor for tensor in weights.values() if tensor.ndim == 2), key=torch.numel).dtype
    return next((name for name, known in STORED_TYPES.items() if known == dtype), "float32")
