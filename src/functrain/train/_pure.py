"""The pure way to carry out a step: new tensors for everything, and no branch on any tensor's value."""

from collections.abc import Callable

import optree
from torch import Tensor

from functrain import masks, parallel, tree
from functrain.errors import InputError
from functrain.optim import Transform
from functrain.optim._transform import updated
from functrain.random import Key
from functrain.train._probe import Probe, View, observed
from functrain.train._state import Metrics
from functrain.tree import Tree

mask, scale = masks.apply, tree.scale


def commit(ok: Tensor, new: Tree, old: Tree) -> Tree:
    """`new` if the step counts, else `old`."""
    # A checkpoint stores leaves row by row. Another layout, such as QR's, can change a matmul's last bits on resuming.
    return tree.map(Tensor.contiguous, tree.where(ok, in_form_of(new, old), old))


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


def like_params(source: Transform | str, found: Tree, params: Tree) -> Tree:
    """`found`, which must have the structure of the parameters."""
    if not optree.tree_structure(params).is_suffix(optree.tree_structure(found)) or len(tree.leaves(found)) != len(
        tree.leaves(params)
    ):
        name = source if isinstance(source, str) else f"The optimizer {source.name!r}"
        theirs, ours = (", ".join(list(tree.named(own))[:4]) or "one tensor" for own in (found, params))
        raise InputError(
            f"{name} must return a tree like the parameters. It gave a {type(found).__name__} of {theirs}, for a "
            f"{type(params).__name__} of {ours}."
        )
    return found


def observe(probe: Probe, state: Tree, view: View, ok: Tensor) -> tuple[Tree, Metrics]:
    new, metrics = observed(probe, state, view)
    return commit(ok, new, state), metrics


def descend(
    optimizer: Transform, grads: Tree, view: View, key: Key, mask: Callable[[Tree], Tree], ok: Tensor
) -> tuple[Tree, Tree]:
    """The new parameters and optimizer state."""
    updates, opt = updated(optimizer, grads, view.opt, view.params, view.step, key)
    updates = like_params(optimizer, updates, view.params)
    moved = tree.map(lambda x, u: x + (u if u.dtype == x.dtype else u.to(x.dtype)), view.params, updates)
    return commit(ok, mask(moved), view.params), commit(ok, opt, view.opt)
