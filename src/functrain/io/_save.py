"""Writing a Hugging Face folder that transformers loads."""

import json
import logging
import re
import shutil
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from functrain import parallel, quant
from functrain._files import is_taken, read_json, replacing, replacing_file, strict, taken, write_files, write_json
from functrain._runtime.paged import is_paged, page
from functrain.errors import InputError
from functrain.io import _own_folder
from functrain.io import _quantized as quantized
from functrain.io._bits import pack
from functrain.io._card import Card, inherited, write_card
from functrain.io._companions import shareable
from functrain.io._described import overlays_to_json, refuse_own
from functrain.io._gguf.write import save_gguf
from functrain.io._hub import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from functrain.io._layouts import HFModel, to_hf
from functrain.io._sharing import CARD, GENERATION_CONFIG, PROCESSOR_CONFIGS
from functrain.io._sharing import SIDE_FILE as SIDE_FILE
from functrain.io._source import SOURCE_FILE, Source
from functrain.io._storable import (
    fitting_carried,
    needs_own_folder,
    require_described,
    require_packable,
    sized_for_packing,
    without_own_grids,
)
from functrain.io._tensors import write_tensors, write_weights
from functrain.models import ModuleLM
from functrain.models._bundle import STORED_TYPES, Bundle, end_of_turn, listed_ids
from functrain.models._decoder.families.connectome import MODEL_TYPE
from functrain.models._overlay import Stack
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

    The bundle's `carried` tensors, such as a tower's, are copied in their own type. So is a leaf that its source kept
    in fp32 or as integers.

    A quantized model's folder is in the compressed-tensors format, or in MLX's if it has MLX's types. If the format
    cannot hold the quantizers exactly, the model is refused. With `allow_dequantized`, their rounded weights are then
    stored at full size.

    A model that no Hugging Face config describes, such as one with code of yours, gets a folder that only `load` reads.
    So does one on a `Grid` of yours, unless you give `allow_dequantized`.
    """
    if (dtype or bundle.stored_dtype) not in STORED_TYPES:
        raise InputError(f"Weights cannot be stored as {dtype!r}. Choose one of: {', '.join(STORED_TYPES)}.")
    folder = Path(folder)
    is_gguf = folder.suffix.lower() == ".gguf"
    if is_gguf:
        refuse_own(bundle, "A GGUF file")
    is_own_model = not is_gguf and needs_own_folder(bundle, allow_dequantized)
    if not is_own_model:
        bundle = _storable(bundle, is_gguf, allow_dequantized)
    if is_gguf:
        return save_gguf(folder, bundle, dtype, overwrite)
    dtype = dtype or bundle.stored_dtype
    _require_room(folder, overwrite)
    for name, leaf in bundle.params.items():
        is_weight = leaf.is_floating_point() and leaf.numel() and name not in bundle.model.constants
        if is_weight and not torch.stack(parallel.whole(leaf).aminmax()).to(STORED_TYPES[dtype]).isfinite().all():
            raise InputError(f"{name} is not finite in {dtype}. If the run has not diverged, export it as float32.")
    with replacing(folder, overwrite=overwrite) as scratch:
        apart = (CARD, SOURCE_FILE, *PROCESSOR_CONFIGS)
        files = {name: content for name, content in shareable(bundle.files).items() if name not in apart}
        parallel.once(write_files)(scratch, {**files, **(bundle.tokenizer.files if bundle.tokenizer else {})})
        if is_own_model:
            _own_folder.save(scratch, bundle, dtype, shard_bytes)
        else:
            _save_for_transformers(scratch, bundle, dtype, shard_bytes)
        replaced_card = folder / CARD if overwrite else None
        parallel.once(write_card)(scratch / CARD, _card_of(bundle), gguf=False, edited=replaced_card)
        if overwrite:
            _carry_over_additions(folder, scratch)


def _storable(bundle: Bundle, is_gguf: bool, allow_dequantized: bool) -> Bundle:
    """Return the model with no overlays but quantizers, or raise if the file would hold anything else."""
    require_described(bundle)
    if not allow_dequantized:
        require_packable(bundle, bundle.model.overlaid(bundle.params), gguf=is_gguf)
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
        elif not (is_of_model or entry.name in (MASKS_FILE, quantized.SCALES_FILE, *PROCESSOR_CONFIGS)):
            copy = shutil.copytree if entry.is_dir() else shutil.copy2
            copy(entry, new / entry.name)


def _save_for_transformers(folder: Path, bundle: Bundle, dtype: str, shard_bytes: int) -> None:
    model = bundle.model
    stacks = model.overlaid(bundle.params)
    plain_model, weights = quant.unquantized(model, bundle.params)
    hf = sized_for_packing(plain_model, weights, bundle.masks) if stacks else to_hf(plain_model, weights, bundle.masks)
    packed = _packing(bundle, hf, stacks)
    hf = packed.hf
    scales = {name: bundle.params[name] for name in quant.step_names(bundle.params)} if stacks else {}
    if unknown := sorted(bundle.params.keys() - {*scales, *(part for each in packed.stored for part in each.parts)}):
        log.warning(f"The model does not use {len(unknown)} of its leaves, such as {unknown[0]}. They are left out.")

    paged = is_paged(bundle.params)
    write_weights(folder, _file_tensors(packed, STORED_TYPES[dtype], paged), shard_bytes, packed.framework)
    scales = {name: scales[name] for name in sorted(scales.keys() - packed.scales_in_weights)}
    if scales:
        write_tensors(folder / quantized.SCALES_FILE, scales if paged else parallel.whole(scales))
    if hf.masks:
        write_tensors(folder / MASKS_FILE, {name: pack(parallel.whole(mask)) for name, mask in hf.masks.items()})

    config = _in_type(packed.config(), dtype) | {"dtype": dtype}
    if packed.writer.carried:
        parallel.once(write_files)(folder, _processor_files(bundle))
    elif packed.framework == "mlx":
        if bundle.carried:
            log.info("mlx-lm runs the text model alone, so the model's towers and prediction heads are left out.")
    elif packed.writer.unrun_names:
        log.warning(
            f"The model's config has a part that its weights lack, with {packed.writer.unrun_names[0]}. "
            "transformers will give that part random weights, so use the export for text alone."
        )
    frozen = [name for name in bundle.frozen if name in hf.params and name not in model.constants]
    side = {"format": 1, "widths": hf.widths, "masks": bool(hf.masks), "frozen": frozen, "quantization": None}
    if isinstance(model, ModuleLM):
        side["wrapped"] = True
    if stacks:
        side |= overlays_to_json(model)
    _describe(folder, bundle, config, side)


def _packing(bundle: Bundle, hf: HFModel, stacks: Mapping[str, Stack]) -> quantized.Packing:
    source, carried = Source.of(bundle.files), fitting_carried(bundle, hf)
    packed = quantized.packing_of(hf, stacks, bundle.params, bundle.config, source, carried)
    if packed.obstacle:  # The user has allowed this, and the rounded weights are stored at full size.
        return quantized.packing_of(hf, {}, bundle.params, bundle.config, source, carried)
    return packed


def _in_type(config: dict[str, Any], dtype: str) -> dict[str, Any]:
    """Return the config with `dtype` wherever it names the type of the language model."""
    config = config | {name: dtype for name in ("dtype", "torch_dtype") if name in config}
    if isinstance(config.get("text_config"), dict):
        config["text_config"] = _in_type(config["text_config"], dtype)
    return config


def _processor_files(bundle: Bundle) -> dict[str, bytes]:
    """Return the files that a tower needs. The tokenizer's chat template, which may be new, serves its processor."""
    files = {name: content for name, content in shareable(bundle.files).items() if name in PROCESSOR_CONFIGS}
    if bundle.tokenizer and "chat_template.jinja" in bundle.tokenizer.files:
        files.pop("chat_template.json", None)
    return files


def _file_tensors(packed: quantized.Packing, dtype: torch.dtype, paged: bool) -> Iterator[tuple[str, Tensor]]:
    """Yield each tensor on the host, in `dtype`. Codes keep their type, and so do scales that `dtype` would change."""
    for stored in packed.stored:
        float_type = torch.float32 if packed.writer.keeps_float32(stored) else dtype
        for name, tensor in packed.tensors(stored).items():
            holds_codes = not tensor.is_floating_point() or tensor.itemsize == 1
            is_scale = name.endswith((".weight_scale", ".input_scale"))
            is_finer_scale = is_scale and not holds_codes and not (tensor.to(dtype) == tensor).all()
            keeps_type = holds_codes or is_finer_scale or name.endswith(".weight_global_scale")
            tensor = tensor.to("cpu", tensor.dtype if keeps_type else float_type)
            yield name, page(tensor) if paged else tensor
    yield from packed.writer.carried.items()


@parallel.once
def _describe(folder: Path, bundle: Bundle, config: dict[str, Any], side: dict[str, Any]) -> None:
    # `write_json` would turn an infinity into null, and Mamba's configs have one as a limit.
    write_files(folder, {"config.json": f"{json.dumps(config, indent=2, default=strict)}\n".encode()})
    write_json(folder / SIDE_FILE, side)
    loaded_as = (Source.of(bundle.files).config or bundle.config).get("model_type")
    if config["model_type"] != loaded_as and isinstance(bundle.tokenizer, HFTokenizer):
        # AutoTokenizer picks its class by the model's type, and another class may split text another way.
        write_files(folder, bundle.tokenizer.as_loaded)
    _write_stop_tokens(folder / GENERATION_CONFIG, config, bundle)


def _write_stop_tokens(file: Path, config: dict[str, Any], bundle: Bundle) -> None:
    """Add any missing stop tokens to the generation config in `file`.

    These are the EOS of the tokenizer that the model was trained with, and the token that ends a turn in its chat
    template.
    """
    config = {**(config.get("text_config") or {}), **config}
    ids = {name: config[name] for name in ("bos_token_id", "eos_token_id", "pad_token_id") if name in config}
    settings = read_json(file) if file.exists() else ids
    known = listed_ids(settings.get("eos_token_id"))
    end = end_of_turn(bundle)
    if not bundle.tokenizer or (not known and end is None):
        return
    wanted = dict.fromkeys([bundle.tokenizer.eos, end])
    if missing := [token for token in wanted if token is not None and token not in known]:
        write_json(file, settings | {"eos_token_id": [*missing, *known]})
