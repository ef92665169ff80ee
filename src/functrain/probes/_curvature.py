"""Sharpness, which is the top eigenvalue of the Hessian, and the whole spectrum."""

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
    """The largest eigenvalue of this batch's Hessian H. Costs `iterations` Hessian-vector products."""
    return probe(lambda view: {"sharpness": _largest(curvature.of_view(view), view, iterations)})


def adam_sharpness(iterations: int = 20, *, b2: Scalar = 0.999, eps: Scalar = 1e-8) -> Probe:
    """The largest eigenvalue of H / (sqrt(v_hat) + eps), with v as step t - 1 left it. Give Adam's `b2` and `eps`."""

    def measure(view: View) -> Metrics:
        nu = tree.find(view.opt, "nu", None)
        if nu is None:
            raise InputError("The adam_sharpness probe needs Adam's second moment. Use AdamW, or the sharpness probe.")
        scales = tree.named(adam_denominator(nu, tree.find(view.opt, "updates"), b2, eps))
        # Under `partition`, the leaves of another optimizer are left out.
        whole = tree.map_named(lambda name, x: scales.get(name, torch.full_like(x, torch.inf)), view.params)
        return {"adam_sharpness": _largest(curvature.of_view(view).preconditioned(whole), view, iterations)}

    return probe(measure)


def spectrum(iterations: int = 40, samples: int = 1) -> Probe:
    """The `curvature.density` of this batch's Hessian, as `spectrum/nodes` and `spectrum/weights`. Reports plot it."""

    def measure(view: View) -> Metrics:
        key = random.fold_in(view.key, "spectrum")
        nodes, weights = curvature.density(curvature.of_view(view), samples, key=key, iterations=iterations)
        return {"spectrum/nodes": nodes, "spectrum/weights": weights}

    return probe(measure)


def _largest(operator: curvature.Operator, view: View, iterations: int) -> Tensor:
    """Unlike power iteration, Lanczos finds the largest eigenvalue even when a negative one is larger in size."""
    start = partial(tree.normal_like, random.fold_in(view.key, "sharpness"), view.params)
    return tridiagonalized(operator, start, iterations).values[-1]
