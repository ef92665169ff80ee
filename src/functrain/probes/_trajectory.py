"""Probes that compare step t with step t - 1. Both points share one batch and one dropout key."""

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
    params: Tree
    """x_{t-1}. Rebuilt from s Delta instead, it would make the two sanity checks unable to fail."""
    grads: Tree
    """g_{t-1}, for the probes that need it."""
    totals: Tree

    @staticmethod
    def points() -> tuple[str, ...]:
        """An edit moves x_{t-1} along with x_t, so that their difference stays the optimizer's move."""
        return ("params",)


class _Pair:
    """The trees that the metrics are made of, each computed when first needed."""

    def __init__(self, view: View, before: Memory) -> None:
        self.view, self.before, self.g = view, before, view.grads

    @cached_property
    def move(self) -> Tree:
        return tree.sub(self.view.params, self.before.params)

    @cached_property
    def distance(self) -> Tensor:
        return tree.norm(self.move)

    @cached_property
    def delta(self) -> Tree:
        """The unscaled update. If the optimizer keeps none, then nothing scaled it, and it is the move."""
        recorded = tree.find(self.view.opt, "delta", None)
        return self.move if recorded is None else recorded

    @cached_property
    def s(self) -> Tensor:
        scalar: Tensor = tree.find(self.view.opt, "scalar", torch.ones_like(self.view.loss))
        return scalar

    @cached_property
    def loss_change(self) -> Tensor:
        # At the first step the points coincide, but a forward pass without a backward one may round another way.
        return torch.where(self.distance == 0, 0.0, self.view.loss - self.view.loss_at(self.before.params))

    @cached_property
    def grad_change(self) -> Tree:
        return tree.sub(self.g, self.view.grad_at(self.before.params))


def _pair_probe(
    measure: Callable[[_Pair, Tree], tuple[Tree, Metrics]],
    totals: Callable[[Tree], Tree] = lambda params: {},
    keeps_grads: bool = False,
) -> Probe:
    def init(params: Tree) -> Memory:
        return Memory(params, tree.zeros_like(params) if keeps_grads else {}, totals(params))

    def update(state: Memory, view: View) -> tuple[Memory, Metrics]:
        new_totals, metrics = measure(_Pair(view, state), state.totals) if view.due else (state.totals, {})
        return Memory(view.params, view.grads if keeps_grads else {}, new_totals), metrics

    return Probe(init, update)


_LOSS = "f(x_t,z_t)"
_SUMMED = ("smooth/<g_t, x_t-x_{t-1}>", "smooth/<g_t, Delta_t>", "smooth/f(x_t,z_t)-f(x_{t-1},z_t)")


def diagnostics() -> Probe:
    """The 14 metrics that test E[F(x + s Delta) - F(x)] = E<grad F(x + s Delta), Delta>. Costs one forward pass."""

    def measure(p: _Pair, totals: dict[str, Running]) -> tuple[Tree, Metrics]:
        m = {
            "f(x_t,z_t)": p.view.loss,
            "smooth/<g_t, x_t-x_{t-1}>": tree.inner(p.g, p.move),
            "smooth/<g_t, Delta_t>": tree.inner(p.g, p.delta),
            "smooth/f(x_t,z_t)-f(x_{t-1},z_t)": p.loss_change,
            "norm/s_t": p.s,
            "norm/|x_t-x_{t-1}|": p.distance,
            "norm/|Delta_t|": tree.norm(p.delta),
            "norm/|g_t|": tree.norm(p.g),
        }
        m["sancheck/|Delta_t|"] = m["norm/|x_t-x_{t-1}|"] - p.s * m["norm/|Delta_t|"]
        m["sancheck/<g_t, Delta_t>"] = m["smooth/<g_t, x_t-x_{t-1}>"] - p.s * m["smooth/<g_t, Delta_t>"]
        totals = {name: so_far.add(m[name]) for name, so_far in totals.items()}
        return totals, m | {f"{name}_sum": totals[name].total for name in _SUMMED} | {
            f"{_LOSS}_avg": totals[_LOSS].mean
        }

    return _pair_probe(measure, lambda params: {name: running(params) for name in (_LOSS, *_SUMMED)})


def convexity(decay: float = 0.9) -> Probe:
    """f(x_t) - f(y) - <grad f(x_t), x_t - y> with y = x_{t-1}: at most 0 if f is convex. Costs one forward pass.

    `decay` is that of its exponential average.
    """

    def measure(p: _Pair, totals: tuple[Running, Running]) -> tuple[Tree, Metrics]:
        gap = torch.where(p.distance == 0, torch.nan, p.loss_change - tree.inner(p.g, p.move))
        mean, recent = totals[0].add(gap), totals[1].add(gap, decay)
        return (mean, recent), {"convexity/gap": gap, "convexity/gap_avg": mean.mean, "convexity/gap_ema": recent.mean}

    return _pair_probe(measure, lambda params: (running(params), running(params)))


def smoothness() -> Probe:
    """|grad f(x_t) - grad f(y)| / |x_t - y| with y = x_{t-1}, and its running maximum. Costs one gradient."""

    def measure(p: _Pair, largest: Tensor) -> tuple[Tree, Metrics]:
        ratio = tree.norm(p.grad_change) / p.distance
        largest = torch.maximum(largest, ratio.nan_to_num(0.0, 0.0))
        return largest, {"smoothness/ratio": ratio, "smoothness/ratio_max": largest}

    return _pair_probe(measure, zero)


def cosines() -> Probe:
    """The cosines of g_t with g_{t-1} and with Delta_t; 0 at the first step."""

    def measure(p: _Pair, totals: Tree) -> tuple[Tree, Metrics]:
        return totals, {
            "cosine/(g_t, g_{t-1})": tree.cosine(p.g, p.before.grads),
            "cosine/(g_t, Delta_t)": tree.cosine(p.g, p.delta),
        }

    return _pair_probe(measure, keeps_grads=True)


_BY_LEAF: dict[str, Callable[[_Pair], Tree]] = {
    "|g_t|": lambda p: tree.norm_by_leaf(p.g),
    "|Delta_t|": lambda p: tree.norm_by_leaf(p.delta),
    "|x_t-x_{t-1}|": lambda p: tree.norm_by_leaf(p.move),
    "|g_t-g(x_{t-1},z_t)|": lambda p: tree.norm_by_leaf(p.grad_change),
    "<g_t, Delta_t>": lambda p: tree.inner_by_leaf(p.g, p.delta),
    "<g_t, x_t-x_{t-1}>": lambda p: tree.inner_by_leaf(p.g, p.move),
    "<g_t, g_{t-1}>": lambda p: tree.inner_by_leaf(p.g, p.before.grads),
}


def by_layer(*quantities: str) -> Probe:
    """The other probes' norms and inner products for each leaf, as `by_layer/QUANTITY/LEAF`; all of them by default.

    `quantities` are the names of those to log. They are `|g_t|`, `|Delta_t|`, `|x_t-x_{t-1}|`, `|g_t-g(x_{t-1},z_t)|`,
    `<g_t, Delta_t>`, `<g_t, x_t-x_{t-1}>` and `<g_t, g_{t-1}>`.
    """
    if unknown := set(quantities) - _BY_LEAF.keys():
        raise InputError(f"by_layer knows no quantity {min(unknown)!r}. There are: {'; '.join(_BY_LEAF)}.")
    chosen = quantities or tuple(_BY_LEAF)

    def measure(p: _Pair, totals: Tree) -> tuple[Tree, Metrics]:
        return totals, tree.named({"by_layer": {quantity: _BY_LEAF[quantity](p) for quantity in chosen}})

    return _pair_probe(measure, keeps_grads="<g_t, g_{t-1}>" in chosen)
