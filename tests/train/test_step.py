"""The step, the loop and sweeps on awkward input."""

import gc
from dataclasses import replace

import pytest
import torch

import functrain as ft
from helpers import assert_close, assert_same_bits, batch, bundle_of, copy

both_ways = pytest.mark.parametrize("donate", [False, True])


@pytest.fixture
def base():
    return bundle_of("llama", torch.float64)


def plain_step(base, **settings):
    return ft.make_step(ft.losses.next_token(base.model), ft.optim.random_scale(ft.optim.adamw(1e-2)), **settings)


@both_ways
def test_micro_batches_of_1_and_31_targets_give_the_joined_gradient(base, donate):
    data = batch(rows=2, length=31)
    data["targets"] = data["targets"].clone()
    data["weights"][0, 1:], data["targets"][0, 1:] = 0, -100

    def mean_loss(params):
        return torch.nn.functional.cross_entropy(base.model.apply(params, data["inputs"]).mT, data["targets"])

    expected = ft.tree.sub(base.params, torch.func.grad(mean_loss)(base.params))
    step = ft.make_step(ft.losses.next_token(base.model), ft.optim.sgdm(1.0, beta=0.0), micro_batch_size=1)
    state, metrics = step(step.init(base.params), data, donate=donate)
    assert metrics["weight"] == 32
    assert_close(state.params, expected)


@both_ways
@pytest.mark.parametrize("weight", [0.0, torch.inf], ids=["no targets", "not finite"])
def test_a_bad_step_moves_only_the_counts(base, weight, donate):
    step = plain_step(base, clip=1.0, probes={"ema": ft.probes.grad_ema(), "all": ft.probes.diagnostics()})
    before = step(step.init(base.params), batch())[0]
    after, metrics = step(copy(before), batch() | {"weights": torch.full((4, 12), weight)}, donate=donate)
    assert_same_bits(after, before._replace(step=torch.tensor(2), skipped=torch.tensor(1)))
    assert metrics["loss"].isnan() and metrics["norm/|g_t|"].isnan() and metrics["skipped"] == 1


@pytest.mark.parametrize(
    ("weight", "steps", "cause"), [(0.0, 3, "no targets"), (torch.inf, 100, "step 25.*not finite")]
)
def test_a_long_run_of_skipped_steps_stops_the_loop(base, weight, steps, cause):
    step, source = plain_step(base), ft.data.from_batches([batch() | {"weights": torch.full((4, 12), weight)}])
    with pytest.raises(ft.InputError, match=cause):
        list(ft.loop(step, step.init(base.params), source, steps))


def test_a_donated_state_fails_clearly_and_its_memory_is_reused(base):
    step = plain_step(base)
    first = step.init(base.params)
    old = step(first, batch())[0]
    address = old.params["embed.weight"].data_ptr()
    new = step(old, batch(), donate=True)[0]
    assert new.params["embed.weight"].data_ptr() == address
    for use in (lambda: old.params["embed.weight"].sum(), lambda: step(old, batch()), lambda: int(old.step)):
        with pytest.raises(RuntimeError, match="was donated"):
            use()
    assert step(first, batch())[0].step == 1
    with pytest.raises(ft.InputError, match="donated step cannot run under"):
        torch.vmap(lambda _: step(new, {}, donate=True))(torch.zeros(2))


def test_donation_copies_leaves_that_share_memory():
    whole = torch.arange(6.0).view(2, 3)
    params = {"rows": whole, "again": whole, "turned": whole.T, "part": whole[0]}
    step = ft.make_step(lambda p, batch, key: (ft.tree.inner(p, p), 1), ft.optim.adamw(0.1))
    expected = step(step.init(copy(params)), {})
    assert_close(step(step.init(params), {}, donate=True), expected, 1e-6)


def test_an_objective_that_raises_leaves_a_donated_state_whole(base):
    step = plain_step(base)
    state = step.init(base.params)
    with pytest.raises(ft.InputError, match="batch of tokens"):
        step(state, {}, donate=True)
    assert step(state, batch())[0].step == 1


def test_the_loop_copies_the_callers_state_and_piles_nothing_up():
    base = bundle_of("llama")
    step = plain_step(base, probes={"all": ft.probes.diagnostics()})
    state, alive = step.init(base.params), []
    before = copy(state)
    for now in ft.loop(step, state, ft.data.from_batches([batch()]), 200):
        if now.step in (10, 200):
            gc.collect()
            alive.append(sum(type(thing) is torch.Tensor for thing in gc.get_objects()))
    assert alive[1] <= alive[0]
    assert not any(leaf.requires_grad or leaf.grad_fn for leaf in ft.tree.leaves(now.state))
    assert_same_bits(state, before)


def test_bf16_compute_does_not_swallow_small_updates():
    def objective(params, x, key):
        return ft.models.linear(params, "w", x).float().sum(), 1

    step = ft.make_step(objective, ft.optim.sgdm(1e-4, beta=0.0))
    source = ft.data.from_batches([torch.ones(1, 1, dtype=torch.bfloat16)])
    *_, last = ft.loop(step, step.init({"w.weight": torch.ones(1, 1)}), source, 1000)
    assert last.state.params["w.weight"].item() == pytest.approx(0.9, abs=1e-3)
    with pytest.raises(ft.InputError, match=r"'w\.weight' is torch\.bfloat16"):
        step.init({"w.weight": torch.ones(1, 1, dtype=torch.bfloat16)})


@both_ways
def test_derivatives_under_no_grad_and_inference_mode(base, donate):
    step = plain_step(base, probes={"sharpness": ft.probes.sharpness(3)})
    state = step.init(base.params)
    expected = step(state, batch())
    with torch.inference_mode(), pytest.raises(ft.InputError, match="inference_mode"):
        step(state, batch(), donate=donate)
    with torch.no_grad():
        assert_close(step(state, batch(), donate=donate), expected, 1e-8)


@both_ways
def test_any_pytree_trains_and_aux_metrics_are_means(donate):
    def objective(params, x, key):
        error = params[0]["w"] * x + params[1][0] - 3 * x
        return error.square().sum(), len(x), ft.Aux(metrics={"x": x.sum()})

    optimizer = ft.optim.chain(ft.optim.momentum(0.0), ft.optim.scale_by_lr(0.1))
    step = ft.make_step(objective, optimizer, micro_batch_size=2, probes={"ema": ft.probes.grad_ema(0.0)})
    state = step.init([{"w": torch.tensor(0.0), "none": None}, (torch.tensor(0.0),), torch.ones(2)])
    state, metrics = step(state, torch.tensor([1.0, 2.0, 3.0]), donate=donate)
    assert metrics["x"].item() == pytest.approx(2)
    assert_close(state.params, [{"w": torch.tensor(2.8)}, (torch.tensor(1.2),), torch.ones(2)], 1e-6)


@both_ways
def test_a_dense_update_is_masked(donate):
    ones = ft.Transform(lambda p: {}, lambda g, state, p, *, step, key: (ft.tree.map(torch.div, g, g), state))
    step = ft.make_step(lambda p, batch, key: (p["w"].sum(), 1), ones)
    state, metrics = step(step.init({"w": torch.ones(2)}, masks={"w": torch.tensor([True, False])}), {}, donate=donate)
    assert state.params["w"].tolist() == [2, 0] and metrics["grad_norm"] == 1


def test_mistakes_in_building_a_step_are_named(base):
    with pytest.raises(ft.InputError, match="'embedding'"):
        plain_step(base, frozen=["embedding"]).init(base.params)
    step = plain_step(base)
    with pytest.raises(ft.InputError, match=r"axes=model\.axes"):
        step(ft.prune.cut(base.axes, step.init(base.params), [("mlp.0", 0)]), batch())
    with pytest.raises(ft.InputError, match=r"\(loss_sum, weight\)"):
        replace(step, objective=lambda p, b, k: p["embed.weight"].sum())(step.init(base.params), batch())


@pytest.mark.parametrize("jit", [False, True])
def test_a_sweep_matches_torch_optim_loops_and_one_run_may_diverge_alone(jit):
    def objective(w, x, key):
        return (x @ w - 1).square().sum(), len(x)

    rates, seeds, data = [0.01, 0.1, 0.3], [7, 8, 9], torch.randn(5, 3, 6, 4, dtype=torch.float64)
    data[2:, 2] = torch.nan
    runs = ft.sweep(lambda lr: ft.make_step(objective, ft.optim.adamw(lr)), lr=rates, seeds=seeds)
    runs = runs.jit() if jit else runs
    states = first = runs.init(lambda key: ft.random.normal(key, (4,)).double())
    for x in data:
        states, _ = runs(states, x, batched=True)
    assert states.skipped.tolist() == [0, 0, 3] and len(first.params.unique()) == 12
    for run, lr in enumerate(rates):
        w = first.params[run].clone().requires_grad_()
        optimizer = torch.optim.AdamW([w], lr, weight_decay=0)
        for x in data[: 2 if run == 2 else None, run]:
            optimizer.zero_grad()
            (objective(w, x, None)[0] / 6).backward()
            optimizer.step()
        assert_close(states.params[run], w)


def test_a_recorded_sweep_follows_keys_shapes_and_due_probes():
    base = bundle_of("gpt2", torch.float64, dropout=0.2)
    plain = ft.sweep(lambda: plain_step(base, probes={"cosines": ft.probes.cosines()}), seeds=[0, 1])
    recorded, states = plain.jit(), plain.init(base.params)
    for data, due in [(batch(0), None), (batch(1), None), (batch(2), None), (batch(3), []), (batch(rows=2), None)]:
        expected = plain(states, data, due=due)
        assert_close(recorded(states, data, due=due), expected)
        states = expected[0]
    with pytest.raises(ft.InputError, match="one length"):
        ft.sweep(plain.build, seeds=[0], lr=[1, 2])
