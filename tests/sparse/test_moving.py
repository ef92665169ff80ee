import pytest
import torch

import functrain as ft
from helpers import assert_same_bits, read_json

TARGET = torch.tensor([[0.1, 5.0, 0.2, 0.3], [4.0, 0.0, 3.0, 6.0]])


def objective(params, batch, key):
    return (params["w"] - TARGET).square().sum(), 1


def trained(edit, masks, steps, **probes):
    step = ft.make_step(objective, ft.optim.adamw(0.1), probes=probes)
    start = step.init({"w": TARGET / 2}, masks=masks)
    return [ft.tree.map(torch.clone, now.state) for now in ft.loop(step, start, lambda c: ({}, c), steps, edit=edit)]


def test_what_regrows_starts_afresh_and_the_rest_is_untouched():
    old, new = torch.tensor([[1, 1, 0, 0]] * 2).bool(), torch.tensor([[1, 0, 1, 0]] * 2).bool()
    state = trained(None, {"w": old}, 2)[-1]
    state.opt["adam"].mu["w"][:, 2] = 7  # as an optimizer that mixes entries would leave it
    moved = ft.sparse.with_masks(state, {"w": new})
    for before, after in zip(
        *((x.params["w"], *(m["w"] for m in x.opt["adam"][1:])) for x in (state, moved)), strict=True
    ):
        assert torch.equal(after[:, 0], before[:, 0]) and after[:, 0].all() and not after[:, 1:].any()
    assert torch.equal(moved.masks["w"], new)


def test_gradual_pruning_follows_the_cubic_and_keeps_the_largest():
    states = trained(ft.sparse.gradual_magnitude(0.5, start=1, end=6, every=2), {}, 7)
    assert [int((~x.masks["w"]).sum()) if x.masks else 0 for x in states] == [0, 0, 3, 3, 3, 4, 4]
    assert torch.equal(states[-1].params["w"] != 0, TARGET > 1)


def test_rigl_finds_the_weights_that_matter_at_a_constant_density():
    probe = ft.probes.unmasked_grads().every(4)
    states = trained(ft.sparse.rigl(end=100, every=4, drop=0.3), {"w": TARGET < 1}, 40, unmasked=probe)
    assert all(state.masks["w"].sum() == 4 for state in states)
    assert states[3].masks["w"][1, 3] and not states[3].masks["w"][1, 1] and states[3].params["w"][1, 3] == 0
    assert torch.equal(states[-1].masks["w"], TARGET > 1)
    with pytest.raises(ft.InputError, match="unmasked_grads"):
        trained(ft.sparse.rigl(end=9), {"w": TARGET < 1}, 1)


def test_a_third_of_21_is_7():
    assert (~ft.sparse.random_masks({"w": torch.ones(3, 7)}, 1 / 3)["w"]).sum() == 7
    assert (~ft.sparse.prune_smallest({"w": torch.ones(3, 7)}, {}, 1 / 3)["w"]).sum() == 7


@pytest.mark.parametrize("method", ["static", "magnitude", "rigl"])
def test_pretrain_reaches_the_sparsity_and_resumes_exactly(method, cli, corpus, tmp_path):
    command = ("pretrain --model tiny-llama --length 16 --batch-size 2 --steps 8 --eval-windows 2 --data", corpus)
    command += ("--sparsity 0.75 --fully-train-embs --mask-method", method, "--out")
    cli(*command, tmp_path / "whole")
    cli(*command, tmp_path / "stopped", "--stop-at 1")
    first = ft.load_checkpoint(tmp_path / "stopped").state.masks["blocks.0.up.weight"]
    cli(*command, tmp_path / "stopped")
    whole = ft.load(tmp_path / "whole")
    assert_same_bits(ft.load(tmp_path / "stopped").params, whole.params)
    assert torch.equal(first, whole.masks["blocks.0.up.weight"]) == (method == "static")
    densities = {k: x for k, x in read_json(tmp_path / "whole/summary.json").items() if k.startswith("density/")}
    assert set(densities.values()) == {0.25} and len(densities) == 14


@pytest.mark.parametrize(("step", "swapped"), [(1, 39), (50, 20), (75, 5), (100, 0)])
def test_the_share_that_rigl_swaps_falls_on_a_cosine(step, swapped):
    live = torch.arange(200).view(10, 20) < 100
    state = ft.make_step(lambda x, batch, key: (x["w"].sum(), 1), ft.optim.sgd(0.1)).init({"w": live * 1.0})
    state = state._replace(step=state.step + step, masks={"w": live}, probes={"unmasked": {"w": ~live * 1.0}})
    assert (ft.sparse.rigl(end=100, every=1, drop=0.4)(state).masks["w"] & ~live).sum() == swapped
