"""The solver's choice of a ridge, against solving for each candidate on the rows themselves."""

import math

import pytest
import torch

import functrain as ft
from functrain.passes import _solver
from helpers import FAMILIES, assert_close, batch, bundle_of, tokens

HEIGHTS = [6, 5, 4]


@pytest.fixture
def problem():
    """Three matrices: one must move far, one a little under noise, and one only sees noise."""
    generator = torch.Generator().manual_seed(0)
    x, old, move, noise = (
        torch.randn(shape, generator=generator, dtype=torch.float64)
        for shape in ((80, 24), (15, 24), (15, 24), (80, 15))
    )
    x, held = x * torch.logspace(-0.5, 0.5, 24), torch.arange(80) % 4 == 0
    sizes = torch.tensor([[1.0, 0.01], [0.2, 1.0], [0.0, 1.0]]).repeat_interleave(torch.tensor(HEIGHTS), 0)
    y = x @ (old + move * sizes[:, :1]).T + noise * sizes[:, 1]
    seen = ft.passes.Statistics("x", gram=True)
    for rows in torch.arange(80).split(30):
        seen.add(x[rows], y[rows], held=held[rows])
    seen.sum_over_ranks()
    return x, y, held, old, seen


def by_rows(x, y, old, damping, live):
    """Ridge regression as plain least squares with more rows, one output at a time."""
    found = torch.zeros_like(old)
    for row, own in enumerate(live):
        if damping == math.inf:
            found[row, own] = old[row, own]
            continue
        a = torch.cat([x[:, own], damping**0.5 * torch.eye(int(own.sum()), dtype=x.dtype)])
        found[row, own] = torch.linalg.lstsq(a, torch.cat([y[:, row], damping**0.5 * old[row, own]])[:, None]).solution[
            :, 0
        ]
    return found


def best_ridges(problem, live, candidates):
    x, y, held, old, seen = problem

    def error(ridge, rows):
        found = by_rows(x[~held], y[~held][:, rows], old[rows], ridge * seen.typical, live[rows])
        return (x[held] @ found.T - y[held][:, rows]).square().sum()

    return [min(candidates, key=lambda ridge: error(ridge, rows)) for rows in torch.arange(15).split(HEIGHTS)]


def test_each_matrix_gets_the_ridge_that_wins_on_held_out_rows_and_is_then_fitted_to_all(problem):
    x, y, _, old, seen = problem
    everywhere = torch.ones_like(old).bool()
    ridges = best_ridges(problem, everywhere, [math.inf, *_solver._RIDGES])
    assert ridges[0] < ridges[1] < ridges[2] and seen.typical == pytest.approx(float(x.square().sum(0).median()))
    parts = zip(ridges, torch.arange(15).split(HEIGHTS), strict=True)
    expected = [by_rows(x, y[:, rows], old[rows], ridge * seen.typical, everywhere[rows]) for ridge, rows in parts]
    assert_close(_solver.refitted(seen, old, HEIGHTS, None)[0], torch.cat(expected))


def test_a_sketch_of_many_rows_gives_the_ridges_of_all_of_them(problem):
    x, y, held, old, _ = problem
    tall, seen = torch.arange(15).repeat_interleave(100), ft.passes.Statistics("x", gram=True)
    seen.add(x, y[:, tall], held=held)
    seen.sum_over_ranks()
    found = _solver.refitted(seen, old[tall], [100 * rows for rows in HEIGHTS], None)[0]
    assert_close(found, _solver.refitted(problem[4], old, HEIGHTS, None)[0][tall])


def test_the_old_weights_stay_if_no_refit_wins(problem):
    x, y, held, old, _ = problem
    seen = ft.passes.Statistics("x", gram=True)
    seen.add(x, torch.where(held[:, None], x @ old.T, y), held=held)
    seen.sum_over_ranks()
    assert torch.equal(_solver.refitted(seen, old, HEIGHTS, None)[0], old)


def test_the_ridge_on_a_mask(problem):
    old, seen = problem[3:]
    live = ft.sparse.Pattern(2, 4).choose(old.abs())
    assert _solver.masked_ridges(seen, old, HEIGHTS, live) == best_ridges(problem, live, _solver._RIDGES)


@pytest.mark.parametrize(
    "step", [ft.passes.sparsify(), ft.passes.refit(drift=False), ft.passes.refit()], ids=lambda each: each.name
)
def test_the_held_out_windows_do_not_depend_on_the_batches(step):
    base, rows = bundle_of("qwen2", torch.float64), batch(rows=10, length=20)
    rows["weights"][3, 9:] = 0

    def result(size):
        windows = [{name: leaf[start : start + size] for name, leaf in rows.items()} for start in range(0, 10, size)]
        return ft.passes.run(base, windows, [ft.passes.narrow({"mlp": 24}), step]).params

    assert_close(result(3), result(10), 1e-6)


@pytest.mark.parametrize("family", FAMILIES)
def test_with_few_windows_the_chosen_ridge_beats_the_usual_one_on_other_text(family):
    base, windows = bundle_of(family), [batch(seed, 2, 12) for seed in range(2)]
    judge = ft.evaluate.Reference(base.model, base.params, [batch(9, 16, 12)])

    def kl(ridge):
        found = ft.passes.run(base, windows, [ft.passes.narrow({"mlp": 32}), ft.passes.refit(ridge=ridge)])
        return judge.compared(found.model, found.params)["kl"]

    assert kl(None) < 0.9 * kl(0.01)


def test_a_refit_keeps_the_masks():
    base, windows = bundle_of("llama"), [batch(seed, 8, 30) for seed in range(4)]
    base = ft.passes.run(base, [], [ft.passes.sparsify(0.4, "sparse_magnitude")])
    plain, found = (
        ft.passes.run(base, windows, [ft.passes.narrow({"mlp": 30}), *more]) for more in ([], [ft.passes.refit()])
    )
    assert all(torch.equal(found.params[name] != 0, live) for name, live in found.masks.items())
    wrong = [
        (x.model.apply(x.params, tokens()) - base.model.apply(base.params, tokens())).norm() for x in (plain, found)
    ]
    assert wrong[1] < wrong[0]
