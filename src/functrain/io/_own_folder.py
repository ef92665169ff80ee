"""functrain's own folder holds a model that no Hugging Face config describes, or that is on a user's grid.

Its `config.json` names a `model_type` that no other program knows, so that none loads it as another model. Its side
file has the description that a checkpoint has too, and the shape of each leaf.
"""

import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from functrain import parallel, random
from functrain._files import read_json, require_format, write_files, write_json
from functrain.errors import InputError, first_line
from functrain.io._architecture import Architecture, name_of_architecture, needs_code, require_declared_leaves
from functrain.io._bits import pack, unpack
from functrain.io._companions import companions
from functrain.io._described import FORMAT, described, model_from_json, own_folder_reason
from functrain.io._hub import is_on_hub, weight_files
from functrain.io._load_tokenizer import load_tokenizer
from functrain.io._own_weights import CARRIED, as_stored, file_tensors, leaves_from_file, unrounded_tensors
from functrain.io._sharing import SIDE_FILE
from functrain.io._tensors import write_tensors, write_weights
from functrain.models import Bundle, Decoder
from functrain.models._bundle import STORED_TYPES, Placer
from functrain.models._wrapped.quiet import quietly
from functrain.quant._format import with_overlays
from functrain.random import Key
from functrain.text._tokenizer import HFTokenizer, tokenizer_in
from functrain.tree import Params

log = logging.getLogger("functrain")

MODEL_TYPE = "functrain"
_MASKS_FILE = "functrain.masks"
_SIGNS_OF_DAMAGE = (AttributeError, IndexError, KeyError, OSError, RuntimeError, SafetensorError, TypeError, ValueError)


def save(folder: Path, bundle: Bundle, dtype: str, shard_bytes: int) -> None:
    """Write the weights, the masks and the description into `folder`, which has the tokenizer's files already."""
    reason = own_folder_reason(bundle)
    log.info(f"{reason} So it is stored in functrain's own format, which only `functrain.load` reads.")
    bundle = as_stored(bundle)
    side = described(replace(bundle, stored_dtype=dtype)) | {
        "shapes": {name: leaf.shape for name, leaf in bundle.params.items()},
        "buffers": {name: leaf.shape for name, leaf in bundle.buffers.items()},
        "carried": {name: leaf.shape for name, leaf in bundle.carried.items()},
        "masks": list(bundle.masks),
    }
    write_weights(folder, file_tensors(bundle, STORED_TYPES[dtype]), shard_bytes)
    if bundle.masks:
        write_tensors(folder / _MASKS_FILE, {name: pack(parallel.whole(mask)) for name, mask in bundle.masks.items()})
    parallel.once(write_json)(folder / "config.json", {"model_type": MODEL_TYPE})
    parallel.once(write_json)(folder / SIDE_FILE, side)
    if isinstance(bundle.tokenizer, HFTokenizer):
        # AutoTokenizer picks its class by the model's type, and another class may split text another way.
        parallel.once(write_files)(folder, bundle.tokenizer.as_loaded)


def load(
    name: str,
    folder: Path,
    architecture: Architecture | None,
    tokenizer: str | Path | None,
    weights: str,
    key: Key | int,
    place: Placer,
) -> Bundle:
    """Load the model `name`, whose small files are in `folder`. The other arguments are those of `io.load`."""
    side = read_json(folder / SIDE_FILE)
    require_format(folder / SIDE_FILE, side, FORMAT)
    try:
        bundle = _shapes(name, side, architecture)
    except InputError:
        raise
    except _SIGNS_OF_DAMAGE as error:
        raise InputError(f"{folder / SIDE_FILE} is damaged: {first_line(error)}.") from error
    if weights == "meta":
        return bundle

    with quietly():  # AutoTokenizer warns of a `model_type` that it does not know.
        bundle = replace(bundle, tokenizer=load_tokenizer(tokenizer) if tokenizer else tokenizer_in(folder))
    if weights == "fresh":
        return _with_fresh_weights(bundle, key, place)
    repository = name if is_on_hub(name) else None
    bundle = replace(bundle, files=companions(folder, repository))
    if weights == "shapes":
        return bundle
    files = weight_files(repository or folder, folder)
    try:
        bundle = replace(_with_stored_tensors(bundle, files), masks=_read_masks(bundle, folder))
    except _SIGNS_OF_DAMAGE as error:
        raise InputError(f"The weights or masks in {folder} are damaged: {first_line(error)}.") from error
    if not isinstance(bundle.model, Decoder):  # Another model may not know how to read a paged leaf.
        return bundle
    return replace(bundle, params=place(bundle.params), masks=place(bundle.masks))


def _shapes(name: str, side: Mapping[str, Any], architecture: Architecture | None) -> Bundle:
    """Return the model with its leaves on the meta device."""
    if architecture is None and "architecture" in side and needs_code(side["architecture"]):
        raise InputError(
            f"{name} holds a {name_of_architecture(side['architecture'])} with code of your own, and loading runs no "
            "code from a file. In a script, hand that model or its class to `functrain.load` as `architecture`."
        )
    model = model_from_json(side, architecture, name)
    assert model is not None
    if side["stored_dtype"] not in STORED_TYPES:
        raise ValueError(f"no type is called {side['stored_dtype']}")
    params, buffers, carried = (
        {leaf: torch.empty(shape, device="meta") for leaf, shape in side[part].items()}
        for part in ("shapes", "buffers", "carried")
    )
    require_declared_leaves(model, params, name)
    return Bundle(
        model,
        params,
        dict(side["config"]),
        masks={leaf: params[leaf] != 0 for leaf in side["masks"]},
        frozen=tuple(side["frozen"]),
        buffers=buffers,
        stored_dtype=side["stored_dtype"],
        carried=carried,
    )


def _with_fresh_weights(bundle: Bundle, key: Key | int, place: Placer) -> Bundle:
    if not isinstance(bundle.model, Decoder):
        raise InputError(
            f"functrain cannot draw fresh weights for a {type(bundle.model).__name__}. Make them yourself."
        )
    model = with_overlays(bundle.model, {})
    params = model.init(random.fold_in(random.key(key), "params"), place)
    return Bundle(model, params, bundle.config, bundle.tokenizer)


def _with_stored_tensors(shapes: Bundle, files: list[Path]) -> Bundle:
    """Return the model with its params, of which the floats are in fp32, and with its other tensors."""
    expected = {name: leaf.shape for name, leaf in (shapes.params | unrounded_tensors(shapes)).items()}
    tensors = {name: tensor for file in files for name, tensor in load_file(file).items()}
    leaves = leaves_from_file(shapes.model, tensors, expected)
    actual = {name: leaf.shape for name, leaf in leaves.items()}
    if differing := expected.items() ^ actual.items():
        raise ValueError(f"{min(differing)[0]} is not as {SIDE_FILE} lists it")

    # Each leaf gets its own memory, because a view of the mapped file could not be donated.
    params = {}
    for name in shapes.params:
        leaf = leaves[name]
        params[name] = leaf.to(torch.float32 if leaf.is_floating_point() else leaf.dtype, copy=True)
    buffers = {name: leaves[name].clone() for name in shapes.buffers}
    carried = {name: leaves[CARRIED + name].clone() for name in shapes.carried}
    return replace(shapes, params=params, buffers=buffers, carried=carried)


def _read_masks(shapes: Bundle, folder: Path) -> Params:
    packed = load_file(folder / _MASKS_FILE) if shapes.masks else {}
    return {name: unpack(packed[name], shapes.params[name].shape) for name in shapes.masks}
