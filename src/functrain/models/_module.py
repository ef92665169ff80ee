"""Any `nn.Module` as a pure function of its parameters and buffers."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from functrain.autodiff import transforms_active
from functrain.errors import InputError
from functrain.models._keyed import keyed_randomness
from functrain.random import Key
from functrain.tree import Params, short_repr


class ModuleModel:
    """This is a module's structure without its tensors. `params` below means its parameters and buffers in one dict."""

    def __init__(self, module: nn.Module) -> None:
        self.skeleton = hollow_copy(module)
        self.buffer_names = [name for name, _ in module.named_buffers()]
        self._training = [(part, part.training) for part in self.skeleton.modules()]
        for part in self.skeleton.modules():
            if next(part.parameters(recurse=False), None) is not None:
                part.register_forward_pre_hook(_refuse_hollow_call)

    def __repr__(self) -> str:
        return f"ModuleModel({type(self.skeleton).__name__})"

    def apply(self, params: Params, /, *args: Any, key: Key | None = None, **kwargs: Any) -> Any:
        """Return the module's output. With a key it runs in the mode in which it was wrapped, and else in eval mode."""
        return self.apply_with_buffers(params, *args, key=key, **kwargs)[0]

    def apply_with_buffers(
        self, params: Params, /, *args: Any, key: Key | None = None, **kwargs: Any
    ) -> tuple[Any, Params]:
        """Return the output, and the buffers as the call left them. `Aux(buffers=...)` keeps those in a state."""
        if missing := [name for name in self.buffer_names if name not in params]:
            raise InputError(f"The module's buffer {missing[0]} is missing. Pass buffers= to step.init.")
        values = {**params, **{name: params[name].clone() for name in self.buffer_names}}
        with self._mode(key):
            output = torch.func.functional_call(self.skeleton, values, args, kwargs, strict=True)
        return output, {name: values[name].detach() for name in self.buffer_names}

    def to_module(self, params: Params) -> nn.Module:
        """Return an ordinary module in eval mode, with copies of these tensors, which may be narrower."""
        tensors: dict[int, Any] = {
            id(old): nn.Parameter(params[name].detach().clone()) for name, old in self.skeleton.named_parameters()
        }
        tensors |= {id(old): params[name].clone() for name, old in self.skeleton.named_buffers()}
        return copy.deepcopy(self.skeleton, tensors).eval()

    @contextmanager
    def _mode(self, key: Key | None) -> Iterator[None]:
        for part, training in self._training:
            part.training = training and key is not None
        with differentiable(), nullcontext() if key is None else keyed_randomness(key):
            yield


def hollow_copy(module: nn.Module) -> nn.Module:
    """Return a copy of a module whose tensors are on the meta device."""
    # The copy gets meta tensors through `deepcopy`'s memo. This keeps tied weights tied, unlike `.to("meta")`.
    hollow: dict[int, Any] = {id(p): nn.Parameter(p.detach().to("meta"), False) for p in module.parameters()}
    hollow |= {id(buffer): buffer.to("meta") for buffer in module.buffers()}
    skeleton = copy.deepcopy(module, hollow)
    for part in skeleton.modules():
        _turn_off_transformers_checkpointing(part)
    return skeleton


@contextmanager
def differentiable() -> Iterator[None]:
    """Under a `torch.func` transform, keep a module from the kernels that lack a right second derivative."""
    with ExitStack() as stack:
        if transforms_active():
            stack.enter_context(sdpa_kernel(SDPBackend.MATH))
            stack.enter_context(_LayerNormFormula())
        yield


class _LayerNormFormula(TorchFunctionMode):
    """This mode replaces `layer_norm` with its formula in elementary operations.

    Under `vmap` the fused kernel's backward pass fails on mixed types, and under `hessian` its result is wrong.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (_layer_norm if func is nn.functional.layer_norm else func)(*args, **kwargs or {})


def _layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    x = input.to(torch.promote_types(input.dtype, torch.float32))
    dims = list(range(-len(normalized_shape), 0))
    x = x - x.mean(dims, keepdim=True)
    x = x * torch.rsqrt(x.square().mean(dims, keepdim=True) + eps)
    x = x if weight is None else x * weight
    return (x if bias is None else x + bias).to(input.dtype)


def _turn_off_transformers_checkpointing(part: Any) -> None:
    """Turn off transformers' gradient checkpointing in one submodule.

    The recomputation would run after `functional_call` has taken the weights away again. Checkpointing also installs a
    hook that `torch.func` refuses.
    """
    for flag in ("gradient_checkpointing", "activation_checkpointing"):
        if vars(part).get(flag):
            setattr(part, flag, False)
    if hasattr(part, "disable_input_require_grads"):
        part.disable_input_require_grads()


def _refuse_hollow_call(module: nn.Module, args: Any) -> None:
    if next(module.parameters(recurse=False)).is_meta:
        raise outside_of_apply()


def outside_of_apply() -> InputError:
    return InputError(
        "A wrapped module ran outside model.apply, where it has no weights. If it uses torch.utils.checkpoint, "
        "turn that off, and wrap the call to model.apply in functrain.autodiff.remat instead."
    )


class Wrapped(NamedTuple):
    model: ModuleModel
    params: Params
    buffers: Params
    frozen: tuple[str, ...]
    """These parameters did not require gradients."""

    def __repr__(self) -> str:
        return short_repr(self)


def from_module(module: nn.Module) -> Wrapped:
    """Split a module into a pure model and copies of its tensors; a tied one appears once. The module is untouched.

    The result has `model`, `params`, `buffers` and `frozen`, which names the parameters that needed no gradient.

    >>> net = from_module(nn.Linear(3, 1))
    >>> net.model.apply(net.params, torch.zeros(5, 3)).shape
    torch.Size([5, 1])
    """
    return Wrapped(
        ModuleModel(module),
        {name: parameter.detach().clone() for name, parameter in module.named_parameters()},
        {name: buffer.detach().clone() for name, buffer in module.named_buffers()},
        tuple(name for name, parameter in module.named_parameters() if not parameter.requires_grad),
    )
