"""A probe from a plain function, and the two probes whose states pruning reads."""

from collections.abc import Callable

from functrain import tree
from functrain.train import Probe, View
from functrain.train._state import Metrics
from functrain.tree import Scalar, Tree


def probe(measure: Callable[[View], Metrics]) -> Probe:
    """The probe with no state that reports `measure(view)` when it is due. It works as a decorator:

    >>> @probe
    ... def weight_norm(view):
    ...     return {"weight_norm": tree.norm(view.params)}
    """
    return Probe(lambda params: {}, lambda state, view: (state, measure(view) if view.due else {}))


def grad_ema(decay: Scalar = 0.99) -> Probe:
    """E <- decay E + (1 - decay) g of the clipped gradient, from zero, at every step. The state is E itself."""

    def update(average: Tree, view: View) -> tuple[Tree, Metrics]:
        return tree.lerp(average, tree.scale(view.clip_factor, view.grads), 1 - decay), {}

    return Probe(tree.zeros_like, update, leafwise=True)


def snapshot(step: int) -> Probe:
    """Keeps the parameters as they were after `step` steps, as a lottery ticket needs. The state is that copy."""

    def update(kept: Tree, view: View) -> tuple[Tree, Metrics]:
        return tree.where(view.step <= step + 1, view.params, kept) if step else kept, {}

    return Probe(lambda params: params, update, leafwise=True)


def unmasked_grads() -> Probe:
    """Keeps the gradient of all weights, masked ones too, from the latest step at which it was due. RigL reads it."""
    return Probe(tree.zeros_like, lambda kept, view: (view.unmasked_grads() if view.due else kept, {}))
