"""Writing a Hugging Face folder that stock transformers loads."""

import logging
import shutil
from dataclasses import asdict
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor

from functrain import masks, models, quant
from functrain.errors import InputError
from functrain.io import _quantized as quantized
from functrain.io import _wrapped
from functrain.io._bits import pack
from functrain.io._bundle import STORED_TYPES, Bundle
from functrain.io._files import read_json, replacing, write_files, write_json
from functrain.io._tokenizer import StockTokenizer, is_tokenizer_file
from functrain.models import Decoder
from functrain.models._connectome import MODEL_TYPE
from functrain.models._export import to_stock
from functrain.models._families import stock_config

log = logging.getLogger("functrain")

FORMAT = 1
SIDE_FILE = "functrain.json"
MASKS_FILE = "functrain.masks"  # in safetensors format, under a name that no other tool takes for weights
_NO_STOCK_CLASS = """# A connectome GPT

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

    Dead units are sliced out, and layers are padded with zeros to one width. `load` drops that padding again. A
    quantized model goes out in the compressed-tensors format where that holds it exactly, and otherwise dequantized.
    """
    folder, dtype = Path(folder), dtype or bundle.stored_dtype
    if dtype not in STORED_TYPES:
        raise InputError(f"Weights cannot be stored as {dtype!r}. Choose one of: {', '.join(STORED_TYPES)}.")
    if folder.is_file() or (folder.exists() and any(folder.iterdir()) and not overwrite):
        raise InputError(f"{folder} exists and is not an empty folder. Name a new one.")
    for name, leaf in bundle.params.items():
        if not leaf.abs().max().to(STORED_TYPES[dtype]).isfinite():
            raise InputError(f"{name} is not finite in {dtype}. If the run has not diverged, export it as float32.")
    with replacing(folder) as scratch:
        write_files(scratch, {**bundle.files, **(bundle.tokenizer.files if bundle.tokenizer else {})})
        if isinstance(bundle.model, Decoder):
            _save_decoder(scratch, bundle.model, bundle, dtype, shard_bytes)
        else:
            _wrapped.save(scratch, bundle, STORED_TYPES[dtype])
        _carry_over_additions(folder, scratch)


def _carry_over_additions(old: Path, new: Path) -> None:
    """Overwriting a model keeps what its owner put beside it, and their edits to its card."""
    for entry in old.iterdir() if old.is_dir() else ():
        ours = (new / entry.name).exists() or is_tokenizer_file(entry.name) or entry.match("model*.safetensors*")
        if entry.name == "README.md" or not (ours or entry.name in (MASKS_FILE, quantized.STEPS_FILE)):
            (shutil.copytree if entry.is_dir() else shutil.copy2)(entry, new / entry.name)


def _save_decoder(folder: Path, model: Decoder, bundle: Bundle, dtype: str, shard_bytes: int) -> None:
    from huggingface_hub import save_torch_state_dict

    stock, format = to_stock(*quant.unquantized(model, bundle.params), bundle.masks), quant.format_of(model)
    weights, config = models.to_stock_weights(stock.model, stock.params), stock_config(stock.model, bundle.config)
    steps = {name: bundle.params[name].cpu().contiguous() for name in quant.step_names(bundle.params)}
    format = format if steps else None
    if format and (masks.live_indices(bundle.masks) or stock.model.config.width != model.config.width):
        raise InputError("This model was pruned and then quantized in memory. Save and load it between the two.")
    if format and (obstacle := quantized.obstacle(format, stock)):
        inputs = ", and other tools will not round its inputs" * bool(format.inputs)
        log.warning(f"compressed-tensors cannot hold this model: {obstacle}. It is stored dequantized{inputs}.")
    elif format:
        weights = quantized.compressed(format, stock, model, bundle.params, weights)
        config["quantization_config"] = quantized.quantization_config(format)

    def stored(name: str, tensor: Tensor) -> Tensor:
        exact = name.endswith("_scale") or not tensor.is_floating_point() or tensor.itemsize == 1
        return tensor.to("cpu", tensor.dtype if exact else STORED_TYPES[dtype]).contiguous()

    weights = {name: stored(name, tensor) for name, tensor in weights.items()}
    save_torch_state_dict(weights, folder, max_shard_size=shard_bytes, metadata={"format": "pt"})
    write_json(folder / "config.json", config | dict.fromkeys({"dtype"} | ({"torch_dtype"} & config.keys()), dtype))
    if config["model_type"] != bundle.config["model_type"] and isinstance(bundle.tokenizer, StockTokenizer):
        # AutoTokenizer picks its class by the model's type, and another class may split text another way.
        write_files(folder, bundle.tokenizer.as_loaded)
    _stop_at_eos(folder / "generation_config.json", config, bundle.tokenizer.eos if bundle.tokenizer else None)
    if config["model_type"] == MODEL_TYPE and not (folder / "README.md").exists():
        (folder / "README.md").write_text(_NO_STOCK_CLASS, encoding="utf-8")
    frozen = [name for name in bundle.frozen if name not in steps]
    side = {"format": FORMAT, "widths": stock.widths, "masks": bool(stock.masks), "frozen": frozen}
    write_json(folder / SIDE_FILE, side | {"quantization": format and asdict(format)})
    if format:
        save_file(steps, folder / quantized.STEPS_FILE)
    if stock.masks:
        save_file({name: pack(mask) for name, mask in stock.masks.items()}, folder / MASKS_FILE)


def _stop_at_eos(file: Path, config: dict[str, Any], eos: int | None) -> None:
    """A model that was trained with another tokenizer than its own ends its text with that one's EOS."""
    ids = {name: config[name] for name in ("bos_token_id", "eos_token_id", "pad_token_id") if name in config}
    settings = read_json(file) if file.exists() else ids
    known = settings.get("eos_token_id")
    known = known if isinstance(known, list) else [known]
    if eos is not None and None not in known and eos not in known:
        write_json(file, settings | {"eos_token_id": [eos, *known]})
