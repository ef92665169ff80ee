"""The laws of docs/architecture.md for every family. Law 2 is in test_resume.py, and law 6 in test_export.py."""

from dataclasses import replace

import pytest
import torch

import functrain as ft
from functrain.probes._named import KNOWN
from helpers import FAMILIES, assert_close, assert_same_bits, batch, bundle_of, copy, tokens

SETUPS = {family: (family, 0.0) for family in FAMILIES} | {"gpt2 with dropout": ("gpt2", 0.2)}


@pytest.fixture(params=SETUPS)
def base(request):
    family, dropout = SETUPS[request.param]
    return bundle_of(family, torch.float64, dropout=dropout)


def all_probes(base):
    # After many Lanczos steps, rounding moves the single nodes of a spectrum, though not the density.
    few = {name: {"iterations": 2} for name in ("sharpness", "adam_sharpness", "spectrum")}
    few |= {"gradient_noise": {"rows": 2}, "expert_load": {"model": base.model}}
    names = [name for name in KNOWN if name != "expert_load" or base.model.routers]
    return {name: ft.probes.by_name(name, **few.get(name, {})) for name in names} | {"ema": ft.probes.grad_ema()}


def step_for(base, lr=1e-2, probes=None, micro_batch_size=None, **settings):
    # With the usual eps, Adam would blow the rounding in GPT-2's key bias, whose gradient is zero, up to whole steps.
    optimizer = ft.optim.random_scale(ft.optim.adamw(lr, eps=1e-4, weight_decay=0.1))
    objective = ft.losses.next_token(replace(base.model, **settings))
    return ft.make_step(
        objective, optimizer, clip=1.0, axes=base.axes, probes=probes, micro_batch_size=micro_batch_size
    )


def trained(step, state, batches, **how):
    for data in batches:
        state, metrics = step(state, data, **how)
    return state, metrics


def with_cuts(base, state):
    units = [("mlp.0", 3), ("mlp.1", 0), ("mlp.0", 7), ("kv_heads.1", 0)]
    units = [unit for unit in (*units, ("residual", 5)) if unit[0].partition(".")[0] not in base.axes.uncuttable]
    return ft.prune.cut(base.axes, state, units)


def test_1_a_pure_step_changes_nothing_and_the_donated_one_agrees(base):
    step = step_for(base, probes=all_probes(base))
    state = with_cuts(base, step(step.init(base.params), batch(0))[0])
    data = batch(1)
    before, rng = copy((state, data)), torch.get_rng_state()
    expected = trained(step, state, [data, batch(2)])
    assert_same_bits((state, data), before)
    assert_close(trained(step, state, [data, batch(2)], donate=True), expected, 1e-8)
    assert torch.equal(torch.get_rng_state(), rng)


@pytest.mark.parametrize("donate", [False, True])
def test_3_micro_batches_padding_and_remat_change_only_rounding(base, donate):
    data = batch(rows=5)
    data["weights"][0, 1:], data["weights"][3] = 0, 0
    padded = {name: torch.nn.functional.pad(leaf, (0, 3, 0, 1)) for name, leaf in data.items()}

    def result(data, **settings):
        step = step_for(base, probes={"d": ft.probes.diagnostics(), "s": ft.probes.sharpness(2)}, **settings)
        return trained(step, step.init(copy(base.params)), [data, data], donate=donate)

    expected = result(data)
    assert_close(result(data, micro_batch_size=2), expected, 1e-8)
    assert_close(result(padded), expected, 1e-8)
    assert_close(result(data, remat=True), expected, 1e-8)


def test_4_probes_logging_and_evaluation_leave_the_trajectory_alone(base, tmp_path):
    source, quiet = ft.data.from_batches([batch(seed) for seed in range(3)]), step_for(base)
    *_, expected = ft.loop(quiet, quiet.init(base.params), source, 3)
    busy = step_for(base, probes=all_probes(base))

    def evaluate(state):
        return ft.evaluate.perplexity(base.model, state.params, [batch(9)])

    found = ft.fit(
        busy,
        busy.init(base.params),
        source,
        steps=3,
        out=tmp_path,
        evaluate=evaluate,
        eval_every=1,
        save_every=1,
        report=False,
    )
    assert_same_bits(found.state._replace(probes={}), expected.state)


@pytest.mark.parametrize("donate", [False, True])
def test_5_pruned_weights_stay_exactly_zero(base, donate, tmp_path):
    sparse = {"blocks.0.up.weight": tokens(*base.params["blocks.0.up.weight"].shape) < 128}
    step = step_for(base, probes={"ema": ft.probes.grad_ema(), "cosines": ft.probes.cosines()})
    state = trained(step, step.init(base.params, masks=sparse), map(batch, range(10)), donate=donate)[0]
    state = with_cuts(base, state)

    def check(params):
        assert not params["blocks.0.up.weight"][[3, 7]].any() and not params["blocks.1.down.weight"][:, 0].any()
        assert not params["blocks.0.up.weight"][~sparse["blocks.0.up.weight"]].any()
        assert params["blocks.1.v.weight"][:8].any() == ("kv_heads" in base.axes.uncuttable)
        assert params["blocks.1.v.weight"][8:].any()
        assert base.model.config.norm != "rms" or not params["embed.weight"][:, 5].any()
        assert base.model.config.norm != "rms" or "head.weight" not in params or not params["head.weight"][:, 5].any()

    for seed in range(10):
        state = step(state, batch(seed), donate=donate)[0]
        check(state.params)
    for like_params in (*(ft.tree.find(state.opt, field) for field in ("mu", "nu", "delta")), state.probes["ema"]):
        check(like_params)
    ft.io.save_checkpoint(tmp_path / "saved", state)
    check(ft.load_checkpoint(tmp_path / "saved").state.params)
    ft.save(tmp_path / "model", base.at(state))
    loaded = ft.load(tmp_path / "model")
    assert torch.equal(loaded.params["blocks.0.up.weight"] != 0, loaded.masks["blocks.0.up.weight"])


def test_7_losses_have_true_first_and_second_derivatives(base):
    objective, key = ft.losses.next_token(replace(base.model, remat=True)), ft.random.key(0)
    # Seeded, since in some directions the finite difference crosses a kink of ReLU.
    generator = torch.Generator().manual_seed(0)
    direction = ft.tree.map(lambda x: torch.randn(x.shape, generator=generator, dtype=x.dtype), base.params)

    def loss(params):
        return objective(params, batch(), key)[0]

    def central_difference(fn):
        ahead, behind = (fn(ft.tree.axpy(h, direction, base.params)) for h in (1e-6, -1e-6))
        return ft.tree.scale(0.5e6, ft.tree.sub(ahead, behind))

    def along(fn):
        return torch.func.jvp(fn, (base.params,), ({name: direction[name] for name in base.params},))[1]

    assert_close(along(loss), central_difference(loss), 1e-6)
    expected = central_difference(lambda p: ft.autodiff.value_and_grad(lambda q: (loss(q), ()), p, first_order=True)[2])
    assert_close(ft.autodiff.hvp(loss, base.params, direction), expected, 1e-4)
    assert_close(along(torch.func.grad(loss)), expected, 1e-4)


def test_7_the_step_composes_with_vmap(base):
    rates, seeds, probes = [1e-2, 3e-2], [4, 5], all_probes(base)
    runs = ft.sweep(lambda lr: step_for(base, lr, probes), lr=rates, seeds=seeds)
    found = trained(runs, runs.init(base.params), [batch(0), batch(1)])
    steps = [step_for(base, lr, probes) for lr in rates]
    apart = [trained(s, s.init(base.params, seed), [batch(0), batch(1)]) for s, seed in zip(steps, seeds, strict=True)]
    assert_close(found, ft.tree.stack(apart), 1e-8)


def test_7_the_gradient_for_the_rate_through_several_steps_matches_finite_differences(base):
    def final_loss(lr):
        step = step_for(base, ft.schedules.cosine(lr, 4))
        return trained(step, with_cuts(base, step.init(base.params)), map(batch, range(4)))[1]["loss"]

    lr, h = torch.tensor(1e-2, dtype=torch.float64), 1e-7
    expected = (final_loss(lr + h) - final_loss(lr - h)) / (2 * h)
    assert expected.abs() > 0.01
    assert_close(torch.func.grad(final_loss)(lr), expected, 1e-5)
    assert_close(torch.func.jvp(final_loss, (lr,), (torch.ones_like(lr),))[1], expected, 1e-5)
