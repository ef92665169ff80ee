"""The pure mode carries out a step with new tensors for everything, and never branches on a tensor's value.

`_donated` has the same five functions: `mask`, `scale`, `commit`, `observe` and `descend`. In both, `ok` is a boolean
tensor that is false if the step is skipped.
"""

from collections.abc import Callable

from torch import Tensor

from functrain import masks, tree
from functrain.optim import Transform
from functrain.optim._transform import checked_update
from functrain.random import Key
from functrain.train._probe import Probe, View, observed
from functrain.train._state import Metrics
from functrain.train._structure_checks import in_form_of, require_like_params
from functrain.tree import Tree

mask = masks.apply
scale = tree.scale


def commit(ok: Tensor, new: Tree, old: Tree) -> Tree:
    """Return `new`, or `old` if the step is skipped."""
    chosen = tree.where(ok, in_form_of(new, old), old)
    # A checkpoint stores leaves row by row. With another layout, such as QR's, a matmul could round differently in an
    # unbroken run and in a resumed one.
    return tree.map(Tensor.contiguous, chosen)


def observe(probe: Probe, state: Tree, view: View, ok: Tensor) -> tuple[Tree, Metrics]:
    """Run a probe, and return its new state and its metrics."""
    new_state, metrics = observed(probe, state, view)
    return commit(ok, new_state, state), metrics


def descend(
    optimizer: Transform, grads: Tree, view: View, key: Key, mask: Callable[[Tree], Tree], ok: Tensor
) -> tuple[Tree, Tree]:
    """Run the optimizer, and return the new parameters and its new state."""
    updates, new_opt = checked_update(optimizer, grads, view.opt, view.params, view.step, key)
    require_like_params(updates, view.params, f"The optimizer {optimizer.name!r}")
    new_params = tree.map(_add_in_own_type, view.params, updates)
    return commit(ok, mask(new_params), view.params), commit(ok, new_opt, view.opt)


def _add_in_own_type(param: Tensor, update: Tensor) -> Tensor:
    if update.dtype != param.dtype:
        update = update.to(param.dtype)
    return param + update
