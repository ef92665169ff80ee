"""Several variants from one pass: each is what a run of its own gives, and they share the original's work."""

from dataclasses import replace

import pytest
import torch

import functrain as ft
import wrapped_families
from functrain import passes
from functrain.methods import _weighing
from functrain.models._decoder.stream import BranchStream
from helpers import CONFIGS, bundle_of, tokens

WINDOWS = [ft.losses.token_batch(tokens(2, 17, seed)) for seed in range(3)]
NARROW = CONFIGS["llama"] | {"intermediate_size": 64}
METHODS = {
    "sparse": [passes.refit(), passes.sparsify("2:4")],
    "no original": [passes.sparsify("1:4")],
    "rounded": [passes.refit(), passes.quantize("w8a16")],
}


def copied(bundle):
    return replace(bundle, params={name: leaf.clone() for name, leaf in bundle.params.items()})


def variants(base):
    return {name: passes.Variant(base, steps) for name, steps in METHODS.items()}


def assert_same(result, expected):
    assert ft.tree.checksum((result.params, result.masks)) == ft.tree.checksum((expected.params, expected.masks))
    assert result.model.overlaid(result.params) == expected.model.overlaid(expected.params)


def stop_after_one(count, notes):
    raise ft.run.Stopped


@pytest.mark.parametrize("wrap", [False, True])
@pytest.mark.parametrize("family", ["llama", "gpt_neox", "olmo2", "mixtral"])
def test_each_variant_has_the_bits_of_its_own_run_whichever_blocks_were_saved(family, wrap, tmp_path):
    ft.save(tmp_path / "base", bundle_of(family))
    base = ft.load(tmp_path / "base", wrap=wrap)
    with pytest.raises(ft.run.Stopped):
        passes.run_each(variants(copied(base)), WINDOWS, folder=tmp_path, on_block=stop_after_one, donate=True)
    (tmp_path / "rounded/block-0000.safetensors").unlink()  # as if it was killed between two variants
    donated = copied(base)
    results = passes.run_each(variants(donated), WINDOWS, folder=tmp_path, donate=True)
    for name, steps in METHODS.items():
        assert_same(results[name], passes.run(base, WINDOWS, steps))
    assert type(donated.params[f"{base.model.in_blocks[-1]}.weight"]).__name__ == "Donated"


def test_a_leaf_that_one_variant_keeps_is_not_freed():
    base = bundle_of("llama")
    donated = copied(base)
    both = {"changed": passes.Variant(donated, METHODS["sparse"]), "same": passes.Variant(donated, [])}
    assert_same(passes.run_each(both, WINDOWS, donate=True)["same"], base)


def test_models_that_differ_get_originals_of_their_own():
    bases = {"first": bundle_of("llama")}
    bases["second"] = replace(bases["first"], params=ft.tree.map(lambda x: 1.5 * x, bases["first"].params))
    results = passes.run_each({name: passes.Variant(bases[name], METHODS["sparse"]) for name in bases}, WINDOWS)
    for name, base in bases.items():
        assert_same(results[name], passes.run(base, WINDOWS, METHODS["sparse"]))


def test_a_variant_that_fails_raises_when_it_is_read_and_the_others_are_made():
    def failing(site):
        if site.matrices[0] == "blocks.1.o":
            raise ft.InputError("It does not fit.")
        return site

    base = bundle_of("llama")
    results = passes.run_each({"bad": passes.Variant(base, [passes.refit(), failing])} | variants(base), WINDOWS)
    assert list(results.failures) == ["bad"] and "bad" in results
    with pytest.raises(ft.InputError, match="does not fit"):
        results["bad"]
    assert_same(results["rounded"], passes.run(base, WINDOWS, METHODS["rounded"]))


def test_formats_share_the_original_the_sensitivities_and_equal_tables(monkeypatch):
    base = bundle_of(NARROW)
    least, most = (ft.methods.choose_types(base, name).bytes for name in ("q4_0", "q8_0"))
    targets = ["q4_0", "q5_0", (2 * least + most) // 3, (least + 2 * most) // 3]
    expected = [ft.quantize(base, WINDOWS, format) for format in targets[:2]]
    expected += [ft.quantize(base, WINDOWS, max_size=size) for size in targets[2:]]

    calls = []

    def counted(owner, name):
        function = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *arguments: calls.append(name) or function(*arguments))

    counted(_weighing, "sensitivities")
    counted(BranchStream, "_pass_branch")
    results = ft.methods.quantize_each(base, WINDOWS, targets)
    for result, alone in zip(results.values(), expected, strict=True):
        assert_same(result, alone)
    assert results["q4_0"].params["embed.weight"] is results["q5_0"].params["embed.weight"]
    assert calls.count("sensitivities") == 1
    # The sensitivities, the head's statistics and the original pass all 4 branches. A format leaves out the last.
    assert calls.count("_pass_branch") <= 3 * 4 + len(targets) * 3


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gemma4", "gpt_oss"])
def test_variants_of_a_wrapped_model_do_not_see_each_others_changes(family, tmp_path):
    base = ft.load(wrapped_families.published(family, tmp_path))
    assert_same(passes.run_each(variants(base), WINDOWS)["rounded"], passes.run(base, WINDOWS, METHODS["rounded"]))


@pytest.mark.parametrize("family", ["qwen3_5", pytest.param("granitemoehybrid", marks=pytest.mark.slow)])
def test_a_paged_wrapped_model_with_its_record_on_disk_gives_the_same_bits(family, tmp_path, monkeypatch):
    monkeypatch.setattr("functrain.passes._original._MOST_RECORDED", 0)
    wrapped_families.published(family, tmp_path)
    base = ft.load(tmp_path, paged=True)
    results = passes.run_each(variants(base), WINDOWS)
    assert_same(results["rounded"], passes.run(base, WINDOWS, METHODS["rounded"]))
    assert type(results["rounded"].params[f"{base.model.in_blocks[0]}.weight"]).__name__ == "Paged"


@pytest.mark.parametrize(
    ("targets", "cause"),
    [(["q4_0", "q4_k"], "q4_k cannot be made"), (["q4_0", "q4_0"], "twice"), ("q4_0", "must list"), ([], "must list")],
)
def test_impossible_targets_are_refused_before_any_work(targets, cause):
    with pytest.raises(ft.InputError, match=cause):
        ft.methods.quantize_each(bundle_of(NARROW), [{"inputs": torch.empty(0)}], targets)
