"""Writing a Hugging Face folder that transformers loads."""

import logging
import re
import shutil
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from functrain import masks, parallel, quant
from functrain._files import is_taken, read_json, replacing, replacing_file, taken, write_files, write_json
from functrain._runtime.paged import is_paged, page
from functrain.errors import InputError
from functrain.io import _own_folder, _wrapped
from functrain.io import _quantized as quantized
from functrain.io._bits import pack
from functrain.io._card import Card, inherited, write_card
from functrain.io._companions import shareable
from functrain.io._described import checked_config, is_own, overlays_to_json, refuse_own, require_declared_biases
from functrain.io._gguf.write import save_gguf
from functrain.io._hub import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from functrain.io._sharing import CARD, GENERATION_CONFIG, without_paths
from functrain.io._sharing import SIDE_FILE as SIDE_FILE
from functrain.io._storable import require_packable, without_own_grids
from functrain.io._tensors import write_tensors, write_weights
from functrain.models import Decoder
from functrain.models._bundle import STORED_TYPES, Bundle, end_of_turn, listed_ids
from functrain.models._decoder.export import to_hf
from functrain.models._decoder.families import hf_config
from functrain.models._decoder.families.connectome import MODEL_TYPE
from functrain.models._decoder.weights import stored_tensors
from functrain.quant._folding import fold
from functrain.text._tokenizer import HFTokenizer, is_tokenizer_file

log = logging.getLogger("functrain")

FORMAT = 2
MASKS_FILE = "functrain.masks"  # in safetensors format, under a name that no other tool takes for weights
_OLD_ADAPTER = "old-adapter"
_WEIGHTS = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")
_NO_HF_CLASS = """# A connectome GPT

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
    allow_dequantized: bool = False,
) -> None:
    """Write a model folder, whole or not at all, in `dtype`: by default the type that it was loaded from.

    A name that ends in `.gguf` gives that file for llama.cpp, with a `Modelfile` for Ollama beside it. Its default
    `dtype` is float16, or bfloat16 if it was loaded from that.

    Dead units are sliced out, and layers are padded with zeros to one width. `load` drops that padding again. A model
    that is there already is replaced only with `overwrite`. A folder's weights are split into files of about
    `shard_bytes`.

    A quantized model's folder is in the compressed-tensors format. If the format cannot hold the quantizers exactly,
    the model is refused. With `allow_dequantized`, their rounded weights are then stored at full size.

    A model that no Hugging Face config describes, such as one with code of yours, gets a folder that only `load` reads.
    """
    if (dtype or bundle.stored_dtype) not in STORED_TYPES:
        raise InputError(f"Weights cannot be stored as {dtype!r}. Choose one of: {', '.join(STORED_TYPES)}.")
    folder = Path(folder)
    is_gguf = folder.suffix.lower() == ".gguf"
    if is_gguf:
        refuse_own(bundle, "A GGUF file")
    is_own_model = is_own(bundle)
    if isinstance(bundle.model, Decoder) and not is_own_model:
        bundle = _storable(bundle, is_gguf, allow_dequantized)
    if is_gguf:
        return save_gguf(folder, bundle, dtype, overwrite)
    dtype = dtype or bundle.stored_dtype
    _require_room(folder, overwrite)
    for name, leaf in bundle.params.items():
        if not torch.stack(parallel.whole(leaf).aminmax()).to(STORED_TYPES[dtype]).isfinite().all():
            raise InputError(f"{name} is not finite in {dtype}. If the run has not diverged, export it as float32.")
    with replacing(folder, overwrite=overwrite) as scratch:
        files = {name: content for name, content in shareable(bundle.files).items() if name != CARD}
        parallel.once(write_files)(scratch, {**files, **(bundle.tokenizer.files if bundle.tokenizer else {})})
        if is_own_model:
            _own_folder.save(scratch, bundle, dtype, shard_bytes)
        elif isinstance(bundle.model, Decoder):
            _save_decoder(scratch, bundle.model, bundle, dtype, shard_bytes)
        else:
            parallel.once(_wrapped.save)(scratch, bundle, STORED_TYPES[dtype])
            parallel.once(write_files)(scratch, files)  # transformers has put default generation settings there.
        replaced_card = folder / CARD if overwrite else None
        parallel.once(write_card)(scratch / CARD, _card_of(bundle), gguf=False, edited=replaced_card)
        if overwrite:
            _carry_over_additions(folder, scratch)


def _storable(bundle: Bundle, is_gguf: bool, allow_dequantized: bool) -> Bundle:
    """Return the model with no overlays but quantizers, or raise if the file would hold anything else."""
    checked_config(bundle.decoder, bundle.config)
    require_declared_biases(bundle.decoder, bundle.params)
    if not allow_dequantized:
        require_packable(bundle, bundle.decoder.overlaid(bundle.params), gguf=is_gguf)
    return without_own_grids(fold(bundle))


def _card_of(bundle: Bundle) -> Card:
    card = inherited(Card.of(bundle))
    if bundle.config.get("model_type") == MODEL_TYPE and _NO_HF_CLASS not in card.text:
        return replace(card, text=f"{card.text}\n{_NO_HF_CLASS}".lstrip())
    return card


@parallel.once
def save_module(folder: Path, module: torch.nn.Module) -> None:
    """Write the module's state dict as `model.safetensors`."""
    folder.mkdir(exist_ok=True)
    with replacing_file(folder / "model.safetensors") as scratch:
        write_tensors(scratch, {name: tensor.cpu().clone() for name, tensor in module.state_dict().items()})


@parallel.once
def _require_room(folder: Path, overwrite: bool) -> None:
    if folder.is_file() or (is_taken(folder) and not overwrite and not any(folder.glob("model*.safetensors"))):
        raise taken(folder)


@parallel.once
def _carry_over_additions(old: Path, new: Path) -> None:
    """Copy the files that the user added to the `old` model folder into the `new` one, so that overwriting keeps them.

    A push leaves those files out.
    """
    if not old.is_dir():
        return
    for entry in sorted(old.iterdir(), key=Path.is_file):
        is_of_model = (new / entry.name).exists() or is_tokenizer_file(entry.name) or _WEIGHTS.fullmatch(entry.name)
        if entry.name in (ADAPTER_CONFIG, *ADAPTER_WEIGHTS):  # beside the new weights, it would be merged into them
            (new / _OLD_ADAPTER).mkdir(exist_ok=True)
            shutil.copy2(entry, new / _OLD_ADAPTER)
        elif not (is_of_model or entry.name in (MASKS_FILE, quantized.SCALES_FILE)):
            copy = shutil.copytree if entry.is_dir() else shutil.copy2
            copy(entry, new / entry.name)


def _save_decoder(folder: Path, model: Decoder, bundle: Bundle, dtype: str, shard_bytes: int) -> None:
    hf = to_hf(*quant.unquantized(model, bundle.params), bundle.masks)
    stacks = model.overlaid(bundle.params)
    if stacks and (masks.live_indices(bundle.masks) or hf.model.config.width != model.config.width):
        raise InputError("This model was pruned and then quantized in memory. Save and load it between the two.")
    packed = quantized.Packed(hf, stacks, bundle.params)
    hf = packed.hf
    scales = {name: bundle.params[name] for name in quant.step_names(bundle.params)} if stacks else {}
    if unknown := sorted(bundle.params.keys() - {*model.axes.patterns, *scales}):
        log.warning(f"The model does not use {len(unknown)} of its leaves, such as {unknown[0]}. They are left out.")

    paged = is_paged(bundle.params)
    write_weights(folder, _file_tensors(packed, STORED_TYPES[dtype], paged), shard_bytes)
    if scales:
        write_tensors(folder / quantized.SCALES_FILE, scales if paged else parallel.whole(scales))
    if hf.masks:
        write_tensors(folder / MASKS_FILE, {name: pack(parallel.whole(mask)) for name, mask in hf.masks.items()})

    config = without_paths(hf_config(hf.model, bundle.config)) | {"dtype": dtype}
    if "torch_dtype" in config:
        config["torch_dtype"] = dtype
    frozen = [name for name in bundle.frozen if name in hf.params]
    side = {"format": 1, "widths": hf.widths, "masks": bool(hf.masks), "frozen": frozen, "quantization": None}
    if stacks:
        side |= overlays_to_json(model)
    _describe(folder, bundle, config | packed.config(), side)


def _file_tensors(packed: quantized.Packed, dtype: torch.dtype, paged: bool) -> Iterator[tuple[str, Tensor]]:
    """Yield each tensor on the host, in `dtype`. Codes keep their type, and so do scales that `dtype` would change."""
    for stored in stored_tensors(packed.hf.model):
        for name, tensor in packed.tensors(stored).items():
            holds_codes = not tensor.is_floating_point() or tensor.itemsize == 1
            is_finer_scale = name.endswith("_scale") and not (tensor.to(dtype) == tensor).all()
            tensor = tensor.to("cpu", tensor.dtype if holds_codes or is_finer_scale else dtype)
            yield name, page(tensor) if paged else tensor


@parallel.once
def _describe(folder: Path, bundle: Bundle, config: dict[str, Any], side: dict[str, Any]) -> None:
    write_json(folder / "config.json", config)
    write_json(folder / SIDE_FILE, side)
    if config["model_type"] != bundle.config.get("model_type") and isinstance(bundle.tokenizer, HFTokenizer):
        # AutoTokenizer picks its class by the model's type, and another class may split text another way.
        write_files(folder, bundle.tokenizer.as_loaded)
    _write_stop_tokens(folder / GENERATION_CONFIG, config, bundle)


def _write_stop_tokens(file: Path, config: dict[str, Any], bundle: Bundle) -> None:
    """Add any missing stop tokens to the generation config in `file`.

    These are the EOS of the tokenizer that the model was trained with, and the token that ends a turn in its chat
    template.
    """
    ids = {name: config[name] for name in ("bos_token_id", "eos_token_id", "pad_token_id") if name in config}
    settings = read_json(file) if file.exists() else ids
    known = listed_ids(settings.get("eos_token_id"))
    end = end_of_turn(bundle)
    if not bundle.tokenizer or (not known and end is None):
        return
    wanted = dict.fromkeys([bundle.tokenizer.eos, end])
    if missing := [token for token in wanted if token is not None and token not in known]:
        write_json(file, settings | {"eos_token_id": [*missing, *known]})
