"""The one least-squares solver: W minimizes |Y - X W'|^2 + lambda |W - W_old|^2, from H = X'X and C = Y'X.

A refit learns its calibration text, and the ridge lambda holds it back. Unless it is given, each matrix gets the ridge
with the least error on the held-out windows when it is fitted to the others.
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
"""The usual one, as a share of H's diagonal."""
_RIDGES = [10 ** (half / 2) for half in range(-6, 5)]  # of H's median diagonal entry
_CONJUGATE_STEPS, _SAMPLED_ROWS, _SKETCHED_ROWS, _ROWS_AT_ONCE = 30, 24, 128, 2048


class Hessian(NamedTuple):
    damping: Tensor
    """lambda."""
    factor: Tensor
    """U, the upper Cholesky factor of the inverse of H + lambda I."""


def factored(gram: Tensor, ridge: float = RIDGE, unit: float | None = None) -> Hessian:
    """With lambda = `ridge` x `unit`, by default H's mean diagonal, and ten times more while Cholesky fails."""
    unit = float(gram.diagonal().div(len(gram)).sum()) if unit is None else unit
    # Reversing both axes gives H = R R' with R upper, so that U is R's inverse, with no second factorization.
    lower, damping = _cholesky(gram.flip(0, 1), ridge, unit, gram.dtype)
    upper = lower.flip(0, 1)
    inverse = lower.zero_().fill_diagonal_(1)
    torch.linalg.solve_triangular(upper, inverse, upper=True, out=inverse)
    return Hessian(damping, inverse.contiguous())


def _cholesky(gram: Tensor, ridge: float, unit: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """L with L L' = H + lambda I, and lambda. It takes one copy of H, which is most of a wide model's memory."""
    lower = gram.new_empty(gram.shape, dtype=dtype).T  # LAPACK works in place only on columns
    damping = max(ridge, 1e-12) * lower.new_tensor(unit) if unit > 0 else lower.new_ones(())
    damping = damping.clamp(min=torch.finfo(dtype).tiny)
    failed = gram.new_empty((), dtype=torch.int32)
    while True:
        lower.copy_(gram.T).diagonal().add_(damping)
        if not torch.linalg.cholesky_ex(lower, out=(lower, failed)).info:
            return lower, damping
        damping = 10 * damping  # H was summed in fp32, and beside a huge channel its rounding can outweigh lambda


def _divided(rows: Tensor, lower: Tensor) -> Tensor:
    """rows (L L')^-1. `cholesky_solve` would copy L."""
    half = torch.linalg.solve_triangular(lower.T, rows, upper=True, left=False)
    found: Tensor = torch.linalg.solve_triangular(lower, half, upper=False, left=False)
    return found


def solved(hessian: Hessian, cross: Tensor, old: Tensor) -> Tensor:
    """The best dense weights, (C + lambda W_old)(H + lambda I)^-1."""
    return matmul(matmul(cross + hessian.damping * old, hessian.factor.T), hessian.factor)


def refitted(seen: Statistics, old: Tensor, heights: Sequence[int], ridge: float | None) -> tuple[Tensor, Tensor]:
    """The best dense weights for stacked matrices of these `heights`, and each row's lambda."""
    gram, cross = _products(seen)
    ridges, found = [ridge] * len(heights) if ridge is not None else _dense_ridges(seen, old, heights), old.clone()
    for own in set(ridges) - {math.inf}:
        lower, damping = _cholesky(gram, own, seen.typical, torch.float64)
        for chosen, weight, wanted in zip(ridges, found.split(list(heights)), cross.split(list(heights)), strict=True):
            for rows, goal in zip(weight.split(_ROWS_AT_ONCE), wanted.split(_ROWS_AT_ONCE), strict=True):
                if chosen == own:
                    rows.copy_(_divided(goal + damping * rows.double(), lower))
    return found, by_row([min(own, _RIDGES[-1]) * seen.typical for own in ridges], heights, old)


def by_row(values: Sequence[float], heights: Sequence[int], like: Tensor) -> Tensor:
    return torch.cat([like.new_full((rows, 1), value) for value, rows in zip(values, heights, strict=True)])


def _products(seen: Statistics) -> tuple[Tensor, Tensor]:
    assert seen.gram is not None and seen.cross is not None
    return seen.gram, seen.cross


def _folds(seen: Statistics, of_rows: Callable[[Tensor], Tensor]) -> tuple[Tensor, Tensor, Tensor, Tensor] | None:
    """H and `of_rows(C)` of the windows to fit, and of the held-out ones."""
    if not (seen.held_out and 0 < seen.held_out.tokens < seen.tokens and seen.typical):
        return None
    (gram, cross), (held_gram, held_cross) = _products(seen), _products(seen.held_out)
    return gram - held_gram, of_rows(cross) - of_rows(held_cross), held_gram, of_rows(held_cross)


def _dense_ridges(seen: Statistics, old: Tensor, heights: Sequence[int]) -> list[float]:
    """From a ridge of 1 to both sides, for as long as some matrix gains. An infinite one keeps the old weights."""

    def sketched(stacked: Tensor) -> Tensor:
        return torch.cat([_count_sketch(own) for own in stacked.split(list(heights))])

    if not (folds := _folds(seen, sketched)):
        return [1.0] * len(heights)
    (gram, cross, held_gram, held_cross), old = folds, sketched(old)
    slope, held_slope = cross - matmul(old, gram), held_cross - matmul(old, held_gram)

    def error(ridge: float) -> Tensor:
        change = _divided(slope, _cholesky(gram, ridge, seen.typical, gram.dtype)[0])
        return ((matmul(change, held_gram) - 2 * held_slope) * change).reshape(len(heights), -1).sum(1)

    errors = {math.inf: old.new_zeros(len(heights)), 1.0: error(1.0)}
    for side in ([x for x in _RIDGES if x >= 1], [x for x in reversed(_RIDGES) if x <= 1]):
        for before, ridge in pairwise(side):
            others = [found for own, found in errors.items() if own not in (before, math.inf)]
            if others and (errors[before] > torch.stack(others).amin(0)).all():
                break
            errors[ridge] = error(ridge)
    tried = sorted(errors, reverse=True)
    return [tried[best] for best in torch.stack([errors[ridge] for ridge in tried]).argmin(0).tolist()]


def _count_sketch(matrix: Tensor) -> Tensor:
    """A few signed sums of its rows. Errors are quadratic in each row, so on average theirs add up to the whole's."""
    signs = random.normal(random.key(0, matrix.device), (len(matrix), 1)).sign()
    places = torch.arange(len(matrix), device=matrix.device) % _SKETCHED_ROWS
    return matmul((one_hot(places, _SKETCHED_ROWS) * signs).to(matrix.dtype).T, matrix)


def masked_ridges(seen: Statistics, old: Tensor, heights: Sequence[int], live: Tensor) -> list[float]:
    """For weights that must be zero outside `live`. Each row is a problem of its own, so a few stand for all."""
    if not (folds := _folds(seen, lambda rows: rows)):
        return [1.0] * len(heights)
    (gram, cross, held_gram, held_cross), ridges = (x.to(old.dtype) for x in folds), []
    for places in torch.arange(len(old), device=old.device).split(list(heights)):
        sample = places[:: -(-len(places) // _SAMPLED_ROWS)]
        rows, damping = sample.repeat(len(_RIDGES)), by_row(_RIDGES, [len(sample)] * len(_RIDGES), old) * seen.typical
        found = solved_on_mask(gram, cross[rows] + damping * old[rows], old[rows] * live[rows], live[rows], damping)
        change = found - old[rows]
        errors = (matmul(change, held_gram) + 2 * (matmul(old[rows], held_gram) - held_cross[rows])) * change
        ridges.append(_RIDGES[int(errors.view(len(_RIDGES), -1).sum(1).argmin())])
    return ridges


def solved_on_mask(gram: Tensor, goal: Tensor, weight: Tensor, live: Tensor, damping: Tensor) -> Tensor:
    """W (H + each row's damping) = goal, with zeros outside `live`: conjugate gradients that overwrite `weight`."""

    def times_hessian(x: Tensor) -> Tensor:
        return matmul(x, gram).addcmul_(x, damping)

    preconditioner = live.to(weight.dtype) / (gram.diagonal() + damping).clamp(min=torch.finfo(gram.dtype).tiny)
    # The residual's masked entries are never read, since every use goes through the preconditioner.
    residual = goal - times_hessian(weight)
    direction = residual * preconditioner
    scaled, scratch = torch.empty_like(weight), torch.empty_like(weight)

    def row_dot(a: Tensor, b: Tensor) -> Tensor:
        return torch.mul(a, b, out=scratch).sum(1, keepdim=True)

    size = row_dot(residual, direction)
    for _ in range(_CONJUGATE_STEPS):
        bent = times_hessian(direction)
        length = _ratio(size, row_dot(direction, bent))
        weight.addcmul_(direction, length)
        residual.addcmul_(bent, length, value=-1)
        size, before = row_dot(residual, torch.mul(residual, preconditioner, out=scaled)), size
        torch.addcmul(scaled, direction, _ratio(size, before), out=direction)
    return torch.where(live, weight, 0)


def _ratio(above: Tensor, below: Tensor) -> Tensor:
    """Zero in a row that has converged."""
    return torch.where(below > torch.finfo(below.dtype).tiny, above / below, 0)


def output_energy(weight: Tensor, gram: Tensor) -> Tensor:
    """For each row, its squared outputs summed over the calibration tokens."""
    return (matmul(weight, gram) * weight).sum(1)
