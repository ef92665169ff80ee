"""The driver of passes, and law 9: stopped after any block and resumed, passes give the same bits."""

from dataclasses import replace

import pytest
import torch

import functrain as ft
from functrain import passes
from helpers import (
    CONFIGS,
    FAMILIES,
    OWN_CONFIGS,
    LowRank,
    assert_close,
    assert_same_bits,
    batch,
    bundle_of,
    copy,
    read_json,
    stock,
    tokens,
)

WINDOWS = [batch(seed, 2, 24) for seed in range(3)]
CUT, ROUNDED = passes.narrow({"mlp": 32, "kv_heads": 1}), passes.quantize("W4A8_AWQ_BETA_CFG", rounding="gptq")
SMOOTHED = passes.quantize({"*.o": None, "*": "INT8_SMOOTHQUANT_CFG"})
METHODS = {
    "cut, refit and round": ([CUT, passes.refit(), passes.sparsify(), ROUNDED], True),
    "by block": ([passes.sparsify(0.5, "sparsegpt"), SMOOTHED], False),
    "refit alone": ([passes.sparsify()], True),
}


def three_blocks(family):
    return bundle_of((CONFIGS | OWN_CONFIGS)[family] | {"num_hidden_layers": 3, "n_layer": 3})


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("family", FAMILIES)
def test_9_passes_resume_after_any_block_to_the_same_bits(family, method, tmp_path):
    base, (steps, sequential), visited = three_blocks(family), METHODS[method], []
    steps = [passes.narrow({"mlp": 32}) if step is CUT and family == "olmo2" else step for step in steps]
    *_, expected = passes.by_block(base, WINDOWS, steps, sequential=sequential)
    steps = [*steps, passes.Pass(lambda site: visited.extend([site.matrices] * (not site.expert)) or site, ())]
    for stop in (1, 2, 3, 3):
        own = replace(base, params=copy(base.params))
        going = passes.by_block(own, WINDOWS, steps, sequential=sequential, folder=tmp_path, donate=True)
        found = next(now for now in going if now.blocks == stop)
    assert visited == base.model.matrices and found.bundle.model == expected.bundle.model
    assert list(found.bundle.params) == list(expected.bundle.params)
    assert_same_bits(*((now.bundle.params, now.bundle.masks, now.notes) for now in (found, expected)))


def test_a_folder_of_other_work_is_named_and_a_damaged_block_is_made_again(tmp_path, caplog):
    base, method = bundle_of("llama"), [passes.sparsify()]
    expected = passes.run(base, WINDOWS, method, folder=tmp_path)
    negated = replace(base, params=ft.tree.scale(-1.0, base.params))
    others = {"passes": (base, WINDOWS, [passes.sparsify(0.5)]), "windows": (base, WINDOWS[1:], method)}
    for what, arguments in (others | {"weights": (negated, WINDOWS, method)}).items():
        with pytest.raises(ft.InputError, match=f"with other {what}"):
            passes.run(*arguments, folder=tmp_path)
    (tmp_path / "block-0001.safetensors").write_bytes(b"cut short")
    with caplog.at_level("INFO", "functrain"):
        again = passes.run(base, WINDOWS, method, folder=tmp_path)
    assert "block-0001.safetensors fails its checksum" in caplog.text
    assert_same_bits((again.params, again.masks), (expected.params, expected.masks))


@pytest.mark.parametrize("family", ["llama", "gpt_neox"])
def test_each_site_sees_its_inputs_behind_what_was_changed(family):
    base, grams, seen = bundle_of(family, torch.float64), {}, {}

    def halved(site):
        grams[site.matrices[0]] = site.statistics.gram
        return site.with_weight(site.weight / 2)

    def spy(params, name, x):
        seen[name] = x.flatten(0, 1)
        return ft.models.linear(params, name, x)

    found = passes.run(base, WINDOWS, [halved])
    replace(base.model, linear=spy).apply(found.params, torch.cat([window["inputs"] for window in WINDOWS]))
    assert_close(grams, {names[0]: seen[names[0]].T @ seen[names[0]] for names in base.model.matrices})


def test_a_quantizer_for_each_matrix_is_exported_as_such(tmp_path):
    base = bundle_of("qwen2")
    schemes = {
        "blocks.0.k": None,
        "*.down": ft.quant.Quantizer("int8", "row"),
        "*": ft.quant.Format("INT4_AWQ_CFG", 16),
    }
    found = passes.run(base, WINDOWS, [passes.quantize(schemes, rounding="gptq"), passes.Pass(lambda site: site)])
    ft.save(tmp_path, found)
    groups = read_json(tmp_path / "config.json")["quantization_config"]["config_groups"].values()
    assert {group["weights"]["num_bits"]: len(group["targets"]) for group in groups} == {4: 11, 8: 2}
    assert_close(stock(tmp_path)(tokens()).logits, found.model.apply(found.params, tokens()), 1e-4)
    assert ft.load(tmp_path).model == found.model


def test_dead_units_are_sliced_out_first():
    base = bundle_of("llama")
    state = ft.prune.cut(
        base.axes,
        ft.make_step(ft.losses.next_token(base.model), ft.optim.chain()).init(base.params),
        [("mlp.0", 1), ("residual", 3)],
    )
    found = passes.run(base.at(state), [], [])
    assert found.params["blocks.0.up.weight"].shape == (47, 31) and not found.masks
    assert_close(found.model.apply(found.params, tokens()), base.model.apply(state.params, tokens()), 1e-5)


@pytest.mark.parametrize(
    "step, message",
    [
        (lambda site: None, "must return a site"),
        (lambda site: site.with_weight(site.weight.T[:1]), "not finite, or not"),
        (lambda site: site.with_weight(site.weight / 0), "not finite, or not"),
        (lambda site: site.with_leaves({"embed.weight": site.weight}), "outside of that block"),
        (lambda site: site.with_leaves({"blocks.0.q.bias": site.weight[0]}), "no leaf blocks.0.q.bias"),
        (lambda site: site.with_overlay("blocks.0.q.weight", LowRank(), {}), "There are: blocks.0.q, blocks.0.k"),
        (lambda site: site.with_overlay("blocks.0.k", LowRank, {}), "not the class"),
        (
            lambda site: site.with_overlay("blocks.0.k", LowRank(), {"a": torch.ones(2, 16), "b": torch.ones(32, 2)}),
            "declares",
        ),
        (passes.refit, "makes a pass, and is not one"),
        (passes.Pass(lambda site: site, ["hessian"]), "No need of a pass is called 'hessian'"),
    ],
)
def test_a_mistake_in_a_pass_is_named(step, message):
    with pytest.raises(ft.InputError, match=message):
        passes.run(bundle_of("llama"), WINDOWS, [step])


def test_a_closure_with_other_settings_does_not_resume_and_an_error_names_its_pass(tmp_path):
    def scaled(factor):
        return lambda site: site.with_weight(site.weight * factor)

    passes.run(bundle_of("llama"), WINDOWS, scaled(2), folder=tmp_path)
    with pytest.raises(ft.InputError, match="with other passes"):
        passes.run(bundle_of("llama"), WINDOWS, scaled(3), folder=tmp_path)
    with pytest.raises(TypeError, match=r"at blocks\.0\.q\. Statistics for source are only taken"):
        passes.run(bundle_of("llama"), WINDOWS, [lambda site: site.with_weight(site.statistics.cross @ site.weight)])


def test_9_compress_stops_after_a_block_and_resumes(cli, corpus, tmp_path):
    method = "--pattern 2:4 --quant-cfg INT4_AWQ_CFG"
    command = f"compress --model mini-llama --data {corpus} --length 32 --calib-size 4 {method} --out"
    cli(command, tmp_path / "unbroken")
    for stop in (1, 3):
        assert "Stopped and saved between" in cli(command, tmp_path / "run", f"--stop-at {stop}").out
        assert len(list(tmp_path.glob("run/checkpoints/blocks/*"))) == stop and not (tmp_path / "run/model").exists()
    cli("compress --config", tmp_path / "run")
    found, expected = (ft.load(tmp_path / name) for name in ("run", "unbroken"))
    assert_same_bits((found.params, found.masks), (expected.params, expected.masks))
    errors = [
        {k: x for k, x in read_json(tmp_path / n / "summary.json").items() if "error/" in k}
        for n in ("run", "unbroken")
    ]
    assert errors[0] == errors[1] and len(errors[0]) == 28 and not (tmp_path / "run/checkpoints/blocks").exists()


@pytest.mark.parametrize("method", METHODS)
def test_the_built_in_passes_keep_the_laws_that_users_are_held_to(method):
    ft.testing.check_pass(METHODS[method][0], model=bundle_of("llama"))


def test_a_pass_that_keeps_state_is_caught():
    calls = []

    def counting(site):
        calls.append(site.matrices)
        return site.with_weight(site.weight * (1 + len(calls) / 100))

    with pytest.raises(AssertionError, match="keeps no state"):
        ft.testing.check_pass(counting)


def test_a_cut_by_other_scores_does_not_resume_the_same_folder(tmp_path):
    base = bundle_of("llama")
    scores = {axis: torch.arange(1.0, n + 1) for axis, n in ft.axes.sizes(base.axes, base.params).items()}
    passes.run(base, WINDOWS, passes.narrow({"mlp": 8}, scores), folder=tmp_path)
    with pytest.raises(ft.InputError, match="other passes"):
        passes.run(base, WINDOWS, passes.narrow({"mlp": 8}, ft.tree.map(torch.reciprocal, scores)), folder=tmp_path)
