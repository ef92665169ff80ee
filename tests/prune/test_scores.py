"""`shrink`, `gradual` and the pass `narrow` take the same scores."""

import pytest
import torch

import functrain as ft
from functrain.prune import Goal, Widths
from helpers import CONFIGS, assert_same_bits, batch, bundle_of

WINDOWS = [batch(seed, 4, 20) for seed in range(2)]
GROUPED = CONFIGS["llama"] | {"num_attention_heads": 8, "num_key_value_heads": 2}


def l1_norm(axes, kind, state):
    return ft.axes.reduce(axes, ft.tree.map(torch.abs, state.params), kind)


def after_one_cut(base, kind, sparsity, **settings):
    state = ft.make_step(ft.losses.next_token(base.model), ft.optim.chain(), axes=base.axes).init(base.params)
    plan = ft.prune.plan(base.axes, base.params, kind, sparsity, steps=1, scope="layer")
    return ft.prune.gradual(base.axes, [plan], **settings)(state._replace(step=torch.tensor(1)))


@pytest.mark.parametrize("score", [l1_norm, "magnitude"])
def test_a_score_keeps_the_same_neurons_in_all_three(score):
    base = bundle_of("llama")
    expected = after_one_cut(base, "mlp", 0.5, score=score).params
    assert len(expected["blocks.0.up.weight"]) == 24
    assert_same_bits(ft.prune.shrink(base, [], Goal(Widths(2, 2, 24)), score=score, repair=False).params, expected)
    assert_same_bits(ft.passes.run(base, [], [ft.passes.narrow({"mlp": 24}, score)]).params, expected)


def test_a_function_ranks_groups_and_heads():
    base = bundle_of(GROUPED)
    scores = {}
    kept = {}
    for kind, count in (("kv_heads", 1), ("group", 2)):
        scores |= ft.axes.reduce(base.axes, ft.tree.map(torch.abs, base.params), kind)
        kept |= {axis: scores[axis].topk(count).indices.sort().values for axis in base.axes.of_kind(kind)}
    expected = ft.axes.take(base.axes, base.params, kept)
    assert_same_bits(ft.prune.shrink(base, [], Goal(Widths(1, 2, 48)), score=l1_norm, repair=False).params, expected)
    for score in (l1_norm, scores):
        narrow = ft.passes.narrow({"kv_heads": 1, "group": 2}, score)
        assert_same_bits(ft.passes.run(base, [], [narrow]).params, expected)


def test_a_function_ranks_experts_and_the_pass_calls_it_on_each_expert():
    base = bundle_of("mixtral")
    expected = after_one_cut(base, "experts", 0.25, score=l1_norm).params
    assert_same_bits(ft.prune.shrink(base, [], Goal(experts=3), score=l1_norm, repair=False).params, expected)

    def l2_norm(axes, kind, state):
        return ft.prune.magnitude(axes, kind, state.params)

    by_function, by_name = (ft.passes.run(base, [], [ft.passes.narrow({"mlp": 8}, x)]) for x in (l2_norm, "magnitude"))
    assert_same_bits(by_function.params, by_name.params)


@pytest.mark.parametrize("score", ["fisher", "taylor", "acts"])
@pytest.mark.parametrize("kind", ["mlp", "kv_heads", "group"])
def test_gradual_finds_the_silent_units_with_each_score_on_windows(kind, score):
    base = bundle_of(GROUPED)
    size = ft.axes.sizes(base.axes, base.params)[f"{kind}.0"]
    odd = {axis: torch.arange(size) % 2 == 1 for axis in base.axes.of_kind(kind)}
    for name, live in ft.axes.expand(base.axes, odd, base.params).items():
        base.params[name] *= live
    # A head with no queries averages its group's values. The others must attend sharply to give larger outputs.
    for layer in range(2):
        base.params[f"blocks.{layer}.q.weight"] *= 30 if kind == "group" else 1
    state = after_one_cut(base, kind, 0.5, score=score, calibration=(base.model, WINDOWS))
    assert all(state.masks[axis].original.tolist() == list(range(1, size, 2)) for axis in odd)


def test_a_score_that_lacks_what_it_needs_is_refused_by_name():
    base = bundle_of("llama")
    with pytest.raises(ft.InputError, match="attribution score needs the gradient average"):
        ft.prune.shrink(base, WINDOWS, Goal(layers=1), score="attribution")
    for score in ("attribution", "fisher", "taylor"):
        with pytest.raises(ft.InputError, match=f"{score} score needs"):
            ft.passes.narrow({"mlp": 8}, score)
    for score in ("acts", "fisher", "taylor"):
        with pytest.raises(ft.InputError, match=f"{score} score needs .* Give `calibration`"):
            after_one_cut(base, "mlp", 0.5, score=score)
    with pytest.raises(ft.InputError, match="acts score cannot rank the residual axis"):
        after_one_cut(base, "residual", 0.5, score="acts", calibration=(base.model, WINDOWS))
    with pytest.raises(ft.InputError, match=r"No score is called 'fischer'.*fisher, taylor, acts, attribution"):
        ft.prune.shrink(base, WINDOWS, Goal(layers=1), score="fischer")


@pytest.mark.parametrize("scores", [{}, {"mlp.0": torch.ones(3)}, {"mlp.0": torch.full((48,), torch.nan)}])
def test_a_function_must_score_every_unit(scores):
    with pytest.raises(ft.InputError, match=r"each of the 48 units of mlp\.0"):
        ft.prune.shrink(bundle_of("llama"), [], Goal(Widths(2, 2, 8)), score=lambda *_: scores, repair=False)
