"""Recording a pure function's tensor operations, to replay them without the cost of Python and `torch.func`."""

from collections.abc import Callable
from typing import Any

import optree
import torch
from torch import Tensor

from functrain.autodiff import transforms_active
from functrain.tree import Tree


def traced(fn: Callable[..., Tree], compile: bool) -> Callable[..., Tree]:
    """`fn`, recorded once for each set of tensor shapes and of other arguments. Its results must all be tensors."""
    recordings: dict[Any, tuple[Callable[..., list[Tensor]], optree.PyTreeSpec]] = {}

    def replay(*args: Tree) -> Tree:
        leaves, structure = optree.tree_flatten(args)
        # A recording holds the gradient's operations without the graph that a further derivative needs.
        if transforms_active() or any(isinstance(x, Tensor) and x.requires_grad for x in leaves):
            return fn(*args)
        form = (structure, *((x.shape, x.stride(), x.dtype, x.device) if isinstance(x, Tensor) else x for x in leaves))
        tensors = [x for x in leaves if isinstance(x, Tensor)]
        if form not in recordings:
            # An alias each, since a recording cannot tell two uses of one tensor object apart.
            recordings[form] = record(leaves, structure, [x.view_as(x) for x in tensors])
        graph, layout = recordings[form]
        return layout.unflatten(graph(*tensors))

    def record(leaves: list[Any], structure: Any, tensors: list[Tensor]) -> tuple[Any, optree.PyTreeSpec]:
        from torch.fx.experimental.proxy_tensor import make_fx

        layouts = []

        def flat(*inputs: Tensor) -> list[Tensor]:
            given = iter(inputs)
            args = structure.unflatten([next(given) if isinstance(x, Tensor) else x for x in leaves])
            results, layout = optree.tree_flatten(fn(*args))
            layouts.append(layout)
            return list(results)

        graph = make_fx(flat)(*tensors)
        return torch.compile(graph) if compile else graph, layouts[0]

    return replay
