"""These probes measure the sharpness, which is the Hessian's largest eigenvalue, and the whole spectrum."""

from functools import partial

import torch
from torch import Tensor

from functrain import curvature, random, tree
from functrain.curvature._lanczos import tridiagonalized
from functrain.errors import InputError
from functrain.optim._moments import adam_denominator
from functrain.probes._basic import probe
from functrain.train import Probe, View
from functrain.train._state import Metrics
from functrain.tree import Scalar


def sharpness(iterations: int = 20) -> Probe:
    """Report the largest eigenvalue of this batch's Hessian H. It costs `iterations` Hessian-vector products."""

    def measure(view: View) -> Metrics:
        return {"sharpness": _largest_eigenvalue(curvature.of_view(view), view, iterations)}

    return probe(measure)


def adam_sharpness(iterations: int = 20, *, b2: Scalar = 0.999, eps: Scalar = 1e-8) -> Probe:
    """Report the largest eigenvalue of H / (sqrt(v_hat) + eps), with Adam's second moment v as step t - 1 left it.

    `b2` and `eps` must be the optimizer's.
    """

    def measure(view: View) -> Metrics:
        nu = tree.find(view.opt, "nu", None)
        if nu is None:
            raise InputError("The adam_sharpness probe needs Adam's second moment. Use AdamW, or the sharpness probe.")
        denominators = tree.named(adam_denominator(nu, tree.find(view.opt, "updates"), b2, eps))

        def denominator_of(name: str, leaf: Tensor) -> Tensor:
            # Under `partition`, another optimizer's leaves have none. An infinite denominator leaves them out.
            return denominators.get(name, torch.full_like(leaf, torch.inf))

        preconditioned = curvature.of_view(view).preconditioned(tree.map_named(denominator_of, view.params))
        return {"adam_sharpness": _largest_eigenvalue(preconditioned, view, iterations)}

    return probe(measure)


def spectrum(iterations: int = 40, samples: int = 1) -> Probe:
    """Report the `curvature.density` of this batch's Hessian, as `spectrum/nodes` and `spectrum/weights`.

    A run's report plots it.
    """

    def measure(view: View) -> Metrics:
        key = random.fold_in(view.key, "spectrum")
        nodes, weights = curvature.density(curvature.of_view(view), samples, key=key, iterations=iterations)
        return {"spectrum/nodes": nodes, "spectrum/weights": weights}

    return probe(measure)


def _largest_eigenvalue(operator: curvature.Operator, view: View, iterations: int) -> Tensor:
    """Return the operator's largest eigenvalue, by Lanczos.

    Unlike power iteration, Lanczos finds it even when a negative eigenvalue is larger in magnitude.
    """
    start = partial(tree.normal_like, random.fold_in(view.key, "sharpness"), view.params)
    return tridiagonalized(operator, start, iterations).values[-1]
