"""What can be cut in a wrapped module, and the module that goes with params that have been cut."""

from collections.abc import Callable, Iterator, Mapping
from fractions import Fraction
from functools import partial

from functrain.axes import Axes, kind_of
from functrain.errors import InputError
from functrain.models._wrapped import depth, rebuilt, settings
from functrain.models._wrapped.mlps import HALVES, find_mlps
from functrain.models._wrapped.model import ModuleLM
from functrain.tree import Params

_UNMASKABLE = {"experts": "the module's own router would still send tokens to an expert of zeros. Use `shrink`"}


def declare_axes(model: ModuleLM) -> Axes:
    """Return the axes of every leaf. Only the vocabulary, the MLPs' neurons and the experts have names."""
    mlps = find_mlps(model)
    dims = dict(mlps.dims)
    for name in ("embed.weight", "head.weight", "head.bias"):
        if name in model.slots and len(model.meta_leaves[name]) == model.vocab:
            dims[name, 0] = "vocab"
    patterns = {}
    for name, leaf in model.meta_leaves.items():
        words = [dims.get((name, dim), "_") for dim in range(leaf.ndim)]
        patterns[name] = " ".join(f"({word})" if " " in word else word for word in words)

    unknown = f"in the code of {model}, functrain finds only MLPs, experts and whole blocks"
    reasons: dict[str, Callable[[], str]] = dict.fromkeys(("kv_heads", "group", "residual", HALVES), lambda: unknown)
    reasons |= {"mlp": partial(_mlp_obstacle, model), "experts": partial(_experts_obstacle, model)}
    return Axes(patterns, mlps.known, _OnDemand(reasons), _UNMASKABLE)


class _OnDemand(Mapping[str, str]):
    """This has the reasons that are not empty. Some take trials, which only a cut should have to wait for."""

    def __init__(self, reasons: Mapping[str, Callable[[], str]]) -> None:
        self._reasons = reasons

    def __getitem__(self, kind: str) -> str:
        reason = self._reasons[kind]()
        if not reason:
            raise KeyError(kind)
        return reason

    def __iter__(self) -> Iterator[str]:
        return (kind for kind in self._reasons if kind in self)

    def __len__(self) -> int:
        return sum(1 for _ in self)


def _mlp_obstacle(model: ModuleLM) -> str:
    mlps = find_mlps(model)
    if "mlp" in mlps.obstacles:
        return mlps.obstacles["mlp"]
    if not mlps.branches:
        return f"{model} has no MLP that computes the same with a neuron sliced out as with it zeroed"
    shares = mlp_shares(model)
    if not shares:
        return f"no setting of a {model} config changes the width of its MLPs and nothing else"
    full = settings.full_sizes(model)
    return _failure(lambda: rebuilt.with_widths(model, full | {axis: (full[axis] + 1) // 2 for axis in shares}))


def _experts_obstacle(model: ModuleLM) -> str:
    if not model.routed:
        return f"{model} has no fused experts"
    if not model.is_stock:
        return f"{model} has no config from which it could be built with fewer"
    fewer = max(model.experts_chosen, _expert_counts(model, model.meta_leaves).pop() - 1)
    return find_mlps(model).obstacles.get("experts") or _failure(lambda: rebuilt.with_experts(model, fewer))


def _failure(attempt: Callable[[], object]) -> str:
    try:
        attempt()
    except InputError as error:
        return str(error).rstrip(".")
    return ""


def mlp_shares(model: ModuleLM) -> dict[str, Fraction]:
    """Return the MLP axes that follow a target width, each with its share of that width.

    The target is for the widest MLP, and the others keep their proportions. If the model has experts, it is for those,
    and a dense MLP follows only if the config has one setting for both.
    """
    full = settings.full_sizes(model)
    neurons = [axis for axis in full if kind_of(axis) == "mlp"]
    leading = [axis for axis in neurons if axis.replace("mlp", "experts") in full] or neurons
    following = leading
    if model.is_stock:
        by_setting = [setting.factors.keys() for setting in settings.width_settings(model)]
        following = [axis for axis in neurons if any(axis in tied and tied & set(leading) for tied in by_setting)]
    return {axis: Fraction(full[axis], max(full[other] for other in leading)) for axis in following}


def fitted_to(model: ModuleLM, params: Params) -> ModuleLM:
    """Return the model with the blocks and the number of experts that the params have."""
    last_block = model.prefix(len(model.blocks) - 1)
    has_all_blocks = any(name.startswith(last_block) for name in reversed(params))
    if not has_all_blocks:
        model = depth.with_blocks_of(model, params)
    counts = _expert_counts(model, params)
    if counts <= _expert_counts(model, model.meta_leaves):
        return model
    if len(counts) > 1:
        raise InputError("A config has one number of experts for all layers. Remove as many from each.")
    return rebuilt.with_experts(model, counts.pop())


def _expert_counts(model: ModuleLM, params: Params) -> set[int]:
    branches = [branch for name, branch in model.routed.items() if name == branch.writer]
    present = [branch for branch in branches if all(f"{name}.weight" in params for name in branch.matrices)]
    return {model.expert_count(params, branch) for branch in present}
