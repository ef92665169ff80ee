"""The donated way to carry out a step: the same results as `_pure`, written into the state's own buffers."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NoReturn

import optree
import torch
from torch import Tensor

from functrain import masks, tree
from functrain.optim import Transform
from functrain.random import Key
from functrain.train._probe import Probe, View
from functrain.train._pure import require_same_form
from functrain.train._state import Metrics
from functrain.tree import Tree

mask = masks.apply_in_place


class Donated(Tensor):
    """What a donated tensor turns into. Merely emptied, it would sum to zero without a word."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> NoReturn:
        raise RuntimeError(
            "This tensor was donated, and its memory now belongs to a newer state. Use the state that the call "
            "returned, or donate a copy: functrain.tree.map(torch.clone, state)."
        )

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return "<donated tensor>"


def retire(tensor: Tensor) -> None:
    """Make a tensor object unusable, and release its hold on its memory."""
    if not isinstance(tensor, Donated):
        tensor.data = tensor.new_empty(0)
        tensor.__class__ = Donated


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def take_over(state: Tree) -> Tree:
    """The same memory under new tensor objects; the old ones stop working. A leaf unfit to write into is copied."""
    seen: set[int] = set()

    def own(leaf: Tensor) -> Tensor:
        whole = leaf.is_contiguous() and leaf.nbytes == leaf.untyped_storage().nbytes()
        if not whole or _storage(leaf) in seen or type(leaf) is not Tensor:
            return leaf.detach().clone(memory_format=torch.contiguous_format)
        seen.add(_storage(leaf))
        return leaf.detach()

    taken = tree.map(own, state)
    for leaf in tree.leaves(state):
        if type(leaf) is Tensor:
            retire(leaf)
    return taken


def commit(ok: Tensor, new: Tree, old: Tree) -> Tree:
    """Write `new` over `old` if the step counts."""
    require_same_form(new, old)
    if not ok:
        return old
    overwritten = {_storage(leaf) for leaf in tree.leaves(old)}
    # A new leaf may be another old one, as when a history shifts by one. Save it before that one is overwritten.
    new = tree.map(lambda n, o: n.clone() if n is not o and _storage(n) in overwritten else n, new, old)
    return tree.map(lambda n, o: o if n is o else o.to(torch.promote_types(n.dtype, o.dtype)).copy_(n), new, old)


def observe(probe: Probe, state: Tree, view: View, ok: Tensor) -> tuple[Tree, Metrics]:
    if not (probe.leafwise and _is_flat(view.params)):
        new, metrics = probe.update(state, view)
        # A metric may be a leaf of a state that is about to change.
        metrics = {name: value.clone() if isinstance(value, Tensor) else value for name, value in metrics.items()}
        return commit(ok, new, state), metrics

    def one_leaf(name: str, part: Tree) -> Tree:
        return probe.update(part, replace(view, params={name: view.params[name]}, grads={name: view.grads[name]}))[0]

    return _by_leaf(one_leaf, state, view.params) if ok else state, {}


def scale(factor: Tensor, grads: Tree) -> Tree:
    if factor != 1:
        torch._foreach_mul_(tree.leaves(grads), factor)
    return grads


def descend(
    optimizer: Transform, grads: Tree, view: View, key: Key, mask: Callable[[Tree], Tree], ok: Tensor
) -> tuple[Tree, Tree]:
    """The new parameters and optimizer state."""
    params, opt = view.params, view.opt
    if not ok:
        return params, opt

    def one_leaf(name: str, part: Tree) -> Tree:
        updates, part = optimizer.update({name: grads[name]}, part, {name: params[name]}, step=view.step, key=key)
        part = tree.map(lambda leaf: leaf.clone() if _storage(leaf) == _storage(params[name]) else leaf, part)
        params[name].add_(updates[name])
        return part

    if optimizer.fused and len({leaf.dtype for leaf in tree.leaves(params)}) == 1:
        # A fused kernel walks memory, so it needs the gradient laid out like the state.
        optimizer.fused(tree.map(Tensor.contiguous, grads), opt, params, params, step=view.step, key=key)
    elif optimizer.leafwise and _is_flat(params):
        opt = _by_leaf(one_leaf, opt, params)
    else:
        updates, new = optimizer.update(grads, opt, params, step=view.step, key=key)
        # In this order, since `updates` may be an old leaf of the state, and `new` may hold `params`.
        moved = tree.add(params, updates)
        opt = commit(ok, new, opt)
        tree.map(Tensor.copy_, params, moved)
    # Dead weights were zero, so zeroing them again is the same as masking the update.
    return mask(params), opt


def _is_flat(params: Tree) -> bool:
    return isinstance(params, dict) and all(isinstance(leaf, Tensor) for leaf in params.values())


def _by_leaf(update: Callable[[str, Tree], Tree], state: Tree, params: dict[str, Tensor]) -> Tree:
    """Run `update(name, state)` on the state cut down to one parameter at a time, and write each result back."""

    def by_parameter(node: Any) -> bool:
        return _is_flat(node) and bool(node) and node.keys() <= params.keys()

    nodes, structure = optree.tree_flatten(state, is_leaf=by_parameter)
    results, yes = nodes, torch.tensor(True)
    for name in params:
        parts = [{k: node[k] for k in (name,) if k in node} if isinstance(node, dict) else node for node in nodes]
        results = structure.flatten_up_to(update(name, structure.unflatten(parts)))
        own = [place for place, part in enumerate(parts) if isinstance(part, dict)]
        written = commit(yes, [results[place] for place in own], [parts[place] for place in own])
        for place, part in zip(own, written, strict=True):
            nodes[place].update(part)
    # What all leaves share, such as a count, moves once, after each of them has seen the old value.
    pairs = zip(results, nodes, strict=True)
    return structure.unflatten([old if isinstance(old, dict) else commit(yes, new, old) for new, old in pairs])
