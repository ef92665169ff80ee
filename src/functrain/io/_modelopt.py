"""The state file of NVIDIA's Model Optimizer: dense weights, with a mask beside each sparse one."""

from pathlib import Path
from typing import Any

import torch

from functrain import masks, models, parallel, quant
from functrain._files import replacing_file
from functrain.errors import InputError
from functrain.io._described import checked_config
from functrain.io._load import load
from functrain.io._state_dict import MODELOPT_MASK, StateDict, read_state_dict
from functrain.models._bundle import STORED_TYPES, Bundle
from functrain.models._decoder.export import to_hf
from functrain.models._decoder.weights import stored_tensors


def save_modelopt(file: str | Path, bundle: Bundle, *, like: str | Path, dtype: str | None = None) -> None:
    """The weights and masks in the layout of the state file `like`, whose `modelopt_state` is passed through.

    The weights are stored in `dtype`, by default that of their source.
    """
    file, source, alive = Path(file), _read(like), masks.weights(bundle.masks)
    checked_config(bundle.decoder, bundle.config)
    hf = to_hf(*quant.unquantized(bundle.decoder, bundle.params), bundle.masks)
    kind = STORED_TYPES[dtype or bundle.stored_dtype]
    stored = {name: parallel.whole(leaf).to("cpu", kind) for name, leaf in hf.params.items()}
    state = models.to_stock_weights(hf.model, stored)
    flags = {
        name: parallel.whole(alive[name]).cpu() if name in alive else torch.tensor(True).expand(x.shape)
        for name, x in stored.items()
    }
    hf_flags = models.to_stock_weights(hf.model, flags)
    for tensor in stored_tensors(hf.model):
        if (name := tensor.name.replace(".weight", MODELOPT_MASK)) != tensor.name and name in source.weights:
            state[name] = hf_flags[tensor.name].contiguous()
    for head in {"lm_head.weight", "embed_out.weight"} & source.weights.keys() if hf.model.config.tied else ():
        state[head] = stored["embed.weight"]
    _write(file, {"modelopt_state": source.beside["modelopt_state"], "model_state_dict": state})


@parallel.once
def _write(file: Path, content: dict[str, Any]) -> None:
    with replacing_file(file) as scratch, scratch.open("wb") as stream:
        torch.save(content, stream)


def load_modelopt(file: str | Path, model: str | Path, **settings: Any) -> Bundle:
    """`model` with the file's weights and masks. An added row for `[PAD]` is kept. `settings` go to `load`."""
    _read(file)
    return load(model, init_from=file, **settings)


def _read(file: str | Path) -> StateDict:
    found = read_state_dict(Path(file))
    if "modelopt_state" not in found.beside or "model_state_dict" not in found.beside:
        raise InputError(
            f"{file} lacks modelopt_state or model_state_dict, so Model Optimizer's save did not write it."
        )
    return found
