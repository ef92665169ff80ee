"""This module makes a probe from a plain function, and has the probes whose states pruning reads."""

from collections.abc import Callable

from functrain import tree
from functrain.train import Probe, View
from functrain.train._state import Metrics
from functrain.tree import Scalar, Tree


def probe(measure: Callable[[View], Metrics]) -> Probe:
    """Return a probe without a state, which reports `measure(view)`. This works as a decorator.

    A probe is due at every step, or at the steps that `.every(n)` selects, and it measures only then.

    >>> @probe
    ... def weight_norm(view):
    ...     return {"weight_norm": tree.norm(view.params)}
    """

    def update(state: Tree, view: View) -> tuple[Tree, Metrics]:
        metrics = measure(view) if view.due else {}
        return state, metrics

    return Probe(lambda params: {}, update)


def grad_ema(decay: Scalar = 0.99) -> Probe:
    """Keep an exponential average of the clipped gradient g: E <- decay E + (1 - decay) g.

    The average starts from zero and moves at every step. The probe's state is E itself.
    """

    def update(average: Tree, view: View) -> tuple[Tree, Metrics]:
        clipped = tree.scale(view.clip_factor, view.grads)
        return tree.lerp(average, clipped, 1 - decay), {}

    return Probe(tree.zeros_like, update, leafwise=True)


def snapshot(step: int) -> Probe:
    """Keep the parameters as they were after `step` steps, as a lottery ticket needs. The state is that copy."""

    def update(kept: Tree, view: View) -> tuple[Tree, Metrics]:
        if step == 0:
            return kept, {}
        # A view shows the parameters before its update, so those after `step` steps are in the next step's view.
        # Until then, the state follows the current parameters.
        return tree.where(view.step <= step + 1, view.params, kept), {}

    return Probe(lambda params: params, update, leafwise=True)


def unmasked_grads() -> Probe:
    """Keep the gradient of all weights, masked ones too, from the probe's latest due step. RigL reads it."""

    def update(kept: Tree, view: View) -> tuple[Tree, Metrics]:
        grads = view.unmasked_grads() if view.due else kept
        return grads, {}

    return Probe(tree.zeros_like, update)
