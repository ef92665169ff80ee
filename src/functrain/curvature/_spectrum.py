"""These functions estimate the eigenpairs, the trace and the spectral density of an `Operator`."""

import logging
import math
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from functrain import autodiff, random, tree
from functrain._runtime.heap import kept_heap
from functrain.autodiff._refusal import no_derivative, no_second_derivative
from functrain.curvature._lanczos import Accumulator, ritz_vector, tridiagonalized
from functrain.curvature._operators import Operator
from functrain.errors import InputError
from functrain.random import Key
from functrain.tree import Tree

log = logging.getLogger("functrain")


class Eigenpairs(NamedTuple):
    """`top` returns this. Each field has one entry for each eigenpair."""

    values: Tensor
    """The largest value comes first."""
    vectors: list[Tree]
    residuals: Tensor
    """A residual is |A v - value v|, without its part along the earlier vectors. It bounds the value's error."""
    converged: Tensor

    def __repr__(self) -> str:
        return f"Eigenpairs(values={self.values}, residuals={self.residuals}, converged={self.converged})"


class Estimate(NamedTuple):
    """`trace` returns this."""

    value: Tensor
    error: Tensor
    """This is the standard error."""


class Density(NamedTuple):
    """A density is the eigenvalues' distribution, as point masses at `nodes` whose `weights` add up to 1."""

    nodes: Tensor
    weights: Tensor

    def at(self, points: Tensor, width: float | Tensor | None = None) -> Tensor:
        """Return the density at `points`, smoothed by a Gaussian. Its `width` defaults to a hundredth of the range."""
        if width is None:
            width = (self.nodes.max() - self.nodes.min()) / 100
        bumps = torch.exp(-(((points[..., None] - self.nodes) / width) ** 2) / 2)
        return (bumps * self.weights).sum(-1) / (width * math.sqrt(2 * math.pi))


def top(
    operator: Operator, k: int = 1, *, key: Key | int = 0, tolerance: float = 1e-3, iterations: int = 100
) -> Eigenpairs:
    """Find the `k` largest eigenvalues with their vectors, repeated ones too, by Lanczos with deflation.

    Each pair takes up to `iterations` steps, and stops once its residual is at most `tolerance` times its eigenvalue. A
    warning is logged if a pair does not converge. Under `grad` or `vmap` all steps run and there is no warning, so
    check the result's `converged`.

    The eigenvalues have first derivatives. Their second derivatives are refused, and so is any derivative of the
    vectors or the residuals.
    """
    dimension = tree.size(operator.like)
    if not 1 <= k <= dimension or iterations < 1:
        raise InputError(f"k must be from 1 to {dimension:,} and iterations at least 1, not {k} and {iterations}.")

    vectors: list[Tree] = []
    values = []
    residuals = []
    with kept_heap(operator.like):
        for _ in range(k):
            value, vector, residual = _next_eigenpair(operator, vectors, key, tolerance, iterations)
            values.append(value)
            vectors.append(vector)
            residuals.append(residual)

    pairs = _with_convergence(torch.stack(values), vectors, torch.stack(residuals), tolerance)
    if not autodiff.transforms_active() and not pairs.converged.all():
        _warn_of_worst_pair(pairs, iterations)
    if autodiff.transforms_active() or pairs.values.requires_grad:
        pairs = _with_wrong_derivatives_refused(pairs)
    return pairs


def _next_eigenpair(
    operator: Operator, earlier: list[Tree], key: Key | int, tolerance: float, iterations: int
) -> tuple[Tensor, Tree, Tensor]:
    """Return the value, vector and residual of the top eigenpair that is orthogonal to the `earlier` vectors."""

    def start() -> Tree:
        return _orthogonal_to(earlier, Accumulator(_random_vector(operator, key, len(earlier))))

    def deflated_product(vector: Tree) -> Tree:
        return _orthogonal_to(earlier, Accumulator(tree.map(Tensor.detach, operator(vector))))

    # The recurrence only estimates the residual, so it goes a little below the tolerance.
    ritz = tridiagonalized(deflated_product, start, iterations, 0.9 * tolerance)
    vector = ritz_vector(deflated_product, start, ritz.vectors[:, -1])
    product = operator(vector)
    value = tree.inner(vector, product)
    residual = _orthogonal_to([*earlier, vector], Accumulator(tree.map(Tensor.detach, product)))
    return value, vector, tree.norm(residual)


def _orthogonal_to(unit_vectors: list[Tree], vector: Accumulator) -> Tree:
    for unit_vector in unit_vectors:
        vector.add(-tree.inner(unit_vector, vector.value), unit_vector)
    return vector.value


def _with_convergence(values: Tensor, vectors: list[Tree], residuals: Tensor, tolerance: float) -> Eigenpairs:
    rounding_error = 100 * torch.finfo(values.dtype).eps * values.abs().max()
    converged = residuals <= (tolerance * values.abs()).maximum(rounding_error)
    return Eigenpairs(values, vectors, residuals, converged)


def _warn_of_worst_pair(pairs: Eigenpairs, iterations: int) -> None:
    relative_residuals = (pairs.residuals / pairs.values.abs()).nan_to_num(math.inf)
    worst = int(relative_residuals.argmax())
    log.warning(
        f"Lanczos has not converged within {iterations} iterations: eigenvalue {worst + 1} is "
        f"{pairs.values[worst]:.4g} +- {pairs.residuals[worst]:.2g}. Give it more, or a larger tolerance."
    )


def _with_wrong_derivatives_refused(pairs: Eigenpairs) -> Eigenpairs:
    """Refuse all but the values' first derivatives. Only those are exact, since the vectors have no graph."""
    zero = no_derivative(pairs.values, "The vectors and residuals of `curvature.top` have no derivatives here.")
    vectors, residuals = tree.map(lambda leaf: leaf + zero.to(leaf.dtype), (pairs.vectors, pairs.residuals))
    values = no_second_derivative(pairs.values, "The values of `curvature.top` have first derivatives only.")
    return Eigenpairs(values, vectors, residuals, pairs.converged)


def trace(operator: Operator, samples: int = 32, *, key: Key | int = 0) -> Estimate:
    """Return Hutchinson's estimate of the trace: the mean of v' A v over `samples` vectors of random signs."""
    if samples < 2:
        raise InputError(f"A standard error needs at least 2 samples, not {samples}.")

    def estimate_from(index: int) -> Tensor:
        signs = _random_signs(operator, key, index)
        return tree.inner(signs, operator(signs))

    estimates = torch.stack([estimate_from(index) for index in range(samples)])
    return Estimate(estimates.mean(), estimates.std() / math.sqrt(samples))


def density(operator: Operator, samples: int = 4, *, key: Key | int = 0, iterations: int = 40) -> Density:
    """Estimate the eigenvalues' distribution by stochastic Lanczos quadrature.

    Each of `samples` vectors of random signs gives up to `iterations` nodes.
    """
    if samples < 1 or iterations < 1:
        raise InputError(f"samples and iterations must be at least 1, not {samples} and {iterations}.")
    runs = [
        tridiagonalized(operator, partial(_random_signs, operator, key, index), iterations) for index in range(samples)
    ]
    nodes = torch.cat([run.values for run in runs])
    # A node's weight is the square of the first entry of its eigenvector.
    weights = torch.cat([run.vectors[0].square() for run in runs])
    return Density(nodes, weights / samples)


def _random_vector(operator: Operator, key: Key | int, index: int) -> Tree:
    vector_key = random.fold_in(random.key(key), index)
    return operator.mask(tree.normal_like(vector_key, operator.like))


def _random_signs(operator: Operator, key: Key | int, index: int) -> Tree:
    return tree.map(torch.sign, _random_vector(operator, key, index))
