"""The one least-squares solver. It finds the W that minimizes `|Y - X @ W.T|^2 + lambda |W - W_old|^2`.

X holds the inputs and Y the target outputs. The solver needs only `H = X.T @ X` and `C = Y.T @ X`.

In the code, H is `gram`, C is `cross` and lambda is `damping`. A `ridge` is lambda as a share of H's diagonal.

A refit can overfit its calibration text, and the ridge limits that. Unless a ridge is given, each matrix is fitted with
several ridges on the windows that are not held out, and gets the ridge with the least held-out error.
"""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from functrain import random
from functrain._runtime.kernels import matmul
from functrain.passes._statistics import Statistics

RIDGE = 0.01
"""This is the usual ridge, as in SparseGPT and GPTQ."""

_RIDGES = [10 ** (half / 2) for half in range(-6, 5)]  # the candidates, as shares of H's median diagonal entry
_CONJUGATE_STEPS = 30
_SAMPLED_ROWS = 24
_SKETCHED_ROWS = 128
_ROWS_AT_ONCE = 2048


class Hessian(NamedTuple):
    damping: Tensor
    """This is lambda."""
    factor: Tensor
    """This is U, the upper Cholesky factor of the inverse of H + lambda I."""


class _Split(NamedTuple):
    """These are H and C on the windows that a trial is fitted to, and on the held-out ones that judge it."""

    gram: Tensor
    cross: Tensor
    held_gram: Tensor
    held_cross: Tensor


def factored(gram: Tensor, ridge: float = RIDGE, unit: float | None = None) -> Hessian:
    """Factor H with lambda = `ridge` x `unit`. The unit is by default the mean of H's diagonal."""
    if unit is None:
        unit = float(gram.diagonal().div(len(gram)).sum())  # dividing first keeps the sum from overflowing
    # Reversing both axes gives `H = R @ R.T` with R upper, so that U is R's inverse, with no second factorization.
    lower, damping = _cholesky(gram.flip(0, 1), ridge, unit, gram.dtype)
    upper = lower.flip(0, 1)
    inverse = lower.zero_().fill_diagonal_(1)
    torch.linalg.solve_triangular(upper, inverse, upper=True, out=inverse)
    return Hessian(damping, inverse.contiguous())


def _cholesky(gram: Tensor, ridge: float, unit: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Return L with `L @ L.T = H + lambda I`, and lambda, which grows tenfold until the factorization succeeds.

    It makes only one copy of H, since that is most of a wide model's memory.
    """
    lower = gram.new_empty(gram.shape, dtype=dtype).T  # LAPACK works in place only on a column-major matrix
    damping = max(ridge, 1e-12) * lower.new_tensor(unit) if unit > 0 else lower.new_ones(())
    damping = damping.clamp(min=torch.finfo(dtype).tiny)
    failed = gram.new_empty((), dtype=torch.int32)
    while True:
        lower.copy_(gram.T).diagonal().add_(damping)
        torch.linalg.cholesky_ex(lower, out=(lower, failed))
        if not failed:
            return lower, damping
        damping = 10 * damping  # H was summed in fp32, and beside a huge channel its rounding can outweigh lambda


def _times_inverse(rows: Tensor, lower: Tensor) -> Tensor:
    """Return `rows @ inverse(L @ L.T)`, where L is `lower`. This avoids `cholesky_solve`, which would copy L."""
    halfway = torch.linalg.solve_triangular(lower.T, rows, upper=True, left=False)
    product: Tensor = torch.linalg.solve_triangular(lower, halfway, upper=False, left=False)
    return product


def solved(hessian: Hessian, cross: Tensor, old: Tensor) -> Tensor:
    """Return the best dense weights, (C + lambda W_old)(H + lambda I)^-1."""
    return matmul(matmul(cross + hessian.damping * old, hessian.factor.T), hessian.factor)


def refitted(statistics: Statistics, old: Tensor, heights: Sequence[int], ridge: float | None) -> tuple[Tensor, Tensor]:
    """Return the best dense weights for stacked matrices of these `heights`, and each row's lambda."""
    gram, cross = _gram_and_cross(statistics)
    ridges = _dense_ridges(statistics, old, heights) if ridge is None else [ridge] * len(heights)
    weight = old.clone()
    matrices = list(zip(ridges, weight.split(list(heights)), cross.split(list(heights)), strict=True))
    # Matrices with the same ridge share a factorization. An infinite ridge keeps the old weights.
    for shared_ridge in set(ridges) - {math.inf}:
        lower, damping = _cholesky(gram, shared_ridge, statistics.typical, torch.float64)
        for matrix_ridge, matrix, matrix_cross in matrices:
            if matrix_ridge != shared_ridge:
                continue
            for rows, rows_cross in zip(matrix.split(_ROWS_AT_ONCE), matrix_cross.split(_ROWS_AT_ONCE), strict=True):
                rows.copy_(_times_inverse(rows_cross + damping * rows.double(), lower))
    dampings = [min(matrix_ridge, _RIDGES[-1]) * statistics.typical for matrix_ridge in ridges]
    return weight, by_row(dampings, heights, old)


def by_row(values: Sequence[float], heights: Sequence[int], like: Tensor) -> Tensor:
    """Return a (rows, 1) tensor in which each row of stacked matrices has its matrix's value."""
    return torch.cat([like.new_full((rows, 1), value) for value, rows in zip(values, heights, strict=True)])


def _gram_and_cross(statistics: Statistics) -> tuple[Tensor, Tensor]:
    assert statistics.gram is not None and statistics.cross is not None
    return statistics.gram, statistics.cross


def _split(statistics: Statistics, reduce_rows: Callable[[Tensor], Tensor] = lambda cross: cross) -> _Split | None:
    """Split H and C into the part to fit on and the held-out part, with `reduce_rows` applied to C.

    It returns None if either part would be empty, or if all inputs were zero.
    """
    held_out = statistics.held_out
    if not (held_out and 0 < held_out.tokens < statistics.tokens and statistics.typical):
        return None
    gram, cross = _gram_and_cross(statistics)
    held_gram, held_cross = _gram_and_cross(held_out)
    held_cross = reduce_rows(held_cross)
    return _Split(gram - held_gram, reduce_rows(cross) - held_cross, held_gram, held_cross)


def _dense_ridges(statistics: Statistics, old: Tensor, heights: Sequence[int]) -> list[float]:
    """Return each matrix's best ridge. It is infinite if the old weights do best on the held-out windows."""

    def sketched(stacked: Tensor) -> Tensor:
        return torch.cat([_count_sketch(matrix) for matrix in stacked.split(list(heights))])

    split = _split(statistics, sketched)
    if split is None:
        return [1.0] * len(heights)
    old = sketched(old)
    residual = split.cross - matmul(old, split.gram)
    held_residual = split.held_cross - matmul(old, split.held_gram)

    def added_error(ridge: float) -> Tensor:
        """Return how much a refit with this ridge adds to each matrix's squared error on the held-out windows."""
        lower, _ = _cholesky(split.gram, ridge, statistics.typical, split.gram.dtype)
        change = _times_inverse(residual, lower)
        errors = (matmul(change, split.held_gram) - 2 * held_residual) * change
        return errors.reshape(len(heights), -1).sum(1)

    # The search goes from 1 upward and then downward, for as long as the last ridge was some matrix's best.
    errors = {1.0: added_error(1.0)}
    upward = [ridge for ridge in _RIDGES if ridge >= 1]
    downward = [ridge for ridge in reversed(_RIDGES) if ridge <= 1]
    for direction in (upward, downward):
        for last, ridge in pairwise(direction):
            others = [error for other, error in errors.items() if other != last]
            if others and (errors[last] > torch.stack(others).amin(0)).all():
                break
            errors[ridge] = added_error(ridge)
    errors[math.inf] = old.new_zeros(len(heights))
    tried = sorted(errors, reverse=True)  # a tie goes to the larger ridge
    best_places = torch.stack([errors[ridge] for ridge in tried]).argmin(0)
    return [tried[place] for place in best_places.tolist()]


def _count_sketch(matrix: Tensor) -> Tensor:
    """Return a few sums of the matrix's rows, each row with a random sign.

    The error is quadratic in each row, so on average the errors of these sums add up to that of the whole matrix.
    """
    signs = random.normal(random.key(0, matrix.device), (len(matrix), 1)).sign()
    places = torch.arange(len(matrix), device=matrix.device) % _SKETCHED_ROWS
    return matmul((one_hot(places, _SKETCHED_ROWS) * signs).to(matrix.dtype).T, matrix)


def masked_ridges(statistics: Statistics, old: Tensor, heights: Sequence[int], live: Tensor) -> list[float]:
    """Return each matrix's best ridge for weights that must be zero outside of `live`.

    With a mask, each row is a separate least-squares problem, so the ridges are compared on a sample of the rows.
    """
    split = _split(statistics)
    if split is None:
        return [1.0] * len(heights)
    gram, cross, held_gram, held_cross = (sums.to(old.dtype) for sums in split)
    ridges = []
    for matrix_rows in torch.arange(len(old), device=old.device).split(list(heights)):
        sample = matrix_rows[:: math.ceil(len(matrix_rows) / _SAMPLED_ROWS)]
        # One solve tries all ridges, each on a copy of the sample.
        rows = sample.repeat(len(_RIDGES))
        damping = by_row(_RIDGES, [len(sample)] * len(_RIDGES), old) * statistics.typical
        old_rows = old[rows]
        new_rows = solved_on_mask(gram, cross[rows] + damping * old_rows, old_rows * live[rows], live[rows], damping)
        change = new_rows - old_rows
        held_residual = held_cross[rows] - matmul(old_rows, held_gram)
        added_errors = (matmul(change, held_gram) - 2 * held_residual) * change
        ridges.append(_RIDGES[int(added_errors.view(len(_RIDGES), -1).sum(1).argmin())])
    return ridges


def solved_on_mask(gram: Tensor, target: Tensor, weight: Tensor, live: Tensor, damping: Tensor) -> Tensor:
    """Solve W (H + lambda I) = `target` for a W that is zero outside of `live`. Each row may have its own lambda.

    It runs preconditioned conjugate gradients on all rows at once. They start from `weight`, and overwrite it.
    """
    scratch = torch.empty_like(weight)

    def times_hessian(x: Tensor) -> Tensor:
        return matmul(x, gram).addcmul_(x, damping)

    def row_dot(a: Tensor, b: Tensor) -> Tensor:
        return torch.mul(a, b, out=scratch).sum(1, keepdim=True)

    preconditioner = live.to(weight.dtype) / (gram.diagonal() + damping).clamp(min=torch.finfo(gram.dtype).tiny)
    # The residual's masked entries are never read, since every use goes through the preconditioner.
    residual = target - times_hessian(weight)
    direction = residual * preconditioner
    preconditioned = torch.empty_like(weight)
    squared_norm = row_dot(residual, direction)
    for _ in range(_CONJUGATE_STEPS):
        product = times_hessian(direction)
        step_length = _ratio(squared_norm, row_dot(direction, product))
        weight.addcmul_(direction, step_length)
        residual.addcmul_(product, step_length, value=-1)
        torch.mul(residual, preconditioner, out=preconditioned)
        new_squared_norm = row_dot(residual, preconditioned)
        torch.addcmul(preconditioned, direction, _ratio(new_squared_norm, squared_norm), out=direction)
        squared_norm = new_squared_norm
    return torch.where(live, weight, 0)


def _ratio(numerator: Tensor, denominator: Tensor) -> Tensor:
    """Divide, but give zero in a row that has converged."""
    return torch.where(denominator > torch.finfo(denominator.dtype).tiny, numerator / denominator, 0)


def output_energy(weight: Tensor, gram: Tensor) -> Tensor:
    """Return, for each row, its squared outputs summed over the calibration tokens."""
    return (matmul(weight, gram) * weight).sum(1)
