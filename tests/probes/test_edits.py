"""An edit between steps is not the optimizer's move."""

from typing import NamedTuple

import pytest
import torch

import functrain as ft
from helpers import assert_close, batch, bundle_of, rows_of


def shrink_and_perturb(state):
    noise = ft.tree.normal_like(ft.random.fold_in(state.key, state.step), state.params)
    return state._replace(params=ft.tree.axpy(0.01, noise, ft.tree.scale(0.9, state.params)))


def halve_in_place(state):
    state.params["embed.weight"].mul_(0.5)
    return state


def edit_of(name, base):
    plans = [ft.prune.plan(base.axes, base.params, kind, 0.25, steps=4, warmup=0) for kind in ("mlp", "residual")]
    calibration = (base.model, [batch(seed) for seed in range(4)])
    refit = ft.prune.gradual(base.axes, plans, score="magnitude", calibration=calibration, refit=ft.passes.refit())
    return {
        "refit": refit,
        "a user's": shrink_and_perturb,
        "in place": halve_in_place,
        "a refit inside a user's": lambda state: shrink_and_perturb(refit(state)),
        "magnitude": ft.sparse.gradual_magnitude(0.5, end=3, every=1),
    }[name]


def diagnosed(base):
    optimizer = ft.optim.random_scale(ft.optim.adamw(1e-3))
    probes = {"diagnostics": ft.probes.diagnostics()}
    return ft.make_step(ft.losses.next_token(base.model), optimizer, axes=base.axes, probes=probes)


def assert_only_the_update_counts(metrics):
    """The move is s Delta, and on so short a move the loss changes as its gradient says."""
    assert abs(metrics["sancheck/|Delta_t|"]) < 1e-5 and abs(metrics["sancheck/<g_t, Delta_t>"]) < 1e-5
    assert abs(metrics["smooth/f(x_t,z_t)-f(x_{t-1},z_t)"] - metrics["smooth/<g_t, x_t-x_{t-1}>"]) < 0.05


@pytest.mark.parametrize("name", ["refit", "a user's", "in place", "a refit inside a user's", "magnitude"])
def test_the_loop_leaves_each_edits_jump_out(name):
    base = bundle_of("llama")
    step, source = diagnosed(base), ft.data.from_batches([batch(seed) for seed in range(4)])
    for now in ft.loop(step, step.init(base.params), source, 4, edit=edit_of(name, base)):
        assert_only_the_update_counts(now.metrics)
        assert list(now.state.probes) == ["diagnostics"]
    assert now.metrics["norm/|x_t-x_{t-1}|"] > 0


def test_so_do_edits_between_steps_that_are_taken_by_hand():
    base = bundle_of("llama")
    step, refit = diagnosed(base), edit_of("refit", base)
    state = refit(step(step.init(base.params), batch(0))[0])
    assert state.masks
    state, metrics = step(state, batch(1))
    assert_only_the_update_counts(metrics)
    assert_only_the_update_counts(step(ft.train.apply_edit(shrink_and_perturb, state), batch(2))[1])


def test_prune_trains_refit_stays_out_of_the_sums(cli, corpus, tmp_path):
    flags = "--model tiny-llama --steps 4 --length 16 --calib-size 8 --eval-windows 2 --random-scaling"
    cli("prune-train", flags, "--probes diagnostics --data", corpus, "--out", tmp_path)
    for row in rows_of(tmp_path):
        assert_only_the_update_counts(row)


class Anchor(NamedTuple):
    start: torch.Tensor

    @staticmethod
    def points():
        return ("start",)


def test_a_users_state_declares_its_points_and_a_snapshot_stays():
    def travel(state, view):
        return state, {"travel": ft.tree.norm(view.params - state.start)}

    probes = {"travel": ft.Probe(Anchor, travel), "ticket": ft.probes.snapshot(0)}
    step = ft.make_step(lambda x, _, key: (x.sum(), 1), ft.optim.sgd(1.0, beta=0.0), probes=probes)
    source = ft.data.from_batches([{}])
    *_, last = ft.loop(step, step.init(torch.zeros(1)), source, 3, edit=lambda s: s._replace(params=s.params + 10))
    assert last.metrics["travel"] == 2
    assert_close(last.state.probes["ticket"], torch.zeros(1))
