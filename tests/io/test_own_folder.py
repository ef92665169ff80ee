"""functrain's own folder holds what no Hugging Face config describes."""

import json
from dataclasses import dataclass, replace

import pytest
import torch

import functrain as ft
from functrain import passes
from functrain.models._decoder.config import Layer, Mixture
from functrain.run._figures import sizes_of
from helpers import FAMILIES, LowRank, assert_close, assert_same_bits, batch, bundle_of, read_json, stock, tokens
from own_models import OWN, Gated, Shifted, own, squared_relu

WINDOWS = [batch(seed, 4, 24) for seed in range(2)]


def logits(bundle):
    return bundle.model.apply(bundle.params, tokens())


def reloaded(bundle, folder, **how):
    ft.save(folder, bundle, **how)
    return ft.load(folder, architecture=bundle.model)


def weight_bytes(folder):
    content = (folder / "model.safetensors").read_bytes()
    return len(content) - 8 - int.from_bytes(content[:8], "little")


@pytest.mark.parametrize("name", OWN)
def test_it_loads_as_it_was_saved_and_transformers_does_not_take_it_for_another_model(name, tmp_path):
    base = replace(OWN[name](), frozen=("embed.weight",))
    again = reloaded(base, tmp_path, shard_bytes=40_000)
    assert again.model == base.model and again.frozen == base.frozen and again.config == base.config
    assert_same_bits((again.params, again.carried), (base.params, base.carried))
    assert_same_bits(logits(again), logits(base))
    assert type(again.tokenizer) is type(base.tokenizer)
    shapes = ft.load(tmp_path, architecture=base.model, weights="meta").params
    assert {k: x.shape for k, x in shapes.items()} == {k: x.shape for k, x in base.params.items()}
    with pytest.raises(ValueError, match="functrain"):
        stock(tmp_path)


@pytest.mark.parametrize("family", FAMILIES)
def test_any_config_needs_nothing_handed_back(family, tmp_path):
    rope = ft.models.Rotary(50.0, share=0.5)
    changes = [
        {"family": "mine"},
        {"mixture": None, "pattern": ()},
        {"mixture": Mixture(3, 2, 8), "pattern": (Layer(3, rope, True), Layer(None, None, False))},
        {"rotary": None, "pattern": (), "gated": False, "norm": "layer", "gains": True},
        {"rotary": rope, "parallel": True, "embed_scale": "sqrt(width)", "score_scale": None},
    ]
    base = bundle_of(family)
    for number, change in enumerate(changes):
        model = ft.models.Decoder(replace(base.model.config, **change))
        for source in (base.config, {}):
            folder = tmp_path / f"{number}-{len(source)}"
            ft.save(folder, changed := ft.Bundle(model, model.init(0), source))
            assert_close(logits(ft.load(folder)), logits(changed), 1e-6)


def test_a_class_is_enough_and_gets_the_stored_fields_and_depth(tmp_path):
    base = own(Shifted)
    base = replace(base, model=replace(base.model, strength=0.25))
    small = ft.prune.shrink(base, WINDOWS, ft.prune.Goal(layers=1))
    ft.save(tmp_path, small)
    for handed_back in (Shifted, base.model):
        again = ft.load(tmp_path, architecture=handed_back)
        assert again.model == small.model and again.model.config.layers == 1
        assert_same_bits(logits(again), logits(small))


def test_fresh_weights_have_the_new_leaves_and_no_overlays(tmp_path):
    base = own(Gated)
    ft.save(tmp_path, ft.overlays.add(base, ft.quant.Quantizer("int8", "row")))
    fresh = ft.load(tmp_path, architecture=Gated, weights="fresh")
    assert fresh.model == base.model and fresh.params.keys() == base.params.keys()
    assert fresh.params["blocks.0.o_gate.weight"].std() == pytest.approx(0.02, rel=0.1)


def test_a_paged_model_is_compressed_and_saved_as_one_in_memory(tmp_path):
    ft.save(tmp_path / "base", own(Shifted))
    results = []
    for paged in (False, True):
        base = ft.load(tmp_path / "base", architecture=Shifted, paged=paged)
        small = passes.run(base, WINDOWS, [passes.refit(), passes.quantize("w8a16")])
        results.append(reloaded(small, tmp_path / str(paged)).params)
    assert_same_bits(*results)


def test_missing_or_wrong_code_is_named(tmp_path):
    shifted, function = OWN["mlp"](), OWN["function"]()
    for name, bundle in {"shifted": shifted, "function": function, "stock": bundle_of("llama")}.items():
        ft.save(tmp_path / name, bundle)
    edited = type("Shifted", (Shifted,), {"new_leaves": {"blocks.{i}.other": "residual"}})
    other_function = ft.models.Decoder(replace(function.model.config, activation=torch.relu))
    for name, handed_back, cause in [
        ("shifted", None, "holds a Shifted with code of your own.*`architecture`"),
        ("shifted", Gated, "holds the model Shifted, and not Gated"),
        ("shifted", replace(shifted.model, strength=1.0), "whose strength is 0.5, and not 1.0"),
        ("shifted", edited, "lacks blocks.0.other"),
        ("shifted", torch.nn.Linear(1, 1), "Linear is no `models.Model`"),
        ("function", None, "code of your own"),
        ("function", ft.models.Decoder, "No file can hold the activation"),
        ("function", other_function, r"whose activation is a function with .*f\(4\) = 16.*, and not .*f\(4\) = 4"),
        ("stock", Gated, "no code of your own, and not this Gated"),
    ]:
        with pytest.raises(ft.InputError, match=cause):
            ft.load(tmp_path / name, architecture=handed_back)
    same_function = ft.models.Decoder(replace(function.model.config, activation=lambda x: squared_relu(x)))
    assert_same_bits(logits(ft.load(tmp_path / "function", architecture=same_function)), logits(function))


@pytest.mark.parametrize(
    ("format", "bits"),
    [("w4a16", 5), ("w8a8-dynamic", 9), ("fp8-dynamic", 9), ("W4A8_AWQ_BETA_CFG", 5.1), ("q4_0", 4.5), ("q8_0", 8.5)],
)
def test_quantized_matrices_are_packed_and_keep_their_format_and_masks(format, bits, tmp_path):
    base = own(Gated, mlp=64)
    small = passes.run(base, WINDOWS, [passes.sparsify("2:4"), passes.quantize(format)])
    again = reloaded(small, tmp_path)
    assert again.model == small.model and set(again.frozen) == set(small.frozen)
    assert_same_bits((logits(again), again.masks), (logits(small), small.masks))
    matrices = sum(base.params[f"{name}.weight"].numel() for name in base.model.in_blocks)
    assert "blocks.0.o_gate" in base.model.in_blocks
    assert weight_bytes(tmp_path) <= 4 * (ft.tree.size(base.params) - matrices) + matrices * bits / 8 + 64
    assert weight_bytes(tmp_path) == sizes_of(small, None)["bytes"]


@dataclass(frozen=True)
class Ternary(ft.quant.Quantizer):
    def round(self, weight, step):
        return weight.sign() * step * (weight.abs() > step)


@dataclass(frozen=True)
class Squashing(ft.overlays.Overlay):
    def inputs(self, x, own):
        return x.tanh()


def test_adapters_are_folded_in_and_overlays_that_cannot_be_stay(tmp_path):
    base = own(Gated, mlp=47)
    int4 = ft.overlays.add(base, ft.quant.Quantizer("int4", "group", 8))
    adapted = reloaded(tuned := ft.overlays.add(int4, LowRank()), tmp_path / "adapted")
    assert adapted.params.keys() == int4.params.keys()
    assert_close(logits(adapted), logits(tuned), 1e-5)
    for number, overlay in enumerate([Ternary("int8", "row"), Squashing()]):
        overlaid = ft.overlays.add(base, overlay)
        again = reloaded(overlaid, tmp_path / str(number))
        assert again.model == overlaid.model
        assert_same_bits(logits(again), logits(overlaid))


def test_dead_units_are_sliced_out_or_held_at_zero(tmp_path):
    base = own(Gated)
    state = ft.make_step(ft.losses.next_token(base.model), ft.optim.chain()).init(base.params)
    masked = base.at(ft.prune.cut(base.axes, state, [("kv_heads.0", 1), ("mlp.1", 7), ("residual", 3)]))
    sliced = reloaded(masked, tmp_path / "sliced")
    assert sliced.params["blocks.0.o_gate.weight"].shape == (16, 31)
    assert_close(logits(sliced), logits(masked), 1e-5)
    quantized = ft.overlays.add(masked, ft.quant.Quantizer("int8", "row"))
    again = reloaded(quantized, tmp_path / "quantized")
    assert_same_bits(logits(again), logits(quantized))
    assert not again.masks["blocks.1.up.weight"][7].any()


def test_sixteen_bits_round_all_but_the_quantized_matrices(tmp_path):
    small = ft.overlays.add(own(Gated), ft.quant.Quantizer("int8", "row"))
    again = reloaded(small, tmp_path, dtype="bfloat16")
    rounded = ft.quant.rounded(small.model, small.params)
    expected = {
        k: x if k.removesuffix(".weight") in small.model.in_blocks else x.bfloat16().float() for k, x in rounded.items()
    }
    assert_same_bits(ft.quant.rounded(again.model, again.params), expected)
    assert again.stored_dtype == "bfloat16"


@pytest.mark.parametrize("name", ["config", "function", "rewired"])
def test_gguf_and_peft_refuse_it_by_name(name, tmp_path):
    base = OWN[name]()
    cause = {"config": "cannot say that post_norm", "function": "activation function", "rewired": "of Gated"}[name]
    for work in (lambda: ft.save(tmp_path / "m.gguf", base), lambda: ft.quantize(base, WINDOWS, "q4_0")):
        with pytest.raises(ft.InputError, match=f"GGUF file cannot hold this model.*{cause}"):
            work()
    with pytest.raises(ft.InputError, match=f"PEFT cannot hold.*{type(base.model).__name__}"):
        ft.io.save_adapter(tmp_path / "adapter", ft.overlays.lora(base, 2), "base")
    assert not any(tmp_path.iterdir())


def test_a_damaged_folder_is_named(tmp_path):
    ft.save(tmp_path, passes.run(OWN["config"](), WINDOWS, [passes.sparsify("2:4"), passes.quantize("w8a16")]))
    side = read_json(tmp_path / "functrain.json")
    config = side["architecture"]["fields"]["config"]

    def with_config(config):
        return {"architecture": {"class": "Decoder", "fields": {"config": config}}}

    for change, cause in [
        ({"format": 4}, "Upgrade it"),
        ({"shapes": None}, "is damaged"),
        ({"shapes": side["shapes"] | {"extra": [2]}}, "extra is not as"),
        ({"overlays": {}}, "are damaged"),
        (with_config(config | {"record": "eval"}), "is damaged"),
        (with_config(config | {"fields": config["fields"] | {"layers": 10**8}}), "the limit is"),
    ]:
        (tmp_path / "functrain.json").write_text(json.dumps(side | change))
        with pytest.raises(ft.InputError, match=cause):
            ft.load(tmp_path)
    (tmp_path / "functrain.json").write_text(json.dumps(side))
    (tmp_path / "functrain.masks").unlink()
    with pytest.raises(ft.InputError, match="are damaged"):
        ft.load(tmp_path)
