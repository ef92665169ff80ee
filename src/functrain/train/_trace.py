"""Tracing records a pure function's tensor operations, and replays them without the cost of Python or `torch.func`."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import optree
import torch
from torch import Tensor

from functrain.autodiff import transforms_active
from functrain.tree import Tree


class _Recording(NamedTuple):
    graph: Callable[..., list[Tensor]]
    """This maps the tensors among the arguments to the leaves of the result."""
    result_structure: optree.PyTreeSpec


def traced(fn: Callable[..., Tree], compile: bool) -> Callable[..., Tree]:
    """Return `fn`, recorded once for each set of tensor shapes and other arguments. Its results must all be tensors."""
    recordings: dict[Hashable, _Recording] = {}

    def replay(*args: Tree) -> Tree:
        leaves, structure = optree.tree_flatten(args)
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        # A recording holds the gradient's operations without the graph that a further derivative needs.
        if transforms_active() or any(tensor.requires_grad for tensor in tensors):
            return fn(*args)

        signature = (structure, *(_signature_of(leaf) for leaf in leaves))
        if signature not in recordings:
            recordings[signature] = _record(fn, leaves, structure, compile)
        recording = recordings[signature]
        return recording.result_structure.unflatten(recording.graph(*tensors))

    return replay


def _signature_of(leaf: Any) -> Any:
    """Return what a recording assumes about an argument: a tensor's layout, or any other value itself."""
    return (leaf.shape, leaf.stride(), leaf.dtype, leaf.device) if isinstance(leaf, Tensor) else leaf


def _record(fn: Callable[..., Tree], leaves: list[Any], structure: optree.PyTreeSpec, compile: bool) -> _Recording:
    from torch.fx.experimental.proxy_tensor import make_fx

    result_structure: Any = None

    def on_tensors(*tensors: Tensor) -> list[Tensor]:
        nonlocal result_structure
        remaining = iter(tensors)
        args = structure.unflatten([next(remaining) if isinstance(leaf, Tensor) else leaf for leaf in leaves])
        result_leaves, result_structure = optree.tree_flatten(fn(*args))
        return list(result_leaves)

    # Each tensor gets a fresh view, since a recording cannot tell two uses of one tensor object apart.
    views = [leaf.view_as(leaf) for leaf in leaves if isinstance(leaf, Tensor)]
    graph = make_fx(on_tensors)(*views)
    return _Recording(torch.compile(graph) if compile else graph, result_structure)
