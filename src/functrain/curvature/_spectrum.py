"""Eigenpairs, the trace and the spectral density of an `Operator`."""

import logging
import math
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from functrain import autodiff, random, tree
from functrain._runtime.heap import kept_heap
from functrain.autodiff._refusal import no_derivative, no_second_derivative
from functrain.curvature._lanczos import Sum, ritz_vector, tridiagonalized
from functrain.curvature._operators import Operator
from functrain.errors import InputError
from functrain.random import Key
from functrain.tree import Tree

log = logging.getLogger("functrain")


class Eigenpairs(NamedTuple):
    """What `top` returns."""

    values: Tensor
    """The largest first."""
    vectors: list[Tree]
    residuals: Tensor
    """|A v - value v| of each, apart from the earlier vectors. It bounds the value's error."""
    converged: Tensor

    def __repr__(self) -> str:
        return f"Eigenpairs(values={self.values}, residuals={self.residuals}, converged={self.converged})"


class Estimate(NamedTuple):
    """What `trace` returns."""

    value: Tensor
    error: Tensor
    """The standard error."""


class Density(NamedTuple):
    """The eigenvalues' distribution, as point masses: `weights` add up to 1."""

    nodes: Tensor
    weights: Tensor

    def at(self, points: Tensor, width: float | Tensor | None = None) -> Tensor:
        """Smoothed by a Gaussian of this `width`, by default a hundredth of the range."""
        width = (self.nodes.max() - self.nodes.min()) / 100 if width is None else width
        bumps = torch.exp(-(((points[..., None] - self.nodes) / width) ** 2) / 2)
        return (bumps * self.weights).sum(-1) / (width * math.sqrt(2 * math.pi))


def top(
    operator: Operator, k: int = 1, *, key: Key | int = 0, tolerance: float = 1e-3, iterations: int = 100
) -> Eigenpairs:
    """The `k` largest eigenvalues with their vectors, repeated ones too, by Lanczos with deflation.

    Each pair takes up to `iterations` steps, until its residual is within `tolerance` of its value, and a warning says
    if it is not. Under `grad` or `vmap` all steps run, and only `converged` can tell.

    The values have first derivatives. Their second derivatives, and any of the vectors or residuals, are refused.
    """
    if not 1 <= k <= tree.size(operator.like) or iterations < 1:
        raise InputError(
            f"k must be from 1 to {tree.size(operator.like):,} and iterations at least 1, not {k} and {iterations}."
        )
    vectors, values, residuals = list[Tree](), [], []

    def apart(vector: Sum) -> Tree:
        for other in vectors:
            vector.add(-tree.inner(other, vector.value), other)
        return vector.value

    def product(vector: Tree) -> Tree:
        return apart(Sum(tree.map(Tensor.detach, operator(vector))))

    def start(place: int) -> Tree:
        return apart(Sum(_drawn(operator, key, place)))

    with kept_heap(operator.like):
        for place in range(k):
            found = tridiagonalized(product, partial(start, place), iterations, 0.9 * tolerance)
            vectors.append(ritz_vector(product, partial(start, place), found.vectors[:, -1]))
            values.append(tree.inner(vectors[-1], image := operator(vectors[-1])))
            residuals.append(tree.norm(apart(Sum(tree.map(Tensor.detach, image)))))
            del image
    value, residual = torch.stack(values), torch.stack(residuals)
    floor = 100 * torch.finfo(value.dtype).eps * value.abs().max()
    converged = residual <= (tolerance * value.abs()).maximum(floor)
    if not autodiff.transforms_active() and not converged.all():
        worst = int((residual / value.abs()).nan_to_num(math.inf).argmax())
        log.warning(
            f"Lanczos has not converged within {iterations} iterations: eigenvalue {worst + 1} is "
            f"{value[worst]:.4g} +- {residual[worst]:.2g}. Give it more, or a larger tolerance."
        )
    if autodiff.transforms_active() or value.requires_grad:
        # The vectors were found without a graph. That is exact for the values' first derivatives, and for no other.
        zero = no_derivative(value, "The vectors and residuals of `curvature.top` have no derivatives here.")
        vectors, residual = tree.map(lambda leaf: leaf + zero.to(leaf.dtype), (vectors, residual))
        value = no_second_derivative(value, "The values of `curvature.top` have first derivatives only.")
    return Eigenpairs(value, vectors, residual, converged)


def trace(operator: Operator, samples: int = 32, *, key: Key | int = 0) -> Estimate:
    """Hutchinson's estimate: the mean of v' A v over `samples` vectors of random signs."""
    if samples < 2:
        raise InputError(f"A standard error needs at least 2 samples, not {samples}.")
    signs = (tree.map(torch.sign, _drawn(operator, key, place)) for place in range(samples))
    found = torch.stack([tree.inner(vector, operator(vector)) for vector in signs])
    return Estimate(found.mean(), found.std() / math.sqrt(samples))


def density(operator: Operator, samples: int = 4, *, key: Key | int = 0, iterations: int = 40) -> Density:
    """By stochastic Lanczos quadrature: each of `samples` vectors of random signs gives up to `iterations` nodes."""
    if samples < 1 or iterations < 1:
        raise InputError(f"samples and iterations must be at least 1, not {samples} and {iterations}.")

    def signs(place: int) -> Tree:
        return tree.map(torch.sign, _drawn(operator, key, place))

    found = [tridiagonalized(operator, partial(signs, place), iterations) for place in range(samples)]
    return Density(torch.cat([x.values for x in found]), torch.cat([x.vectors[0].square() for x in found]) / samples)


def _drawn(operator: Operator, key: Key | int, place: int) -> Tree:
    return operator.mask(tree.normal_like(random.fold_in(random.key(key), place), operator.like))
