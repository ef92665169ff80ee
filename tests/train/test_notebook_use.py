"""What a researcher does in a notebook, beyond the first experiment."""

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import DataLoader, Dataset

import functrain as ft
from helpers import assert_close, assert_same_bits


def square(params, batch, key):
    return ft.tree.inner(params, params), 1


def constant(cursor):
    return {}, cursor


@pytest.mark.parametrize("alias", [lambda x: x.view(-1), torch.Tensor.detach, torch.Tensor.numpy])
def test_an_alias_of_a_loops_state_keeps_its_values(alias):
    step = ft.make_step(square, ft.optim.sgdm(0.25, beta=0.0))
    kept = [alias(now.state.params["w"]) for now in ft.loop(step, step.init({"w": torch.ones(1)}), constant, 3)]
    assert [float(x[0]) for x in kept] == [0.5, 0.25, 0.125]


@pytest.mark.parametrize("optimizer", [ft.optim.adamw(0.1), ft.optim.lion(0.1)])
def test_without_aliases_the_loop_reuses_its_memory(optimizer):
    base, batch = ft.load("tiny-llama"), ft.losses.token_batch(torch.arange(18).view(2, 9))
    step = ft.make_step(ft.losses.next_token(base.model), optimizer, probes={"ema": ft.probes.grad_ema()})
    run = ft.loop(step, step.init(base.params), lambda cursor: (batch, cursor), 3)
    places = [
        [x.data_ptr() for x in ft.tree.leaves((now.state.params, now.state.opt, now.state.probes))] for now in run
    ]
    assert places[0] == places[1] == places[2]


@pytest.mark.parametrize("donate", [False, True])
def test_a_mask_that_is_put_in_by_hand_zeros_its_weight(donate):
    step = ft.make_step(square, ft.optim.sgdm(0.25, beta=0.0))
    state = step.init({"w": torch.ones(2)})._replace(masks={"w": torch.tensor([True, False])})
    assert step(state, {}, donate=donate)[0].params["w"].tolist() == [0.5, 0.0]


def test_weight_noise_does_not_change_with_the_micro_batch():
    def noisy(w, x, key):
        return (x @ (w + ft.random.normal(ft.random.for_whole_batch(key), w.shape))).square().sum(), len(x)

    steps = (ft.make_step(noisy, ft.optim.sgdm(0.1), micro_batch_size=size) for size in (None, 1))
    assert_close(*(step(step.init(torch.ones(3)), torch.ones(4, 3))[0].params for step in steps), 1e-6)


def test_a_sweep_over_the_warm_up_gives_a_table():
    runs = ft.sweep(
        lambda warmup: ft.make_step(square, ft.optim.sgdm(ft.schedules.hold(1.0, 9, warmup=warmup, warmdown=2))),
        warmup=[0, 4],
    )
    states, first = runs(runs.init(torch.ones(1)), {})
    rows = runs.table([first, runs(states, {})[1]])
    assert [(row["warmup"], row["step"], row["lr"]) for row in rows] == [
        (0, 1, 1),
        (0, 2, 1),
        (4, 1, 0.25),
        (4, 2, 0.5),
    ]
    assert [row["seed"] for row in runs.table(first)] == [0, 0]


def test_a_sweep_over_a_module_with_layer_norm_under_autocast():
    net, x = ft.from_module(nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.Linear(8, 1))), torch.eye(4)

    def objective(params, x, key):
        with torch.autocast("cpu", torch.bfloat16):
            return net.model.apply(params, x).float().square().sum(), len(x)

    def build(lr):
        return ft.make_step(objective, ft.optim.sgdm(lr))

    runs, alone = ft.sweep(build, lr=[0.1, 0.2]), build(0.2)
    found = ft.tree.map(lambda leaf: leaf[1], runs(runs.init(net.params), x)[0].params)
    assert_close(found, alone(alone.init(net.params), x)[0].params, 5e-3)


def test_reprs_are_short_and_name_shapes_and_types():
    base = ft.load("mini-llama")
    state = ft.make_step(square, ft.optim.adamw(0.1)).init(base.params)
    assert (
        len(repr(state)) < 1000 and "final_norm.weight: float32[128]" in repr(state) and "step=int64 = 0" in repr(state)
    )
    assert len(repr(ft.from_module(nn.Linear(99, 99)))) < 200


def test_nested_params_are_masked_and_cut_with_their_moments():
    axes = ft.axes.Axes({"first/w": "hidden _", "second/0": "_ hidden"})
    params = ft.tree.normal_like(ft.random.key(0), {"first": {"w": torch.empty(3, 2)}, "second": [torch.empty(4, 3)]})
    step = ft.make_step(
        lambda x, batch, key: ((x["second"][0] @ x["first"]["w"]).square().sum(), 1), ft.optim.adamw(0.1), axes=axes
    )
    state = step(step.init(params), {})[0]
    masked = ft.prune.cut(axes, state, ft.prune.lowest(ft.prune.magnitude(axes, "hidden", state.params), 1))
    narrow = step(ft.prune.slice_dead(axes, masked), {})[0]
    assert narrow.opt["adam"].nu["second"][0].shape == (4, 2)
    assert_close(ft.prune.slice_dead(axes, step(masked, {}, donate=True)[0]), narrow, 1e-6)
    with pytest.raises(ft.InputError, match="Write _ for"):
        ft.prune.cut(ft.axes.Axes({"first/w": "hidden io", "second/0": "io hidden"}), state, [("hidden", 0)])


class Augmented(Dataset):
    def __len__(self):
        return 10

    def __getitem__(self, place):
        return torch.tensor([place, 1.0]) + torch.rand(2)


@pytest.mark.parametrize("settings", [{}, {"num_workers": 1}, {"generator": torch.Generator().manual_seed(3)}])
def test_a_module_trains_from_a_loader_and_resumes_exactly(settings, tmp_path):
    module = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3))
    net, seen = ft.from_module(module), []

    def objective(params, x, key):
        seen.append(x[:, 0].int().tolist())
        y, buffers = net.model.apply_with_buffers(params, x, key=key)
        return (y - x[:, :1]).square().sum(), len(x), ft.Aux(buffers=buffers)

    def fit(out, **how):
        step, loader = ft.make_step(objective, ft.optim.adamw(0.1)), DataLoader(Augmented(), 4, True, **settings)
        state = step.init(net.params, buffers=net.buffers)
        return ft.fit(step, state, loader, steps=7, out=tmp_path / out, bundle=net, report=False, **how).state

    rng, whole = torch.get_rng_state(), fit("whole")
    first, second = sum(seen[:3], []), sum(seen[3:6], [])  # noqa: RUF017
    assert sorted(first) == sorted(second) == list(range(10)) and first != second
    assert torch.equal(rng, torch.get_rng_state())
    fit("stopped", stop_at=4)
    assert_same_bits(fit("stopped"), whole)
    module.load_state_dict(load_file(tmp_path / "whole/model/model.safetensors"))
    assert_close(module.eval()(torch.eye(2)), net.model.apply(whole.params | whole.buffers, torch.eye(2)))
