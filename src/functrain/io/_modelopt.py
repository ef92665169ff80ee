"""The state file of NVIDIA's Model Optimizer has dense weights, with a mask beside each sparse one."""

from pathlib import Path
from typing import Any

import torch

from functrain import masks, parallel, quant
from functrain._files import replacing_file
from functrain.errors import InputError
from functrain.io._described import refuse_own
from functrain.io._layouts import HFModel, to_hf
from functrain.io._load import load
from functrain.io._state_dict import MODELOPT_MASK, StateDict, read_state_dict
from functrain.io._storable import require_described
from functrain.models import ModuleLM, to_stock_weights
from functrain.models._bundle import STORED_TYPES, Bundle
from functrain.tree import Params


def save_modelopt(file: str | Path, bundle: Bundle, *, like: str | Path, dtype: str | None = None) -> None:
    """Write the weights and masks to `file`, in the layout of the state file `like` and with its `modelopt_state`.

    The weights are stored in `dtype`, by default that of the original model.
    """
    original = _read(like)
    refuse_own(bundle, "Model Optimizer's file")
    require_described(bundle)
    hf = to_hf(*quant.unquantized(bundle.model, bundle.params), bundle.masks)
    stored_type = STORED_TYPES[dtype or bundle.stored_dtype]
    params = {
        name: parallel.whole(leaf).to("cpu", stored_type if leaf.is_floating_point() else leaf.dtype)
        for name, leaf in hf.params.items()
    }
    state = _state_dict(hf, params) | parallel.whole(bundle.carried if isinstance(hf.model, ModuleLM) else {})

    weight_masks = masks.weights(bundle.masks)
    flags = {}
    for name, leaf in params.items():
        is_masked = name in weight_masks
        flags[name] = parallel.whole(weight_masks[name]).cpu() if is_masked else torch.tensor(True).expand(leaf.shape)
    for name, tensor in _state_dict(hf, flags).items():
        mask_name = name.replace(".weight", MODELOPT_MASK)
        if mask_name != name and mask_name in original.weights:
            state[mask_name] = tensor.contiguous()

    if "head.weight" not in params:  # A state dict has a tied matrix under both of its names.
        for head in {"lm_head.weight", "embed_out.weight"} & original.weights.keys():
            state[head] = params["embed.weight"]
    _write(Path(file), {"modelopt_state": original.beside["modelopt_state"], "model_state_dict": state})


def _state_dict(hf: HFModel, leaves: Params) -> Params:
    if isinstance(hf.model, ModuleLM):
        return hf.model.state_dict(leaves)
    return to_stock_weights(hf.model, leaves)


@parallel.once
def _write(file: Path, content: dict[str, Any]) -> None:
    with replacing_file(file) as scratch, scratch.open("wb") as stream:
        torch.save(content, stream)


def load_modelopt(file: str | Path, model: str | Path, **settings: Any) -> Bundle:
    """Load `model` with the weights and masks of `file`. An added row for `[PAD]` is kept. `settings` go to `load`."""
    _read(file)
    return load(model, init_from=file, **settings)


def _read(file: str | Path) -> StateDict:
    state_dict = read_state_dict(Path(file))
    if "modelopt_state" not in state_dict.beside or "model_state_dict" not in state_dict.beside:
        raise InputError(
            f"{file} lacks modelopt_state or model_state_dict, so Model Optimizer's save did not write it."
        )
    return state_dict
