"""A skeleton is a module's code without its tensors. Its matrices are stand-ins that hand their work to a `Call`."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache, partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from functrain._runtime import compat
from functrain._runtime.kernels import at_least_fp32
from functrain.models._module import hollow_copy, outside_of_apply
from functrain.tree import Params

if TYPE_CHECKING:
    from functrain.models._wrapped.call import Call

_MODES = {"training", "gradient_checkpointing", "activation_checkpointing", "name_or_path"}


class Slot(NamedTuple):
    """A slot is a place in the module that takes a leaf. The leaf of a matrix is always (out, in)."""

    key: str
    """This is the tensor's name in the module's state dict."""
    shape: tuple[int, ...]
    """This is its shape there."""
    transposed: bool = False
    """If true, the module has the matrix as (in, out)."""
    by_expert: bool = False
    """If true, the module's first dimension counts the experts, whose rows the leaf stacks."""

    def to_leaf(self, tensor: Tensor) -> Tensor:
        tensor = tensor.mT if self.transposed else tensor
        return tensor.flatten(0, 1) if self.by_expert else tensor

    def to_stock(self, leaf: Tensor) -> Tensor:
        leaf = leaf.unflatten(0, (self.shape[0], -1)) if self.by_expert else leaf
        return leaf.mT if self.transposed else leaf


class Experts(NamedTuple):
    """These are the fused experts of one MoE layer, as two matrices that each stack the rows of all experts."""

    reader: str
    writer: str
    activate: Callable[[Tensor], Tensor]
    """This turns the reader's output into the writer's input."""


class Skeleton:
    """Modules and slots go by their paths in the module, and a matrix has the slots `PATH.weight` and `PATH.bias`."""

    def __init__(self, module: nn.Module) -> None:
        self.root = hollow_copy(module)
        self.settings = settings_of(module)
        self.call: Call | None = None
        """The stand-ins hand their work to this, while the module runs."""
        self.matrices: set[str] = set()
        self.experts: dict[str, Experts] = {}
        self.trials: dict[Any, Any] = {}
        """This keeps the results of the `trials`, which depend on the module's code alone."""

        state = module.state_dict(keep_vars=True)
        self.slots = {key: Slot(key, tuple(tensor.shape)) for key, tensor in state.items()}
        first_keys: dict[int, str] = {}
        self.tied_to = {key: first_keys.setdefault(id(tensor), key) for key, tensor in state.items()}
        """This maps each key of the state dict to the first one that has the same tensor."""
        self.types = {key: tensor.dtype for key, tensor in state.items()}

        buffers = {
            key: widened(buffer.detach()).clone() for key, buffer in module.named_buffers(remove_duplicate=False)
        }
        self.buffers = {key: buffer for key, buffer in buffers.items() if key in state}
        """These buffers are part of the model's files, so they become frozen leaves."""
        self._constants = {key: buffer for key, buffer in buffers.items() if key not in state}
        self.constants = cache(lambda device: {key: buffer.to(device) for key, buffer in self._constants.items()})
        """This gives the other buffers, such as RoPE's frequencies, on a device."""

        # A batch norm's statistics are frozen like any buffer, so it keeps using them in training.
        self.training = {
            path: part
            for path, part in self.root.named_modules()
            if part.training and not getattr(part, "track_running_stats", False)
        }
        self.root.eval()
        self.scans: list[Any] = [part for part in self.root.modules() if _is_chunked_scan(part)]
        """These Mamba layers pad their input to whole chunks of their `chunk_size`."""
        self._put_in_stand_ins()

    def _put_in_stand_ins(self) -> None:
        for path, part in list(self.root.named_modules(remove_duplicate=False)):
            is_conv1d = type(part).__name__ == "Conv1D"  # GPT-2's linear layer
            if path and (is_conv1d or _is_linear(part)):
                slot = self.slots[f"{path}.weight"] = self.slots[f"{path}.weight"]._replace(transposed=is_conv1d)
                self.matrices.add(path)
                self.root.set_submodule(path, _Matrix(self, path, slot))
            elif _is_fused_experts(part):
                self._take_experts(path, part)
            elif isinstance(part, nn.TransformerEncoderLayer):
                part.register_forward_pre_hook(lambda *_: None)  # Any hook turns off its kernel, which skips stand-ins.

    def _take_experts(self, path: str, part: Any) -> None:
        reader = "gate_up_proj" if part.has_gate else "up_proj"
        for matrix in (reader, "down_proj"):
            for parameter, leaf in ((matrix, "weight"), (f"{matrix}_bias", "bias")):
                if slot := self.slots.pop(f"{path}.{parameter}", None):
                    transposed = part.is_transposed and leaf == "weight"
                    self.slots[f"{path}.{matrix}.{leaf}"] = slot._replace(transposed=transposed, by_expert=True)
                    delattr(part, parameter)
        activate = part._apply_gate if part.has_gate else part.act_fn
        self.experts[path] = Experts(f"{path}.{reader}", f"{path}.down_proj", activate)

        def forward(hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
            return self.current().experts(path, hidden_states, top_k_index, top_k_weights)

        part.forward = forward

    def intercept(self, path: str, hand_over: Callable[..., Any]) -> None:
        """Make a submodule call `hand_over(call, forward, *args, **kwargs)` in place of its `forward`."""
        part = self.root.get_submodule(path)
        forward = part.forward
        part.forward = lambda *args, **kwargs: hand_over(self.current(), forward, *args, **kwargs)

    def current(self) -> "Call":
        if self.call is None:
            raise outside_of_apply()
        return self.call

    @contextmanager
    def running(self, call: "Call") -> Iterator[None]:
        outer = self.call
        self.call = call
        try:
            yield
        finally:
            self.call = outer

    def takes_tensor(self, slot: str) -> bool:
        """Tell whether the module's code reads this slot itself, and not through a stand-in."""
        return not self.slots[slot].by_expert and slot.rpartition(".")[0] not in self.matrices


def settings_of(module: nn.Module) -> dict[str, dict[str, Any]]:
    """Return the class of each submodule, and those of its attributes that are numbers, strings or tuples of them."""

    def is_setting(value: Any) -> bool:
        return all(map(is_setting, value)) if isinstance(value, tuple) else isinstance(value, int | float | str)

    settings = {}
    for path, part in module.named_modules():
        values = {name: value for name, value in vars(part).items() if name[0] != "_" and is_setting(value)}
        settings[path] = {"class": type(part).__name__} | {name: values[name] for name in values.keys() - _MODES}
    return settings


def widened(tensor: Tensor) -> Tensor:
    """Return a module's tensor in the type that its leaf has: floats in at least fp32, and all else as it is."""
    return at_least_fp32(tensor) if tensor.is_floating_point() else tensor


def _is_chunked_scan(part: Any) -> bool:
    return hasattr(part, "A_log") and isinstance(getattr(part, "chunk_size", None), int)


def call_with(part: nn.Module, tensors: Params, function: Callable[[], Any]) -> Any:
    """Return `function()`, during which `part` has these tensors."""
    by_path = {f"part.{path}": tensor for path, tensor in tensors.items()}
    return torch.func.functional_call(_Holder(part, function), by_path, tie_weights=False)


class _Holder(nn.Module):
    """With this, `functional_call` can lend tensors to a module whose `forward` has been intercepted."""

    def __init__(self, part: nn.Module, function: Callable[[], Any]) -> None:
        super().__init__()
        self.part = part
        self.forward = function


class _Matrix(nn.Linear):
    """This stands in for a linear layer. Code that reads its `weight` directly gets that with its overlays applied."""

    def __init__(self, skeleton: Skeleton, path: str, slot: Slot) -> None:
        nn.Module.__init__(self)
        self._skeleton = skeleton
        self._path = path
        self._slot = slot
        self.out_features, self.in_features = slot.shape[::-1] if slot.transposed else slot.shape

    def forward(self, input: Tensor) -> Tensor:
        return self._skeleton.current().matrix(self._path, input)

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        return self._slot.to_stock(self._skeleton.current().leaf(f"{self._path}.weight"))

    @property
    def bias(self) -> Tensor | None:  # type: ignore[override]
        slot = f"{self._path}.bias"
        return self._skeleton.current().leaf(slot) if slot in self._skeleton.slots else None


def _is_linear(part: nn.Module) -> bool:
    """Tell whether a module computes `x @ W.T + b` and nothing else. A subclass with its own code is tried out."""
    if not isinstance(part, nn.Linear) or compat.has_forward_hooks(part):
        return False
    if part.state_dict().keys() - {"bias"} != {"weight"}:
        return False
    if type(part).forward is nn.Linear.forward:
        return True
    x, weight = (50 * torch.arange(24.0).sin()).view(2, 3, 4)
    tensors = {"weight": weight} if part.bias is None else {"weight": weight, "bias": x[:, 0]}
    try:
        return torch.allclose(call_with(part, tensors, partial(part, x)), nn.functional.linear(x, *tensors.values()))
    except Exception:
        return False


def _is_fused_experts(part: nn.Module) -> bool:
    """Tell whether these are experts that transformers lets one implement, with no tensors but matrices and biases."""
    flags: Mapping[str, Any] = vars(part)
    if "is_transposed" not in flags or flags.get("has_post_expert_norm"):
        return False
    matrices = {"gate_up_proj" if flags["has_gate"] else "up_proj", "down_proj"}
    return {key.removesuffix("_bias") for key in part.state_dict()} == matrices
