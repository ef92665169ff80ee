"""Writing a Hugging Face folder that transformers loads."""

import logging
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from functrain import masks, parallel, quant
from functrain.errors import InputError
from functrain.io import _quantized as quantized
from functrain.io import _wrapped
from functrain.io._bits import pack
from functrain.io._bundle import STORED_TYPES, Bundle, end_of_turn, fold, listed_ids
from functrain.io._card import CARD, with_history_of
from functrain.io._described import checked_config, overlays_to_json, require_declared_biases
from functrain.io._files import is_taken, read_json, replacing, replacing_file, taken, write_files, write_json
from functrain.io._gguf.write import save_gguf
from functrain.io._hub import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from functrain.io._tensors import write_tensors, write_weights
from functrain.io._tokenizer import HFTokenizer, is_tokenizer_file
from functrain.models import Decoder
from functrain.models.internal import MODEL_TYPE, hf_config, stored_tensors, to_hf
from functrain.parallel.internal import is_paged, page
from functrain.quant.internal import of_inputs

log = logging.getLogger("functrain")

FORMAT = 2
SIDE_FILE = "functrain.json"
MASKS_FILE = "functrain.masks"  # in safetensors format, under a name that no other tool takes for weights
_OLD_ADAPTER = "old-adapter"
_WEIGHTS = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")
_NO_HF_CLASS = b"""# A connectome GPT

transformers has no class for this architecture, so `from_pretrained` cannot load it. Use functrain: `functrain.load`,
or `--model` with any command.
"""


def save(
    folder: str | Path,
    bundle: Bundle,
    *,
    dtype: str | None = None,
    overwrite: bool = False,
    shard_bytes: int = 5 * 10**9,
) -> None:
    """Write a model folder, whole or not at all, in `dtype`: by default the type that the source was stored in.

    A name that ends in `.gguf` gives that file for llama.cpp, with a `Modelfile` for Ollama beside it. Its default
    `dtype` is float16, or bfloat16 if that was the source's.

    Dead units are sliced out, and layers are padded with zeros to one width. `load` drops that padding again. A
    quantized model goes out in the compressed-tensors format where that holds it exactly, and otherwise dequantized. A
    model that is there already is replaced only with `overwrite`. A folder's weights are split into files of about
    `shard_bytes`.
    """
    if (dtype or bundle.stored_dtype) not in STORED_TYPES:
        raise InputError(f"Weights cannot be stored as {dtype!r}. Choose one of: {', '.join(STORED_TYPES)}.")
    if (folder := Path(folder)).suffix.lower() == ".gguf":
        return save_gguf(folder, bundle, dtype, overwrite)
    dtype = dtype or bundle.stored_dtype
    _require_room(folder, overwrite)
    if isinstance(bundle.model, Decoder):
        checked_config(bundle.model, bundle.config)
        scales, bundle = len(quant.step_names(bundle.params)), fold(bundle)
        if len(quant.step_names(bundle.params)) < scales:
            log.warning("An overlay lies on top of a quantizer, so their matrix is stored as their sum, at full size.")
        require_declared_biases(bundle.decoder, bundle.params)
    for name, leaf in bundle.params.items():
        if not torch.stack(parallel.whole(leaf).aminmax()).to(STORED_TYPES[dtype]).isfinite().all():
            raise InputError(f"{name} is not finite in {dtype}. If the run has not diverged, export it as float32.")
    with replacing(folder, overwrite=overwrite) as scratch:
        parallel.once(write_files)(scratch, {**bundle.files, **(bundle.tokenizer.files if bundle.tokenizer else {})})
        if isinstance(bundle.model, Decoder):
            _save_decoder(scratch, bundle.model, bundle, dtype, shard_bytes)
        else:
            parallel.once(_wrapped.save)(scratch, bundle, STORED_TYPES[dtype])
        if overwrite:
            _carry_over_additions(folder, scratch)


@parallel.once
def save_module(folder: Path, module: torch.nn.Module) -> None:
    """Its state dict, as `model.safetensors`."""
    folder.mkdir(exist_ok=True)
    with replacing_file(folder / "model.safetensors") as scratch:
        write_tensors(scratch, {name: tensor.cpu().clone() for name, tensor in module.state_dict().items()})


@parallel.once
def _require_room(folder: Path, overwrite: bool) -> None:
    if folder.is_file() or (is_taken(folder) and not overwrite and not any(folder.glob("model*.safetensors"))):
        raise taken(folder)


@parallel.once
def _carry_over_additions(old: Path, new: Path) -> None:
    """Overwriting a model keeps what its owner put beside it, and their edits to its card."""
    card = (new / CARD).read_bytes() if (new / CARD).exists() else b""
    for entry in sorted(old.iterdir(), key=Path.is_file) if old.is_dir() else ():
        ours = (new / entry.name).exists() or is_tokenizer_file(entry.name) or _WEIGHTS.fullmatch(entry.name)
        if entry.name in (ADAPTER_CONFIG, *ADAPTER_WEIGHTS):  # beside the new weights, it would be merged into them
            (new / _OLD_ADAPTER).mkdir(exist_ok=True)
            shutil.copy2(entry, new / _OLD_ADAPTER)
        elif entry.name == CARD or not (ours or entry.name in (MASKS_FILE, quantized.SCALES_FILE)):
            (shutil.copytree if entry.is_dir() else shutil.copy2)(entry, new / entry.name)
    if (new / CARD).exists():
        (new / CARD).write_bytes(with_history_of(card, (new / CARD).read_bytes()))


def _save_decoder(folder: Path, model: Decoder, bundle: Bundle, dtype: str, shard_bytes: int) -> None:
    hf, stacks = to_hf(*quant.unquantized(model, bundle.params), bundle.masks), model.overlaid(bundle.params)
    if stacks and (masks.live_indices(bundle.masks) or hf.model.config.width != model.config.width):
        raise InputError("This model was pruned and then quantized in memory. Save and load it between the two.")
    packed, scales = quantized.Packed(hf, stacks, bundle.params), quant.step_names(bundle.params) if stacks else ()
    if packed.obstacle:
        inputs = ", and other tools will not round its inputs" * any(map(of_inputs, stacks.values()))
        log.warning(f"compressed-tensors cannot hold this model: {packed.obstacle}. It is stored dequantized{inputs}.")
    if unknown := sorted(bundle.params.keys() - {*model.axes.patterns, *scales}):
        log.warning(f"The model does not use {len(unknown)} of its leaves, such as {unknown[0]}. They are left out.")

    paged = is_paged(bundle.params)

    def tensors() -> Iterator[tuple[str, Tensor]]:
        for stored in stored_tensors(hf.model):
            for name, tensor in packed.tensors(stored).items():
                exact = name.endswith("_scale") and not (tensor.to(STORED_TYPES[dtype]) == tensor).all()
                exact = exact or not tensor.is_floating_point() or tensor.itemsize == 1
                tensor = tensor.to("cpu", tensor.dtype if exact else STORED_TYPES[dtype])
                yield name, page(tensor) if paged else tensor

    write_weights(folder, tensors(), shard_bytes)
    if own := {name: bundle.params[name] for name in scales}:
        write_tensors(folder / quantized.SCALES_FILE, own if paged else parallel.whole(own))
    if hf.masks:
        write_tensors(folder / MASKS_FILE, {name: pack(parallel.whole(mask)) for name, mask in hf.masks.items()})
    config = hf_config(hf.model, bundle.config)
    config |= dict.fromkeys({"dtype"} | ({"torch_dtype"} & config.keys()), dtype)
    frozen = [name for name in bundle.frozen if name in hf.params]
    side = {"format": 1, "widths": hf.widths, "masks": bool(hf.masks), "frozen": frozen, "quantization": None}
    _describe(folder, bundle, config | packed.config(), side | (overlays_to_json(model) if stacks else {}))


@parallel.once
def _describe(folder: Path, bundle: Bundle, config: dict[str, Any], side: dict[str, Any]) -> None:
    write_json(folder / "config.json", config)
    write_json(folder / SIDE_FILE, side)
    if config["model_type"] != bundle.config["model_type"] and isinstance(bundle.tokenizer, HFTokenizer):
        # AutoTokenizer picks its class by the model's type, and another class may split text another way.
        write_files(folder, bundle.tokenizer.as_loaded)
    _write_stop_tokens(folder / "generation_config.json", config, bundle)
    card = bundle.files.get(CARD, b"")
    if config["model_type"] == MODEL_TYPE and _NO_HF_CLASS not in card:
        (folder / CARD).write_bytes(card + b"\n" * bool(card) + _NO_HF_CLASS)


def _write_stop_tokens(file: Path, config: dict[str, Any], bundle: Bundle) -> None:
    """A model ends its text with the EOS of the tokenizer that it was trained with, and a turn as its template does."""
    ids = {name: config[name] for name in ("bos_token_id", "eos_token_id", "pad_token_id") if name in config}
    settings, end = read_json(file) if file.exists() else ids, end_of_turn(bundle)
    known = listed_ids(settings.get("eos_token_id"))
    wanted = dict.fromkeys([bundle.tokenizer.eos, end] if bundle.tokenizer and (known or end is not None) else [])
    if more := [token for token in wanted if token is not None and token not in known]:
        write_json(file, settings | {"eos_token_id": [*more, *known]})
