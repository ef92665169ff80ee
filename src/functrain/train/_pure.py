"""The pure way to carry out a step: new tensors for everything, and no branch on any tensor's value."""

from collections.abc import Callable

from torch import Tensor

from functrain import masks, parallel, tree
from functrain.errors import InputError
from functrain.optim import Transform
from functrain.random import Key
from functrain.train._probe import Probe, View
from functrain.train._state import Metrics
from functrain.tree import Tree

mask, scale = masks.apply, tree.scale


def commit(ok: Tensor, new: Tree, old: Tree) -> Tree:
    """`new` if the step counts, else `old`."""
    return tree.where(ok, in_form_of(new, old), old)


def in_form_of(new: Tree, old: Tree) -> Tree:
    """`new`, sharded where `old` is. Raises unless they have the same tensors and shapes."""
    if [getattr(leaf, "shape", None) for leaf in tree.leaves(new)] != [leaf.shape for leaf in tree.leaves(old)]:
        before, after = (
            {k: tuple(v.shape) if isinstance(v, Tensor) else v for k, v in tree.named(x).items()} for x in (old, new)
        )
        name = next((name for name in before | after if before.get(name) != after.get(name)), "")
        raise InputError(
            f"A state must keep the tensors and shapes that init gave it, but {name or 'one'} went from "
            f"{before.get(name, 'absent')} to {after.get(name, 'absent')}."
        )
    return new if parallel.size() == 1 else tree.map(parallel.like, new, old)


def observe(probe: Probe, state: Tree, view: View, ok: Tensor) -> tuple[Tree, Metrics]:
    new, metrics = probe.update(state, view)
    return commit(ok, new, state), metrics


def descend(
    optimizer: Transform, grads: Tree, view: View, key: Key, mask: Callable[[Tree], Tree], ok: Tensor
) -> tuple[Tree, Tree]:
    """The new parameters and optimizer state."""
    updates, opt = optimizer.update(grads, view.opt, view.params, step=view.step, key=key)
    moved = tree.map(lambda x, u: x + (u if u.dtype == x.dtype else u.to(x.dtype)), view.params, mask(updates))
    return commit(ok, moved, view.params), commit(ok, opt, view.opt)
