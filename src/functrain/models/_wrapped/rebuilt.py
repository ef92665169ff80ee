"""A stock model is built again with narrower MLPs or fewer experts, and a trial checks that it computes the same."""

import json
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from functrain import axes
from functrain.errors import InputError, first_line
from functrain.models._wrapped import settings
from functrain.models._wrapped.call import Call
from functrain.models._wrapped.made_up import are_close, linear_by_row
from functrain.models._wrapped.model import ModuleLM
from functrain.models._wrapped.stock import stock_model, with_text_settings
from functrain.models._wrapped.trials import once_for_each_module
from functrain.models._wrapped.wiring import hidden_states
from functrain.tree import Params

_NEVER_CHOSEN = -1e4


def running_as(model: ModuleLM, built: ModuleLM) -> ModuleLM:
    """Return the `built` module with the overlays and other ways of running that `model` has."""
    return replace(model, skeleton=built.skeleton, wiring=built.wiring, config=built.config)


def built_with(model: ModuleLM, changes: Mapping[str, Any]) -> ModuleLM:
    if model.config is None:
        raise InputError("it has no config from which it could be built again")
    return stock_model(with_text_settings(model.config, changes))


def logits_in_trial(model: ModuleLM, params: Params) -> Tensor:
    """Return the logits of the module as it was built, on made-up `params`."""
    model = replace(model.made_up()[0], plain_linear=linear_by_row)
    logits: Tensor = hidden_states(Call(model, params).module(model.example))
    return logits


def require_same_logits(actual: Callable[[], Tensor], expected: Callable[[], Tensor]) -> None:
    try:
        are_same = are_close(actual(), expected(), 1e-5)
    except Exception as error:
        raise InputError(f"it would not run ({first_line(error)})") from error
    if not are_same:
        raise InputError("it would compute something else")


def _require_sizes(model: ModuleLM, built: ModuleLM, size_of: Mapping[str, int]) -> None:
    size_of = settings.full_sizes(model) | dict(size_of)
    expected = {name: axes.shape(model.axes, name, size_of) for name in model.slots}
    if differing := expected.items() ^ {(name, tuple(leaf.shape)) for name, leaf in built.meta_leaves.items()}:
        raise InputError(f"no setting of its config gives {min(differing)[0]} the shape for that")


def with_widths(model: ModuleLM, size_of: Mapping[str, int], multiple: int = 1) -> ModuleLM:
    """Return the model with the narrowest config that holds MLPs of these sizes, each widened to a `multiple`."""
    changes, widths = settings.for_widths(model, size_of, multiple)
    if not changes:
        return model
    try:
        return running_as(model, _built_with_widths(model, json.dumps(changes), tuple(widths.items())))
    except InputError as error:
        raise InputError(f"{model} cannot be built with {changes}: {str(error).rstrip('.')}.") from error


@once_for_each_module
def _built_with_widths(model: ModuleLM, changes: str, widths: tuple[tuple[str, int], ...]) -> ModuleLM:
    built = built_with(model, json.loads(changes))
    _require_sizes(model, built, dict(widths))
    _, params = built.made_up()
    require_same_logits(lambda: logits_in_trial(built, params), lambda: logits_in_trial(model, params))
    return built


def with_experts(model: ModuleLM, count: int) -> ModuleLM:
    """Return the model with `count` experts in each MoE layer."""
    try:
        return running_as(model, _built_with_experts(model, count))
    except InputError as error:
        raise InputError(f"{model} cannot have {count} experts: {str(error).rstrip('.')}.") from error


@once_for_each_module
def _built_with_experts(model: ModuleLM, count: int) -> ModuleLM:
    """Check that the built model computes what this one does if its routers give the last experts no chance."""
    names = model.axes.of_kind("experts")
    present = settings.full_sizes(model)[names[0]]
    built = built_with(model, settings.for_experts(model, present, count))
    _require_sizes(model, built, dict.fromkeys(names, count))

    _, params = model.made_up()
    sliced = {name: params[name][tuple(map(slice, leaf.shape))] for name, leaf in built.meta_leaves.items()}
    matrices = {f"{name}.{leaf}" for name in model.routed for leaf in ("weight", "bias")}
    of_routers = [name for name in model.axes.leaves_on("experts") if name in params and name not in matrices]
    masked = dict(params)
    for name in of_routers:
        if params[name].numel() == present:  # It may be a bias that is added after the softmax.
            masked[name] = torch.where(torch.arange(present) < count, params[name], _NEVER_CHOSEN)

    def masked_logits() -> Tensor:
        with _Unchosen([masked[name] for name in of_routers], present, count):
            return logits_in_trial(model, masked)

    require_same_logits(lambda: logits_in_trial(built, sliced), masked_logits)
    return built


class _Unchosen(TorchFunctionMode):
    """This lowers the logits of all but the first `count` experts, in any product with one of the `routers`."""

    def __init__(self, routers: Collection[Tensor], present: int, count: int) -> None:
        super().__init__()
        self._storages = {leaf.untyped_storage().data_ptr() for leaf in routers}
        self._is_dead = torch.arange(present) >= count

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        is_product = getattr(func, "__name__", "") in ("linear", "matmul", "__matmul__") and len(args) > 1
        if is_product and args[1].untyped_storage().data_ptr() in self._storages:
            return result.masked_fill(self._is_dead, _NEVER_CHOSEN)
        return result
