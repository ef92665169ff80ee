"""These checks compare the structure of states and updates with what the step expects, and name any difference."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

import optree
import torch
from torch import Tensor

from functrain import parallel, tree
from functrain.errors import InputError
from functrain.tree import Params, Tree


@dataclass(frozen=True)
class StateCheck:
    """A `StateCheck` checks that a state was made for a step's optimizer and probes, before the step overwrites it.

    It compares the state's outline, which is a description of its nesting, with the outline of a fresh state. It caches
    the outlines that match, so `init` seldom has to run. `owner` is the name of the optimizer or probe in error
    messages.
    """

    fitting: set[Hashable] = field(default_factory=set)

    def accept(self, owner: str, state: Tree, params: Tree) -> None:
        """Remember the outline of a state that the owner's `init` has just made."""
        self.fitting.add((owner, _outline(state, tree.named(params))))

    def require(self, owner: str, init: Callable[[Tree], Tree], state: Tree, params: Tree) -> None:
        """Raise unless `state` has the outline of `init(params)`."""
        params_by_name = tree.named(params)
        outline = _outline(state, params_by_name)
        if (owner, outline) in self.fitting:
            return
        with torch.no_grad():
            expected = _outline(init(params), params_by_name)
        if outline != expected:
            raise InputError(
                f"This state was made for another step or other parameters: {owner} keeps {expected}, but the state "
                f"has {outline}. Start one with step.init(state.params, masks=state.masks, buffers=state.buffers)."
            )
        self.fitting.add((owner, outline))


def _outline(node: Tree, params: Params) -> str:
    """Describe a state's nesting. This leaves out what a cut may change: sizes, and which parameters have an entry."""
    if isinstance(node, dict) and node.keys() <= params.keys():
        same_shapes = all(isinstance(leaf, Tensor) and leaf.shape == params[name].shape for name, leaf in node.items())
        if same_shapes and len(node) == len(params):
            return "<like the parameters>"
        return "<unlike the parameters>" if node else "{}"

    if isinstance(node, dict):
        children = sorted(node.items(), key=lambda item: str(item[0]))
    elif isinstance(node, tuple | list):
        labels = getattr(node, "_fields", range(len(node)))
        children = list(zip(labels, node, strict=True))
    else:
        return "_"
    return "{" + ", ".join(f"{label}: {_outline(child, params)}" for label, child in children) + "}"


def in_form_of(new: Tree, old: Tree) -> Tree:
    """Return the `new` state, sharded wherever the `old` one is. Raise unless their leaves have the same shapes."""
    new_shapes = [getattr(leaf, "shape", None) for leaf in tree.leaves(new)]
    old_shapes = [leaf.shape for leaf in tree.leaves(old)]
    if new_shapes != old_shapes:
        raise InputError(f"A state must keep the tensors and shapes that init gave it, but {_first_change(old, new)}.")
    return new if parallel.size() == 1 else tree.map(parallel.like, new, old)


def _first_change(old: Tree, new: Tree) -> str:
    before = _shapes_by_name(old)
    after = _shapes_by_name(new)
    name = next((name for name in before | after if before.get(name) != after.get(name)), "")
    return f"{name or 'one'} went from {before.get(name, 'absent')} to {after.get(name, 'absent')}"


def _shapes_by_name(state: Tree) -> dict[str, object]:
    return {name: tuple(leaf.shape) if isinstance(leaf, Tensor) else leaf for name, leaf in tree.named(state).items()}


def require_like_params(result: Tree, params: Tree, source: str) -> None:
    """Raise unless `result` has the structure of the parameters. The message says that `source` returned it."""
    same_nesting = optree.tree_structure(params).is_suffix(optree.tree_structure(result))
    if not same_nesting or len(tree.leaves(result)) != len(tree.leaves(params)):
        raise InputError(
            f"{source} must return a tree like the parameters. It gave {_summary(result)}, for {_summary(params)}."
        )


def _summary(any_tree: Tree) -> str:
    first_names = list(tree.named(any_tree))[:4]
    return f"a {type(any_tree).__name__} of {', '.join(first_names) or 'one tensor'}"
