"""Telling whether a state was made for a step's optimizer and probes, before the step uses it up."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from functrain import tree
from functrain.errors import InputError
from functrain.tree import Params, Tree


@dataclass(frozen=True)
class StateCheck:
    """Compares states with what an `init` gives. It remembers the outlines that fit, so `init` seldom has to run."""

    fitting: set[Hashable] = field(default_factory=set)

    def accept(self, owner: str, state: Tree, params: Tree) -> None:
        """Notes a state that the `init` of `owner` has just made."""
        self.fitting.add((owner, _outline(state, tree.named(params))))

    def require(self, owner: str, init: Callable[[Tree], Tree], state: Tree, params: Tree) -> None:
        """Raises unless `state` has the outline of `init(params)`."""
        named = tree.named(params)
        outline = _outline(state, named)
        if (owner, outline) in self.fitting:
            return
        with torch.no_grad():
            expected = _outline(init(params), named)
        if outline != expected:
            raise InputError(
                f"This state was made for another step or other parameters: {owner} keeps {expected}, but the state "
                f"has {outline}. Start one with step.init(state.params, masks=state.masks, buffers=state.buffers)."
            )
        self.fitting.add((owner, outline))


def _outline(node: Tree, params: Params) -> str:
    """Describes a state's nesting. It leaves out what a cut may change: sizes, and which parameters have an entry."""
    if isinstance(node, dict) and node.keys() <= params.keys():
        same_shapes = all(isinstance(leaf, Tensor) and leaf.shape == params[name].shape for name, leaf in node.items())
        if same_shapes and len(node) == len(params):
            return "<like the parameters>"
        return "<unlike the parameters>" if node else "{}"
    if isinstance(node, dict):
        items = sorted(node.items(), key=lambda item: str(item[0]))
    elif isinstance(node, tuple | list):
        items = list(zip(getattr(node, "_fields", range(len(node))), node, strict=True))
    else:
        return "_"
    return "{" + ", ".join(f"{key}: {_outline(child, params)}" for key, child in items) + "}"
