"""A subclass of the decoder, or a config of the user's own, is calibrated, cut and compressed as what it computes."""

from dataclasses import replace

import pytest
import torch

import functrain as ft
from functrain import passes
from functrain.prune import Goal, Widths
from helpers import assert_close, assert_same_bits, batch, copy, tokens
from own_models import OWN, Damped, Gated, HalvedAttention, Shifted, ShiftedValues, own

WINDOWS = [batch(seed, 4, 24) for seed in range(3)]
SUBCLASSES = [Gated, Shifted, HalvedAttention, Damped, ShiftedValues]


def logits(bundle):
    return bundle.model.apply(bundle.params, tokens())


def kl(base, other):
    return ft.evaluate.Reference(base.model, base.params, WINDOWS).compared(other.model, other.params)["kl"]


def grams_in_the_forward_pass(bundle):
    grams = {}

    def linear(params, name, x):
        rows = x.flatten(0, -2)
        grams[name] = grams.get(name, 0) + rows.T @ rows
        return ft.models.linear(params, name, x)

    for window in WINDOWS:
        replace(bundle.model, linear=linear).apply(bundle.params, window["inputs"])
    return grams


@pytest.mark.parametrize("sequential", [True, False])
@pytest.mark.parametrize("kind", SUBCLASSES)
def test_the_statistics_are_those_of_its_own_forward_pass(kind, sequential):
    base, grams = own(kind, dtype=torch.float64), {}

    def note(site):
        grams.update(dict.fromkeys(site.matrices, site.statistics.gram))
        return site

    passes.run(base, WINDOWS, note, sequential=sequential)
    assert_close(grams, grams_in_the_forward_pass(base), 1e-8)


@pytest.mark.parametrize("kind", [Shifted, HalvedAttention, Damped])
def test_each_expert_gets_the_statistics_of_its_own_tokens(kind):
    base, grams = own(kind, "mixtral", torch.float64), {}

    def note(site):
        if site.expert is None:
            grams[site.matrices[0]] = site.statistics.gram
        return site

    passes.run(base, WINDOWS, note, sequential=False)
    calibration = passes.Calibration(base.model, base.params, WINDOWS)
    grams["blocks.1.down"] = calibration.statistics(base.params, "blocks.1.down", gram=True).gram
    expected = grams_in_the_forward_pass(base)
    assert_close(grams, {name: expected[name] for name in grams}, 1e-8)
    sparse = [ft.compress(base, WINDOWS, method=method) for method in ("refit", "sparse_magnitude")]
    assert kl(base, sparse[0]) < 0.8 * kl(base, sparse[1])


def test_experts_with_a_mix_of_ones_own_are_refused_by_name():
    with pytest.raises(ft.InputError, match="the mix of ShiftedValues"):
        ft.compress(own(ShiftedValues, "mixtral"), WINDOWS)


@pytest.mark.parametrize("name", ["rewired", "mlp", "model", "module"])
def test_generation_follows_its_own_forward_pass(name):
    base, prompts = OWN[name](), [[5, 6, 7], [9]]
    for prompt, generated in zip(prompts, ft.evaluate.generate(base.model, base.params, prompts, 6), strict=True):
        likeliest = base.model.apply(base.params, torch.tensor([prompt + generated]))[0].argmax(1)
        assert generated == likeliest[len(prompt) - 1 : -1].tolist()


@pytest.mark.parametrize(("kind", "family"), [*((kind, "llama") for kind in SUBCLASSES), (Damped, "mixtral")])
def test_the_targets_of_an_unchanged_model_are_its_own_outputs(kind, family):
    def check(site):
        assert_close(site.statistics.cross, site.weight @ site.statistics.gram, 1e-7)
        return site

    passes.run(own(kind, family, torch.float64), WINDOWS, passes.Pass(check, ["gram", "source"]))


@pytest.mark.parametrize("kind", SUBCLASSES)
def test_no_channel_scale_is_folded_where_it_would_change_the_function(kind):
    base = own(kind)
    smoothed = passes.run(base, WINDOWS, passes.quantize("INT8_SMOOTHQUANT_CFG"))
    assert_close(base.model.apply({name: smoothed.params[name] for name in base.params}, tokens()), logits(base), 1e-4)


@pytest.mark.parametrize("name", OWN)
def test_quantizing_beats_rounding_to_the_nearest(name):
    base = OWN[name]()
    small = ft.quantize(base, WINDOWS, "w4a16")
    stacks = small.model.overlaid(small.params)
    assert list(stacks) == base.model.in_blocks
    assert kl(base, small) < 0.8 * kl(base, ft.overlays.add(base, *stacks[base.model.in_blocks[0]]))


@pytest.mark.parametrize("name", [name for name in OWN if name not in ("model", "module")])
def test_a_cut_follows_the_new_leaves_and_its_refit_helps(name):
    base = OWN[name]()
    goal = Goal(Widths(kv_heads=1, group=1, mlp=24))
    cut, repaired = (ft.prune.shrink(base, WINDOWS, goal, repair=repair) for repair in (False, True))
    assert Widths.of(cut.axes, cut.params) == goal.widths
    assert kl(base, repaired) < kl(base, cut)


def test_a_limit_on_the_parameters_counts_the_new_leaves():
    base = own(Gated, mlp=128, width=64)
    assert ft.prune.count_parameters(base.model, base.params, padded=False) == ft.tree.size(base.params)
    for share in (0.98, 0.75, 0.6):
        limit = int(share * ft.tree.size(base.params))
        assert 0.75 * limit < ft.tree.size(ft.prune.shrink(base, WINDOWS, Goal(parameters=limit)).params) <= limit


def test_cutting_a_head_that_adds_nothing_leaves_the_gates_of_the_others_in_place():
    base = own(Gated)
    for layer in (0, 1):
        base.params[f"blocks.{layer}.o.weight"].view(32, 2, 2, 8)[:, [0, 1], [1, 0]] = 0
    cut = ft.prune.shrink(base, WINDOWS, Goal(Widths(kv_heads=2, group=1, mlp=48)), repair=False)
    assert cut.params["blocks.1.o_gate.weight"].shape == (16, 32)
    assert_close(logits(cut), logits(base), 1e-5)


def test_passes_resume_with_an_equal_function_and_refuse_another_class(tmp_path):
    base, method = own(Damped, activation=lambda x: x.tanh()), [passes.refit(), passes.quantize("w8a16")]
    expected = passes.run(base, WINDOWS, method)
    next(passes.by_block(replace(base, params=copy(base.params)), WINDOWS, method, folder=tmp_path))
    resumed = passes.run(own(Damped, activation=torch.tanh), WINDOWS, method, folder=tmp_path)
    assert_same_bits(resumed.params, expected.params)
    for other in (own(HalvedAttention, activation=torch.tanh), own(Damped, activation=torch.sin)):
        with pytest.raises(ft.InputError, match="with other weights"):
            passes.run(other, WINDOWS, method, folder=tmp_path)


class WithSkip(ft.models.Decoder):
    def hidden(self, params, tokens, **how):
        entered, context = self.enter(params, {"inputs": tokens})
        return self.block(params, 1, entered + self.block(params, 0, entered, context), context)


class Capped(ft.models.Decoder):
    def apply(self, params, tokens, **how):
        return super().apply(params, tokens, **how).tanh()


def test_blocks_that_do_not_follow_each_other_are_refused_by_name():
    with pytest.raises(ft.InputError, match=r"WithSkip gives blocks\.1\.q other inputs"):
        ft.compress(own(WithSkip), WINDOWS)
    assert ft.compress(own(Capped), WINDOWS).masks


def test_new_leaves_get_fresh_values_and_leave_the_others_as_they_were():
    plain = ft.models.decoder("tiny-llama")
    params = Shifted(plain.config).init(3)
    assert_same_bits({name: params[name] for name in plain.axes.patterns}, plain.init(3))
    assert params["temperature.weight"] == 1 and params["blocks.1.shift"].shape == (3, 32)
    assert params["blocks.1.shift"].std() == pytest.approx(0.02, rel=0.3)
    assert not torch.equal(params["blocks.0.shift"], params["blocks.1.shift"])


@pytest.mark.parametrize(
    ("members", "cause"),
    [
        ({"new_leaves": {"blocks.{i}.q.weight": "residual"}}, "has a leaf called blocks.0.q.weight already"),
        ({"new_leaves": {"blocks.{i}.gain": "rank"}}, "Give its size in `new_sizes`"),
        ({"new_leaves": {"blocks.{i}.gain": "mlp"}}, r"written as in mlp\.\{i\}"),
        ({"new_leaves": {"blocks.{i}.gain": "kv_heads.{i} group.{i}"}}, "No cut could follow"),
        ({"rewired": lambda self, branch: None}, "must return a branch"),
        ({"rewired": lambda self, b: b._replace(readers=(*b.readers, "extra"))}, "Declare extra.weight"),
    ],
)
def test_a_bad_declaration_is_named(members, cause):
    model = type("Mine", (ft.models.Decoder,), members)(ft.models.decoder("tiny-llama").config)
    with pytest.raises(ft.InputError, match=cause):
        model.apply(model.init(0), tokens())
