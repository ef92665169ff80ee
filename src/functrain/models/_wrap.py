"""`wrap` makes a bundle of a module that is in memory."""

import torch
from torch import Tensor, nn

from functrain.models._bundle import Bundle
from functrain.models._wrapped.model import ModuleLM
from functrain.models._wrapped.stock import example_tokens, stock_model
from functrain.text._tokenizer import Tokenizer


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
    if example is None and all(_is_stock(part) for part in module.modules()) and hasattr(module, "generation_config"):
        config = module.config.to_dict()  # type: ignore[union-attr, operator]
        model = stock_model(config)
        if {slot.key: slot.shape for slot in model.skeleton.slots.values()} != _shapes(state):
            model = ModuleLM.of(module, example_tokens())
    else:
        model = ModuleLM.of(module, example_tokens() if example is None else _on_cpu(example))

    def copied(tensor: Tensor) -> Tensor:
        return tensor.detach().clone(memory_format=torch.contiguous_format)

    params = {name: copied(leaf) for name, leaf in model.leaves_from(state).items()}
    used = {slot.key for slot in model.slots.values()}
    return Bundle(
        model,
        params,
        model.config or {},
        tokenizer,
        frozen=tuple(name for name, slot in model.slots.items() if not state[slot.key].requires_grad),
        carried={key: copied(state[key]) for key in state if model.skeleton.tied_to[key] not in used},
    )


def _is_stock(part: nn.Module) -> bool:
    """Tell whether a config can build this submodule again. A class of the user's, or a hook, would be lost."""
    is_changed = "forward" in vars(part) or part._forward_hooks or part._forward_pre_hooks
    return type(part).__module__.startswith(("transformers.", "torch.nn.")) and not is_changed


def _shapes(state: dict[str, Tensor]) -> dict[str, tuple[int, ...]]:
    return {key: tuple(tensor.shape) for key, tensor in state.items()}


def _on_cpu(example: Tensor) -> Tensor:
    return example.detach().to("cpu", torch.float32 if example.is_floating_point() else None)
