"""Lion, Adafactor, SOAP and the averaging optimizers against independent trajectories, and all against the laws."""

from itertools import count
from typing import NamedTuple

import pytest
import torch

import functrain as ft
from functrain import optim
from helpers import assert_close

SHAPES = {"w": (4, 4), "b": (4,), "kernel": (2, 3, 4)}


def draws(seed):
    generator = torch.Generator().manual_seed(seed)
    return {name: torch.randn(shape, generator=generator, dtype=torch.float64) for name, shape in SHAPES.items()}


def loss(params, target, key=None):
    return sum((x - target[name]).pow(4).sum() for name, x in params.items()), 1


def gradient(name, x, number):
    return 4 * (x - draws(number)[name]) ** 3


def trained(optimizer, steps=12, donate=False):
    step = ft.make_step(loss, optimizer)
    state = step.init(draws(0))
    for number in range(1, steps + 1):
        state = step(state, draws(number), donate=donate)[0]
    return state


def with_torch(make, after=lambda module: None):
    module = torch.nn.ParameterDict(draws(0))
    optimizer = make([{"params": [module["w"], module["kernel"]]}, {"params": [module["b"]], "weight_decay": 0}])
    for number in range(1, 13):
        optimizer.zero_grad()
        loss(module, draws(number))[0].backward()
        optimizer.step()
        after(module)
    return {name: x.detach() for name, x in module.items()}


@pytest.mark.parametrize("lr", [0.01, 0.5])
def test_adafactor_is_torchs(lr):
    expected = with_torch(lambda groups: torch.optim.Adafactor(groups, lr, weight_decay=0.1))
    assert_close(trained(optim.adafactor(lr, weight_decay=0.1)).params, expected)


def test_the_average_is_torchs_and_leaves_training_alone():
    for decay, rule in ((1.0, None), (0.75, lambda a, x, n: a + max(0.25, 1 / (n + 1)) * (x - a))):
        kept = torch.optim.swa_utils.AveragedModel(torch.nn.ParameterDict(draws(0)), avg_fn=rule)
        last = with_torch(lambda groups: torch.optim.AdamW(groups, 0.1, weight_decay=0), kept.update_parameters)
        state = trained(optim.average(optim.adamw(0.1), decay), donate=True)
        assert_close(state.params, last)
        assert_close(state.averaged().averaged().params, {k: x.detach() for k, x in kept.module.items()}, 1e-6)


def test_lion_is_the_papers():
    x, m = draws(0)["w"], 0
    for t in range(1, 13):
        g = gradient("w", x, t)
        x, m = x - 0.05 * ((0.9 * m + 0.1 * g).sign() + 0.1 * x), 0.99 * m + 0.01 * g
    assert_close(trained(optim.lion(0.05, weight_decay=0.1)).params["w"], x)


def test_schedule_free_adamw_is_the_papers():
    x = z = y = draws(0)["w"]
    v = squares = 0
    for t in range(1, 13):
        g, rate = gradient("w", y, t), 0.1 * min(1, t / 4)
        v, squares = 0.999 * v + 0.001 * g**2, squares + rate**2
        z = z - rate * g / ((v / (1 - 0.999**t)).sqrt() + 1e-8) - rate * 0.1 * y
        x = (1 - rate**2 / squares) * x + rate**2 / squares * z
        y = 0.1 * z + 0.9 * x
    state = trained(optim.schedule_free_adamw(ft.schedules.constant(0.1, warmup=4), weight_decay=0.1))
    assert_close((state.params["w"], state.averaged().params["w"]), (y, x))


def test_soap_is_the_papers():
    x = draws(0)["w"]
    g = gradient("w", x, 1)
    left, right, m, v = 0.05 * g @ g.T, 0.05 * g.T @ g, 0, 0
    ql, qr = (torch.linalg.eigh(factor).eigenvectors.flip(1) for factor in (left, right))
    for t in range(1, 12):
        g = gradient("w", x, t + 1)
        m, v = 0.95 * m + 0.05 * g, 0.95 * v + 0.05 * (ql.T @ g @ qr) ** 2
        x = x - 0.05 * ql @ ((ql.T @ m @ qr / (1 - 0.95**t)) / ((v / (1 - 0.95**t)).sqrt() + 1e-8)) @ qr.T
        left, right = 0.95 * left + 0.05 * g @ g.T, 0.95 * right + 0.05 * g.T @ g
        if t % 3 == 0:
            rows, columns = ((q.T @ f @ q).diagonal().argsort(descending=True) for q, f in ((ql, left), (qr, right)))
            v, ql, qr = (
                v[rows][:, columns],
                torch.linalg.qr(left @ ql[:, rows]).Q,
                torch.linalg.qr(right @ qr[:, columns]).Q,
            )
    assert_close(trained(optim.soap(0.05, every=3)).params["w"], x, 1e-5)


BY_RANK = {"1": optim.sgdm(0.1), "2": optim.soap(0.01, eps=1e-4), "3": optim.adamw(0.01)}
EVERY = {
    "adamw": optim.adamw(0.01, eps=1e-4, weight_decay=0.1),
    "sgdm": optim.random_scale(optim.sgdm(0.1)),
    "muon": optim.partition(optim.block_matrices, optim.muon(0.02), optim.sgd(0.1)),
    "lion": optim.lion(0.01),
    "adafactor": optim.adafactor(),
    "soap": optim.soap(0.01, eps=1e-4, every=2, max_size=12),
    "schedule-free": optim.schedule_free_adamw(0.01, eps=1e-4),
    "average": optim.average(optim.partition(lambda name, x: str(x.ndim), BY_RANK), 0.5),
}


@pytest.mark.parametrize("name", EVERY)
def test_each_optimizer_keeps_the_laws(name):
    ft.testing.check_transform(EVERY[name])


def test_the_pure_step_lays_its_state_out_as_a_checkpoint_does():
    """Only some processors show the difference in their bits."""
    step = ft.make_step(lambda x, batch, key: (x["w"].sin().sum(), 1), EVERY["soap"])
    state = step.init({"w": torch.arange(12.0).view(3, 4)})
    for _ in range(3):
        state, _ = step(state, {})
    assert all(leaf.is_contiguous() for leaf in ft.tree.leaves(state))


def test_find_sees_every_part_also_of_nested_params():
    params = {"a": {"w": torch.ones(2, 2), "b": torch.ones(2)}, "c": [torch.ones(2, 2, 2)]}
    step = ft.make_step(
        lambda x, batch, key: (ft.tree.inner(x, x), 1), optim.partition(lambda name, x: str(x.ndim), BY_RANK)
    )
    for tree in (params, ft.tree.named(params)):
        mu = ft.tree.find(step(step.init(tree), {})[0].opt, "mu")
        assert ft.tree.inner(mu, tree) == pytest.approx(0.2 * (2 + 8))  # SOAP's first gradient only sets its basis
    with pytest.raises(ft.InputError, match="has the label '0'"):
        step.init({"x": torch.ones(())})


class Factor(NamedTuple):
    right: dict

    @staticmethod
    def axes():
        return {"right": (1, 1)}


def test_a_square_factor_of_a_square_matrix_is_cut_along_the_axis_that_it_declares():
    axes, factor = ft.axes.Axes({"w": "out in"}), torch.arange(9.0).view(3, 3)
    state = ft.make_step(loss, optim.chain()).init({"w": torch.ones(3, 3)})._replace(opt=Factor({"w": factor}))
    for unit, expected in ((("out", 1), factor), (("in", 1), factor[::2, ::2])):
        assert torch.equal(ft.prune.slice_dead(axes, ft.prune.cut(axes, state, [unit])).opt.right["w"], expected)


def broken(update, init=lambda params: {}, leafwise=False):
    return optim.Transform(init, lambda grads, state, params, *, step, key: update(grads, state), "mine", leafwise)


def rows_of(params):
    return ft.tree.map(lambda x: x.new_zeros(len(x), 1), params)


CALLS = count(1)


@pytest.mark.parametrize(
    ("transform", "cause"),
    [
        (broken(lambda g, s: (ft.tree.leaves(g), s)), "updates of another structure"),
        (broken(lambda g, s: (g, {"new": torch.zeros(())})), "state of another structure: new"),
        (broken(lambda g, s: (ft.tree.scale(-0.1 / next(CALLS), g), s)), "not in Python"),
        (broken(lambda g, s: (ft.tree.scale(-0.1 / ft.tree.norm(g), g), s), leafwise=True), "Is `leafwise` true"),
        (broken(lambda g, s: (ft.tree.scale(-0.1 if ft.tree.norm(g) > 0 else 0, g), s)), "composes with vmap"),
        (broken(lambda g, s: (ft.tree.scale(-0.1, g), s), rows_of), "declare its `axes`"),
    ],
)
def test_a_transform_that_breaks_a_law_is_told_which(transform, cause):
    with pytest.raises(AssertionError, match=cause):
        ft.testing.check_transform(transform)


@pytest.mark.parametrize("donate", [False, True])
@pytest.mark.parametrize("wrapped", [lambda own: own, lambda own: ft.optim.chain(own, ft.optim.sgd(0.1))])
def test_the_step_explains_an_update_in_another_form(wrapped, donate):
    as_in_optax = ft.Transform(lambda params: {}, lambda grads, state, params=None: (grads, state), "mine")
    with pytest.raises(ft.InputError, match=r"'mine' must take \(grads, state, params, \*, step, key\)"):
        trained(wrapped(as_in_optax), donate=donate)
    with pytest.raises(ft.InputError, match=r"'mine' must return \(updates, state\)"):
        trained(wrapped(broken(lambda g, s: g)), donate=donate)
    with pytest.raises(TypeError, match="NoneType"):
        trained(wrapped(broken(lambda g, s: None + 1)), donate=donate)


@pytest.mark.parametrize("donate", [False, True])
def test_the_step_names_an_optimizer_that_returns_another_structure(donate):
    with pytest.raises(ft.InputError, match="'mine' must return a tree like the parameters"):
        trained(broken(lambda g, s: (ft.tree.leaves(g), s)), donate=donate)
