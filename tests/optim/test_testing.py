"""`ft.testing` finds what it promises to."""

from typing import NamedTuple

import pytest
import torch

import functrain as ft
from functrain import optim


def stateless(update, leafwise=False):
    def full_update(grads, state, params, *, step, key):
        return update(grads, step), state

    return optim.Transform(lambda params: {}, full_update, leafwise=leafwise)


@pytest.mark.parametrize("interval", [10, 100])
def test_a_false_leafwise_that_seldom_shows(interval):
    def update(grads, step):
        return ft.tree.scale(-0.01 / torch.where(step % interval == 0, ft.tree.norm(grads), 1.0), grads)

    with pytest.raises(AssertionError, match="Is `leafwise` true"):
        ft.testing.check_transform(stateless(update, leafwise=True))


def test_a_probes_false_leafwise_that_seldom_shows():
    def update(kept, view):
        return ft.tree.where(view.step % 10 == 0, ft.tree.scale(1 / ft.tree.norm(view.grads), view.grads), kept), {}

    with pytest.raises(AssertionError, match="Is `leafwise` true"):
        ft.testing.check_probe(ft.Probe(ft.tree.zeros_like, update, leafwise=True))


def test_a_detached_dependency():
    with pytest.raises(AssertionError, match="Is something detached"):
        ft.testing.check_transform(
            stateless(lambda g, step: ft.tree.scale(-0.1 / ft.tree.norm(g).detach(), g)), steps=2
        )


class Factors(NamedTuple):
    lower: dict

    @staticmethod
    def axes():
        return {"lower": (0, 0)}


class FilledFactors(Factors):
    __slots__ = ()

    @staticmethod
    def fills():
        return {"lower": lambda leaf: torch.eye(len(leaf))}


def triangular(state_type):
    def init(params):
        return state_type({name: torch.ones(len(x), len(x), dtype=x.dtype).tril() for name, x in params.items()})

    def update(grads, state, params, *, step, key):
        def solved(name, g):
            return torch.linalg.solve_triangular(state.lower[name], g.reshape(len(g), -1), upper=False).reshape(g.shape)

        return ft.tree.scale(-0.01, ft.tree.map_named(solved, grads)), state

    return optim.Transform(init, update, leafwise=True)


def test_a_factor_that_a_masked_cut_makes_singular_must_declare_its_fill():
    with pytest.raises(AssertionError, match="declare its `fills`"):
        ft.testing.check_transform(triangular(Factors), steps=2)
    ft.testing.check_transform(triangular(FilledFactors), steps=2)


class StepSizes(NamedTuple):
    sizes: dict

    @staticmethod
    def fills():
        return {"sizes": 0.5}


def test_cuts_and_moving_masks_write_the_declared_fill():
    axes, params = ft.axes.Axes({"w": "out in"}), {"w": torch.ones(3, 2)}
    state = ft.make_step(lambda x, batch, key: (x["w"].sum(), 1), optim.chain()).init(params)
    state = state._replace(opt=(FilledFactors({"w": torch.full((3, 3), 2.0).tril()}), StepSizes(params)))
    factors, steps = ft.prune.cut(axes, state, [("out", 1)]).opt
    assert factors.lower["w"].tolist() == [[2, 0, 0], [0, 1, 0], [2, 0, 2]]
    assert steps.sizes["w"].tolist() == [[1, 1], [0.5, 0.5], [1, 1]]
    masked = ft.sparse.with_masks(state, {"w": torch.tensor([[True, False]] * 3)})
    assert masked.opt[1].sizes["w"].tolist() == [[1, 0.5]] * 3 and masked.params["w"].tolist() == [[1, 0]] * 3


def test_muon_without_its_partition_is_told_so():
    with pytest.raises(ft.InputError, match=r"optim\.partition"):
        ft.testing.check_transform(optim.muon(0.01))


def test_results_that_are_not_finite():
    with pytest.raises(AssertionError, match="Training stays finite"):
        ft.testing.check_transform(stateless(lambda grads, step: ft.tree.scale(torch.nan, grads)))

    def ruin_the_last_matrix(site):
        return site.with_weight(site.weight * torch.nan) if site.matrices == ("blocks.1.down",) else site

    with pytest.raises(AssertionError, match="finite"):
        ft.testing.check_pass(ruin_the_last_matrix)
