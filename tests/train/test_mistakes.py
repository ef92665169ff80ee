"""A mistake is named, and does not use the state up."""

from itertools import permutations

import pytest
import torch

import functrain as ft
from functrain import optim
from helpers import assert_same_bits, batch, copy, tokens

SGD = optim.sgd(0.1)
OPTIMIZERS = [
    optim.adamw(0.1),
    optim.sgdm(0.1),
    optim.soap(0.1),
    optim.random_scale(optim.adamw(0.1)),
    optim.schedule_free_adamw(0.1),
    optim.partition(optim.matrices, optim.muon(0.1), SGD),
]


def params():
    return {"w": torch.ones(2, 3), "b": torch.ones(3)}


def square(params, batch, key):
    return ft.tree.inner(params, params), 1


def assert_refused(step, state, cause, **how):
    before = copy(state)
    with pytest.raises(ft.InputError, match=cause):
        step(state, {}, **how)
    assert_same_bits(state, before)


@pytest.mark.parametrize("donate", [False, True])
def test_a_state_that_another_step_made(donate):
    for ours, other in permutations(OPTIMIZERS, 2):
        state = ft.make_step(square, other).init(params())
        assert_refused(ft.make_step(square, ours), state, "another step.*the optimizer keeps", donate=donate)

    plain = ft.make_step(square, OPTIMIZERS[0])
    averaging = ft.make_step(square, OPTIMIZERS[0], probes={"mine": ft.probes.grad_ema()})
    diagnosing = ft.make_step(square, OPTIMIZERS[0], probes={"mine": ft.probes.diagnostics()})
    frozen = ft.make_step(square, OPTIMIZERS[0], frozen=["b"])
    assert_refused(averaging, plain.init(params()), "probe 'mine', but the state was made without", donate=donate)
    assert_refused(diagnosing, averaging.init(params()), "the probe 'mine' keeps", donate=donate)
    assert_refused(plain, frozen.init(params()), "other parameters", donate=donate)
    assert_refused(frozen, plain.init(params()), "other parameters", donate=donate)
    wider = plain.init(params())._replace(params={"w": torch.ones(4, 3), "b": torch.ones(3)})
    assert_refused(plain, wider, "other parameters", donate=donate)


def test_a_state_serves_another_step_with_the_same_kind_of_optimizer():
    state = ft.make_step(square, optim.adamw(0.1), probes={"ema": ft.probes.grad_ema()}).init(params())
    assert ft.make_step(square, optim.adamw(0.5))(state, {})[0].params["b"][0] == pytest.approx(0.5)


@pytest.mark.parametrize("donate", [False, True])
@pytest.mark.parametrize(
    ("probe", "cause"),
    [
        (ft.probes.probe(lambda view: {"norms": ft.tree.norm_by_leaf(view.grads)}), "'mine' reports a dict as 'norms'"),
        (ft.probes.probe(lambda view: {"note": "fine"}), "reports a str as 'note'"),
        (ft.probes.probe(lambda view: view.loss), "dict by name"),
        (ft.Probe(lambda params: {}, lambda state, view: {"loss": view.loss}), r"\(state, metrics\)"),
    ],
)
def test_a_probe_that_reports_something_else(probe, cause, donate):
    step = ft.make_step(square, SGD, probes={"mine": probe})
    with pytest.raises(ft.InputError, match=cause):
        step(step.init(params()), {}, donate=donate)


@pytest.mark.parametrize("donate", [False, True])
@pytest.mark.parametrize(
    ("objective", "cause"),
    [
        (lambda p, b, key: (*square(p, b, key), ft.Aux({"norms": ft.tree.norm_by_leaf(p)})), "a dict as 'norms'"),
        (lambda p, b, key: (1.0, 1), "two scalars"),
        (lambda p, b, key: (p["w"].sum(), None), "two scalars"),
        (lambda p, b, key: (p["w"].sum(), torch.ones(3)), "two scalars"),
    ],
)
def test_an_objective_that_returns_something_else(objective, cause, donate):
    step = ft.make_step(objective, SGD)
    assert_refused(step, step.init(params()), cause, donate=donate)


def test_a_number_is_a_metric():
    step = ft.make_step(lambda p, b, key: (p["w"].sum(), 2, ft.Aux({"count": 6})), SGD)
    assert step(step.init(params()), {})[1]["count"] == 3


STEP = ft.make_step(square, SGD)
SOURCE = ft.data.from_batches([{}])


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        (lambda: STEP(params(), {}), "TrainState is needed here, not a dict"),
        (lambda: STEP(STEP(STEP.init(params()), {}), {}), "TrainState is needed here, not a tuple"),
        (lambda: STEP(STEP.init(params()), {}, due=["ema"]), "'ema'"),
        (lambda: STEP.init(params(), masks={"w": torch.ones(3, 2, dtype=torch.bool)}), "mask of 'w'"),
        (lambda: list(ft.loop(STEP, params(), SOURCE, 1)), "TrainState"),
        (lambda: list(ft.loop(STEP, STEP.init(params()), [{}], 1)), "from_batches"),
        (lambda: list(ft.loop(STEP, STEP.init(params()), lambda cursor: {}, 1)), r"\(batch, cursor\)"),
        (lambda: list(ft.loop(STEP, STEP.init(params()), SOURCE, 2, edit=lambda state: None)), "edit must return"),
        (lambda: ft.make_step(square, torch.optim.SGD([torch.ones(1)])), "SGD, and not a Transform"),
        (lambda: ft.make_step(SGD, square), "`objective`"),
        (lambda: ft.make_step(square, SGD, probes=[ft.probes.grad_ema()]), "names each probe"),
        (lambda: optim.chain(optim.momentum, SGD), "Link 1 of the chain is a function"),
        (lambda: optim.random_scale(optim.adamw), "Call it"),
        (lambda: optim.average(optim.adamw), "Call it"),
        (lambda: optim.partition(optim.matrices, SGD, optim.adamw), "'rest' of the partition is a function"),
    ],
)
def test_an_argument_of_the_wrong_kind(mistake, cause):
    with pytest.raises(ft.InputError, match=cause):
        mistake()


def test_a_batch_that_is_no_batch_of_tokens():
    base = ft.load("tiny-llama")
    objective = ft.losses.next_token(base.model)
    for wrong in (tokens(), {"input_ids": tokens(), "labels": tokens()}):
        with pytest.raises(ft.InputError, match="token_batch"):
            objective(base.params, wrong)
    with pytest.raises(ft.InputError, match="one shape"):
        objective(base.params, batch() | {"targets": tokens()})
