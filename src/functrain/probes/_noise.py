"""The gradient noise scale (McCandlish et al., 2018)."""

import torch

from functrain import tree
from functrain.errors import InputError
from functrain.probes._running import Running, running
from functrain.train import Probe, View
from functrain.train._state import Metrics
from functrain.tree import Tree


def gradient_noise(rows: int = 1, decay: float = 0.9) -> Probe:
    """tr(Sigma) / |G|^2, in examples: the batch size at which noise and signal are equal. Costs one gradient.

    The batch is cut into pieces of `rows` examples. With weights w_i and mean gradients g_i of the n pieces, and W and
    g of the whole, S = sum w_i |g_i - g|^2 / (n - 1) / W estimates the variance of g without bias, and |g|^2 - S
    estimates |G|^2. Their ratio at one step is very noisy, so `noise/scale_ema` divides exponential averages of the
    two. Their rate is `decay`.
    """

    def update(state: tuple[Running, Running], view: View) -> tuple[Tree, Metrics]:
        if not view.due:
            return state, {}
        examples = len(tree.leaves(view.batch)[0])
        if examples <= rows:
            raise InputError(
                f"The gradient_noise probe needs more than {rows} in a batch, and this one has {examples}."
            )
        pieces = [(w * tree.norm(tree.sub(g, view.grads)) ** 2, w > 0) for g, w in view.grads_by_piece(rows)]
        spread, count = (torch.stack(column).sum() for column in zip(*pieces, strict=True))
        variance = spread / (count - 1) / view.weight
        trace, signal = examples * variance, tree.inner(view.grads, view.grads) - variance
        state = state[0].add(trace, decay), state[1].add(signal, decay)
        return state, {
            "noise/trace": trace,
            "noise/signal": signal,
            "noise/scale": trace / signal,
            "noise/scale_ema": state[0].mean / state[1].mean,
        }

    return Probe(lambda params: (running(params), running(params)), update)
