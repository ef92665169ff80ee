"""The Lanczos recurrence projects a symmetric operator onto a small tridiagonal matrix T.

T's eigenvalues, the Ritz values, approximate the operator's. The recurrence keeps three vectors and no basis, so
building an eigenvector takes a second pass.
"""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import NamedTuple

import optree
import torch
from torch import Tensor

from functrain import autodiff, tree
from functrain.tree import Tree

Product = Callable[[Tree], Tree]
Start = Callable[[], Tree]
"""This function makes the first vector. Passing the vector itself would keep it in memory throughout."""


class Tridiagonal(NamedTuple):
    """This is the eigendecomposition of T."""

    values: Tensor
    """The Ritz values are in rising order. They are NaN if a product was not finite."""
    vectors: Tensor
    """Each column is an eigenvector, in the basis of the Lanczos vectors."""


class Accumulator:
    """An `Accumulator` holds a tree that is updated one leaf at a time, so that memory never holds two copies of it."""

    def __init__(self, first: Tree) -> None:
        self._leaves, self._structure = optree.tree_flatten(first)

    @property
    def value(self) -> Tree:
        return self._structure.unflatten(self._leaves)

    def add(self, factor: Tensor, other: Tree) -> None:
        """Add `factor` times the tree `other`."""
        for index, leaf in enumerate(self._structure.flatten_up_to(other)):
            self._leaves[index] = torch.addcmul(self._leaves[index], leaf, factor.to(leaf.dtype))

    def normalize(self) -> Tensor:
        """Scale the tree to unit length, and return the length that it had."""
        length = tree.norm(self._leaves)
        factor = 1 / torch.where(length == 0, 1.0, length)
        for index, leaf in enumerate(self._leaves):
            self._leaves[index] = leaf * factor.to(leaf.dtype)
        return length


def tridiagonalized(product: Product, start: Start, iterations: int, tolerance: float | None = None) -> Tridiagonal:
    """Run the recurrence for `iterations` products, and return the eigendecomposition of T.

    With a `tolerance`, it stops as soon as the top Ritz pair's residual is within that share of its value.
    """
    diagonal: list[Tensor] = []
    off_diagonal: list[Tensor] = []
    done = torch.tensor(False)
    for alpha, beta in islice(_recurrence(product, start), iterations):
        # Under a `torch.func` transform, the loop cannot stop early once it has converged. The remaining iterations
        # then repeat the first diagonal entry with off-diagonal zeros, which adds no new extreme eigenvalue.
        diagonal.append(torch.where(done, diagonal[0], alpha) if diagonal else alpha)
        done = done | (beta == 0)
        if tolerance is not None:
            done = done | _has_converged(_decomposed(diagonal, off_diagonal), beta, tolerance)
            if not autodiff.transforms_active() and done:
                break
        off_diagonal.append(torch.where(done, 0, beta))
    return _decomposed(diagonal, off_diagonal[: len(diagonal) - 1])


def _has_converged(ritz: Tridiagonal, beta: Tensor, tolerance: float) -> Tensor:
    """Return whether the top Ritz pair is accurate enough. A NaN counts too, since more products would not help."""
    rounding_error = torch.finfo(beta.dtype).eps * 10 * ritz.values.abs().max()
    residual = beta * ritz.vectors[-1, -1].abs()
    allowed = (tolerance * ritz.values[-1].abs()).maximum(rounding_error)
    return ~(residual > allowed)


def ritz_vector(product: Product, start: Start, coefficients: Tensor) -> Tree:
    """Run the recurrence again, and return the sum of its vectors with these coefficients, at unit length."""
    remaining_coefficients = iter(coefficients)
    total: Accumulator | None = None

    def add_to_total(vector: Tree) -> None:
        nonlocal total
        coefficient = next(remaining_coefficients)
        if total is None:
            total = Accumulator(tree.scale(coefficient, vector))
        else:
            total.add(coefficient, vector)

    for _ in _recurrence(product, start, visit=add_to_total, vector_count=len(coefficients)):
        pass
    assert total is not None
    total.normalize()
    return total.value


def _recurrence(
    product: Product, start: Start, visit: Callable[[Tree], None] | None = None, vector_count: int | None = None
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield `(alpha, beta)` for each Lanczos vector: T's diagonal entry, and the entry beside it.

    `visit` is called with each vector. With a `vector_count`, the recurrence ends at that vector, before its product.
    """
    upcoming = Accumulator(start())
    previous = None
    beta = upcoming.normalize()
    dimension = tree.size(upcoming.value)
    for count in range(1, dimension + 1):
        vector = upcoming.value
        if visit is not None:
            visit(vector)
        if count == vector_count:
            return

        # The next vector is this one's product, made orthogonal to the last two vectors.
        upcoming = Accumulator(product(vector))
        if previous is not None:
            upcoming.add(-beta, previous)
        alpha = tree.inner(upcoming.value, vector)
        previous = vector
        upcoming.add(-alpha, vector)
        beta = upcoming.normalize()
        yield alpha, beta


def _decomposed(diagonal: list[Tensor], off_diagonal: list[Tensor]) -> Tridiagonal:
    # `eigh` reads only the lower triangle, and may raise on entries that are not finite.
    lower = torch.diag_embed(torch.stack(diagonal))
    if off_diagonal:
        lower = lower + torch.diag_embed(torch.stack(off_diagonal), -1)
    values, vectors = torch.linalg.eigh(lower.nan_to_num(0.0, 0.0, 0.0))
    return Tridiagonal(torch.where(lower.isfinite().all(), values, torch.nan), vectors)
