"""A user's own architecture is kept in a run, resumed, and handed back."""

from dataclasses import replace

import pytest
import torch

import functrain as ft
from helpers import assert_close, assert_same_bits, batch, read_json, tokens
from own_models import OWN, Damped, Gated, GatedConv, HalvedAttention, own, wrapped_module

BATCHES = [batch(seed) for seed in range(3)]


def logits(bundle):
    return bundle.model.apply(bundle.params | bundle.buffers, tokens())


def fit(base, out, **how):
    def evaluate(state):
        return ft.evaluate.perplexity(base.model, state.params | state.buffers, BATCHES)

    step = ft.make_step(ft.losses.next_token(base.model), ft.optim.adamw(1e-2), axes=base.axes, frozen=base.frozen)
    state = step.init(base.params, masks=base.masks, buffers=base.buffers)
    source = ft.data.from_batches(BATCHES)
    return ft.fit(step, state, source, steps=3, out=out, bundle=base, evaluate=evaluate, report=False, **how)


@pytest.mark.parametrize("name", OWN)
def test_it_stops_resumes_to_the_same_bits_and_is_handed_back(name, tmp_path):
    base = OWN[name]()
    unbroken = fit(base, tmp_path / "unbroken")
    run = tmp_path / "run"
    assert not fit(base, run, stop_at=2).finished
    result = fit(OWN[name](), run)
    assert_same_bits(result.state, unbroken.state)
    for loaded in (ft.load(run, architecture=base.model), ft.load_checkpoint(run, model=base.model).bundle):
        assert_same_bits(logits(loaded), logits(base.at(result.state)))
        assert_same_bits(ft.parallel.whole(loaded.carried), base.carried)
    weights = [leaf for leaf in base.params.values() if leaf.is_floating_point()]
    assert result.summary["parameters"] == ft.tree.size(weights)
    assert (ft.load_checkpoint(run).bundle is None) == (name != "config")


@pytest.mark.parametrize("name", ["rewired", "model", "module"])
def test_lora_on_a_quantized_model_is_stored_as_it_was_scored(name, tmp_path):
    int8 = ft.overlays.add(OWN[name](), ft.quant.Quantizer("int8", "row"))
    result = fit(ft.overlays.lora(int8, 2), tmp_path, export_dtype="bfloat16", keep_best=True, best="eval/loss")
    loaded = ft.load(tmp_path, architecture=int8.model)
    assert loaded.model == int8.model and loaded.params.keys() == int8.params.keys()
    stored_loss = ft.evaluate.perplexity(loaded.model, loaded.params, BATCHES)["loss"]
    assert stored_loss == result.summary["loss_as_stored"] < result.summary["before"]["eval/loss"]


def test_another_class_field_or_function_does_not_resume(tmp_path):
    shifted, function = OWN["mlp"](), OWN["function"]()
    pairs = [
        (own(Damped), own(HalvedAttention), "class"),
        (own(Damped), own(), "class"),
        (shifted, replace(shifted, model=replace(shifted.model, strength=1.0)), "config"),
        (function, own(activation=torch.relu, gated=False), "config"),
    ]
    for number, (first, second, part) in enumerate(pairs):
        fit(first, tmp_path / str(number), stop_at=1)
        with pytest.raises(ft.InputError, match=f"the model's {part} changed"):
            fit(second, tmp_path / str(number))
        with pytest.raises(ft.InputError, match="and not"):
            ft.load_checkpoint(tmp_path / str(number), model=second.model)


def test_a_module_is_handed_back_by_wrapping_it_again(tmp_path):
    result = fit(wrapped_module(), tmp_path)
    assert_same_bits(ft.load(tmp_path, architecture=wrapped_module().model).params, result.state.params)
    for handed_back, cause in [(None, "Summing.* with code of your own"), (wrapped_module(3).model, "and not Summing")]:
        with pytest.raises(ft.InputError, match=cause):
            ft.load(tmp_path, architecture=handed_back)


def test_a_module_that_is_no_language_model_is_adapted_in_a_run(tmp_path):
    x = ft.random.normal(ft.random.key(0), (16, 3))
    module = torch.nn.Sequential(torch.nn.Linear(3, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))
    base = ft.overlays.lora(ft.models.wrap(module, x), 2)

    def objective(params, batch, key):
        return (base.model.apply(params, batch["x"]) - 3 * batch["x"][:, :1]).square().sum(), len(batch["x"])

    step = ft.make_step(objective, ft.optim.adamw(3e-2), frozen=base.frozen)
    source = ft.data.from_batches([{"x": x}])
    for stop_at in (5, None):
        result = ft.fit(step, step.init(base.params), source, steps=20, out=tmp_path, bundle=base, stop_at=stop_at)
    loaded = ft.load(tmp_path, architecture=ft.models.wrap(module, x).model)
    module.load_state_dict(loaded.model.state_dict(loaded.params))
    assert_close(module(x), base.model.apply(result.state.params, x), 1e-5)
    assert objective(result.state.params, {"x": x}, None)[0] < objective(base.params, {"x": x}, None)[0] / 2


def test_a_checkpoint_of_a_wrapped_llama_stays_wrapped_and_keeps_what_is_carried(tmp_path):
    base = ft.overlays.lora(replace(ft.load("tiny-llama", wrap=True), carried={"tower.weight": torch.eye(3)}), 2)
    result = fit(base, tmp_path, stop_at=2)
    loaded = ft.load_checkpoint(tmp_path).bundle
    assert_same_bits(logits(loaded), logits(base.at(result.state)))
    assert_same_bits(ft.parallel.whole(loaded.carried), base.carried)


def test_a_one_shot_run_keeps_llama_cpps_types_in_a_folder(tmp_path):
    base, changed = own(Gated, mlp=64), []

    def change(bundle, folder):
        changed.append(ft.passes.run(bundle, BATCHES, ft.passes.quantize("q4_0"), folder=folder))
        return changed[0]

    summary = ft.run.one_shot(base, change, out=tmp_path, sample=BATCHES[0])
    assert_same_bits(logits(ft.load(tmp_path, architecture=Gated)), logits(changed[0]))
    assert summary["bytes"] < summary["before"]["bytes"] / 2 and not (tmp_path / "model.gguf").exists()


def test_it_is_pruned_between_steps(tmp_path):
    base = own(Gated)
    edit = ft.prune.gradual(
        base.axes, [ft.prune.plan(base.axes, base.params, "kv_heads", 0.5, steps=2)], score="magnitude"
    )
    result = fit(base, tmp_path, edit=edit)
    loaded = ft.load(tmp_path, architecture=Gated)
    assert sum(len(loaded.params[f"blocks.{i}.o_gate.weight"]) for i in (0, 1)) == 32
    assert_close(logits(loaded), logits(base.at(result.state)), 1e-5)


class WithAxes(GatedConv):
    @property
    def axes(self):
        block = {"value.weight": "{} _", "gate.weight": "{} _", "out.weight": "_ {}", "kernel": "{}"}
        patterns = {f"layer{i}/{name}": axes.format(f"channels.{i}") for i in range(3) for name, axes in block.items()}
        return self.with_overlay_axes(ft.axes.Axes(patterns))


def test_a_model_that_declares_its_axes_is_pruned_too(tmp_path):
    base = replace(OWN["model"](), model=WithAxes(256))
    plan = ft.prune.plan(base.axes, base.params, "channels", 0.5, steps=2)
    result = fit(base, tmp_path, edit=ft.prune.gradual(base.axes, [plan], score="magnitude"))
    loaded = ft.load(tmp_path, architecture=WithAxes)
    assert sum(len(loaded.params[f"layer{i}/kernel"]) for i in range(3)) == 96
    assert_close(logits(loaded), logits(base.at(result.state)), 1e-5)


def test_only_a_checkpoint_with_an_architecture_has_the_new_format(tmp_path):
    for name, bundle, format in [("stock", own(), 1), ("own", own(Gated), 3)]:
        state = ft.make_step(ft.losses.next_token(bundle.model), ft.optim.chain()).init(bundle.params)
        ft.io.save_checkpoint(tmp_path / name, state, bundle=bundle)
        assert read_json(tmp_path / name / "manifest.json")["format"] == format


def test_the_commands_take_a_config_of_ones_own_and_name_missing_code(cli, refused, corpus, tmp_path):
    ft.save(tmp_path / "config", OWN["config"]())
    cli("finetune --steps 2 --length 16 --model", tmp_path / "config", "--data", corpus, "--out", tmp_path / "run")
    cli("export", tmp_path / "run", "--out", tmp_path / "exported")
    assert ft.load(tmp_path / "exported").model == OWN["config"]().model
    ft.save(tmp_path / "gated", own(Gated))
    assert "Gated with code of your own" in refused("eval --model", tmp_path / "gated", "--data", corpus)
