"""A derivative is exact, or is refused. Each is held against finite differences in float64."""

import pytest
import torch

import functrain as ft
from functrain import optim
from helpers import CONFIGS, assert_close, batch, bundle_of

SMALL = CONFIGS["llama"] | {"num_hidden_layers": 1}


def scalar(value):
    return torch.tensor(value, dtype=torch.float64)


def by_autograd(fn):
    def derivative(x):
        x = x.clone().requires_grad_()
        return torch.autograd.grad(fn(x), x)[0]

    return derivative


def assert_exact(fn, at, h=1e-6, forward=True):
    at = scalar(at)
    expected = (fn(at + h) - fn(at - h)) / (2 * h)
    assert expected.abs() > 1e-4
    found = [torch.func.grad(fn)(at), by_autograd(fn)(at)]
    if forward:
        found.append(torch.func.jvp(fn, (at,), (scalar(1.0),))[1])
    for derivative in found:
        assert float(derivative) == pytest.approx(float(expected), rel=1e-4)


def weighted(data, place, weight):
    """Returns the batch with `weight` for the target at `place`."""
    chosen = torch.zeros_like(data["weights"], dtype=torch.bool)
    chosen[place] = True
    return data | {"weights": torch.where(chosen, weight, data["weights"].double())}


def objectives(base):
    teacher = bundle_of("gpt2", torch.float64)
    next_token = ft.losses.next_token(base.model)
    return {
        "next_token": next_token,
        "composed": next_token.parts,
        "distillation": ft.losses.distillation(base.model, teacher.model, teacher.params),
        "kept_distillation": ft.losses.kept_distillation(base.model),
    }


@pytest.mark.parametrize("place", [(0, 2), (1, -1)])
@pytest.mark.parametrize("name", ["next_token", "composed", "distillation", "kept_distillation"])
def test_by_a_weight_that_is_zero(name, place):
    base, data = bundle_of(SMALL, torch.float64), batch(rows=2, length=6)
    data["teacher_ids"] = torch.arange(36).view(2, 6, 3)
    data["teacher_shares"] = torch.full((2, 6, 3), 1 / 3, dtype=torch.float64)
    objective = objectives(base)[name]
    assert_exact(lambda weight: objective(base.params, weighted(data, place, weight), None)[0], 0.0)


def test_by_a_weight_that_is_zero_through_a_step():
    base = bundle_of(SMALL, torch.float64)
    step = ft.make_step(ft.losses.next_token(base.model), optim.sgd(0.1))

    def later_loss(weight):
        state = step(step.init(base.params), weighted(batch(0), (0, 2), weight))[0]
        return step(state, batch(1))[1]["loss"]

    assert_exact(later_loss, 0.0)


def test_nothing_depends_on_the_weight_of_a_placeholder():
    base, data = bundle_of(SMALL, torch.float64), batch()
    data["targets"] = data["targets"].index_fill(1, torch.tensor([2]), -100)
    objective = ft.losses.next_token(base.model)

    def mean(weight):
        return torch.div(*objective(base.params, weighted(data, (slice(None), 2), weight)))

    assert torch.func.grad(mean)(scalar(0.0)) == 0


def test_by_the_teachers_weights():
    base, teacher = bundle_of(SMALL, torch.float64), bundle_of("gpt2", torch.float64)

    def loss(factor):
        objective = ft.losses.distillation(base.model, teacher.model, ft.tree.scale(factor, teacher.params))
        return objective(base.params, batch(), None)[0]

    assert_exact(loss, 1.0)


def test_the_balance_loss_by_its_factor_and_by_weights_but_not_those_of_padding():
    base = bundle_of("mixtral", torch.float64)

    def loss(balance=0.5, weight=1.0, place=(0, 2)):
        return ft.losses.next_token(base.model, balance=balance)(base.params, weighted(batch(), place, weight))[0]

    assert_exact(loss, 0.0)
    assert_exact(lambda weight: loss(weight=weight), 0.0)
    for derivative in (torch.func.grad, by_autograd):
        with pytest.raises(ft.InputError, match="padded batch"):
            derivative(lambda weight: loss(weight=weight, place=(0, -1)))(scalar(0.0))


def test_that_refusal_leaves_the_other_derivatives_of_a_padded_batch_alone():
    base, padded = bundle_of("mixtral", torch.float64), weighted(batch(rows=2, length=5), (0, -1), 0.0)
    objective = ft.losses.next_token(base.model, balance=0.5)
    assert_exact(lambda factor: objective(ft.tree.scale(factor, base.params), padded)[0], 1.0)
    runs = ft.sweep(lambda lr: ft.make_step(objective, optim.sgd(lr)), lr=[0.1, 0.2])
    losses = runs(runs.init(base.params), ft.tree.stack([padded, padded]), batched=True)[1]["loss"]
    assert_close(losses, torch.div(*objective(base.params, padded)).expand(2))


MOMENTS = {"lr": 0.01, "b1": 0.9, "b2": 0.95, "eps": 1e-3, "weight_decay": 0.0}
SETTINGS = {
    optim.adamw: MOMENTS,
    optim.adam: MOMENTS,
    optim.soap: MOMENTS,
    optim.schedule_free_adamw: MOMENTS,
    optim.sgd: {"lr": 0.01, "beta": 0.9, "weight_decay": 0.0},
    optim.sgdm: {"lr": 0.01, "beta": 0.0, "weight_decay": 0.0},
    optim.muon: {"lr": 0.01, "beta": 0.9, "weight_decay": 0.0},
    optim.lion: {"lr": 0.01, "weight_decay": 0.0},
    optim.adafactor: {"lr": 0.01, "power": 0.8, "floor": 2.0, "clip": 0.5, "weight_decay": 0.0},
}


@pytest.mark.parametrize("make", SETTINGS, ids=lambda make: make.__name__)
def test_by_each_hyperparameter_through_twelve_steps(make):
    """That takes SOAP through its first basis and a refresh."""
    inputs = ft.random.normal(ft.random.key(0), (13, 6, 4)).double()
    start = ft.random.normal(ft.random.key(1), (3, 4)).double()
    usual = SETTINGS[make] | {"average": 0.5, "limit": 5.0}

    def objective(params, x, key):
        return ((x @ params["w"].T).tanh() - x[:, :3]).square().sum(), 1

    def final_loss(average, limit, **settings):
        step = ft.make_step(objective, optim.average(optim.random_scale(make(**settings)), average), clip=limit)
        state = step.init({"w": start})
        for x in inputs[:-1]:
            state = step(state, x)[0]
        return objective(state.averaged().params, inputs[-1], None)[0]

    at = {name: scalar(value) for name, value in usual.items()}
    found = torch.func.grad(lambda settings: final_loss(**settings))(at)
    for name, value in at.items():
        ahead, behind = (final_loss(**at | {name: value + h}) for h in (1e-7, -1e-7))
        assert float(found[name]) == pytest.approx(float(ahead - behind) / 2e-7, rel=1e-4, abs=1e-6), name


def test_through_soap_where_gradients_have_low_rank_or_start_at_zero():
    x = ft.random.normal(ft.random.key(0), (2, 5)).double()
    params = {"a": ft.random.normal(ft.random.key(1), (3, 5)).double(), "b": torch.zeros(4, 3, dtype=torch.float64)}

    def final_loss(lr):
        optimizer = optim.soap(lr, eps=1e-3, every=2)
        step = ft.make_step(lambda p, _, key: (((x @ p["a"].T @ p["b"].T) - x[:, :4]).square().sum(), 1), optimizer)
        state = step.init(params)
        for _ in range(7):
            state, metrics = step(state, {})
        return metrics["loss"]

    assert_exact(final_loss, 0.02)


@pytest.mark.parametrize("recorded", [False, True])
def test_by_a_rate_in_a_sweeps_list(recorded):
    def final_loss(lr):
        runs = ft.sweep(
            lambda lr: ft.make_step(lambda x, _, key: (x.tanh().exp().sum(), 1), optim.sgd(lr)), lr=[lr, 0.3]
        )
        runs = runs.jit() if recorded else runs
        states = runs.init(torch.ones(2, dtype=torch.float64))
        for _ in range(3):
            states, metrics = runs(states, {})
        return metrics["loss"].sum() + lr

    assert_exact(final_loss, 0.1)


@pytest.mark.parametrize("operator", [ft.curvature.hessian, ft.curvature.gauss_newton])
def test_a_curvature_product_by_the_batchs_weights_and_by_the_vector(operator):
    base = bundle_of(SMALL, torch.float64)
    objective, vector = ft.losses.next_token(base.model), ft.tree.normal_like(ft.random.key(0), base.params)

    def along(weight=1.0, length=1.0):
        scaled = ft.tree.scale(length, vector)
        return ft.tree.inner(scaled, operator(objective, base.params, weighted(batch(), (0, 2), weight))(scaled))

    assert_exact(along, 0.5, forward=False)
    assert_exact(lambda length: along(length=length), 1.0, forward=False)


def bowl(coupling):
    matrix = torch.diag(scalar([3.0, 1.0])) + coupling * (1 - torch.eye(2).double())
    return ft.curvature.hessian(lambda x, _, key: (x @ matrix @ x / 2, 1), torch.ones(2, dtype=torch.float64), {})


def test_the_top_eigenvalue_has_a_first_derivative_and_the_others_are_refused():
    def top(coupling):
        return ft.curvature.top(bowl(coupling), tolerance=1e-9)

    def value(coupling):
        return top(coupling).values[0]

    def forward(fn):
        return lambda x: torch.func.jvp(fn, (x,), (scalar(1.0),))[1]

    assert_exact(value, 0.5)
    at = scalar(0.5)
    assert_close(torch.vmap(torch.func.grad(value))(at[None])[0], at / (1 + at**2).sqrt())
    with pytest.raises(ft.InputError, match="first derivatives only"):
        torch.func.grad(torch.func.grad(value))(at)
    with pytest.raises(ft.InputError, match="vectors"):
        torch.func.grad(lambda coupling: top(coupling).vectors[0][0] + coupling)(at)
    assert forward(torch.func.grad(value))(at).isnan()
    assert forward(forward(value))(at).isnan()


def test_the_traces_error():
    assert_exact(lambda coupling: ft.curvature.trace(bowl(coupling), 8).error, 0.5)
