"""This probe estimates the gradient noise scale (McCandlish et al., 2018)."""

import torch
from torch import Tensor

from functrain import tree
from functrain.errors import InputError
from functrain.probes._running import Running, running
from functrain.train import Probe, View
from functrain.train._state import Metrics
from functrain.tree import Tree


def gradient_noise(rows: int = 1, decay: float = 0.9) -> Probe:
    """Report tr(Sigma) / |G|^2, the batch size at which a gradient's noise equals its signal. It costs one gradient.

    G is the true gradient, and Sigma is the covariance of one example's gradient. The batch is cut into n pieces of
    `rows` examples, with weights w_i and mean gradients g_i. The whole batch has the weight W and the mean gradient g.

        S = sum w_i |g_i - g|^2 / (n - 1) / W    estimates the variance of g without bias
        |g|^2 - S                                estimates |G|^2

    The ratio at one step is very noisy, so `noise/scale_ema` divides exponential averages of the two estimates.
    `decay` is that of those averages.
    """

    def init(params: Tree) -> tuple[Running, Running]:
        return running(params), running(params)

    def update(state: tuple[Running, Running], view: View) -> tuple[Tree, Metrics]:
        if not view.due:
            return state, {}
        examples = len(tree.leaves(view.batch)[0])
        if examples <= rows:
            raise InputError(
                f"The gradient_noise probe needs more than {rows} in a batch, and this one has {examples}."
            )
        variance = _variance_of_mean_gradient(view, rows)
        trace = examples * variance
        signal = tree.inner(view.grads, view.grads) - variance

        running_trace, running_signal = state
        running_trace = running_trace.add(trace, decay)
        running_signal = running_signal.add(signal, decay)
        metrics = {
            "noise/trace": trace,
            "noise/signal": signal,
            "noise/scale": trace / signal,
            "noise/scale_ema": running_trace.mean / running_signal.mean,
        }
        return (running_trace, running_signal), metrics

    return Probe(init, update)


def _variance_of_mean_gradient(view: View, rows: int) -> Tensor:
    """Return S. A piece without any weight does not count."""
    deviations = []
    has_weight = []
    for grads, weight in view.grads_by_piece(rows):
        deviations.append(weight * tree.norm(tree.sub(grads, view.grads)) ** 2)
        has_weight.append(weight > 0)
    total_deviation = torch.stack(deviations).sum()
    piece_count = torch.stack(has_weight).sum()
    return total_deviation / (piece_count - 1) / view.weight
