"""`wrap` makes a bundle of a module that is in memory."""

import json
import logging
from typing import Any

import torch
from torch import Tensor, nn

from functrain._runtime import compat
from functrain.errors import InputError
from functrain.models._bundle import STORED_TYPES, Bundle
from functrain.models._wrapped.model import ModuleLM
from functrain.models._wrapped.skeleton import settings_of, widened
from functrain.models._wrapped.stock import example_tokens, stock_model
from functrain.text._tokenizer import Tokenizer

log = logging.getLogger("functrain")


def wrap(module: nn.Module, example: Tensor | None = None, *, tokenizer: Tokenizer | None = None) -> Bundle[ModuleLM]:
    """Return a bundle with copies of the tensors of `module`, which can be kept in a run, adapted and calibrated.

    By default the module maps (batch, time) token ids to logits, and `tokenizer` goes into the bundle. For any other
    module, give an `example` of its input, with at least two rows.

    Its largest list of submodules becomes the blocks, and each `nn.Linear` in them a matrix. A module with no such list
    is a single block. Buffers become frozen leaves. To train a batch norm's statistics, use `from_module` instead.

    >>> net = wrap(nn.Sequential(nn.Linear(3, 8), nn.ReLU(), nn.Linear(8, 1)), torch.randn(5, 3))
    >>> net.model.in_blocks
    ['0', '2']
    """
    state = module.state_dict(keep_vars=True)
    model = _as_stock(module) if example is None else None
    if model is None and hasattr(module, "save_pretrained"):
        log.warning(
            f"This {type(module).__name__} is not what its config builds for text, so it counts as an architecture of "
            "your own, whose folder transformers cannot load. If you have not changed it, use `load` instead."
        )
    model = model or ModuleLM.of(module, example_tokens() if example is None else _on_cpu(example))
    if example is None and model.wiring.output_rows != model.example.shape:
        raise InputError(f"{model} does not give logits for each token. If it is no language model, give an `example`.")

    def copied(tensor: Tensor) -> Tensor:
        return tensor.detach().clone(memory_format=torch.contiguous_format)

    types = {tensor.dtype for tensor in state.values()}
    stored_dtype = next((name for name in ("bfloat16", "float16") if STORED_TYPES[name] in types), "float32")
    params = {name: copied(widened(leaf)) for name, leaf in model.leaves_from(state).items()}
    used = {slot.key for slot in model.slots.values()}
    return Bundle(
        model,
        params,
        model.config or {},
        tokenizer,
        frozen=tuple(name for name, slot in model.slots.items() if not state[slot.key].requires_grad),
        stored_dtype=stored_dtype,
        carried={key: copied(state[key]) for key in state if model.skeleton.tied_to[key] not in used},
    )


def _as_stock(module: Any) -> ModuleLM | None:
    """Return the model that the module's config builds, if that is the same. Any change by the user would be lost."""
    for part in module.modules():
        is_changed = "forward" in vars(part) or compat.has_forward_hooks(part)
        if is_changed or not type(part).__module__.startswith(("transformers.", "torch.nn.")):
            return None
    try:
        model = stock_model(json.loads(module.config.to_json_string(use_diff=False)))
    except (AttributeError, InputError):
        return None
    skeleton = model.skeleton
    shapes = {key: tuple(tensor.shape) for key, tensor in module.state_dict().items()}
    if shapes != {slot.key: slot.shape for slot in skeleton.slots.values()} or settings_of(module) != skeleton.settings:
        return None
    for path, constant in skeleton.constants(torch.device("cpu")).items():
        buffer = module.get_buffer(path).cpu()
        if buffer.shape != constant.shape or not torch.allclose(buffer, constant.to(buffer.dtype)):
            return None
    return model


def _on_cpu(example: Tensor) -> Tensor:
    return example.detach().to("cpu", torch.float32 if example.is_floating_point() else None)
