"""These probes compare the parameters x_t with those of the step before, on the same batch and dropout key.

In the metrics' names, z_t is the batch and g_t is the gradient at x_t. Delta_t is the update that led to x_t, before
random scaling multiplied it by s_t.
"""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from functrain import tree
from functrain.errors import InputError
from functrain.probes._running import Running, running, zero
from functrain.train import Probe, View
from functrain.train._state import Metrics
from functrain.tree import Tree


class Memory(NamedTuple):
    """This is the state of each probe in this module."""

    params: Tree
    """This is a copy of x_{t-1}. If it were computed as x_t - s Delta, the two `sancheck` metrics could never fail."""
    grads: Tree
    """This is g_{t-1}, if the probe needs it."""
    totals: Tree
    """These are the probe's running sums or maxima."""

    @staticmethod
    def points() -> tuple[str, ...]:
        """An edit moves x_{t-1} along with x_t, so that their difference stays the optimizer's move."""
        return ("params",)


class _Comparison:
    """This holds the quantities that the metrics are made of. Each is computed when it is first needed."""

    def __init__(self, view: View, previous: Memory) -> None:
        self.view = view
        self.previous = previous
        self.grads = view.grads

    @cached_property
    def move(self) -> Tree:
        """This is x_t - x_{t-1}."""
        return tree.sub(self.view.params, self.previous.params)

    @cached_property
    def distance(self) -> Tensor:
        return tree.norm(self.move)

    @cached_property
    def delta(self) -> Tree:
        """This is Delta_t, the update before random scaling, or x_t - x_{t-1} if the optimizer records none."""
        recorded = tree.find(self.view.opt, "delta", None)
        return self.move if recorded is None else recorded

    @cached_property
    def random_scale(self) -> Tensor:
        """This is s_t, which is 1 without random scaling."""
        scalar: Tensor = tree.find(self.view.opt, "scalar", torch.ones_like(self.view.loss))
        return scalar

    @cached_property
    def loss_change(self) -> Tensor:
        # At the first step the points coincide, but a forward pass without a backward one may round another way.
        return torch.where(self.distance == 0, 0.0, self.view.loss - self.view.loss_at(self.previous.params))

    @cached_property
    def grad_change(self) -> Tree:
        return tree.sub(self.grads, self.view.grad_at(self.previous.params))


def _comparing_probe(
    measure: Callable[[_Comparison, Tree], tuple[Tree, Metrics]],
    init_totals: Callable[[Tree], Tree] = lambda params: {},
    keeps_grads: bool = False,
) -> Probe:
    """Return a probe that remembers every step, and calls `measure(comparison, totals)` at those that are due."""

    def init(params: Tree) -> Memory:
        grads = tree.zeros_like(params) if keeps_grads else {}
        return Memory(params, grads, init_totals(params))

    def update(state: Memory, view: View) -> tuple[Memory, Metrics]:
        totals = state.totals
        metrics: Metrics = {}
        if view.due:
            totals, metrics = measure(_Comparison(view, state), totals)
        grads = view.grads if keeps_grads else {}
        return Memory(view.params, grads, totals), metrics

    return Probe(init, update)


_LOSS = "f(x_t,z_t)"
_GRAD_DOT_MOVE = "smooth/<g_t, x_t-x_{t-1}>"
_GRAD_DOT_DELTA = "smooth/<g_t, Delta_t>"
_LOSS_CHANGE = "smooth/f(x_t,z_t)-f(x_{t-1},z_t)"
_SUMMED = (_GRAD_DOT_MOVE, _GRAD_DOT_DELTA, _LOSS_CHANGE)


def diagnostics() -> Probe:
    """Report the 14 metrics that test E[F(x + s Delta) - F(x)] = E<grad F(x + s Delta), Delta>.

    It costs one forward pass.
    """

    def init_totals(params: Tree) -> dict[str, Running]:
        return {name: running(params) for name in (_LOSS, *_SUMMED)}

    def measure(comparison: _Comparison, totals: dict[str, Running]) -> tuple[Tree, Metrics]:
        metrics = {
            _LOSS: comparison.view.loss,
            _GRAD_DOT_MOVE: tree.inner(comparison.grads, comparison.move),
            _GRAD_DOT_DELTA: tree.inner(comparison.grads, comparison.delta),
            _LOSS_CHANGE: comparison.loss_change,
            "norm/s_t": comparison.random_scale,
            "norm/|x_t-x_{t-1}|": comparison.distance,
            "norm/|Delta_t|": tree.norm(comparison.delta),
            "norm/|g_t|": tree.norm(comparison.grads),
        }
        # Both checks are zero if the parameters really moved by s Delta.
        s = comparison.random_scale
        metrics["sancheck/|Delta_t|"] = comparison.distance - s * metrics["norm/|Delta_t|"]
        metrics["sancheck/<g_t, Delta_t>"] = metrics[_GRAD_DOT_MOVE] - s * metrics[_GRAD_DOT_DELTA]

        totals = {name: so_far.add(metrics[name]) for name, so_far in totals.items()}
        for name in _SUMMED:
            metrics[f"{name}_sum"] = totals[name].total
        metrics[f"{_LOSS}_avg"] = totals[_LOSS].mean
        return totals, metrics

    return _comparing_probe(measure, init_totals)


def convexity(decay: float = 0.9) -> Probe:
    """Report the gap f(x_t) - f(y) - <grad f(x_t), x_t - y>, with y = x_{t-1}. It costs one forward pass.

    The gap is at most 0 if f is convex. The probe also reports its mean, and its exponential average with this `decay`.
    """

    def measure(comparison: _Comparison, totals: tuple[Running, Running]) -> tuple[Tree, Metrics]:
        has_not_moved = comparison.distance == 0
        gap = comparison.loss_change - tree.inner(comparison.grads, comparison.move)
        gap = torch.where(has_not_moved, torch.nan, gap)

        overall, recent = totals
        overall = overall.add(gap)
        recent = recent.add(gap, decay)
        metrics = {"convexity/gap": gap, "convexity/gap_avg": overall.mean, "convexity/gap_ema": recent.mean}
        return (overall, recent), metrics

    return _comparing_probe(measure, lambda params: (running(params), running(params)))


def smoothness() -> Probe:
    """Report |grad f(x_t) - grad f(y)| / |x_t - y|, with y = x_{t-1}, and its maximum so far. It costs one gradient."""

    def measure(comparison: _Comparison, largest: Tensor) -> tuple[Tree, Metrics]:
        ratio = tree.norm(comparison.grad_change) / comparison.distance
        largest = torch.maximum(largest, ratio.nan_to_num(nan=0.0, posinf=0.0))
        return largest, {"smoothness/ratio": ratio, "smoothness/ratio_max": largest}

    return _comparing_probe(measure, zero)


def cosines() -> Probe:
    """Report the cosines of g_t with g_{t-1} and with Delta_t. Both are 0 at the first step."""

    def measure(comparison: _Comparison, totals: Tree) -> tuple[Tree, Metrics]:
        metrics = {
            "cosine/(g_t, g_{t-1})": tree.cosine(comparison.grads, comparison.previous.grads),
            "cosine/(g_t, Delta_t)": tree.cosine(comparison.grads, comparison.delta),
        }
        return totals, metrics

    return _comparing_probe(measure, keeps_grads=True)


_BY_LEAF: dict[str, Callable[[_Comparison], Tree]] = {
    "|g_t|": lambda comparison: tree.norm_by_leaf(comparison.grads),
    "|Delta_t|": lambda comparison: tree.norm_by_leaf(comparison.delta),
    "|x_t-x_{t-1}|": lambda comparison: tree.norm_by_leaf(comparison.move),
    "|g_t-g(x_{t-1},z_t)|": lambda comparison: tree.norm_by_leaf(comparison.grad_change),
    "<g_t, Delta_t>": lambda comparison: tree.inner_by_leaf(comparison.grads, comparison.delta),
    "<g_t, x_t-x_{t-1}>": lambda comparison: tree.inner_by_leaf(comparison.grads, comparison.move),
    "<g_t, g_{t-1}>": lambda comparison: tree.inner_by_leaf(comparison.grads, comparison.previous.grads),
}


def by_layer(*quantities: str) -> Probe:
    """Report the other probes' norms and inner products for each leaf, as `by_layer/QUANTITY/LEAF`.

    `quantities` names those to report, and the default is all of them. They are `|g_t|`, `|Delta_t|`, `|x_t-x_{t-1}|`,
    `|g_t-g(x_{t-1},z_t)|`, `<g_t, Delta_t>`, `<g_t, x_t-x_{t-1}>` and `<g_t, g_{t-1}>`.
    """
    if unknown := set(quantities) - _BY_LEAF.keys():
        raise InputError(f"by_layer knows no quantity {min(unknown)!r}. There are: {'; '.join(_BY_LEAF)}.")
    chosen = quantities or tuple(_BY_LEAF)

    def measure(comparison: _Comparison, totals: Tree) -> tuple[Tree, Metrics]:
        by_quantity = {quantity: _BY_LEAF[quantity](comparison) for quantity in chosen}
        return totals, tree.named({"by_layer": by_quantity})

    return _comparing_probe(measure, keeps_grads="<g_t, g_{t-1}>" in chosen)
