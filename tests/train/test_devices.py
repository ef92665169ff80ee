"""The step away from the host. The meta device has no values, so any wait for one raises there."""

import pytest
import torch

import functrain as ft
from devices import OPTIMIZERS, stepped
from helpers import assert_close, assert_same_bits


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """From its call on, the library takes its paths for a GPU, with values that can be checked."""

    def pretend():
        monkeypatch.setattr(torch.Tensor, "is_cpu", property(lambda x: False), raising=False)
        monkeypatch.setattr("functrain._runtime.foreach.BUCKET", 3000)

    return pretend


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_a_donated_step_never_reads_a_value_from_its_device(optimizer, monkeypatch):
    monkeypatch.setattr("functrain._runtime.compat.fused_adamw_", lambda *args, **kwargs: None)  # it has no meta kernel
    assert all(leaf.is_meta for leaf in ft.tree.leaves(stepped(optimizer, "meta")))


@pytest.mark.parametrize("read", [bool, float, torch.Tensor.tolist, torch.Tensor.cpu, torch.Tensor.nonzero])
def test_a_read_inside_the_step_would_be_noticed(read, monkeypatch):
    def reading(grads, state, params, **_):
        read(ft.tree.leaves(grads)[0].sum())
        return grads, state

    monkeypatch.setitem(OPTIMIZERS, "reading", ft.optim.Transform(lambda params: (), reading))
    with pytest.raises((NotImplementedError, RuntimeError), match=r"meta|data-independent"):
        stepped("reading", "meta")


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_the_paths_for_a_gpu_give_what_those_for_a_cpu_do(optimizer, as_on_a_gpu):
    expected = stepped(optimizer, "cpu")
    as_on_a_gpu()
    assert expected.skipped == 1
    assert_close(stepped(optimizer, "cpu"), expected, 2e-5)


def test_tree_maths_on_a_gpu_keeps_types_and_what_is_not_finite(as_on_a_gpu):
    x = {"a": torch.tensor([torch.nan, -0.0]), "b": torch.tensor(3), "c": torch.tensor([True]), "d": torch.ones(2)}
    y = {"a": torch.tensor([1.0, torch.inf]), "b": torch.tensor(4), "c": torch.tensor([False]), "d": torch.zeros(1, 2)}
    u, v = (
        ft.tree.normal_like(ft.random.key(seed), [torch.empty(100_000), torch.empty(3).double()]) for seed in (0, 1)
    )
    as_on_a_gpu()
    for flag in torch.tensor([True, False]):
        assert_same_bits(ft.tree.where(flag, x, y), {name: torch.where(flag, x[name], y[name]) for name in x})
    assert_close(ft.tree.inner_by_leaf(u, v), [a.double() @ b.double() for a, b in zip(u, v, strict=True)], 1e-6)


def test_fit_reads_a_gpus_metrics_at_logged_steps_alone(as_on_a_gpu, monkeypatch, tmp_path):
    step, taken, reads = ft.make_step(lambda x, batch, key: (x.square().sum(), 3), ft.optim.sgd(0.1)), [], set()
    monkeypatch.setattr(torch.Tensor, "tolist", lambda x, own=torch.Tensor.tolist: reads.add(len(taken)) or own(x))
    as_on_a_gpu()

    def edit(state):
        taken.append(None)
        return state

    source = lambda cursor: (torch.zeros(1), None)  # noqa: E731
    result = ft.fit(
        step, step.init(torch.ones(2)), source, steps=10, out=tmp_path, log_every=4, edit=edit, report=False
    )
    assert reads - {0} == {1, 4, 8, 10} and result.summary["tokens"] == 30
