from dataclasses import replace
from functools import partial
from typing import NamedTuple

import pytest
import torch

import functrain as ft
from functrain import optim
from helpers import assert_close, copy


def start():
    generator = torch.Generator().manual_seed(0)
    shapes = {"matrix": (3, 4), "bias": (3,), "gain": ()}
    return {name: torch.randn(shape, generator=generator, dtype=torch.float64) for name, shape in shapes.items()}


def objective(params, x, key):
    return (params["gain"] * torch.tanh(x @ params["matrix"].T + params["bias"]) - 1).square().sum(), len(x)


def inputs(count=6):
    return torch.randn(count, 5, 4, generator=torch.Generator().manual_seed(1), dtype=torch.float64)


class History(NamedTuple):
    last: dict
    before_last: dict


def delayed(leafwise):
    """Its new state and its update are both old leaves, and its state holds the parameters themselves."""

    def update(grads, state, params, *, step, key):
        return ft.tree.axpy(0.1, state.before_last, grads), History(params, state.last)

    return optim.Transform(lambda params: History(params, params), update, "delayed", leafwise)


def normalized(grads, state, params, *, step, key):
    return ft.tree.scale(-0.1 / ft.tree.norm(grads), grads), state


OPTIMIZERS = {
    "adamw": optim.adamw(ft.schedules.cosine(0.1, 6, warmup=2), weight_decay=0.3),
    "sgdm": optim.sgdm(0.1, weight_decay=0.3, decay=optim.every_leaf),
    "tensor hyperparameters": optim.adamw(torch.tensor(0.125), b1=torch.tensor(0.5), weight_decay=torch.tensor(0.25)),
    "scaled adamw": optim.random_scale(optim.adamw(0.1, weight_decay=0.3)),
    "scaled sgdm": optim.random_scale(optim.sgdm(0.1, weight_decay=0.3)),
    "leafwise chain": optim.random_scale(optim.chain(optim.momentum(), optim.scale_by_adam(), optim.scale_by_lr(0.1))),
    "clipped chain": optim.chain(optim.clip_by_norm(0.1), optim.momentum(), optim.momentum(), optim.scale_by_lr(0.1)),
    "adam": optim.adam(0.1, weight_decay=0.3),
    "sgd": optim.sgd(0.1, weight_decay=0.3),
    "muon and adamw": optim.random_scale(optim.partition(optim.matrices, optim.muon(0.1), optim.adamw(0.1))),
    "whole tree": optim.Transform(lambda params: {}, normalized),
    "aliasing": optim.chain(delayed(False), optim.scale_by_lr(0.1)),
    "aliasing, leafwise": optim.chain(delayed(True), optim.scale_by_lr(0.1)),
    "replaced formula": replace(optim.adamw(0.1), update=normalized, leafwise=False),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_donated_update_is_the_pure_one(name):
    step = ft.make_step(objective, OPTIMIZERS[name], clip=1.0)
    pure, donated = step.init(start()), step.init(start())
    for x in inputs():
        (pure, expected), (donated, found) = step(pure, x), step(donated, x, donate=True)
        assert_close((donated, found), (pure, expected), 1e-12)
    assert ft.tree.norm(ft.tree.sub(pure.params, start())) > 1e-3
    for state in (pure, donated):
        storages = [leaf.untyped_storage().data_ptr() for leaf in ft.tree.leaves(state)]
        assert len(set(storages)) == len(storages)


@pytest.mark.parametrize("donate", [False, True])
def test_adamw_with_clipping_matches_torch(donate):
    theirs = {name: leaf.requires_grad_() for name, leaf in start().items()}
    groups = [{"params": [theirs["matrix"]]}, {"params": [theirs["bias"], theirs["gain"]], "weight_decay": 0}]
    reference = torch.optim.AdamW(groups, lr=0.05, betas=(0.8, 0.95), eps=1e-3, weight_decay=0.2)
    step = ft.make_step(objective, optim.adamw(0.05, b1=0.8, b2=0.95, eps=1e-3, weight_decay=0.2), clip=0.5)
    state = step.init(start())
    for x in inputs(20):
        reference.zero_grad()
        (objective(theirs, x, None)[0] / len(x)).backward()
        norm = torch.nn.utils.clip_grad_norm_(theirs.values(), 0.5)
        reference.step()
        state, metrics = step(state, x, donate=donate)
        assert metrics["grad_norm"].item() == pytest.approx(norm.item(), rel=1e-5)
    assert_close(state.params, theirs, 1e-6)  # torch adds 1e-6 to the norm before it clips


def test_sgdm_is_an_uncorrected_average_and_the_scalar_stays_out_of_it():
    optimizer = optim.random_scale(optim.sgdm(0.5, beta=0.75, weight_decay=0.1), lambda step, key: 3.0)
    x, g = torch.full((1, 1), 2.0), torch.full((1, 1), 8.0)
    state = optimizer.init(x)
    for number, m in ((1, 2.0), (2, 3.5)):
        update, state = optimizer.update(g, state, x, step=torch.tensor(number), key=ft.random.key(0))
        delta = -0.5 * (m + 0.1 * 2.0)
        found = [update, *(ft.tree.find(state, field) for field in ("delta", "mu", "scalar"))]
        assert [leaf.item() for leaf in found] == pytest.approx([3 * delta, delta, m, 3])


@pytest.mark.parametrize("donate", [False, True])
def test_only_the_matrix_decays(donate):
    params = start() | {"frozen": torch.ones(2, 2, dtype=torch.float64)}
    flat = lambda p, batch, key: (0 * sum(leaf.sum() for leaf in p.values()), 1)  # noqa: E731
    step = ft.make_step(flat, optim.adamw(0.5, weight_decay=0.2), frozen=["frozen"])
    state = step(step.init(copy(params)), {}, donate=donate)[0]
    assert_close(state.params, params | {"matrix": 0.9 * params["matrix"]})
    assert "frozen" not in ft.tree.find(state.opt, "mu")


@pytest.mark.parametrize(
    ("ours", "theirs", "tolerance"),
    [
        (optim.adam(0.05, weight_decay=0.2), partial(torch.optim.Adam, lr=0.05, weight_decay=0.2), 1e-6),
        (optim.sgd(0.05, weight_decay=0.2), partial(torch.optim.SGD, lr=0.05, momentum=0.9, weight_decay=0.2), 1e-6),
        (optim.muon(0.05, weight_decay=0.1, dtype=torch.bfloat16), partial(torch.optim.Muon, lr=0.05), 1e-6),
        (optim.muon(0.05, weight_decay=0.1), partial(torch.optim.Muon, lr=0.05), 5e-3),  # theirs rounds to bfloat16
    ],
    ids=["adam", "sgd", "muon in bfloat16", "muon"],
)
def test_the_other_optimizers_match_torch(ours, theirs, tolerance):
    generator = torch.Generator().manual_seed(0)

    def draw():
        return {
            name: torch.randn(shape, generator=generator) for name, shape in (("tall", (48, 16)), ("wide", (8, 24)))
        }

    params = draw()
    expected = copy(params)
    reference, state = theirs(list(expected.values())), ours.init(params)
    for step in range(1, 6):
        grads = draw()
        for name, leaf in expected.items():
            leaf.grad = grads[name].clone()
        reference.step()
        updates, state = ours.update(grads, state, params, step=torch.tensor(step), key=ft.random.key(0))
        params = ft.tree.add(params, updates)
    assert_close(params, expected, tolerance)


def test_muon_refuses_a_vector_and_is_differentiable():
    with pytest.raises(ft.InputError, match=r"bias has shape \(3,\)"):
        step = ft.make_step(objective, optim.muon(0.1))
        step(step.init(start()), inputs()[0])

    def final_loss(lr):
        step = ft.make_step(objective, optim.partition(optim.matrices, optim.muon(lr), optim.adamw(0.1)))
        state = step.init(start())
        for x in inputs(3):
            state, metrics = step(state, x)
        return metrics["loss"]

    lr = torch.tensor(0.1, dtype=torch.float64)
    assert_close(torch.func.grad(final_loss)(lr), (final_loss(lr + 1e-6) - final_loss(lr - 1e-6)) / 2e-6, 1e-6)


@pytest.mark.parametrize("names", [("a", "a", "a_2"), ("a", "a_2", "a")])
def test_every_link_of_a_chain_runs_whatever_the_names(names):
    def times(factor, name):
        return ft.Transform(lambda params: {}, lambda grads, state, params, **_: (grads * factor, state), name)

    chain = optim.chain(*map(times, (2, 3, 5), names))
    one = torch.ones(())
    updates, _ = chain.update(one, chain.init(one), one, step=torch.tensor(1), key=ft.random.key(0))
    assert updates == 30
