"""The Lanczos recurrence. It keeps three vectors and no basis, so a Ritz vector takes a second pass."""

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
"""Makes the first vector, so that nobody holds on to it."""


class Tridiagonal(NamedTuple):
    values: Tensor
    """The Ritz values, rising. They are NaN if a product was not finite."""
    vectors: Tensor
    """In the Lanczos basis, as columns."""


class Sum:
    """A tree that is replaced a leaf at a time, so that two copies of it are never whole."""

    def __init__(self, first: Tree) -> None:
        self._leaves, self._structure = optree.tree_flatten(first)

    @property
    def value(self) -> Tree:
        return self._structure.unflatten(self._leaves)

    def add(self, a: Tensor, x: Tree) -> None:
        for place, leaf in enumerate(self._structure.flatten_up_to(x)):
            self._leaves[place] = torch.addcmul(self._leaves[place], leaf, a.to(leaf.dtype))

    def normalize(self) -> Tensor:
        """Scale it to unit length, and return the length that it had."""
        length = tree.norm(self._leaves)
        factor = 1 / torch.where(length == 0, 1.0, length)
        for place, leaf in enumerate(self._leaves):
            self._leaves[place] = leaf * factor.to(leaf.dtype)
        return length


def tridiagonalized(product: Product, start: Start, iterations: int, tolerance: float | None = None) -> Tridiagonal:
    """After `iterations` products, or fewer once the top Ritz pair's residual is within `tolerance` of its value."""
    diagonal, beside, done = list[Tensor](), list[Tensor](), torch.tensor(False)
    for alpha, beta in islice(_recurrence(product, start, lambda vector: None), iterations):
        # Under a transform it cannot stop. Repeating the first entry, apart from the others, adds no new extreme.
        diagonal.append(torch.where(done, diagonal[0], alpha) if diagonal else alpha)
        done = done | (beta == 0)
        if tolerance is not None:
            values, vectors = _solved(diagonal, beside)
            floor = torch.finfo(beta.dtype).eps * 10 * values.abs().max()
            done = done | ~(beta * vectors[-1, -1].abs() > (tolerance * values[-1].abs()).maximum(floor))
            if not autodiff.transforms_active() and done:
                break
        beside.append(torch.where(done, 0, beta))
    return _solved(diagonal, beside[: len(diagonal) - 1])


def ritz_vector(product: Product, start: Start, coefficients: Tensor) -> Tree:
    """The sum of the Lanczos vectors with these coefficients, at unit length."""
    sums, weights = list[Sum](), iter(coefficients)

    def add(vector: Tree) -> None:
        if sums:
            sums[0].add(next(weights), vector)
        else:
            sums.append(Sum(tree.scale(next(weights), vector)))

    for _ in islice(_recurrence(product, start, add, len(coefficients)), len(coefficients)):
        pass
    sums[0].normalize()
    return sums[0].value


def _recurrence(
    product: Product, start: Start, visit: Callable[[Tree], None], last: int = 0
) -> Iterator[tuple[Tensor, Tensor]]:
    """T's diagonal entries, each with the one beside it. It ends at the `last` vector, before its product."""
    image, previous = Sum(start()), None
    beta = image.normalize()
    for count in range(1, tree.size(image.value) + 1):
        visit(vector := image.value)
        if count == last:
            return
        image = Sum(product(vector))
        if previous is not None:
            image.add(-beta, previous)
        previous, alpha = vector, tree.inner(image.value, vector)
        image.add(-alpha, vector)
        beta = image.normalize()
        yield alpha, beta


def _solved(diagonal: list[Tensor], beside: list[Tensor]) -> Tridiagonal:
    lower = torch.diag_embed(torch.stack(diagonal))
    lower = lower + torch.diag_embed(torch.stack(beside), -1) if beside else lower
    values, vectors = torch.linalg.eigh(lower.nan_to_num(0.0, 0.0, 0.0))
    return Tridiagonal(torch.where(lower.isfinite().all(), values, torch.nan), vectors)
